# For the ceph-csi-cephfs chart, which runs no attacher: swaps the provisioner for Sutler. Put your own registry in.
provisioner:
  provisioner:
    image:
      repository: registry.example/sutler/csi-provisioner
      tag: v0.1.0
