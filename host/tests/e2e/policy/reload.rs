//! Changing the policy of a running sidecar. A reload is all or nothing.

use std::{cell::Cell, collections::HashMap};

use sutler::objects::POLICY_ANNOTATION;
use sutler_kit::{POLICY_CONFIGMAP, PlaneOptions};

use super::{load::renamed, *};

fn naming(template: &str) -> String {
    format!("name: naming, module: naming, settings: {{template: {template}}}")
}

#[tokio::test]
async fn no_claim_is_failed_or_split_by_a_reload() -> Result<()> {
    let rig = Setup::new("swap").own_plane(PlaneOptions::bare()).grants(&["policy"]).start().await?;
    let set = async |n: usize| {
        let label = format!("name: label, module: rogue, settings: {{act: 'label:policy=p{n}'}}");
        write(&rig, &[&naming(&format!("p{n}")), &label]).await
    };
    set(0).await?;
    let sidecar = sutler(&rig).policy().start().await?;

    let done = Cell::new(false);
    let claims = async {
        let mut made = 0;
        while !done.get() {
            made += rig.claims(&format!("c{made}"), 10).await?.len();
            rig.driver.holds(made).await?;
        }
        anyhow::Ok(made)
    };
    let reloads = async {
        for n in 1..=10 {
            set(n).await?;
            let (written, prefix) = (Instant::now(), format!("p{n}-"));
            let in_force = async || Ok(rig.driver.volume_names().iter().any(|name| name.starts_with(&prefix)));
            until("a volume is named by the new policy", in_force).await?;
            println!("a volume had the new name {:?} after the write", written.elapsed());
        }
        done.set(true);
        Ok(())
    };
    let (made, ()) = tokio::try_join!(claims, reloads)?;

    until("every claim has its PV", async || Ok(rig.volumes().await?.len() == made)).await?;
    let mut digests = HashMap::new();
    for volume in rig.volumes().await? {
        let (policy, digest) = (&volume.labels()["policy"], &volume.annotations()[POLICY_ANNOTATION]);
        assert!(volume.name_any().starts_with(&format!("{policy}-")), "{} has {policy}", volume.name_any());
        assert_eq!(digests.entry(digest.clone()).or_insert(policy.clone()), policy);
    }
    assert_eq!(sidecar.metrics().await?.sum("controller_persistentvolumeclaim_provision_failed_total", &[]), 0.);
    assert_eq!(rig.driver.count(Rpc::Create), made);
    Ok(())
}

#[tokio::test]
async fn a_bad_change_leaves_the_last_good_policy() -> Result<()> {
    let (rig, sidecar) = start("bad", &[&naming("good")]).await?;
    let still_good = async |claim: usize| {
        sidecar.metric_until("sutler_policy_rejected", &[], |rejected| rejected == 1.).await?;
        assert!(rig.provision(&format!("c{claim}")).await?.name_any().starts_with("good-"));
        anyhow::Ok(())
    };
    let (module, next) = (component("naming")?, naming("next"));
    let cases = [
        (next.clone(), module[..module.len() / 2].to_vec(), "not a valid component"),
        (next.clone(), renamed(component("foreign")?, "sutler:", "butler:"), "another interface"),
        (naming("Next"), module.clone(), "line 2: plugin naming: settings.template"),
        (format!("{next}, mdoe: shadow"), module.clone(), "unknown field `mdoe`"),
        (format!("{next}, digest: 'sha256:{}'", "f".repeat(64)), module.clone(), "has another digest"),
    ];
    for (n, (entry, module, cause)) in cases.iter().enumerate() {
        let map = rig.set_policy(&yaml(&[entry]), &[("naming", module)]).await?;
        rig.event(&map, "PolicyRejected", cause).await?;
        sidecar.logged(cause).await?;
        still_good(n).await?;
    }

    let map = apply(&rig, &[&naming("good"), "name: rogue, module: rogue"]).await?;
    sidecar.metric_until("sutler_policy_rejected", &[], |rejected| rejected == 0.).await?;
    rig.delete::<ConfigMap>(POLICY_CONFIGMAP).await?;
    rig.event(&map, "PolicyRejected", "does not exist").await?;
    assert!(sidecar.log().lines().any(|line| line.contains("policy rejected") && line.contains("does not exist")));
    still_good(cases.len()).await?;

    apply(&rig, &[&next]).await?;
    assert!(rig.provision("last").await?.name_any().starts_with("next-"));
    Ok(())
}

