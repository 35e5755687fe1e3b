# Two containers of one pod, as root without capabilities.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../stock]
components: [../../../kustomize/swap, ../../../kustomize/policy]
