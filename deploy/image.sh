#!/usr/bin/env bash
# Lays out Sutler's images. The Containerfile and `make image` both use it, so they hold the same files.
#
#   image.sh program ROOT BINARY NAME             copy a program to ROOT/NAME, with its shared libraries
#   image.sh rootfs ROOT BINARY PLUGINS           lay out the files of both images
#   image.sh archive ROOT IMAGE ENTRYPOINT FILE   pack ROOT as an OCI archive, with umoci
#   image.sh build FOLDER BINARY PLUGINS REPOSITORY TAG   write FOLDER/csi-{provisioner,attacher}.tar
set -euo pipefail
umask 022

readonly LIMIT_BYTES=25000000
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# UMOCI may name another command to run it by.
read -ra umoci <<<"${UMOCI:-umoci}"

fail() {
  echo "image.sh: $*" >&2
  exit 1
}

program() {
  local root=$1 binary=$2 name=$3 libraries library
  [[ -f $binary ]] || fail "$binary is not a file; run 'make build' first"
  install -D -m 755 "$binary" "$root/$name"
  # ldd fails on a static program, which needs nothing more.
  libraries=$(ldd "$root/$name" 2>/dev/null) || return 0
  [[ $libraries != *"not found"* ]] || fail "$binary lacks a library: $libraries"
  grep -o '/[^ ]*' <<<"$libraries" | while read -r library; do
    install -D -m 755 "$library" "$root$library"
  done
}

rootfs() {
  local root=$1 binary=$2 plugins=$3
  compgen -G "$plugins/*.wasm" >/dev/null || fail "$plugins holds no plugins; run 'make build' first"
  program "$root" "$binary" sutler
  # The name that it is called by picks the role. These are also the stock images' paths.
  ln -s sutler "$root/csi-provisioner"
  ln -s sutler "$root/csi-attacher"
  install -D -m 644 -t "$root/plugins" "$plugins"/*.wasm
  install -D -m 644 -t "$root/licenses" "$checkout/LICENSE"
}

archive() {
  local root=$1 image=$2 entrypoint=$3 file=$4 layout=$scratch/layout
  local target=$layout:$image
  rm -rf "$layout"
  "${umoci[@]}" init --layout "$layout"
  "${umoci[@]}" new --image "$target"
  # Not `umoci insert`: in 0.4.7 it writes a layer that GNU tar finds cut short.
  tar --create --file "$scratch/layer.tar" --owner 0 --group 0 --numeric-owner --sort name --directory "$root" .
  "${umoci[@]}" raw add-layer --image "$target" "$scratch/layer.tar"
  "${umoci[@]}" config --image "$target" --config.entrypoint "$entrypoint" --config.env PATH=/
  "${umoci[@]}" gc --layout "$layout"
  tar --create --file "$file" --owner 0 --group 0 --directory "$layout" oci-layout index.json blobs
}

build() {
  local folder=$1 binary=$2 plugins=$3 repository=$4 tag=$5 name bytes
  rootfs "$scratch/root" "$binary" "$plugins"
  mkdir -p "$folder"
  for name in csi-provisioner csi-attacher; do
    archive "$scratch/root" "$repository/$name:$tag" "/$name" "$folder/$name.tar"
    bytes=$(stat --format %s "$folder/$name.tar")
    echo "$folder/$name.tar: $repository/$name:$tag, $bytes bytes compressed"
    ((bytes < LIMIT_BYTES)) || fail "the image is over its limit of $LIMIT_BYTES bytes; is $binary a release build?"
  done
}

case "${1-}/$#" in
  program/4 | rootfs/4 | archive/5 | build/6) "$@" ;;
  *) fail "usage:$(sed -n 's/^#   /\n  /p' "$0")" ;;
esac
