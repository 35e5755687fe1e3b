# For Sutler's chart. The aws-ebs-csi-driver chart already grants all that Sutler needs without a policy.
serviceAccount: ebs-csi-controller-sa
rbac:
  provisioner: false
  attacher: false
  leases: false
  detach-guard: false
  topology: false
