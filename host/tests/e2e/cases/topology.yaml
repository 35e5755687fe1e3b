# Topology. Beside these, node `a` is in the east.
objects:
  - {apiVersion: v1, kind: Node, metadata: {name: $rig-b, labels: {$driver/zone: west, $driver/rack: "2"}}}
  - {apiVersion: storage.k8s.io/v1, kind: CSINode, metadata: {name: $rig-b}, spec: &zoned {drivers: [{name: $driver, nodeID: id, topologyKeys: [$driver/zone]}]}}
  - {apiVersion: v1, kind: Node, metadata: {name: $rig-twin, labels: {$driver/zone: west}}}
  - {apiVersion: storage.k8s.io/v1, kind: CSINode, metadata: {name: $rig-twin}, spec: *zoned}
  - {apiVersion: v1, kind: Node, metadata: {name: $rig-c, labels: {$driver/zone: north}}}
  - {apiVersion: storage.k8s.io/v1, kind: CSINode, metadata: {name: $rig-c}, spec: *zoned}
  - {apiVersion: v1, kind: Node, metadata: {name: $rig-driverless, labels: {$driver/zone: south}}}
  - {apiVersion: v1, kind: Node, metadata: {name: $rig-unlabelled}}
  - {apiVersion: storage.k8s.io/v1, kind: CSINode, metadata: {name: $rig-unlabelled}, spec: *zoned}
  - {apiVersion: storage.k8s.io/v1, kind: CSINode, metadata: {name: $rig-vanished}, spec: *zoned}
  - {apiVersion: v1, kind: Node, metadata: {name: $rig-keyless}}
  - {apiVersion: storage.k8s.io/v1, kind: CSINode, metadata: {name: $rig-keyless}, spec: {drivers: [{name: $driver, nodeID: id}]}}
cases:
  immediate: {}
  data-web-0: {}
  data-web-1: {}
  logs-web-1: {}
  data-web-4294967295: {}
  data-web-4294967296: {}
  allowed:
    class: &allowed
      allowedTopologies: [{matchLabelExpressions: [{key: $driver/zone, values: [west, north, east]}]}]
  allowed-product:
    class:
      allowedTopologies:
        - matchLabelExpressions: [{key: $driver/zone, values: [west, east]}, {key: $driver/rack, values: ["2", "10"]}]
        - matchLabelExpressions: [{key: $driver/zone, values: [north, west]}]
        - matchLabelExpressions: [{key: $driver/zone, values: [north]}]
  chosen: {class: &late {volumeBindingMode: WaitForFirstConsumer}, node: c}
  chosen-though-immediate: {node: b}
  chosen-and-allowed: {class: *allowed, node: b}
  chosen-but-not-allowed:
    class: {allowedTopologies: [{matchLabelExpressions: [{key: $driver/zone, values: [east]}]}]}
    node: b
    refused: allowed
  chosen-without-csinode: {class: *late, node: driverless, refused: CSINode}
  chosen-without-node: {class: *late, node: vanished, refused: $rig-vanished}
  chosen-without-label: {class: *late, node: unlabelled, refused: $driver/zone}
  chosen-without-keys: {class: *late, node: keyless, refused: keys}
  chosen-and-exhausted: {class: *late, node: b, parameters: {fault: exhausted}, refused: ResourceExhausted}
  answer-anywhere: {class: *late, node: a, parameters: {fault: anywhere}}
  answer-regional: {class: *late, node: a, parameters: {fault: regional}}
