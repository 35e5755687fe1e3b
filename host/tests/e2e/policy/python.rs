//! A plugin in another language: large, loaded by path, and importing WASI.

use std::{process::Command, time::Duration};

use k8s_openapi::api::{coordination::v1::Lease, core::v1::Namespace};
use sutler_kit::{eventually_within, workspace};

use super::*;

#[tokio::test]
async fn a_python_plugin_compiles_while_claims_and_the_lease_go_on() -> Result<()> {
    let example = workspace().join("plugins/examples/python");
    let built = tokio::task::spawn_blocking(|| Command::new("make").current_dir(example).output()).await??;
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    let module = workspace().join("target/examples/owner.wasm");

    let rig = prepare("python", &["name: naming, module: naming, settings: {template: before}"]).await?;
    let sidecar = sutler(&rig).policy().arg("--leader-election").start().await?;
    rig.provision("first").await?;
    // A debug build of the host is slow to set up an instance of this size.
    let entry = format!("name: owner, module: {}, limits: {{time: 5s}}, settings: {{label: team}}", module.display());
    rig.patch::<Namespace>(&rig.name, json!({"metadata": {"labels": {"team": "Web"}}})).await?;
    write(&rig, &[&entry]).await?;

    let (written, mut served, mut slowest) = (Instant::now(), 0, Duration::ZERO);
    let mut renewals = std::collections::HashSet::new();
    let volume = eventually_within(Duration::from_secs(900), "the Python plugin names a volume", async || {
        anyhow::ensure!(!sidecar.log().contains("policy rejected"), "the policy was rejected");
        renewals.insert(format!("{:?}", rig.get::<Lease>(&rig.provisioner_lease()).await?.spec));
        let (asked, claim) = (Instant::now(), format!("c{served}"));
        rig.claim(&claim).create().await?;
        rig.driver.holds(served + 2).await?;
        (served, slowest) = (served + 1, slowest.max(asked.elapsed()));
        Ok(Some(volume_of(&rig, &claim).await?).filter(|volume| !volume.name_any().starts_with("before-")))
    })
    .await?;
    let (time, renewals) = (written.elapsed(), renewals.len() - 1);
    println!("compiled in {time:?}, during {served} claims (the slowest took {slowest:?}) and {renewals} renewals");
    assert!(served > 3, "claims waited for the compiler");
    assert_eq!(sidecar.log().matches("became leader").count(), 1);

    assert!(volume.name_any().starts_with("web-c"));
    assert_eq!(volume.labels()["owner"], "Web");
    sidecar.logged("belongs to Web").await?;

    let map = write(&rig, &[&entry.replace("label:", "lable:")]).await?;
    rig.event(&map, "PolicyRejected", "settings.lable: unknown setting").await?;
    Ok(())
}
