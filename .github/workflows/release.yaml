name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  TAG: ${{ github.ref_name }}

jobs:
  test:
    uses: ./.github/workflows/test.yaml

  audit:
    uses: ./.github/workflows/audit.yaml

  build:
    needs: [test, audit]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    permissions:
      contents: read
      packages: write
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Check that the tag is the version in the manifests
        run: grep -x "appVersion. $TAG" deploy/chart/Chart.yaml
      - name: Build both images and start each
        run: |
          for name in csi-provisioner csi-attacher; do
            docker build --file Containerfile --target "$name" --tag "$name" \
              --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
            docker run --rm --read-only --cap-drop ALL --user 12345 "$name" --version
          done
      - name: Take the binary and the plugins from the image
        run: |
          docker export "$(docker create csi-provisioner)" --output files.tar
          mkdir files
          tar --extract --file files.tar --directory files sutler plugins licenses
          tar --create --gzip --file "sutler-$TAG-linux-$ARCH.tar.gz" --directory files sutler plugins licenses
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - name: Push
        run: |
          for name in csi-provisioner csi-attacher; do
            image="ghcr.io/${GITHUB_REPOSITORY,,}/$name:$TAG-$ARCH"
            docker tag "$name" "$image"
            docker push "$image"
          done
      - uses: actions/upload-artifact@v4
        with:
          name: binary-${{ matrix.arch }}
          path: sutler-*.tar.gz

  publish:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
      packages: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          pattern: binary-*
          path: dist
          merge-multiple: true
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - name: Join the architectures under one tag
        run: |
          for name in csi-provisioner csi-attacher; do
            image="ghcr.io/${GITHUB_REPOSITORY,,}/$name:$TAG"
            docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
          done
      - name: Publish the binaries and the chart
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          helm package deploy/chart --destination dist
          (cd dist && sha256sum -- *gz >SHA256SUMS)
          awk -v version="${TAG#v}" '/^## / { wanted = $2 == version; next } wanted' CHANGELOG.md >notes.md
          gh release create "$TAG" --verify-tag --notes-file notes.md dist/*
