# For Sutler's chart. The ceph-csi-rbd chart already grants all that Sutler needs without a policy.
serviceAccount: ceph-csi-rbd-provisioner # for a release named ceph-csi-rbd
rbac:
  provisioner: false
  attacher: false
  leases: false
  detach-guard: false
  topology: false
