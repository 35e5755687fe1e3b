//! A sidecar with a policy: the names that claims get, and what a refusal or a fault does to them.

use std::collections::HashSet;

use k8s_openapi::api::{coordination::v1::Lease, core::v1::Namespace};
use sutler::objects::{POLICY_ANNOTATION, Timestamp, syntax::is_dns_subdomain};

use super::*;

#[tokio::test]
async fn a_plugin_names_the_volume_and_the_pv_records_the_policy() -> Result<()> {
    let entry = "name: naming, module: naming, settings: {template: '{namespace}-{claim}-{class}'}";
    let change = "name: rogue, module: rogue, settings: {act: 'parameter:subDir=x/${pv.name};label:a=b;log:hello'}";
    let (rig, sidecar) = start("named", &[entry, change]).await?;
    let volume = rig.provision("data").await?;

    let name = volume.name_any();
    assert_eq!(name.strip_prefix(&format!("{0}-data-{0}-", rig.name)).map(str::len), Some(8), "{name}");
    let sent = rig.driver.creates().remove(0);
    assert_eq!((&sent.name, &sent.parameters["subDir"]), (&name, &format!("x/{name}")));
    assert_eq!(volume.labels()["a"], "b");

    let digest = &volume.annotations()[POLICY_ANNOTATION];
    assert_eq!(digest, load(&[entry, change]).await?.digest());
    let metrics = sidecar.metrics().await?;
    assert_eq!(metrics.sum("sutler_policy_info", &[("digest", digest)]), 1.);
    assert!(metrics.sum("sutler_policy_call_seconds_count", &[("plugin", "naming"), ("hook", "provision")]) >= 1.);
    sidecar.logged("hello").await
}

#[tokio::test]
async fn look_alike_claims_get_different_legal_names() -> Result<()> {
    let (rig, _sidecar) = start("alike", &["name: naming, module: naming"]).await?;
    let neighbour = format!("{}-a", rig.name);
    rig.namespace(&neighbour).create().await?;
    rig.claim("b").within(&neighbour).create().await?;
    for name in ["a-b".into(), "x".repeat(249) + "1", "x".repeat(249) + "2"] {
        rig.provision(&name).await?;
    }
    rig.delete::<PersistentVolumeClaim>("a-b").await?;
    rig.gone::<PersistentVolumeClaim>("a-b").await?;
    rig.provision("a-b").await?;

    rig.driver.called(Rpc::Create, 5).await?;
    let names: HashSet<_> = rig.driver.creates().into_iter().map(|request| request.name).collect();
    assert_eq!(names.len(), 5, "{names:?}");
    assert!(names.iter().all(|name| name.len() <= 128 && is_dns_subdomain(name)), "{names:?}");
    Ok(())
}

#[tokio::test]
async fn one_constant_name_is_never_shared() -> Result<()> {
    let (rig, _sidecar) = start("constant", &["name: rogue, module: rogue, grants: [exactNames]"]).await?;
    let name = rig.scoped("disk");
    for claim in ["a", "b"] {
        rig.claim(claim).annotate("rogue", &format!("name:{name}")).create().await?;
    }
    assert_ne!(volume_of(&rig, "a").await?.name_any(), volume_of(&rig, "b").await?.name_any());

    let exact = async |claim| rig.claim(claim).annotate("rogue", &format!("name:{name};exact")).create().await;
    exact("first").await?;
    let first = volume_of(&rig, "first").await?;
    assert_eq!((first.name_any(), reclaim_policy(&first)), (name.clone(), "Retain"));
    let second = exact("second").await?;
    rig.event(&second, "ProvisioningFailed", &name).await?;
    assert_eq!(rig.driver.creates().iter().filter(|request| request.name == name).count(), 1);
    assert_eq!(rig.volumes().await?.len(), 3);
    Ok(())
}

#[tokio::test]
async fn a_stable_name_finds_its_volume_again() -> Result<()> {
    let entry = "name: naming, module: naming, grants: [exactNames], settings: {stable: true, scope: prod}";
    let (rig, _sidecar) = start("stable", &[entry]).await?;
    let before = rig.provision("data").await?;
    rig.delete::<PersistentVolumeClaim>("data").await?;
    rig.gone::<PersistentVolumeClaim>("data").await?;

    let claim = rig.claim("data").create().await?;
    rig.event(&claim, "ProvisioningFailed", "claimRef").await?;
    // As in a rebuilt cluster: the backend has the volume, and there is no PV.
    rig.delete::<PersistentVolume>(&before.name_any()).await?;
    let after = volume_of(&rig, "data").await?;
    let handle = |volume: PersistentVolume| volume.spec.and_then(|spec| spec.csi).map(|csi| csi.volume_handle);
    assert_eq!(handle(before), handle(after));
    assert_eq!((rig.driver.ledger().created, rig.driver.count(Rpc::Delete)), (1, 0));
    Ok(())
}

