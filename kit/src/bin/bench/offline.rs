//! What needs no cluster: a plugin call, and the commands that work on files.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use sutler_kit::plugins;

use crate::contender::Contender;
use crate::report::{Figures, quantile};

const CASES: usize = 2000;
const NAMING: &str = "plugins:\n  - {name: naming, module: naming.wasm, settings: {template: '{namespace}-{claim}'}}\n";
const OTHER_FOUR: &str = "  - name: parameters
    module: parameters.wasm
    settings:
      values: {team: {namespaceLabel: team}, app: {claimLabel: app, patterns: ['*'], default: unknown}}
      tags: {team: '{team}', app: '{app}'}
      labels: {team: '{team}'}
  - {name: sizing, module: sizing.wasm, settings: {floor: 4Gi, step: 4Gi}}
  - {name: placement, module: placement.wasm, settings: {spread: true}}
  - {name: retention, module: retention.wasm, settings: {mark: example.com/keep, copyFrom: [namespace, claim]}}
";

pub fn measure(who: &Contender, claims: usize) -> Result<Figures> {
    let scratch = tempfile::tempdir()?;
    let dir = scratch.path();
    for (folder, policy) in [("naming", NAMING.to_owned()), ("five", format!("{NAMING}{OTHER_FOUR}"))] {
        fs::create_dir(dir.join(folder))?;
        fs::write(dir.join(folder).join("policy.yaml"), policy)?;
        for module in fs::read_dir(plugins::bundled()?)? {
            let module = module?;
            fs::copy(module.path(), dir.join(folder).join(module.file_name()))?;
        }
    }
    write_inputs(dir, claims)?;

    let run = |args: &str| {
        let started = Instant::now();
        let output = Command::new(who.binaries[0].canonicalize()?).args(args.split(' ')).current_dir(dir).output()?;
        // With 1 `diff` says that something would change.
        ensure!(matches!(output.status.code(), Some(0 | 1)), "{args}: {}", String::from_utf8_lossy(&output.stderr));
        anyhow::Ok((started.elapsed().as_secs_f64(), output.stdout))
    };
    let (naming, five) = (run("test naming -f cases.yaml -o json")?, run("test five -f cases.yaml -o json")?);
    Ok(vec![
        ("One call of `naming`", "µs", median_call(&naming.1)?),
        ("A chain of all five", "µs", median_call(&five.1)?),
        ("`sutler test`, 2,000 cases, five plugins", "s", five.0),
        ("`sutler explain`, five plugins", "s", run("explain five -f one.yaml")?.0),
        ("`sutler pack`, five plugins", "s", run("pack five -n bench")?.0),
        ("`sutler diff` of a YAML export, `naming`", "s", run("diff naming -f export.yaml")?.0),
        ("`sutler diff` of a YAML export, five plugins", "s", run("diff five -f export.yaml")?.0),
        ("`sutler new`", "s", run("new fresh")?.0),
    ])
}

/// The median over the cases of what their plugins took, the making and clearing of each instance included.
fn median_call(report: &[u8]) -> Result<f64> {
    let report: Value = serde_json::from_slice(report)?;
    let chain = |case: &Value| case["steps"].as_array()?.iter().map(|step| step["microseconds"].as_f64()).sum();
    let times: Option<Vec<f64>> = report["cases"].as_array().and_then(|cases| cases.iter().map(chain).collect());
    Ok(quantile(&times.context("the report has no times")?, 0.5))
}

fn write_inputs(dir: &Path, claims: usize) -> Result<()> {
    let write = |name, value: Value| anyhow::Ok(fs::write(dir.join(name), serde_saphyr::to_string(&value)?)?);
    let zones = ["a", "b", "c"].map(|zone| json!({"topology.kubernetes.io/zone": zone}));
    let case = |n| {
        let (namespace, claim) = (json!({"labels": {"team": "web"}}), json!({"name": format!("data-{n}")}));
        json!({"name": format!("case {n}"), "namespace": namespace, "claim": claim, "topology": zones, "expect": {}})
    };
    write("cases.yaml", json!({"cases": (0..CASES).map(case).collect::<Value>()}))?;

    let class = json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "fast"},
        "provisioner": "csi.example.com"});
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace",
        "metadata": {"name": "shop", "labels": {"team": "web"}}});
    let claim = |n| {
        json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim",
            "metadata": {"name": format!("data-{n}"), "namespace": "shop", "uid": format!("{n:036}"),
                "labels": {"app": "store"}, "finalizers": ["kubernetes.io/pvc-protection"]},
            "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}},
                "storageClassName": "fast", "volumeName": format!("pvc-{n:036}")},
            "status": {"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"}, "phase": "Bound"}})
    };
    for (name, count) in [("one.yaml", 1), ("export.yaml", claims)] {
        let items: Value = [class.clone(), namespace.clone()].into_iter().chain((0..count).map(claim)).collect();
        write(name, json!({"apiVersion": "v1", "kind": "List", "items": items}))?;
    }
    Ok(())
}
