# For the csi-driver-nfs chart, which runs no attacher: swaps the provisioner for Sutler. Put your own registry in.
# The chart has no value for the sidecar's arguments or environment, so deploy/kustomize/policy turns the policy on.
image:
  csiProvisioner:
    repository: registry.example/sutler/csi-provisioner
    tag: v0.1.0
