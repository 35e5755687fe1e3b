//! Generates the CSI client from `proto/csi.proto`, without `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto/csi.proto");
    tonic_prost_build::configure()
        .build_server(false)
        .btree_map(".")
        .extern_path(".csi.v1.TopologyRequirement", "crate::csi::EncodedTopology")
        // These carry secrets, so they must not be printable.
        .skip_debug(
            ["CreateVolume", "DeleteVolume", "ControllerPublishVolume", "ControllerUnpublishVolume"]
                .map(|call| format!(".csi.v1.{call}Request")),
        )
        .compile_fds(protox::compile(["csi.proto"], ["proto"])?)?;
    Ok(())
}
