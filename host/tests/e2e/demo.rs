//! `make demo` tells its story and leaves nothing behind, however it ends.

use std::path::Path;
use std::process::Command;

use sutler_kit::{Process, eventually_within};
use tempfile::TempDir;

use crate::harness::*;

/// The demo, with a folder of its own for temporary files.
struct Demo {
    process: Process,
    temporary: TempDir,
    /// For its log, and for the cache that kubectl writes.
    home: TempDir,
}

impl Demo {
    /// Starts it, and waits until it has printed `line`.
    async fn until(line: &str, args: &[&str]) -> Result<Self> {
        let kit = Path::new(env!("CARGO_BIN_EXE_sutler")).with_file_name("sutler-kit");
        ensure!(kit.is_file(), "{} is not built: run `make debug`", kit.display());
        let (temporary, home) = (tempfile::tempdir()?, tempfile::tempdir()?);
        let mut command = Command::new(kit);
        command.args(["demo", "--sutler", &binary()]).args(args).env("TMPDIR", temporary.path());
        // If anything followed the user's own kubeconfig, it would fail.
        command.env("KUBECONFIG", "/nonexistent");
        let process = Process::spawn(command, &home.path().join("demo.log"))?;
        let built = async || process.ensure_running().map(|()| process.log().contains("Starting etcd").then_some(()));
        eventually_within(Duration::from_secs(900), "the demo has its tools and plugins", built).await?;
        process.logged(line).await?;
        Ok(Self { process, temporary, home })
    }

    /// Waits until no file is left in its folder, and no process that works there or names it.
    async fn left_nothing(&self) -> Result<()> {
        let folder = self.temporary.path();
        let is_ours = |process: &Path| {
            let named = std::fs::read_to_string(process.join("cmdline")).unwrap_or_default();
            let works_in = std::fs::read_link(process.join("cwd")).unwrap_or_default();
            named.contains(&*folder.to_string_lossy()) || works_in.starts_with(folder)
        };
        until("the demo has left nothing", async || {
            let running = std::fs::read_dir("/proc")?.flatten().any(|process| is_ours(&process.path()));
            Ok(!running && std::fs::read_dir(folder)?.next().is_none())
        })
        .await
    }
}

#[tokio::test]
async fn the_demo_names_two_volumes_by_two_policies_and_cleans_up() -> Result<()> {
    let demo = Demo::until("Stopped everything", &[]).await?;
    assert!(demo.process.exited().await?.success());
    let story = demo.process.log();
    for line in ["volume shop-orders-", "with no restart", "volume prod-invoices-", "the backend holds: nothing"] {
        assert!(story.contains(line), "{story}");
    }
    demo.left_nothing().await
}

#[tokio::test]
async fn ctrl_c_in_the_middle_cleans_up() -> Result<()> {
    let demo = Demo::until("Starting a CSI driver", &[]).await?;
    demo.process.interrupt()?;
    assert_eq!(demo.process.exited().await?.code(), Some(130));
    demo.left_nothing().await
}

#[tokio::test]
async fn a_cluster_that_is_left_up_can_be_used_and_does_not_outlive_a_kill() -> Result<()> {
    let demo = Demo::until("kubectl get pv", &["--keep"]).await?;
    let story = demo.process.log();
    let after = |start: &str| story.lines().find_map(|line| line.trim().strip_prefix(start)).context("not printed");
    let mut kubectl = tokio::process::Command::new(sutler_kit::tools::find("kubectl")?);
    kubectl
        .env_clear()
        .env("KUBECONFIG", after("export KUBECONFIG=")?)
        .env("HOME", demo.home.path())
        .args(["create", "-f"]);
    assert!(kubectl.arg(after("kubectl create -f ")?).output().await?.status.success());
    let volumes = after("ls ")?;
    until("the claim has a directory", async || Ok(std::fs::read_dir(volumes)?.count() == 1)).await?;

    demo.process.kill();
    demo.left_nothing().await
}
