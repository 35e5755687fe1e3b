apiVersion: v2
name: sutler
description: The policy ConfigMap, RBAC, alerts and dashboard for Sutler sidecars in a CSI driver's controller
type: application
version: 0.1.0
appVersion: v0.1.0
