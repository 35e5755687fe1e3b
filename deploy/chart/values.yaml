# Install one release for each driver, in the namespace of the driver's controller.
# The chart runs nothing: the sidecars live in the driver's own pods.

# The existing service account of the driver's controller pods. Required.
serviceAccount: ""

# Each key is a file in rbac/, which says what it is for. Turn off what the driver's own manifests grant already.
rbac:
  provisioner: true
  attacher: true
  leases: true
  detach-guard: true
  topology: true
  policy: true
  snapshots: false
  capacity: false
  attributes-classes: false
  cross-namespace: false

# The namespaces whose secrets the sidecar may get, for classes that name a provisioner or controller-publish secret.
secretNamespaces: []

policy:
  # The sidecar reads it once it runs with --policy-configmap or SUTLER_POLICY_CONFIGMAP.
  name: sutler-policy
  # Set this to false when something else writes the ConfigMap, such as `sutler pack | kubectl apply`.
  create: true
  # The `plugins` list of policy.yaml. The bundled plugins are in the image:
  #   - name: naming
  #     module: /plugins/naming.wasm
  #     settings:
  #       template: "{namespace}-{claim}"
  plugins: []
  # Your own modules by file name, in base64.
  modules: {}

# A PodMonitor of the Prometheus Operator, for drivers whose chart has no monitor for the sidecars.
podMonitor:
  enabled: false
  labels: {}
  # The labels of the driver's controller pods.
  podLabels: {}
  # The names of the container ports that the sidecars' --http-endpoint listens on.
  ports: [http-endpoint]

# A PrometheusRule with monitoring/alerts.yaml.
alerts:
  enabled: false
  labels: {}
  # Label matchers that pick this driver's sidecars, such as job=~"ebs-.*". The default is the release's namespace.
  selector: ""

# A ConfigMap with monitoring/dashboard.json, for Grafana's dashboard loader. One serves the whole cluster.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
