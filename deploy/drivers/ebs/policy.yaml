# For the aws-ebs-csi-driver chart, once every replica runs Sutler: turns the policy on.
# Helm replaces lists, so repeat here any additionalArgs that you already set.
sidecars:
  provisioner:
    additionalArgs: [--policy-configmap=sutler-policy]
