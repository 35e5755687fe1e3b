//! What every end-to-end test imports: the kit, the Kubernetes kinds, and ways to run and inspect this build of Sutler.

pub use std::time::{Duration, Instant};

pub use anyhow::{Context, Result, ensure};
pub use k8s_openapi::api::coordination::v1::Lease;
pub use k8s_openapi::api::core::v1::{Node, PersistentVolume, PersistentVolumeClaim, Secret};
pub use k8s_openapi::api::storage::v1::{CSINode, StorageClass, VolumeAttachment};
pub use kube::ResourceExt;
pub use serde_json::{Value, json};
pub use sutler_kit::driver::{Call, Capability, Code, Fault, Reply, Request, Rpc};
pub use sutler_kit::proxy::{ApiFault, ApiRequest};
pub use sutler_kit::{Launch, PlaneOptions, Rig, Setup, Sidecar, eventually, in_parallel, throughout, until};

/// How long to watch for something that must not happen. Under [`hasty`] it spans several retries.
pub const QUIET: Duration = Duration::from_millis(1500);

/// The sidecar under test: this build, unless `SUTLER_UNDER_TEST` names another, such as a release build.
pub fn binary() -> String {
    std::env::var("SUTLER_UNDER_TEST").unwrap_or_else(|_| env!("CARGO_BIN_EXE_sutler").to_owned())
}

/// Sutler with default flags.
pub fn sutler(rig: &Rig) -> Launch {
    rig.sidecar(binary())
}

/// Sutler that retries within half a second.
pub fn hasty(rig: &Rig) -> Launch {
    sutler(rig).args(&["--retry-interval-start=100ms", "--retry-interval-max=400ms"])
}

/// Flags under which no retry comes within a test's patience, so that any progress was caused by a change.
pub const NO_RETRY: &[&str] = &["--retry-interval-start=10m", "--retry-interval-max=10m"];

/// An election that is decided within seconds.
pub const SHORT_LEASE: &[&str] = &[
    "--leader-election",
    "--leader-election-lease-duration=5s",
    "--leader-election-renew-deadline=3s",
    "--leader-election-retry-period=500ms",
];

/// A Lease that cannot expire within a test's patience, so that any takeover had another cause.
pub const LONG_LEASE: &[&str] = &["--leader-election", "--leader-election-lease-duration=10m"];

/// Moves `launch` to a pod of its own: it has that name, and sees the driver's socket in a folder that no other sees.
pub fn in_pod(rig: &Rig, pod: &str, launch: Launch) -> Result<Launch> {
    let socket = rig.dir().join(pod).join("csi.sock");
    std::fs::create_dir(rig.dir().join(pod))?;
    std::fs::hard_link(rig.driver.socket(), &socket)?;
    Ok(launch.env("POD_NAME", pod).arg(format!("--csi-address={}", socket.display())))
}

/// Runs one of Sutler's commands as an administrator, and returns what it printed.
pub async fn command(rig: &Rig, args: &[&str]) -> Result<String> {
    let mut command = tokio::process::Command::new(binary());
    command.args(args).arg("--kubeconfig").arg(rig.plane.kubeconfig()).args(["--namespace", &rig.name]);
    let output = command.env_clear().kill_on_drop(true).output().await?;
    ensure!(output.status.success(), "sutler {args:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

/// The Leases that hold the journal.
pub async fn journal_pages(rig: &Rig) -> Result<Vec<Lease>> {
    Ok(rig.api().list(&kube::api::ListParams::default().labels("sutler.io/journal")).await?.items)
}

/// The journal's entries as they are stored.
pub async fn journal(rig: &Rig) -> Result<Vec<String>> {
    let pages = journal_pages(rig).await?;
    let texts = pages.iter().filter_map(|page| page.annotations().get("sutler.io/entries"));
    Ok(texts.flat_map(|text| text.lines()).map(String::from).collect())
}

/// Waits until the holder of the provisioner's Lease has rewritten the journal, the last step of taking over.
pub async fn journal_is_taken_over(rig: &Rig) -> Result<()> {
    until("the leader has signed the journal", async || {
        let Some(leader) = rig.holder(&rig.provisioner_lease()).await? else { return Ok(false) };
        Ok(journal_pages(rig).await?.iter().any(|page| json!(page.spec).to_string().contains(&leader)))
    })
    .await
}

pub async fn journal_is_empty(rig: &Rig) -> Result<()> {
    until("the journal is empty", async || Ok(journal(rig).await?.is_empty())).await
}

/// Waits until the journal, the backend and the cluster hold no volume of the rig's.
pub async fn nothing_is_left(rig: &Rig) -> Result<()> {
    // In this order, since a volume in the making is in the journal before it is anywhere else.
    journal_is_empty(rig).await?;
    rig.driver.holds(0).await?;
    rig.has_volumes(0).await.map(drop)
}

/// Writes a naming policy, and waits until the sidecar has it in force.
pub async fn rename(rig: &Rig, sutler: &Sidecar, template: &str) -> Result<()> {
    let (reloads, loaded) = ("sutler_policy_reloads_total", [("result", "loaded")]);
    let before = sutler.metrics().await?.sum(reloads, &loaded);
    rig.set_naming_policy(template).await?;
    sutler.metric_until(reloads, &loaded, |count| count > before).await
}

/// Replaces the rig's class, since its parameters cannot be edited.
pub async fn set_parameters(rig: &Rig, parameters: Value) -> Result<()> {
    rig.delete::<StorageClass>(&rig.name).await?;
    rig.class(&rig.name).parameters(parameters).create().await.map(drop)
}

/// Class parameters that name the provisioner's secret, in the rig's namespace.
pub fn provisioner_secret(rig: &Rig, name: &str) -> Value {
    json!({
        "csi.storage.k8s.io/provisioner-secret-name": name,
        "csi.storage.k8s.io/provisioner-secret-namespace": rig.name,
    })
}

pub fn handle_of(volume: &PersistentVolume) -> String {
    json!(volume)["spec"]["csi"]["volumeHandle"].as_str().unwrap_or_default().to_owned()
}

/// Prints a time that depends on the machine, and so is not asserted. `--nocapture` shows it.
pub fn measured(what: &str, time: Duration) {
    println!("measured: {what}: {time:.1?}");
}
