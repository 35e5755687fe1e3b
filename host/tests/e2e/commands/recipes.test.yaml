# The recipes of the manual. Each runs for the class that has its name.
cases:
  - name: readable names
    class: {name: names}
    namespace: &shop
      name: shop
      labels: {team: web}
      annotations: {example.com/kms: vault-shop, example.com/kms-key: "arn:aws:kms:eu-west-1:111122223333:key/1-a"}
    expect: {name: "shop-data-????????"}
  - name: Ceph's prefix
    class: {name: ceph-names}
    namespace: *shop
    expect: {parameters: {volumeNamePrefix: shop-data-}}
  - name: stable names
    class: {name: stable-names}
    namespace: *shop
    expect: {name: "shop-data-????????????????", reclaimPolicy: Retain}
  - name: cost tags
    class: {name: cost-tags, parameters: {tagSpecification_1: team=nobody}}
    namespace: *shop
    expect:
      parameters: {tagSpecification_1: team=web, tagSpecification_2: Name=pvc-*, tagSpecification_3: app=unknown}
      labels: {team: web}
  - name: cost tags take no template from a tenant
    class: {name: cost-tags}
    namespace: *shop
    claim: {labels: {app: "{{.PVName}}"}}
    expect: {verdict: deny, reason: the app label on the claim must match}
  - name: an EBS key
    class: {name: ebs-keys, parameters: {kmskeyid: shared}}
    namespace: *shop
    expect: {parameters: {encrypted: "true", kmsKeyId: "arn:*:key/1-a", kmskeyid: null}}
  - name: no key, no volume
    class: {name: ebs-keys}
    expect: {verdict: deny, reason: set the example.com/kms-key annotation on the namespace}
  - name: a Ceph key
    class: {name: ceph-keys}
    namespace: *shop
    expect: {parameters: {encryptionKMSID: vault-shop}}
  - name: IOPS
    class: {name: iops}
    claim: {annotations: {example.com/iops: 5000}}
    expect: {parameters: {iops: 5000}}
  - name: folders
    class: {name: nfs-folders}
    namespace: *shop
    claim: {uid: "1234"}
    expect: {parameters: {subDir: web/shop/pvc-1234}}
  - name: sizes
    class: {name: sizes}
    claim: {size: 499Gi}
    expect: {size: 500Gi, parameters: {iops: 5000, throughput: 250}}
  - name: zones
    class: {name: zones}
    namespace: *shop
    claim: {name: data-db-1}
    topology: [&a {topology.kubernetes.io/zone: eu-west-1a}, &b {topology.kubernetes.io/zone: eu-west-1b}, &c {topology.kubernetes.io/zone: eu-west-1c}]
    expect: {preferredTopology: [*c, *b, *a]}
  - name: zones leave the scheduler's choice alone
    class: {name: zones}
    namespace: *shop
    node: {labels: *a}
    topology: [*a, *b, *c]
    expect: {preferredTopology: [*a, *b]}
  - name: a marked claim's volume is kept
    class: {name: protection}
    claim: {labels: {example.com/keep: "true"}}
    release:
    expect: {verdict: keep}
  - name: another waits
    class: {name: protection}
    release: {deferredFor: 2d}
    expect: {verdict: defer, reason: deletion waits for 3d}
  - name: and is then deleted
    class: {name: protection}
    release: {deferredFor: 3d}
    expect: {verdict: delete}
