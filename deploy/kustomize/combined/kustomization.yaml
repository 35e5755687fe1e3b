# Runs both roles in the provisioner's container and removes the attacher's. The attacher's arguments go with
# it: carry them over as SUTLER_ATTACHER_DEADLINE, SUTLER_ATTACHER_WORKERS and SUTLER_ATTACHER_FSTYPE.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target:
      kind: Deployment|StatefulSet
      name: .*csi.*-(controller|provisioner)
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: chosen-by-the-target
      spec:
        template:
          spec:
            containers:
              - name: csi-provisioner
                env:
                  - name: SUTLER_ROLES
                    value: provisioner,attacher
              - name: csi-attacher
                $patch: delete
