# The attacher role. It also needs detach-guard.yaml, unless it runs with --detach-guard=false.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sutler-attacher
rules:
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments]
    verbs: [list, watch, patch]
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [list, watch, patch]
  - apiGroups: [storage.k8s.io]
    resources: [csinodes]
    verbs: [list, watch]
  # Optional: without it a held detach shows only in the attachment's status and in metrics.
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