#[tokio::test]
async fn a_fault_fails_only_its_own_claim() -> Result<()> {
    let rig = prepare("faults", &["name: rogue, module: rogue"]).await?;
    let sidecar = sutler(&rig).policy().arg("--leader-election").start().await?;
    sidecar.logged("became leader").await?;
    let holder = async || anyhow::Ok(rig.get::<Lease>(&rig.provisioner_lease()).await?.spec.unwrap().holder_identity);
    let leader = holder().await?;

    let mut claims = Vec::new();
    for (n, (act, _)) in FAULTS.iter().enumerate() {
        claims.push(rig.claim(&format!("bad-{n}")).annotate("rogue", act).create().await?);
        rig.provision(&format!("good-{n}")).await?;
    }
    for (claim, (_, cause)) in claims.iter().zip(FAULTS) {
        assert_has(rig.event(claim, "PolicyFault", cause).await?.message.unwrap(), "plugin rogue");
    }
    assert_eq!(rig.driver.count(Rpc::Create), FAULTS.len());
    assert_eq!(holder().await?, leader);
    assert_eq!(sidecar.log().matches("became leader").count(), 1);
    Ok(())
}

#[tokio::test]
async fn a_denial_holds_until_something_changes() -> Result<()> {
    let needs = |what: &str| format!("name: naming, module: naming, settings: {{template: '{{{what}}}'}}");
    let rig = prepare("denied", &[&needs("namespace.label:team")]).await?;
    // No retry comes from backoff within this test.
    let backoff = ["--retry-interval-start=1h", "--retry-interval-max=1h"];
    let _sidecar = sutler(&rig).policy().args(&backoff).start().await?;
    let denied = async |name: &str, class: &str, advice: &str| {
        let claim = rig.claim(name).class(class).create().await?;
        rig.event(&claim, "ProvisioningDenied", advice).await
    };
    let served = async |what: &str| {
        let (count, changed) = (rig.driver.count(Rpc::Create), Instant::now());
        (rig.driver.holds(count + 1).await)
            .map(|()| println!("retried {:?} after the {what} changed", changed.elapsed()))
    };
    let label = |key: &str| json!({"metadata": {"labels": {key: "web"}}});

    denied("a", &rig.name, "set the team label on the namespace").await?;
    assert_eq!(rig.driver.count(Rpc::Create), 0);
    tokio::try_join!(served("namespace"), rig.patch::<Namespace>(&rig.name, label("team")))?;

    apply(&rig, &[&needs("claim.label:app")]).await?;
    denied("b", &rig.name, "set the app label on the claim").await?;
    tokio::try_join!(served("claim"), rig.patch::<PersistentVolumeClaim>("b", label("app")))?;

    denied("c", &rig.name, "set the app label on the claim").await?;
    let entry = needs("claim");
    let entries = [entry.as_str()];
    tokio::try_join!(served("policy"), write(&rig, &entries))?;

    let class = rig.scoped("bad");
    rig.class(&class).parameters(json!({"csi.storage.k8s.io/unknown": "x"})).create().await?;
    rig.event(&rig.claim("d").class(&class).create().await?, "ProvisioningFailed", "unknown").await?;
    rig.delete::<k8s_openapi::api::storage::v1::StorageClass>(&class).await?;
    tokio::try_join!(served("class"), rig.class(&class).create())?;
    Ok(())
}

#[tokio::test]
async fn a_deferred_claim_is_asked_about_again() -> Result<()> {
    let rig = prepare("deferred", &["name: rogue, module: rogue"]).await?;
    let _sidecar =
        sutler(&rig).policy().args(&["--retry-interval-start=1h", "--retry-interval-max=1h"]).start().await?;
    let until = Timestamp::now().as_second() + 5;
    let claim = rig.claim("data").annotate("rogue", &format!("defer-until:{until}")).create().await?;
    rig.event(&claim, "ProvisioningDeferred", "too early").await?;
    assert!(volume_of(&rig, "data").await?.creation_timestamp().unwrap().0.as_second() >= until);
    Ok(())
}

