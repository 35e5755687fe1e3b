serviceAccount: controller
policy:
  plugins:
    - name: naming
      module: /plugins/naming.wasm
      settings:
        template: "{namespace}-{claim}"
