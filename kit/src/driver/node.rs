//! The node service: bind-mounts a volume's directory where the kubelet asks. It needs root and `mount` on PATH.

use std::fs;
use std::io::ErrorKind;
use std::process::Command;

use tonic::Status;

use super::{Capability, DriverOptions, Ledger};
use crate::csi;

pub(super) fn mount(
    ledger: &Ledger,
    options: &DriverOptions,
    request: &csi::NodePublishVolumeRequest,
) -> Result<(), Status> {
    let (id, target) = (&request.volume_id, &request.target_path);
    let volume = ledger.volumes.get(id).ok_or_else(|| Status::not_found(format!("no volume {id:?}")))?;
    if options.capabilities.contains(&Capability::PublishUnpublishVolume) && !volume.nodes.contains(&options.node_id) {
        return Err(Status::failed_precondition(format!("{id} is not published to this node")));
    }
    let source = ledger.directory(&volume.request.name);
    let source = source.ok_or_else(|| Status::failed_precondition("these volumes have no directories"))?;
    if is_mounted(target)? {
        return Ok(());
    }
    fs::create_dir_all(target)?;
    run(Command::new("mount").args(["-o", if request.readonly { "bind,ro" } else { "bind" }]).arg(source).arg(target))
}

pub(super) fn unmount(request: &csi::NodeUnpublishVolumeRequest) -> Result<(), Status> {
    if is_mounted(&request.target_path)? {
        run(Command::new("umount").arg(&request.target_path))?;
    }
    match fs::remove_dir(&request.target_path) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}

fn is_mounted(target: &str) -> Result<bool, Status> {
    Ok(fs::read_to_string("/proc/self/mounts")?.lines().any(|line| line.split(' ').nth(1) == Some(target)))
}

fn run(command: &mut Command) -> Result<(), Status> {
    let output = command.output()?;
    if output.status.success() { Ok(()) } else { Err(Status::internal(String::from_utf8_lossy(&output.stderr))) }
}
