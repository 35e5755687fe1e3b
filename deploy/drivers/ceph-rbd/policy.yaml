# For the ceph-csi-rbd chart, once every replica runs Sutler: turns the policy on. The chart adds the dashes.
# Helm replaces lists, so repeat here any extraArgs that you already set.
provisioner:
  provisioner:
    extraArgs: [policy-configmap=sutler-policy]