#[tokio::test]
async fn grants_and_selectors_bound_what_a_plugin_does() -> Result<()> {
    let rig = Setup::new("grants").grants(&["policy"]).start().await?;
    let granted = rig.scoped("granted");
    rig.class(&granted).create().await?;
    write(
        &rig,
        &[
            "name: elsewhere, module: rogue, namespaces: [other-*], settings: {act: trap}",
            &format!("name: plain, module: rogue, classes: [{}]", rig.name),
            &format!("name: trusted, module: rogue, classes: [{granted}], grants: [secrets, reclaimPolicy]"),
        ],
    )
    .await?;
    let _sidecar = sutler(&rig).policy().start().await?;

    let acts = "retain;secret:node-stage=key";
    let refused = rig.claim("refused").annotate("rogue", acts).create().await?;
    assert_has(rig.event(&refused, "PolicyFault", "grant for secrets").await?.message.unwrap(), "plugin plain");
    rig.claim("allowed").class(&granted).annotate("rogue", acts).create().await?;
    let volume = volume_of(&rig, "allowed").await?;
    assert_eq!(reclaim_policy(&volume), "Retain");
    assert_eq!(volume.spec.unwrap().csi.unwrap().node_stage_secret_ref.unwrap().name.unwrap(), "key");
    assert_eq!(rig.driver.count(Rpc::Create), 1);
    Ok(())
}

#[tokio::test]
async fn a_shadow_plugin_only_reports() -> Result<()> {
    let (rig, sidecar) = start("shadow", &["name: trial, module: rogue, mode: shadow"]).await?;
    for (verdict, act, logged) in
        [("change", "name:renamed", "renamed"), ("deny", "deny:not today", "not today"), ("fault", "trap", "trapped")]
    {
        let claim = rig.claim(verdict).annotate("rogue", act).create().await?;
        assert_eq!(volume_of(&rig, verdict).await?.name_any(), format!("pvc-{}", claim.uid().unwrap()));
        let labels = [("plugin", "trial"), ("mode", "shadow"), ("verdict", verdict)];
        sidecar.metric_until("sutler_policy_decisions_total", &labels, |count| count >= 1.).await?;
        sidecar.logged(logged).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_namespace_that_is_not_cached_yet_is_not_taken_as_unlabelled() -> Result<()> {
    let rig =
        prepare("late", &["name: naming, module: naming, settings: {template: '{namespace.label:team|none}'}"]).await?;
    let proxy = rig.proxy().await?;
    let _sidecar = sutler(&rig).policy().via(&proxy).start().await?;
    rig.provision("before").await?;

    proxy.lag("namespaces");
    let namespace = rig.scoped("new");
    rig.namespace(&namespace).label("team", "web").create().await?;
    let claim = rig.claim("data").within(&namespace).create().await?;
    // Claims are seen in order, so once this one is served the other has been tried.
    rig.provision("after").await?;
    proxy.catch_up();
    assert!(rig.bound(&claim).await?.name_any().starts_with("web-"));
    Ok(())
}

#[tokio::test]
async fn a_denial_whose_event_has_expired_is_said_again() -> Result<()> {
    let (rig, _sidecar) = start("expired", &["name: rogue, module: rogue"]).await?;
    let claim = rig.claim("data").annotate("rogue", "deny:ask the storage team").create().await?;
    let event = rig.event(&claim, "ProvisioningDenied", "ask the storage team").await?;
    rig.delete::<k8s_openapi::api::core::v1::Event>(&event.name_any()).await?;

    // A change stands in for the timer, which takes minutes.
    let mut changes = 0;
    until("the denial is back", async || {
        changes += 1;
        rig.patch::<PersistentVolumeClaim>("data", json!({"metadata": {"labels": {"n": changes.to_string()}}})).await?;
        Ok(rig.events(&claim).await?.iter().any(|event| event.reason.as_deref() == Some("ProvisioningDenied")))
    })
    .await
}

#[tokio::test]
async fn every_call_of_the_longest_chain_is_timed() -> Result<()> {
    let entry = |n| format!("name: p{n}, module: naming, settings: {{template: '{{namespace}}-{{claim}}-{n}'}}");
    let entries: Vec<_> = (1..=32).map(entry).collect();
    let (rig, sidecar) = start("timed", &entries.iter().map(String::as_str).collect::<Vec<_>>()).await?;
    for n in 0..20 {
        assert!(rig.provision(&format!("c{n}")).await?.name_any().starts_with(&rig.scoped(&format!("c{n}-32-"))));
    }
    let metrics = sidecar.metrics().await?;
    let within = |seconds| metrics.sum("sutler_policy_call_seconds_bucket", &[("le", seconds)]);
    assert!(within("+Inf") >= 640.);
    let counts = ["0.000025", "0.00005", "0.0001", "+Inf"].map(within);
    println!("calls within 25 us, 50 us, 100 us and in all: {counts:?}");
    Ok(())
}
