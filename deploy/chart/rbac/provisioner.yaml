# The provisioner role. It also needs leases.yaml, for its journal, even with leader election off.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sutler-provisioner
rules:
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get, list, watch, create, patch, delete]
  # An update sends a claim back to the scheduler, or protects the source of a clone.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [list, watch, update]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [list, watch]
  # A volume is not deleted while it is attached.
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
