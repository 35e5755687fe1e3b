# Attachments of static PVs.
objects:
  - {apiVersion: v1, kind: Secret, metadata: {namespace: $rig, name: attach}, stringData: {token: attach}}
  - {apiVersion: storage.k8s.io/v1, kind: CSINode, metadata: {name: $rig-other}, spec: {drivers: [{name: other.example.com, nodeID: x}]}}
  - {apiVersion: storage.k8s.io/v1, kind: CSINode, metadata: {name: $rig-nodeless}, spec: {drivers: [{name: $driver, nodeID: "zones/east/7"}]}}
cases:
  bare: {volume: {}}
  attributes: {volume: {spec: {csi: {volumeAttributes: {lun: "7", $csi/pv/name: kept}}}}}
  mounted: {volume: {spec: {csi: {fsType: xfs}, mountOptions: [noatime, discard]}}}
  block: {volume: {spec: {volumeMode: Block, mountOptions: [noatime], csi: {fsType: xfs}}}}
  read-only-without-capability: {volume: {spec: {csi: {readOnly: true}}}}
  many-writers-win: {volume: {spec: {accessModes: [ReadWriteOnce, ReadOnlyMany, ReadWriteMany]}}}
  secret: {volume: {spec: {csi: {controllerPublishSecretRef: {namespace: $rig, name: attach}}}}}
  pv-of-another-driver: {volume: {spec: {csi: {driver: other.example.com}}}}
  node-object-missing: {volume: {}, attachment: {spec: {nodeName: $rig-nodeless}}}
  csinode-missing: {volume: {}, attachment: {spec: {nodeName: $rig-nowhere}}, unattached: $rig-nowhere}
  csinode-without-the-driver: {volume: {}, attachment: {spec: {nodeName: $rig-other}}, unattached: $rig-other}
  pv-missing: {volume: {}, attachment: {spec: {source: {persistentVolumeName: $rig-absent}}}, unattached: $rig-absent}
  pv-not-csi:
    volume: {spec: {csi: null, nfs: {server: nfs.example, path: /}}}
    unattached: CSI
    differs: {attachment: {pvFinalizers: [kubernetes.io/pv-protection]}}
  driver-exhausted: {volume: {spec: {csi: {volumeAttributes: {fault: exhausted}}}}, unattached: scripted failure}
  driver-internal: {volume: {spec: {csi: {volumeAttributes: {fault: internal}}}}, unattached: scripted failure}
  inline:
    volume: {}
    attachment:
      spec:
        source:
          persistentVolumeName: null
          inlineVolumeSpec:
            accessModes: [ReadOnlyMany]
            mountOptions: [ro]
            csi: {driver: $driver, volumeHandle: $handle, fsType: xfs}
