# One container with both roles, under a UID that the image does not know, as on OpenShift.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../separate]
components: [../../../kustomize/combined]
patches:
  - target: {kind: Deployment}
    patch: |
      - op: add
        path: /spec/template/spec/securityContext
        value: {runAsNonRoot: true, runAsUser: 1000650000}
