//! `explain`, `diff`, `pack` and `status` against a cluster.

use super::*;

fn naming(template: &str) -> String {
    format!("plugins:\n  - name: naming\n    module: naming.wasm\n    settings: {{template: '{template}'}}\n")
}

#[tokio::test]
async fn explain_foretells_what_the_sidecar_does_and_diff_only_reads() -> Result<()> {
    let rig = Setup::new("foretell").topology().grants(&["policy"]).start().await?;
    let node = rig.add_node("b", "b").await?;
    rig.add_node("a", "a").await?;
    set_parameters(&rig, json!({"type": "gp3", "csi.storage.k8s.io/fstype": "xfs"})).await?;
    rig.set_naming_policy("{claim}").await?;
    let claim = rig.claim("data").on_node(&node).create().await?;
    let (desk, space) = (Desk::on(&rig)?, &rig.name);
    let live = format!("explain configmap/sutler-policy -n {space} --claim data -o json --extra-create-metadata");
    let foretold = desk.sutler(&live).await?.exits(0).json()?["results"][0].take();

    let _sutler = sutler(&rig).policy().arg("--extra-create-metadata").start().await?;
    let volume = json!(rig.bound(&claim).await?);
    let sent = rig.driver.creates().remove(0);
    let preferred = sent.accessibility_requirements.context("no topology")?.preferred;
    let preferred: Vec<_> = preferred.iter().map(|topology| &topology.segments).collect();
    let request = &foretold["request"];
    assert_eq!((&request["name"], &request["parameters"]), (&json!(sent.name), &json!(sent.parameters)));
    assert_eq!(request["accessibilityRequirements"]["preferred"], json!(preferred));
    for field in ["/metadata/name", "/metadata/annotations", "/spec/capacity", "/spec/csi/fsType", "/spec/claimRef/uid"]
    {
        assert_eq!(foretold["persistentVolume"].pointer(field), volume.pointer(field), "{field}");
    }

    let keeping = "  - {name: keep, module: retention.wasm, settings: {gracePeriod: 1h}}\n";
    desk.write("policy.yaml", naming("new-{claim}") + keeping)?;
    desk.sutler(&format!("explain --volume {}", sent.name)).await?.exits(0).says(&["keep: defer for 3600s"]);
    desk.sutler(&format!("explain --claim {space}/none")).await?.exits(2).says(&["there is no claim none"]);

    let proxy = sutler_kit::Proxy::start(&rig.plane.kubeconfig()).await?;
    let diff =
        format!("diff --against configmap/sutler-policy -n {space} --driver {} --volumes -o json", rig.driver.name());
    let report =
        desk.sutler(&format!("{diff} --kubeconfig {}", proxy.kubeconfig().display())).await?.exits(1).json()?;
    assert_eq!(report["summary"], json!({"name": 1, "reason": 1, "verdict: delete -> defer": 1}));
    assert_eq!(report["changed"][1]["changes"][0]["after"], format!("new-{}", sent.name));
    assert!(proxy.count(|request| request.is("list", "persistentvolumeclaims")) > 0);
    assert_eq!(proxy.count(ApiRequest::is_write), 0);

    let export = desk.kubectl("get pvc,pv,namespace,storageclass,node,csinode -A -o yaml").await?.exits(0);
    desk.write("export.yaml", export.out)?;
    assert_eq!(desk.sutler(&format!("{diff} -f export.yaml")).await?.exits(1).json()?["changed"], report["changed"]);
    Ok(())
}

#[tokio::test]
async fn status_waits_for_a_policy_and_fails_on_its_rejection() -> Result<()> {
    let rig = Setup::new("status").grants(&["policy"]).start().await?;
    rig.set_policy("plugins: []", &[]).await?;
    let _sutler = sutler(&rig).policy().arg("--leader-election").env("POD_NAME", "pod-a").start().await?;
    let desk = Desk::on(&rig)?;
    desk.write("policy.yaml", naming("{claim}"))?;
    let digest = desk.sutler("pack -o digest").await?.exits(0).out.trim().to_owned();
    let status = format!("status -n {}", rig.name);
    let wait = format!("{status} --wait-for {digest} --timeout");
    desk.sutler(&format!("{wait} 300ms")).await?.exits(1).says(&["is not in force after 300ms"]);

    rig.set_naming_policy("{pod}").await?;
    desk.sutler(&format!("{wait} 90s")).await?.exits(1).says(&["was rejected", "unknown placeholder {pod}"]);
    desk.sutler(&status).await?.exits(0).says(&["held by pod-a_", "Last reload failed", "Open journal entries: 0"]);

    // The rejection is still on record, but it is that of an earlier version.
    rig.set_naming_policy("{claim}").await?;
    let report = desk.sutler(&format!("{wait} 90s -o json")).await?.exits(0).json()?;
    assert_eq!(report["journals"][0]["policy"]["digest"], digest);
    assert_eq!(rig.provision("data").await?.annotations()["sutler.io/policy"], digest);
    Ok(())
}

#[tokio::test]
async fn pack_warns_where_client_side_apply_fails() -> Result<()> {
    let rig = Rig::new("pack").await?;
    let desk = Desk::on(&rig)?;
    desk.write("policy.yaml", naming("{claim}").replace('\n', "  \r\n"))?;
    for (padding, fits) in [(100 << 10, true), (200 << 10, false), (950 << 10, false)] {
        desk.write("naming.wasm", padded(padding)?)?;
        let packed = desk.sutler(&format!("pack -n {} --name p{padding}", rig.name)).await?.exits(0);
        assert_eq!(packed.err.contains("--server-side"), !fits, "{padding}");
        desk.write("packed.yaml", packed.out)?;
        desk.kubectl("apply -f packed.yaml").await?.exits(if fits { 0 } else { 1 });
        desk.kubectl("apply --server-side -f packed.yaml").await?.exits(0);
    }
    Ok(())
}
