//! Policy with real components: first the library alone, then a sidecar on a control plane.

mod chain;
mod claims;
mod load;
mod python;
mod reclaim;
mod reload;

use std::{path::Path, sync::Arc, time::Instant};

use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::json;
use sutler::{
    plan::{Plan, Refusal, Request, Settings},
    policy::{self, Files, Policy, Step},
};
use sutler_kit::{Setup, Sidecar, plugins::component, until};
use tokio::sync::OnceCell;

use crate::harness::*;

/// A `policy.yaml` of entries in flow style.
fn yaml(entries: &[&str]) -> String {
    entries.iter().fold("plugins:\n".into(), |text, entry| format!("{text}  - {{{entry}}}\n"))
}

/// A policy beside the modules `naming`, `rogue` and `foreign`.
fn files(text: &str) -> Result<Files> {
    let mut files = Files::from([(policy::POLICY_FILE.into(), text.into())]);
    for name in ["naming", "rogue", "foreign"] {
        files.insert(name.into(), component(name)?);
    }
    Ok(files)
}

/// Loads a policy in this process, with the three modules compiled only once.
async fn load_files(candidate: &Files) -> Result<Policy> {
    static COMPILED: OnceCell<Policy> = OnceCell::const_new();
    let compiler = binary();
    let all = files(&yaml(&["name: a, module: naming", "name: b, module: rogue", "name: c, module: foreign"]))?;
    let compiled = COMPILED.get_or_try_init(|| policy::load_with(Path::new(&compiler), &all, None, 2)).await?;
    policy::load_with(Path::new(&compiler), candidate, Some(compiled), 2).await
}

async fn load(entries: &[&str]) -> Result<Policy> {
    load_files(&files(&yaml(entries))?).await
}

/// Claim `shop/data` of the class `fast`, with `acts` for the rogue plugin if there are any.
fn request(acts: &str) -> Request {
    let annotations = if acts.is_empty() { json!({}) } else { json!({"rogue": acts}) };
    let claim = json!({
        "metadata": {"namespace": "shop", "name": "data", "uid": "uid-1", "annotations": annotations},
        "spec": {
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": "1Gi"}, "limits": {"storage": "4Gi"}},
        },
    });
    Request {
        driver: "disk.example.com".into(),
        claim: object(claim),
        namespace: object(json!({"metadata": {"name": "shop", "labels": {"team": "web"}}})),
        class: object(json!({"metadata": {"name": "fast"}, "parameters": {"type": "gp3"}})),
        node: None,
        mutable_parameters: Default::default(),
        topology: None,
        now: sutler::objects::Timestamp::from_second(1000).unwrap(),
    }
}

fn object<T: serde::de::DeserializeOwned>(value: serde_json::Value) -> T {
    serde_json::from_value(value).unwrap()
}

fn decide(policy: &Policy, request: Request) -> (Result<Plan, Refusal>, Vec<Step>) {
    let plan = Plan::stock(&request, &Settings::default()).unwrap();
    policy.provision(&Arc::new(request), plan)
}

/// Writes the rig's ConfigMap, with the modules `naming` and `rogue`.
async fn write(rig: &Rig, entries: &[&str]) -> Result<ConfigMap> {
    rig.set_policy(&yaml(entries), &[("naming", &component("naming")?), ("rogue", &component("rogue")?)]).await
}

/// Like [`write`], and waits until the sidecar has it in force.
async fn apply(rig: &Rig, entries: &[&str]) -> Result<ConfigMap> {
    let map = write(rig, entries).await?;
    rig.event(&map, "PolicyLoaded", load(entries).await?.digest()).await?;
    Ok(map)
}

async fn prepare(label: &str, entries: &[&str]) -> Result<Rig> {
    let rig = Setup::new(label).grants(&["policy"]).start().await?;
    write(&rig, entries).await?;
    Ok(rig)
}

async fn start(label: &str, entries: &[&str]) -> Result<(Rig, Sidecar)> {
    let rig = prepare(label, entries).await?;
    let sidecar = sutler(&rig).policy().start().await?;
    Ok((rig, sidecar))
}

/// Waits until the claim of this name is bound, and returns its PV.
async fn volume_of(rig: &Rig, claim: &str) -> Result<PersistentVolume> {
    rig.bound(&rig.get(claim).await?).await
}

fn reclaim_policy(volume: &PersistentVolume) -> &str {
    volume.spec.as_ref().and_then(|spec| spec.persistent_volume_reclaim_policy.as_deref()).unwrap_or_default()
}

#[track_caller]
fn assert_has(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "{text:?} lacks {part:?}");
}

/// What the rogue plugin can be told to do wrong, and the cause that must be reported.
const FAULTS: [(&str, &str); 12] = [
    ("loop", "time limit of 250ms"),
    ("allocate", "memory limit of 32Mi"),
    ("recurse", "overflowed its stack"),
    ("trap", "trapped"),
    ("panic:the ledger is upside down", "the ledger is upside down"),
    ("flood", "log limit of 16Ki"),
    ("huge-plan", "output limit of 4Mi"),
    ("huge-denial", "output limit of 4Mi"),
    ("parameter:csi.storage.k8s.io/pv/name=x", "is reserved"),
    ("annotation:pv.kubernetes.io/provisioned-by=x", "is reserved"),
    ("name:Not/Legal", "not a legal volume name"),
    ("label:team=a b", "not a legal value"),
];
