//! Each bundled plugin, from a packed ConfigMap to the driver's ledger.

use super::*;

const MARK: &str = "example.com/keep";

/// Ships a policy as the manual says, and starts a sidecar on it.
async fn ship(rig: &Rig, plugins: Value) -> Result<Sidecar> {
    let desk = Desk::on(rig)?;
    desk.write("policy.yaml", json!({"plugins": plugins}).to_string())?;
    desk.write("packed.yaml", desk.sutler(&format!("pack -n {}", rig.name)).await?.exits(0).out)?;
    desk.kubectl("apply --server-side -f packed.yaml").await?.exits(0);
    sutler(rig).policy().start().await
}

fn plugin(name: &str, settings: Value) -> Value {
    json!({"name": name, "module": format!("{name}.wasm"), "settings": settings})
}

#[tokio::test]
async fn every_recipe_does_what_the_manual_says() -> Result<()> {
    let mut plugins = Vec::new();
    for recipe in blocks("recipes.md", "yaml")? {
        let mut entry = serde_saphyr::from_str::<Value>(&recipe)?["plugins"][0].take();
        entry["classes"] = json!([entry["name"]]);
        plugins.push(entry);
    }
    let (desk, cases) = (Desk::new()?, include_str!("recipes.test.yaml"));
    desk.write("policy.yaml", json!({"plugins": plugins}).to_string())?;
    desk.write("recipes.test.yaml", cases)?;
    let report = desk.sutler("test -o json").await?.exits(0).json()?;
    let cases = report["cases"].as_array().context("no cases")?;
    for entry in plugins {
        assert!(cases.iter().any(|case| case["steps"][0]["plugin"] == entry["name"]), "no case runs {entry}");
    }
    Ok(())
}

#[tokio::test]
async fn all_five_share_one_config_map_and_shape_a_volume() -> Result<()> {
    let rig = Setup::new("bundled").topology().grants(&["policy"]).start().await?;
    for zone in ["a", "b", "c"] {
        rig.add_node(zone, zone).await?;
    }
    set_parameters(&rig, json!({"SUBDIR": "shared", "tagSpecification_1": "team=nobody"})).await?;
    let parameters = json!({
        "values": {
            "team": {"namespaceLabel": "team", "claimLabel": "team", "patterns": ["*"]},
            "app": {"claimAnnotation": "app", "patterns": ["*"], "default": "none"},
        },
        "paths": {"subDir": "{team}/{app}/{volume}"},
        "tags": {"team": "{team}"},
        "labels": {"team": "{team}"},
    });
    let plugins = json!([
        plugin("parameters", parameters),
        plugin("naming", json!({"template": "{claim}"})),
        plugin("sizing", json!({"floor": "3Gi", "step": "2Gi", "parameters": {"iops": {"perGi": 50, "max": 999}}})),
        plugin(
            "placement",
            json!({"key": rig.zone_key(), "spread": true, "rules": [{"namespaces": ["*"], "zones": ["c", "a"]}]})
        ),
        plugin("retention", json!({"mark": MARK, "copyFrom": ["claim"]})),
    ]);
    let _sutler = ship(&rig, plugins).await?;

    let waiting = rig.claim("db-1").create().await?;
    rig.event(&waiting, "ProvisioningDenied", "set the team label on the namespace").await?;
    let escaping = rig.claim("escape").label("team", "a").annotate("app", "../b#c").create().await?;
    rig.event(&escaping, "ProvisioningDenied", "the app annotation on the claim must match").await?;
    let limited = rig.claim("limited").label("team", "a").spec(json!({"resources": {"limits": {"storage": "2Gi"}}}));
    rig.event(&limited.create().await?, "ProvisioningDenied", "raise the claim's storage limit").await?;
    assert!(rig.driver.creates().is_empty());

    rig.patch::<k8s_openapi::api::core::v1::Namespace>(&rig.name, json!({"metadata": {"labels": {"team": "web"}}}))
        .await?;
    let second = rig.bound(&waiting).await?;
    let first = rig.bound(&rig.claim("db-0").label("team", "mine").label(MARK, "true").create().await?).await?;
    for (volume, claim, zone) in [(&first, "db-0-", "c"), (&second, "db-1-", "a")] {
        let name = volume.name_any();
        let request = rig.driver.ledger().named(&name).context("the driver has no such volume")?.request.clone();
        assert!(name.starts_with(claim), "{name}");
        let expected = json!({"subDir": format!("web/none/{name}"), "tagSpecification_1": "team=web", "iops": "200"});
        assert_eq!(json!(request.parameters), expected);
        assert_eq!(request.capacity_range.context("no size")?.required_bytes, 4 << 30);
        assert_eq!(
            request.accessibility_requirements.context("no topology")?.preferred[0].segments[&rig.zone_key()],
            zone
        );
        assert_eq!(volume.labels()["team"], "web");
    }

    rig.delete_all::<PersistentVolumeClaim>().await?;
    rig.event(&first, "VolumeKept", MARK).await?;
    rig.gone::<PersistentVolume>(&second.name_any()).await?;
    assert_eq!(rig.driver.volume_names(), [first.name_any()]);
    Ok(())
}

