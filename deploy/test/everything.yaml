# Values that turn on all that the chart has.
serviceAccount: controller
rbac: {snapshots: true, capacity: true, attributes-classes: true, cross-namespace: true}
secretNamespaces: [storage]
policy:
  plugins: [{name: mine, module: mine.wasm}]
  modules: {mine.wasm: AGFzbQ0AAQA=}
podMonitor: {enabled: true, podLabels: {app: controller}}
alerts: {enabled: true}
dashboard: {enabled: true}
