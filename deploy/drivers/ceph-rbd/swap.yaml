# For the ceph-csi-rbd chart: swaps both sidecars for Sutler. Put your own registry in.
provisioner:
  provisioner:
    image:
      repository: registry.example/sutler/csi-provisioner
      tag: v0.1.0
  attacher:
    image:
      repository: registry.example/sutler/csi-attacher
      tag: v0.1.0