#[tokio::test]
async fn nothing_is_made_or_deleted_before_the_first_good_policy() -> Result<()> {
    let rig = Setup::new("first").grants(&["policy"]).start().await?;
    let unguarded = sutler(&rig).start().await?;
    let old = rig.provision("old").await?.name_any();
    unguarded.terminate()?;
    unguarded.exited().await?;
    rig.delete::<PersistentVolumeClaim>("old").await?;
    let phase = async || anyhow::Ok(rig.get::<PersistentVolume>(&old).await?.status.and_then(|status| status.phase));
    until("the PV is released", async || Ok(phase().await?.as_deref() == Some("Released"))).await?;
    let claim = rig.claim("new").create().await?;

    let sidecar = sutler(&rig).policy().spawn()?;
    sidecar.logged("policy rejected").await?;
    sidecar.logged("provisioner started").await?;
    rig.event(&rig.set_policy("plugins:\n", &[]).await?, "PolicyRejected", "plugins: []").await?;
    assert_eq!(sidecar.http("/readyz").await?.0, 503);
    assert_eq!((rig.driver.count(Rpc::Create), rig.driver.count(Rpc::Delete)), (1, 0));

    rig.set_policy("plugins: []", &[]).await?;
    assert_eq!(volume_of(&rig, "new").await?.name_any(), format!("pvc-{}", claim.uid().unwrap()));
    rig.gone::<PersistentVolume>(&old).await?;
    sidecar.ready().await
}

#[tokio::test]
async fn a_folder_and_a_module_by_path_are_reloaded() -> Result<()> {
    let rig = Setup::new("folder").grants(&["policy"]).start().await?;
    let (folder, module) = (rig.dir().join("policy"), rig.dir().join("module.wasm"));
    std::fs::create_dir(&folder)?;
    std::fs::write(folder.join("naming"), component("naming")?)?;
    std::fs::write(folder.join(policy::POLICY_FILE), yaml(&[&naming("one")]))?;
    let sidecar = sutler(&rig).arg(format!("--policy-dir={}", folder.display())).start().await?;
    let loaded = async |count| {
        sidecar.metric_until("sutler_policy_reloads_total", &[("result", "loaded")], |loads| loads >= count).await
    };
    assert!(rig.provision("a").await?.name_any().starts_with("one-"));

    std::fs::write(folder.join(policy::POLICY_FILE), yaml(&[&format!("name: p, module: {}", module.display())]))?;
    sidecar.logged("module.wasm").await?;
    assert!(rig.provision("b").await?.name_any().starts_with("one-"));
    std::fs::write(&module, component("foreign")?)?;
    loaded(2.).await?;
    assert!(rig.provision("c").await?.name_any().starts_with("foreign-c-"));
    std::fs::write(&module, component("naming")?)?;
    loaded(3.).await?;
    assert!(rig.provision("d").await?.name_any().starts_with(&rig.scoped("d-")));
    Ok(())
}

#[tokio::test]
async fn a_thousand_reloads_do_not_grow_memory() -> Result<()> {
    let rig = Setup::new("thousand").grants(&["policy"]).start().await?;
    let module = component("foreign")?;
    // Every tenth policy has a module of its own, told apart by a custom section, and the old one must be freed.
    let set = async |n: usize| {
        let module = [&module[..], b"\0\x05\x04", format!("{:04}", n / 10).as_bytes()].concat();
        rig.set_policy(&yaml(&[&format!("name: p{n}, module: m")]), &[("m", &module)]).await
    };
    set(0).await?;
    let sidecar = sutler(&rig).policy().start().await?;
    let reload = async |range: std::ops::Range<usize>| {
        for n in range {
            set(n).await?;
            let loaded = |loads| loads > n as f64;
            sidecar.metric_until("sutler_policy_reloads_total", &[("result", "loaded")], loaded).await?;
        }
        sidecar.memory_kib("RssAnon").and_then(|private| Ok(private + sidecar.memory_kib("RssShmem")?))
    };
    let warm = reload(1..100).await?;
    let after = reload(100..1100).await?;
    println!("{warm} KiB before a thousand reloads, {after} KiB after");
    assert!(after < warm + 2048, "{warm} KiB grew to {after} KiB");
    Ok(())
}
