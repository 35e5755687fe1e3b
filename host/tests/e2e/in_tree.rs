//! In-tree volumes, which stock would translate, are refused one by one, and harm nothing else.

use crate::harness::*;

const DRIVER: &str = "ebs.csi.aws.com";
const PLUGIN: &str = "kubernetes.io/aws-ebs";
const MIGRATED_TO: &str = "pv.kubernetes.io/migrated-to";

#[tokio::test]
async fn a_claim_a_pv_and_an_attachment_are_each_refused_in_clear_words() -> Result<()> {
    // With no controller manager, since it would have its own opinion of these objects.
    let setup = Setup::new("in-tree").own_plane(PlaneOptions::bare()).attaching();
    let rig = setup.driver(|driver| driver.name = DRIVER.into()).start().await?;
    for class in ["gp2", "unused"] {
        rig.class(class).with(json!({"provisioner": PLUGIN})).create().await?;
    }
    let migrated = rig.claim("migrated").class("gp2").create().await?;
    let by_plugin = rig.claim("by-plugin").class("gp2").annotate(MIGRATED_TO, DRIVER);
    let by_plugin = by_plugin.annotate("volume.kubernetes.io/storage-provisioner", PLUGIN).create().await?;
    let in_tree = |name| {
        let spec =
            json!({"csi": null, "awsElasticBlockStore": {"volumeID": name}, "persistentVolumeReclaimPolicy": "Delete"});
        let volume = rig.static_volume(name, "").spec(spec).annotate(MIGRATED_TO, DRIVER);
        volume.annotate("pv.kubernetes.io/provisioned-by", PLUGIN)
    };
    in_tree("in-use").create().await?;
    let released =
        in_tree("released").spec(json!({"claimRef": {"namespace": rig.name, "name": "gone", "uid": "gone"}}));
    let released = released.create().await?;
    rig.patch_status::<PersistentVolume>("released", json!({"phase": "Released"})).await?;
    let node = rig.add_node("a", "east").await?;
    let attachment = rig.attachment("in-use", &node).create().await?;

    let sutler = hasty(&rig).arg("--roles=provisioner,attacher").start().await?;
    rig.event(&migrated, "ProvisioningFailed", "in-tree").await?;
    rig.event(&by_plugin, "ProvisioningFailed", "in-tree").await?;
    rig.event(&released, "VolumeFailedDelete", "in-tree").await?;
    let is_refused =
        |now: &VolumeAttachment| json!(now.status)["attachError"]["message"].to_string().contains("in-tree");
    rig.wait_for(&attachment.name_any(), "is refused", is_refused).await?;
    for kind in ["claim", "volume", "attachment"] {
        sutler.metric_until("sutler_in_tree_refusals_total", &[("kind", kind)], |count| count > 0.0).await?;
    }
    assert!(!rig.driver.record().iter().any(Call::is_effect));
    assert!(rig.get::<PersistentVolume>("released").await?.metadata.deletion_timestamp.is_none());

    rig.claim("modern").create().await?;
    let volume = rig.has_volumes(1).await?.remove(0);
    rig.attached(&rig.attachment(&volume.name_any(), &node).create().await?).await?;
    let labels = [("method_name", "/csi.v1.Controller/CreateVolume"), ("migrated", "false")];
    sutler.metric_until("csi_sidecar_operations_seconds_count", &labels, |count| count == 1.0).await
}
