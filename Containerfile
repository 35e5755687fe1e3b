# Two images that differ only in their entry point:
#   podman build --target csi-provisioner --tag REPOSITORY/csi-provisioner .
#   podman build --target csi-attacher --tag REPOSITORY/csi-attacher .
# Like the stock images they set no user, because many drivers' sockets are root's alone.

FROM docker.io/library/rust:1.95-bookworm AS build
RUN rustup target add wasm32-unknown-unknown
WORKDIR /src
COPY . .
RUN make build && deploy/image.sh rootfs /rootfs target/release/sutler target/plugins

FROM scratch AS files
COPY --from=build /rootfs /
ENV PATH=/

FROM files AS csi-attacher
ENTRYPOINT ["/csi-attacher"]

FROM files AS csi-provisioner
ENTRYPOINT ["/csi-provisioner"]
