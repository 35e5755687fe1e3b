//! A secret's value goes to the driver and nowhere else, even when the driver says it back.

use std::collections::HashSet;

use crate::harness::*;

const MARKER: &str = "hunter2-c0ffee";
/// As the API server sends it, and as `Debug` would print its first bytes.
const DISGUISES: [&str; 2] = ["aHVudGVyMi1jMGZmZWU", "104, 117, 110, 116, 101, 114"];

fn password(call: &Call) -> Option<&String> {
    match &*call.request {
        Request::Create(request) => &request.secrets,
        Request::Delete(request) => &request.secrets,
        Request::Publish(request) => &request.secrets,
        Request::Unpublish(request) => &request.secrets,
        _ => return None,
    }
    .get("password")
}

#[tokio::test]
async fn a_marker_in_a_secret_shows_only_to_the_driver() -> Result<()> {
    for format in ["text", "json"] {
        let rig = Setup::new("secrecy").attaching().grants(&["secrets", "policy"]).start().await?;
        rig.secret("login", json!({"password": MARKER})).create().await?;
        let secret =
            json!({"csi.storage.k8s.io/secret-name": "login", "csi.storage.k8s.io/secret-namespace": rig.name});
        set_parameters(&rig, secret).await?;
        // This plugin logs all of its input.
        let policy = "plugins: [{name: rogue, module: rogue.wasm, settings: {act: echo}}]";
        rig.set_policy(policy, &[("rogue.wasm", &sutler_kit::plugins::component("rogue")?)]).await?;
        let mut failed = HashSet::new();
        let echoing = rig.driver.script(move |call| {
            let said = format!("login as {} was refused", password(call)?);
            failed.insert(call.rpc).then_some(Fault::Fail(Code::Internal, said))
        });
        let proxy = rig.proxy().await?;
        let launch = hasty(&rig).via(&proxy).policy().args(&["--roles=provisioner,attacher", "-v=5"]);
        let sutler = launch.arg(format!("--logging-format={format}")).start().await?;

        let claim = rig.claim("data").create().await?;
        let volume = rig.bound(&claim).await?;
        let attachment = rig.attachment(&volume.name_any(), &rig.add_node("a", "east").await?).create().await?;
        rig.attached(&attachment).await?;
        rig.remove::<VolumeAttachment>(&attachment.name_any()).await?;
        rig.delete::<PersistentVolumeClaim>("data").await?;
        nothing_is_left(&rig).await?;
        rig.event(&claim, "ProvisioningFailed", "was refused").await?;
        rig.event(&volume, "VolumeFailedDelete", "was refused").await?;

        assert_eq!(echoing.hits(), 4);
        assert!(
            rig.driver
                .record()
                .iter()
                .filter(|call| call.is_effect())
                .all(|call| password(call).is_some_and(|p| p == MARKER))
        );
        assert!(sutler.log().contains("Request {"), "the plugin's input is not in the log");
        // All that it wrote to the cluster: the journal, events, PVs and attachment errors.
        let written: String =
            proxy.requests(ApiRequest::is_write).iter().map(|r| String::from_utf8_lossy(&r.body)).collect();
        for (place, text) in
            [("the log", sutler.log()), ("the metrics", sutler.metrics().await?.0), ("a write", written)]
        {
            for form in [MARKER].iter().chain(&DISGUISES) {
                assert!(!text.contains(form), "{form} is in {place}");
            }
        }
    }
    Ok(())
}
