# What the driver's own manifests would bring, and a tenant's namespace.
apiVersion: v1
kind: Namespace
metadata: {name: storage}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: controller, namespace: storage}
---
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata: {name: kit.sutler.io}
spec: {attachRequired: true}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: immediate}
provisioner: kit.sutler.io
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: scheduled}
provisioner: kit.sutler.io
volumeBindingMode: WaitForFirstConsumer
---
apiVersion: v1
kind: Namespace
metadata: {name: shop}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: default, namespace: shop}
