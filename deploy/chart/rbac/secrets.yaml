# Classes and volumes that name a provisioner or controller-publish secret. Bind it with a RoleBinding in
# each namespace that holds such secrets; a ClusterRoleBinding would open every secret in the cluster.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sutler-secrets
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
