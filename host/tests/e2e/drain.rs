//! `--drain`, which leaves nothing half done for a successor that keeps no journal.

use crate::harness::*;

#[tokio::test]
async fn a_draining_sidecar_finishes_what_was_begun_and_takes_no_new_claim() -> Result<()> {
    let rig = Setup::new("drain").attaching().grants(&["policy"]).start().await?;
    let launch = hasty(&rig).arg("--roles=provisioner,attacher");
    rig.set_naming_policy("named-{claim}").await?;
    let with_policy = launch.clone().policy().start().await?;
    rig.provision("old").await?;
    let unanswered = rig.driver.on(Rpc::Create, Fault::HangAfter);
    let begun = rig.claim("begun").create().await?;
    unanswered.caught(1).await?;
    with_policy.kill();
    unanswered.lift();

    let draining = launch.clone().env("SUTLER_DRAIN", "true").start().await?;
    let new = rig.claim("new").create().await?;
    let volume = rig.bound(&begun).await?.name_any();
    assert!(volume.starts_with("named-begun-"), "{volume}");
    rig.event(&new, "Provisioning", "draining").await?;
    rig.attached(&rig.attachment(&volume, &rig.add_node("a", "east").await?).create().await?).await?;
    rig.delete::<PersistentVolumeClaim>("old").await?;
    rig.has_volumes(1).await?;
    journal_is_empty(&rig).await?;
    assert_eq!(rig.driver.volume_names(), [volume]);

    draining.kill();
    let _successor = launch.start().await?;
    rig.bound(&new).await.map(drop)
}
