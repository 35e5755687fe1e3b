# yaml-language-server: $schema=policy.schema.json
plugins:
  - name: "PLUGIN_NAME"
    module: PLUGIN_NAME.wasm
    settings:
      label: team
