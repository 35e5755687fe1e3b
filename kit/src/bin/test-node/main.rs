//! `make test-node`: runs the images from the manifests in `deploy/` on a real kubelet and containerd.
//!
//! It finds its tools, and then runs itself again inside `deploy/test/sandbox.sh`, which keeps the node off the machine.

mod node;
mod registrar;
mod scenario;
mod tenant;

use std::env;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use clap::Parser;
use sutler_kit::{tools, workspace};

use crate::node::Node;
use crate::scenario::Layout;

const TOOLS: &str = "etcd kube-apiserver kube-controller-manager kube-scheduler kubelet kubectl helm \
                     containerd ctr runc umoci busybox";

/// Runs Sutler's images on a real node in private namespaces. It needs root, or sudo.
#[derive(Parser)]
struct Args {
    /// The folder in which `make image` left its archives.
    images: PathBuf,
    #[arg(long, hide = true)]
    inside: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    if !args.inside {
        return enter_sandbox(&args);
    }
    tokio::runtime::Runtime::new()?.block_on(async {
        let node = Node::start(&args.images).await?;
        for layout in [Layout::Separate, Layout::Combined] {
            scenario::run(&node, layout).await.inspect_err(|_| node.print_diagnosis())?;
        }
        Ok(())
    })
}

fn enter_sandbox(args: &Args) -> Result<()> {
    // Inside there is no network and no writable cache to install them with.
    let mut folders = Vec::new();
    for tool in TOOLS.split_whitespace() {
        folders.push(tools::find(tool)?.with_file_name(""));
    }
    folders.extend(["/usr/sbin", "/usr/bin", "/sbin", "/bin"].map(PathBuf::from));

    let mut command = Command::new(if rustix::process::geteuid().is_root() { "env" } else { "sudo" });
    // With no other variable, no KUBECONFIG or proxy setting of the user's reaches the tools.
    command.args(["env", "--ignore-environment"]).arg(format!("PATH={}", env::join_paths(folders)?.display()));
    command.arg(workspace().join("deploy/test/sandbox.sh")).arg(env::current_exe()?).arg("--inside");
    command.arg(args.images.canonicalize().with_context(|| format!("cannot find {}", args.images.display()))?);
    Err(command.exec()).context("cannot enter the sandbox, which needs root or sudo")
}
