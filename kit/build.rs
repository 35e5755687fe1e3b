//! Generates the CSI messages: those the sidecar sends, and those a kubelet sends.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folders = ["../host/proto", "proto"];
    for folder in folders {
        println!("cargo::rerun-if-changed={folder}");
    }
    tonic_prost_build::configure()
        .build_client(false)
        .build_server(false)
        .btree_map(".")
        .type_attribute(".", "#[derive(serde::Serialize)]")
        .compile_fds(protox::compile(["csi.proto", "node.proto"], folders)?)?;
    Ok(())
}
