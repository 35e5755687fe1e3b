# Turns the policy on. Add it only once every replica runs Sutler, because stock bypasses the policy.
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
                  - name: SUTLER_POLICY_CONFIGMAP
                    value: sutler-policy
