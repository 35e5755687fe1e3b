# The provisioner with a policy: plugins read a claim's Namespace, and the sidecar watches one ConfigMap.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sutler-policy
rules:
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sutler-policy
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [sutler-policy]
    verbs: [get, list, watch]
