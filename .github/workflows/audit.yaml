name: Audit

on:
  pull_request:
    paths: ["**/Cargo.toml", "**/Cargo.lock", .github/deny.toml]
  # Advisories appear without any change here, and one in Wasmtime may concern the sandbox.
  schedule:
    - cron: "17 5 * * *"
  workflow_call:

permissions:
  contents: read

jobs:
  dependencies:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: audit
          create-args: cargo-deny=0.19
      - run: cargo-deny check --config .github/deny.toml advisories licenses sources
        shell: bash -el {0}
