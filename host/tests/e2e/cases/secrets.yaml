# Secret references, their templates, and the secrets that reach the driver.
objects:
  - {apiVersion: v1, kind: Secret, metadata: {namespace: $rig, name: admin}, stringData: {user: root, key: "line\nbreak"}}
  - {apiVersion: v1, kind: Secret, metadata: {namespace: $rig, name: attach}, stringData: {token: attach}}
  - {apiVersion: v1, kind: Secret, metadata: {namespace: $rig, name: hollow}}
  - {apiVersion: v1, kind: Secret, metadata: {namespace: $rig, name: by-claim-key}, stringData: {token: claim}}
  - {apiVersion: v1, kind: Secret, metadata: {namespace: $rig, name: released-by-class}, stringData: {token: class}}
cases:
  provisioner: {parameters: {$csi/provisioner-secret-name: admin, $csi/provisioner-secret-namespace: $rig}}
  provisioner-hollow: {parameters: {$csi/provisioner-secret-name: hollow, $csi/provisioner-secret-namespace: $rig}}
  every-reference:
    parameters:
      $csi/provisioner-secret-name: admin
      $csi/provisioner-secret-namespace: $rig
      $csi/controller-publish-secret-name: attach
      $csi/controller-publish-secret-namespace: $rig
      $csi/node-stage-secret-name: stage
      $csi/node-stage-secret-namespace: one
      $csi/node-publish-secret-name: publish
      $csi/node-publish-secret-namespace: two
      $csi/controller-expand-secret-name: expand
      $csi/controller-expand-secret-namespace: three
      $csi/node-expand-secret-name: node-expand
      $csi/node-expand-secret-namespace: four
      $csi/controller-modify-secret-name: modify
      $csi/controller-modify-secret-namespace: five
  deprecated-spellings:
    parameters:
      csiProvisionerSecretName: admin
      csiProvisionerSecretNamespace: $rig
      csiControllerPublishSecretName: attach
      csiControllerPublishSecretNamespace: $rig
      csiNodeStageSecretName: stage
      csiNodeStageSecretNamespace: one
      csiNodePublishSecretName: publish
      csiNodePublishSecretNamespace: two
  mixed-spellings: {parameters: {csiNodeStageSecretName: stage, $csi/node-stage-secret-namespace: one}}
  fallback: {parameters: {$csi/secret-name: admin, $csi/secret-namespace: $rig}}
  fallback-overridden:
    parameters:
      $csi/secret-name: admin
      $csi/secret-namespace: $rig
      $csi/controller-publish-secret-name: attach
      $csi/controller-publish-secret-namespace: $rig

  by-claim: {parameters: {$csi/secret-name: "${pvc.name}-key", $csi/secret-namespace: "${pvc.namespace}"}}
  by-volume: {parameters: {$csi/node-stage-secret-name: "${pvc.namespace}.${pv.name}", $csi/node-stage-secret-namespace: "${pv.name}"}}
  by-annotation:
    parameters: {$csi/secret-name: "${pvc.annotations['example.com/key']}", $csi/secret-namespace: $rig}
    annotations: {example.com/key: attach}
  annotation-missing:
    parameters: {$csi/secret-name: "${pvc.annotations['example.com/key']}", $csi/secret-namespace: $rig}
    refused: example.com/key
  annotation-is-not-expanded-again:
    parameters: {$csi/node-stage-secret-name: "${pvc.annotations['key']}", $csi/node-stage-secret-namespace: $rig}
    annotations: {key: "${pvc.name}"}
    refused: pvc.name
  claim-name-in-namespace:
    parameters: {$csi/node-stage-secret-name: stage, $csi/node-stage-secret-namespace: "${pvc.name}"}
    refused: pvc.name
  unknown-token: {parameters: {$csi/secret-name: "${pvc.uid}", $csi/secret-namespace: $rig}, refused: pvc.uid}
  bare-token: {parameters: {$csi/secret-name: admin-$word, $csi/secret-namespace: $rig}, refused: word}
  illegal-name: {parameters: {$csi/node-stage-secret-name: Not_A_Name, $csi/node-stage-secret-namespace: $rig}, refused: Not_A_Name}
  illegal-namespace: {parameters: {$csi/node-stage-secret-name: stage, $csi/node-stage-secret-namespace: a.b}, refused: a.b}
  half-a-pair: {parameters: {$csi/node-publish-secret-name: publish}, refused: secret}
  empty-name: {parameters: {$csi/provisioner-secret-name: "", $csi/provisioner-secret-namespace: $rig}, refused: secret}
  both-spellings:
    parameters: {$csi/provisioner-secret-name: admin, csiProvisionerSecretName: admin, $csi/provisioner-secret-namespace: $rig}
    refused: csiProvisionerSecretName
  provisioner-missing: {parameters: {$csi/provisioner-secret-name: absent, $csi/provisioner-secret-namespace: $rig}, refused: absent}
  publish-missing:
    parameters: {$csi/controller-publish-secret-name: absent, $csi/controller-publish-secret-namespace: $rig}
    unattached: absent

  released-by-class:
    parameters: {$csi/provisioner-secret-name: "${pvc.name}", $csi/provisioner-secret-namespace: "${pvc.namespace}"}
    volume: {metadata: {annotations: {pv.kubernetes.io/provisioned-by: $driver}}}
    released: true
  released-annotations-beat-the-class:
    parameters: {$csi/provisioner-secret-name: admin, $csi/provisioner-secret-namespace: $rig}
    volume:
      metadata:
        annotations:
          pv.kubernetes.io/provisioned-by: $driver
          volume.kubernetes.io/provisioner-deletion-secret-name: ""
          volume.kubernetes.io/provisioner-deletion-secret-namespace: ""
    released: true
  released-secret-gone:
    volume:
      metadata:
        annotations:
          pv.kubernetes.io/provisioned-by: $driver
          volume.kubernetes.io/provisioner-deletion-secret-name: absent
          volume.kubernetes.io/provisioner-deletion-secret-namespace: $rig
    released: true
  released-static-without-class: {volume: {spec: {storageClassName: $rig-no-such-class}}, released: true}
