# For Sutler's chart. The ceph-csi-cephfs chart already grants all that Sutler needs without a policy.
serviceAccount: ceph-csi-cephfs-provisioner # for a release named ceph-csi-cephfs
rbac:
  provisioner: false
  attacher: false
  leases: false
  detach-guard: false
  topology: false
