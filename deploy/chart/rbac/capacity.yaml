# --enable-capacity, in the sidecar's own namespace. It also needs topology.yaml, except with --node-deployment.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sutler-capacity
rules:
  - apiGroups: [storage.k8s.io]
    resources: [csistoragecapacities]
    verbs: [list, watch, create, update, delete]
  # The owner of the capacity objects is found by walking up from the pod.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get]
  - apiGroups: [apps]
    resources: [replicasets]
    verbs: [get]
