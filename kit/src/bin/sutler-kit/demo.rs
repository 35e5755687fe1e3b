//! The demo: two claims, named by two versions of one policy, on a control plane that is gone afterwards.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::ResourceExt;
use serde_json::json;
use sutler_kit::{ControlPlane, POLICY_CONFIGMAP, PlaneOptions, Rig, Setup, Sidecar, plugins, tools};

/// What a shell reports for a command that Ctrl-C ended.
const INTERRUPTED: u8 = 130;

pub async fn run(sutler: &Path, keep: bool) -> Result<ExitCode> {
    // Nothing runs yet, so Ctrl-C may still simply end the process.
    step("Finding the control plane's programs and building the plugins");
    for program in ["etcd", "kube-apiserver", "kube-controller-manager"] {
        tools::find(program)?;
    }
    let kubectl = if keep { Some(tools::find("kubectl")?) } else { None };
    plugins::bundled()?;

    let stopped = crate::stop_signal()?;
    // Whichever way this ends, dropping the show stops its processes and removes its folder.
    let code = tokio::select! {
        shown = show(sutler, kubectl) => shown.map(|()| ExitCode::SUCCESS)?,
        () = stopped => if keep { ExitCode::SUCCESS } else { INTERRUPTED.into() },
    };
    step("Stopped everything and removed its files");
    Ok(code)
}

/// Plays the demo. Given a `kubectl`, it then leaves the cluster to the user.
async fn show(sutler: &Path, kubectl: Option<PathBuf>) -> Result<()> {
    step("Starting etcd, kube-apiserver and kube-controller-manager on loopback");
    let plane = ControlPlane::start(PlaneOptions::default()).await?;

    step("Starting a CSI driver whose volumes are directories, and Sutler beside it");
    let root = plane.dir().join("volumes");
    let setup = Setup::named("shop").on(&plane).grants(&["policy"]).quiet();
    let rig = setup.driver(|driver| driver.root = Some(root.clone())).start().await?;
    set_template(&rig, "{namespace}-{claim}").await?;
    let sidecar = rig.sidecar(sutler).arg("--leader-election").policy().start().await?;

    step("Making the claim shop/orders");
    claim(&rig, "orders", &root).await?;

    step("Changing the ConfigMap");
    reload(&rig, &sidecar, "prod-{claim}").await?;

    step("Making the claim shop/invoices");
    claim(&rig, "invoices", &root).await?;

    step("Deleting both claims");
    rig.delete_all::<PersistentVolumeClaim>().await?;
    rig.has_volumes(0).await?;
    list(&root)?;

    let Some(kubectl) = kubectl else { return Ok(()) };
    let example = plane.dir().join("claim.json");
    let claim = json!({
        "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data", "namespace": "shop"},
        "spec": {"storageClassName": "shop", "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}},
    });
    fs::write(&example, serde_json::to_vec_pretty(&claim)?)?;
    step("The cluster stays up until Ctrl-C. In another terminal:");
    println!("    export KUBECONFIG={}", plane.kubeconfig().display());
    println!("    export PATH={}:$PATH", kubectl.with_file_name("").display());
    println!("    kubectl create -f {}", example.display());
    println!("    kubectl get pv");
    println!("    ls {}", root.display());
    println!("    kubectl -n shop edit configmap {POLICY_CONFIGMAP}");
    println!("    tail {}/sidecar-*.log", rig.dir().display());
    std::future::pending().await
}

async fn set_template(rig: &Rig, template: &str) -> Result<()> {
    let policy = rig.set_naming_policy(template).await?;
    println!("    ConfigMap shop/{POLICY_CONFIGMAP}:");
    for line in policy.data.iter().flat_map(|data| data.values()).flat_map(|text| text.lines()) {
        println!("      {line}");
    }
    Ok(())
}

async fn reload(rig: &Rig, sidecar: &Sidecar, template: &str) -> Result<()> {
    let (reloads, loaded) = ("sutler_policy_reloads_total", [("result", "loaded")]);
    let before = sidecar.metrics().await?.sum(reloads, &loaded);
    let start = Instant::now();
    set_template(rig, template).await?;
    sidecar.metric_until(reloads, &loaded, |count| count > before).await?;
    println!("    in force after {} ms, with no restart", start.elapsed().as_millis());
    Ok(())
}

async fn claim(rig: &Rig, name: &str, root: &Path) -> Result<()> {
    let claim = rig.claim(name).create().await?;
    let volume = rig.bound(&claim).await?;
    println!("    Bound to the volume {}", volume.name_any());
    println!("    (csi-provisioner would have called it pvc-{})", claim.uid().unwrap_or_default());
    list(root)
}

fn list(root: &Path) -> Result<()> {
    let mut names = Vec::new();
    for entry in fs::read_dir(root)? {
        names.push(format!("{}/", entry?.file_name().display()));
    }
    names.sort();
    println!("    the backend holds: {}", if names.is_empty() { "nothing".to_owned() } else { names.join("  ") });
    Ok(())
}

fn step(text: &str) {
    println!("\n==> {text}");
}
