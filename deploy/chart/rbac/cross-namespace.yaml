# Data sources in another namespace (--feature-gates=CrossNamespaceVolumeDataSource=true).
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sutler-cross-namespace
rules:
  - apiGroups: [gateway.networking.k8s.io]
    resources: [referencegrants]
    verbs: [list]
