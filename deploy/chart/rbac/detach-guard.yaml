# The attacher reads Nodes to learn whether a volume is still mounted on a healthy one.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sutler-detach-guard
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
