# The flags and capabilities that change a request; `mod.rs` lists them.
cases:
  bare: {}
  fstype: {parameters: {$csi/fstype: xfs}}
  block: {spec: {volumeMode: Block}}
  read-only-many: {spec: {accessModes: [ReadOnlyMany]}}
  read-only-among-others: {spec: {accessModes: [ReadOnlyMany, ReadWriteMany]}}
  read-write-once-pod: {spec: {accessModes: [ReadWriteOncePod]}}
  short-name-in-template: {parameters: {$csi/node-stage-secret-name: "${pv.name}", $csi/node-stage-secret-namespace: one}}
  chosen-node-with-the-gate-off: {class: {volumeBindingMode: WaitForFirstConsumer}, node: a, parameters: {fault: regional}}
  static-gets-the-attachers-fstype: {volume: {}}
  static-read-only: {volume: {spec: {csi: {readOnly: true}}}}
  error-without-its-code: {volume: {spec: {csi: {volumeAttributes: {fault: exhausted}}}}, unattached: scripted failure}
