# For Sutler's chart. The csi-driver-nfs chart already grants all that Sutler needs without a policy.
serviceAccount: csi-nfs-controller-sa
rbac:
  provisioner: false
  attacher: false
  leases: false
  detach-guard: false
  topology: false
