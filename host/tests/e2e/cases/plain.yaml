# Default flags, and a driver that only creates and attaches.
objects:
  - apiVersion: storage.k8s.io/v1
    kind: VolumeAttributesClass
    metadata: {name: $rig-gold}
    driverName: $driver
    parameters: {iops: "9000"}
  - {apiVersion: v1, kind: Namespace, metadata: {name: $rig-far}}
cases:
  bare: {}
  parameters: {parameters: {tier: fast, example.com/note: "a \"quoted\" ünïcode $word", empty: ""}}
  mount-options: {class: {mountOptions: [noatime, "vers=4.1", noatime]}}
  retained: {class: {reclaimPolicy: Retain}}
  beta-class-annotation:
    spec: {storageClassName: null}
    annotations: {volume.beta.kubernetes.io/storage-class: $rig-beta-class-annotation}
  chosen-node-without-topology: {class: {volumeBindingMode: WaitForFirstConsumer}, node: a}
  allowed-topologies-without-topology:
    class: {allowedTopologies: [{matchLabelExpressions: [{key: $driver/zone, values: [east]}]}]}

  fstype: {parameters: {$csi/fstype: xfs}}
  fstype-deprecated: {parameters: {fsType: xfs}}
  fstype-twice: {parameters: {$csi/fstype: xfs, FSTYPE: ext4}, refused: fstype}
  reserved-unknown: {parameters: {$csi/colour: blue}, refused: $csi/colour}
  reserved-metadata-forged: {parameters: {$csi/pvc/name: other}, refused: $csi/pvc/name}

  block: {spec: {volumeMode: Block}}
  block-with-fstype-and-options: {spec: {volumeMode: Block}, parameters: {$csi/fstype: xfs}, class: {mountOptions: [ro]}}
  read-only-many: {spec: {accessModes: [ReadOnlyMany]}}
  read-write-many: {spec: {accessModes: [ReadWriteMany]}}
  read-write-once-pod: {spec: {accessModes: [ReadWriteOncePod]}}
  three-modes: {spec: {accessModes: [ReadWriteMany, ReadWriteOnce, ReadOnlyMany]}}
  modes-that-do-not-fold: {spec: {accessModes: [ReadOnlyMany, ReadWriteOnce]}, unattached: ReadOnlyMany}

  size-one-byte: {spec: {resources: {requests: {storage: "1"}}}}
  size-bytes: {spec: {resources: {requests: {storage: "1073741825"}}}}
  size-decimal: {spec: {resources: {requests: {storage: 5G}}}}
  size-kilo: {spec: {resources: {requests: {storage: 1k}}}}
  size-two-kilo: {spec: {resources: {requests: {storage: 2k}}}}
  size-fraction: {spec: {resources: {requests: {storage: 1.5Gi}}}}
  size-inexact-fraction: {spec: {resources: {requests: {storage: 0.1Gi}}}}
  size-milli: {spec: {resources: {requests: {storage: 1500m}}}}
  size-exponent: {spec: {resources: {requests: {storage: "12e6"}}}}
  size-pebibytes: {spec: {resources: {requests: {storage: 1024Ti}}}}
  size-exbibytes: {spec: {resources: {requests: {storage: 7Ei}}}}
  size-with-limit: {spec: {resources: {limits: {storage: 2Gi}}}}

  answer-without-size: {parameters: {fault: no-size}}
  answer-larger: {parameters: {fault: larger}}
  answer-with-unannounced-topology: {parameters: {fault: regional}}
  driver-invalid: {parameters: {fault: invalid}, refused: "code = InvalidArgument desc = scripted failure"}
  driver-internal: {parameters: {fault: internal}, refused: "code = Internal"}
  driver-exhausted-without-topology: {parameters: {fault: exhausted}, node: a, refused: "code = ResourceExhausted"}

  selector: {spec: {selector: {matchLabels: {disk: ssd}}}, refused: selector}
  restore-without-capability: {snapshot: {}, refused: CREATE_DELETE_SNAPSHOT}
  clone-without-capability: {original: {}, refused: CLONE_VOLUME}
  attributes-without-capability: {spec: {volumeAttributesClassName: $rig-gold}, refused: MODIFY_VOLUME}
  other-namespace-without-gate:
    snapshot: {snapshot: {metadata: {namespace: $rig-far}}}
    refused: CrossNamespaceVolumeDataSource

  waiting-for-consumer: {class: {volumeBindingMode: WaitForFirstConsumer}, ignored: true}
  class-of-another-driver: {class: {provisioner: other.example.com}, ignored: true}
  class-missing: {spec: {storageClassName: $rig-no-such-class}, ignored: true, differs: {events: [Warning ProvisioningFailed]}}
  names-its-volume: {spec: {volumeName: $rig-no-such-volume}, ignored: true}
