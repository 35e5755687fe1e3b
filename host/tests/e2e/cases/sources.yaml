# Snapshots, clones, populators and attributes classes.
objects:
  - {apiVersion: v1, kind: Namespace, metadata: {name: $rig-far}}
  - apiVersion: gateway.networking.k8s.io/v1beta1
    kind: ReferenceGrant
    metadata: {namespace: $rig-far, name: grant}
    spec:
      from: [{group: "", kind: PersistentVolumeClaim, namespace: $rig}]
      to:
        - {group: snapshot.storage.k8s.io, kind: VolumeSnapshot, name: restore-granted}
        - {group: "", kind: PersistentVolumeClaim}
  - {apiVersion: v1, kind: Namespace, metadata: {name: $rig-closed}}
  - apiVersion: gateway.networking.k8s.io/v1beta1
    kind: ReferenceGrant
    metadata: {namespace: $rig-closed, name: grant}
    spec:
      from: [{group: "", kind: PersistentVolumeClaim, namespace: someone-else}]
      to: [{group: "", kind: PersistentVolumeClaim}]
  - {apiVersion: storage.k8s.io/v1, kind: VolumeAttributesClass, metadata: {name: $rig-gold}, driverName: $driver, parameters: {iops: "9000"}}
  - {apiVersion: storage.k8s.io/v1, kind: VolumeAttributesClass, metadata: {name: $rig-foreign}, driverName: other.example.com, parameters: {iops: "1"}}
cases:
  restore: {snapshot: {}}
  restore-larger: {snapshot: {}, spec: {resources: {requests: {storage: 2Gi}}}}
  restore-smaller: {snapshot: {}, spec: {resources: {requests: {storage: 1023Mi}}}, refused: 1023Mi}
  restore-of-unknown-size: {snapshot: {snapshot: {status: {restoreSize: null}}}, spec: {resources: {requests: {storage: 1Mi}}}}
  restore-not-ready: {snapshot: {snapshot: {status: {readyToUse: false}}}, refused: not ready}
  restore-unbound: {snapshot: {snapshot: {status: null}}, refused: not bound}
  restore-missing: {spec: {dataSource: {apiGroup: snapshot.storage.k8s.io, kind: VolumeSnapshot, name: absent}}, refused: absent}
  restore-content-of-another: {snapshot: {content: {spec: {volumeSnapshotRef: {uid: another}}}}, refused: another snapshot}
  restore-of-another-driver: {snapshot: {content: {spec: {driver: other.example.com}}}, refused: other.example.com}
  restore-without-handle: {snapshot: {content: {status: {snapshotHandle: null}}}, refused: handle}
  restore-as-block: {snapshot: {}, spec: {volumeMode: Block}, refused: allow-volume-mode-change}
  restore-as-block-allowed:
    snapshot: {content: {metadata: {annotations: {snapshot.storage.kubernetes.io/allow-volume-mode-change: "True"}}}}
    spec: {volumeMode: Block}
  restore-as-block-forbidden:
    snapshot: {content: {metadata: {annotations: {snapshot.storage.kubernetes.io/allow-volume-mode-change: "false"}}}}
    spec: {volumeMode: Block}
    refused: allow-volume-mode-change
  restore-of-unknown-mode: {snapshot: {content: {spec: {sourceVolumeMode: null}}}, spec: {volumeMode: Block}}
  restore-granted: {snapshot: {snapshot: {metadata: {namespace: $rig-far}}}}
  restore-not-granted: {snapshot: {snapshot: {metadata: {namespace: $rig-far}}}, refused: ReferenceGrant}
  restore-in-the-wrong-group: {spec: {dataSourceRef: {apiGroup: example.com, kind: VolumeSnapshot, name: x}}, refused: example.com}

  clone: {original: {}}
  clone-larger: {original: {}, spec: {resources: {requests: {storage: 2Gi}}}}
  clone-smaller: {original: {}, spec: {resources: {requests: {storage: 1G}}}, refused: 1Gi}
  clone-smaller-than-the-pv: {original: {volume: {spec: {capacity: {storage: 8Gi}}}}}
  clone-block: {original: {volume: {spec: {volumeMode: Block}}, claim: {spec: {volumeMode: Block}}}, spec: {volumeMode: Block}}
  clone-as-block: {original: {}, spec: {volumeMode: Block}, refused: volume mode}
  clone-of-another-driver: {original: {volume: {spec: {csi: {driver: other.example.com}}}}, refused: another driver}
  clone-of-a-static-volume:
    original: {volume: {spec: {storageClassName: ""}}, claim: {spec: {storageClassName: ""}}}
  clone-missing: {spec: {dataSource: {kind: PersistentVolumeClaim, name: absent}}, refused: absent}
  clone-unbound: {spec: {dataSource: {kind: PersistentVolumeClaim, name: clone-missing}}, refused: not bound}
  clone-granted: {original: {claim: {metadata: {namespace: $rig-far}}}}
  clone-granted-to-another: {original: {claim: {metadata: {namespace: $rig-closed}}}, refused: ReferenceGrant}

  populator: {spec: {dataSourceRef: {apiGroup: example.com, kind: Backup, name: nightly}}, ignored: true}

  attributes: {spec: {volumeAttributesClassName: $rig-gold}}
  attributes-missing: {spec: {volumeAttributesClassName: $rig-absent}, refused: $rig-absent}
  attributes-of-another-driver: {spec: {volumeAttributesClassName: $rig-foreign}, refused: other.example.com}
