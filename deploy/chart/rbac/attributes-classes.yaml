# Claims that name a VolumeAttributesClass.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sutler-attributes-classes
rules:
  - apiGroups: [storage.k8s.io]
    resources: [volumeattributesclasses]
    verbs: [get]
