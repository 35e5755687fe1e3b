name: Test

on:
  pull_request:
  push:
    branches: [main]
  workflow_call:

permissions:
  contents: read

jobs:
  make:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        target: [test, test-node]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Install the Wasm target
        run: rustup target add wasm32-unknown-unknown
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - uses: Swatinem/rust-cache@v2
        with:
          key: ${{ matrix.target }}
      - run: make ${{ matrix.target }}