#[tokio::test]
async fn a_stable_name_finds_its_volume_again() -> Result<()> {
    let rig = Setup::new("stable").grants(&["policy"]).start().await?;
    let mut naming = plugin("naming", json!({"stable": true, "scope": "prod"}));
    naming["grants"] = json!(["exactNames"]);
    let _sutler = ship(&rig, json!([naming])).await?;
    let old = rig.provision("data").await?;
    // All that a rebuilt cluster has lost.
    rig.remove::<PersistentVolumeClaim>("data").await?;
    rig.remove::<PersistentVolume>(&old.name_any()).await?;

    let new = rig.provision("data").await?;
    assert_eq!((new.name_any(), handle_of(&new)), (old.name_any(), handle_of(&old)));
    assert_eq!((rig.driver.ledger().created, rig.driver.count(Rpc::Delete)), (1, 0));
    Ok(())
}

#[tokio::test]
async fn a_grace_period_holds_across_a_restart_and_allows_a_rescue() -> Result<()> {
    let rig = Setup::new("grace").grants(&["policy"]).start().await?;
    let first = ship(&rig, json!([plugin("retention", json!({"mark": MARK, "gracePeriod": "1h"}))])).await?;
    let mut volumes = Vec::new();
    for claim in ["doomed", "marked", "retained"] {
        let volume = rig.provision(claim).await?;
        rig.remove::<PersistentVolumeClaim>(claim).await?;
        rig.event(&volume, "VolumeDeleteDeferred", "deletion waits for 1h").await?;
        let is_marked = |volume: &PersistentVolume| volume.annotations().contains_key("sutler.io/deferred");
        rig.wait_for(&volume.name_any(), "is marked", is_marked).await?;
        volumes.push(volume.name_any());
    }
    let [doomed, marked, retained] = &volumes[..] else { unreachable!() };
    let deferral = async || {
        Ok::<_, anyhow::Error>(rig.get::<PersistentVolume>(doomed).await?.annotations()["sutler.io/deferred"].clone())
    };
    let before = deferral().await?;

    first.kill();
    let second = sutler(&rig).policy().start().await?;
    second.metric_until("sutler_policy_decisions_total", &[("verdict", "defer")], |count| count >= 3.).await?;
    assert_eq!((deferral().await?, rig.driver.count(Rpc::Delete)), (before.clone(), 0));

    // The manual's rescue, and the one that the event also names.
    let desk = Desk::on(&rig)?;
    desk.write("rescue.sh", blocks("recipes.md", "sh")?.concat().replace(" PV ", &format!(" {marked} ")))?;
    let kubectl = sutler_kit::tools::find("kubectl")?;
    desk.write("run.sh", format!("PATH={}\n. ./rescue.sh", kubectl.with_file_name("").display()))?;
    desk.run("/bin/sh", "-e run.sh").await?.exits(0);
    assert_eq!(rig.bound(&rig.user_claim("marked").create().await?).await?.name_any(), *marked);
    rig.patch::<PersistentVolume>(retained, json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}})).await?;

    // An hour passes, but for two seconds, while the sidecar is down.
    second.kill();
    let (since, claim) = before.split_once(' ').context("a deferral is a time and a UID")?;
    let due = k8s_openapi::jiff::Timestamp::now() + Duration::from_secs(2);
    let earlier = format!("{} {claim}", due - Duration::from_secs(3600));
    assert!(since.parse::<k8s_openapi::jiff::Timestamp>().is_ok(), "{before}");
    rig.patch::<PersistentVolume>(doomed, json!({"metadata": {"annotations": {"sutler.io/deferred": earlier}}}))
        .await?;
    let _third = sutler(&rig).policy().start().await?;
    rig.gone::<PersistentVolume>(doomed).await?;
    let mut left = rig.driver.volume_names();
    let mut rescued = [marked.clone(), retained.clone()];
    left.sort();
    rescued.sort();
    assert_eq!(left, rescued);
    Ok(())
}
