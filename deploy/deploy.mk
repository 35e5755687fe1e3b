# The Makefile's targets for the images and manifests.

IMAGES := target/images
# Where the images will be pushed. The manifests name the default, which is reserved for examples.
REPOSITORY ?= registry.example/sutler
TAG ?= $(shell sed -n 's/^appVersion: //p' deploy/chart/Chart.yaml)
# A ready binary to pack, in place of a release build.
BINARY ?=

.PHONY: image test-node lint-deploy

## Leaves target/images/csi-provisioner.tar and csi-attacher.tar, as OCI archives. It needs no registry or daemon.
image: debug $(if $(BINARY),,build)
	$(KIT) plugins
	UMOCI="$(KIT) tool umoci" deploy/image.sh build $(IMAGES) $(or $(BINARY),target/release/sutler) target/plugins $(REPOSITORY) $(TAG)

## Runs the images and manifests on a real kubelet and containerd, in private namespaces. It needs root, or sudo.
test-node: image
	target/debug/test-node $(IMAGES)

lint: lint-deploy

lint-deploy: debug
	deploy/test/check.sh $(KIT) tool
