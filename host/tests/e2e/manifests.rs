//! The sidecar arguments that real drivers publish, run as they are, but for where the socket, Lease and port are.

use std::os::unix::fs::symlink;

use crate::harness::*;

/// A driver, its provisioner's arguments and its attacher's. Kubernetes has expanded each `$(VARIABLE)`.
const MANIFESTS: &[(&str, &str, &str)] = &[
    (
        "ebs",
        "--timeout=60s --csi-address=/var/lib/csi/sockets/pluginproxy/csi.sock --v=2 --feature-gates=Topology=true \
         --extra-create-metadata --leader-election=true --default-fstype=ext4 --kube-api-qps=20 --kube-api-burst=100 \
         --worker-threads=100 --retry-interval-max=30m",
        "--timeout=6m --csi-address=/var/lib/csi/sockets/pluginproxy/csi.sock --v=2 --leader-election=true \
         --kube-api-qps=20 --kube-api-burst=100 --worker-threads=100 --retry-interval-max=5m \
         --feature-gates=MutableCSINodeAllocatableCount=true",
    ),
    (
        "gce-pd",
        "--v=5 --csi-address=/csi/csi.sock --feature-gates=Topology=true --http-endpoint=:22011 \
         --leader-election-namespace=gce-pd-csi-driver --timeout=250s --extra-create-metadata --leader-election \
         --default-fstype=ext4 --controller-publish-readonly=true",
        "--v=5 --csi-address=/csi/csi.sock --http-endpoint=:22012 --leader-election \
         --leader-election-namespace=gce-pd-csi-driver --timeout=250s",
    ),
    (
        "azure-disk",
        "--feature-gates=Topology=true,VolumeAttributesClass=true --csi-address=/csi/csi.sock --v=2 --timeout=30s \
         --leader-election --leader-election-namespace=kube-system --worker-threads=100 --extra-create-metadata=true \
         --strict-topology=true --kube-api-qps=50 --kube-api-burst=100 --retry-interval-max=30m",
        "-v=2 -csi-address=/csi/csi.sock -timeout=1200s -leader-election --leader-election-namespace=kube-system \
         -worker-threads=1000 -kube-api-qps=200 -kube-api-burst=400",
    ),
    (
        "ceph-rbd",
        "--csi-address=unix:///csi/csi-provisioner.sock --v=1 --timeout=150s --retry-interval-start=500ms \
         --leader-election=true --feature-gates=HonorPVReclaimPolicy=true --prevent-volume-mode-conversion=true \
         --default-fstype=ext4 --extra-create-metadata=true --immediate-topology=false --http-endpoint=127.0.0.1:8090",
        "--v=1 --csi-address=/csi/csi-provisioner.sock --leader-election=true --retry-interval-start=500ms \
         --default-fstype=ext4 --http-endpoint=127.0.0.1:8093",
    ),
    (
        "nfs",
        "-v=2 --csi-address=/csi/csi.sock --leader-election --leader-election-namespace=kube-system \
         --extra-create-metadata=true --feature-gates=VolumeAttributesClass=false --timeout=1200s \
         --retry-interval-max=30m",
        "",
    ),
    (
        "topolvm",
        "--csi-address=/run/topolvm/csi-topolvm.sock --feature-gates=Topology=true --leader-election \
         --leader-election-namespace=topolvm-system --http-endpoint=:9809 --enable-capacity --capacity-ownerref-level=2",
        "",
    ),
];

#[tokio::test]
async fn each_drivers_arguments_provision_and_attach() -> Result<()> {
    let runs = MANIFESTS.iter().map(async |(driver, provisioner, attacher)| {
        serve(driver, provisioner, attacher).await.with_context(|| format!("with the arguments of {driver}"))
    });
    in_parallel(runs).await.map(drop)
}

async fn serve(driver: &str, provisioner: &str, attacher: &str) -> Result<()> {
    let rig = Setup::new(driver).attaching().topology().grants(&["capacity"]).start().await?;
    let node = rig.add_node("a", "east").await?;
    let container = |name: &str, arguments: &str| {
        symlink(binary(), rig.dir().join(name))?;
        let launch = rig.sidecar(rig.dir().join(name)).env("NAMESPACE", &rig.name).env("POD_NAME", "controller");
        // Of a repeated flag each value is parsed, and the last one counts.
        let here = [
            format!("--csi-address={}", rig.driver.socket().display()),
            format!("--leader-election-namespace={}", rig.name),
            format!("--http-endpoint=127.0.0.1:{}", sutler_kit::free_port()?),
        ];
        arguments.split(' ').map(String::from).chain(here).fold(launch, Launch::arg).spawn()
    };

    let provisioner = container("csi-provisioner", provisioner)?;
    provisioner.logged("provisioner started").await?;
    let volume = rig.bound(&rig.claim("data").on_node(&node).create().await?).await?;
    if !attacher.is_empty() {
        let attacher = container("csi-attacher", attacher)?;
        attacher.logged("attacher started").await?;
        rig.attached(&rig.attachment(&volume.name_any(), &node).create().await?).await?;
    }
    Ok(())
}
