//! A volume's ordinary life: claimed, bound, released and deleted.

use crate::harness::*;

#[tokio::test]
async fn a_claim_is_bound_and_its_deletion_empties_the_backend() -> Result<()> {
    let rig = Rig::new("life").await?;
    let proxy = rig.proxy().await?;
    let _sutler = sutler(&rig).via(&proxy).arg("--leader-election").start().await?;

    let volume = rig.provision("data").await?;
    assert_eq!(rig.driver.volume_names(), [volume.name_any()]);

    rig.delete::<PersistentVolumeClaim>("data").await?;
    rig.gone::<PersistentVolume>(&volume.name_any()).await?;
    assert!(rig.driver.volume_names().is_empty());
    assert_eq!(rig.driver.count(Rpc::Create), 1);
    Ok(())
}
