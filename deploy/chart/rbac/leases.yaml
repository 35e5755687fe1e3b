# Leader election and the provisioner's journal, in the sidecar's own namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sutler-leases
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
