# The provisioner of a driver with accessibility constraints, and capacity tracking.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sutler-topology
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [csinodes]
    verbs: [list, watch]
