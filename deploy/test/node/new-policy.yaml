apiVersion: v1
kind: ConfigMap
metadata: {name: sutler-policy, namespace: storage}
data:
  policy.yaml: |
    plugins:
      - name: naming
        module: /plugins/naming.wasm
        settings:
          template: "new-{claim}"
