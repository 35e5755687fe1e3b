//! `sutler explain`: what each plugin does to a claim or a released volume, and what comes of it.

use std::{fmt, path::PathBuf, process::ExitCode, sync::Arc};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    Connection, Output, answer, candidate,
    inventory::{Inventory, Notes},
    to_yaml,
    trial::{self, Outcome, SEGMENTS_SHOWN, SidecarFlags},
};
use crate::{
    objects::{
        Claim, Map, Object, POLICY_ANNOTATION, ReclaimPolicy, SELECTED_NODE, Timestamp, Volume, VolumeMode,
        quantity::Bytes, syntax::is_dns_label,
    },
    plan::{Decision, SecretUse},
    policy::{Hook, Mode, Policy, Step, Verdict},
};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("subject").required(true).args(["files", "claim", "volume"]))]
pub struct Arguments {
    /// The policy: a folder, or configmap/NAME in the cluster
    #[arg(default_value = ".")]
    policy: PathBuf,
    /// Claims or PVs, with their Namespaces, classes, Nodes and CSINodes; - is standard input
    #[arg(long = "filename", short, value_name = "FILE", num_args = 1..)]
    files: Vec<PathBuf>,
    /// A claim in the cluster
    #[arg(long, value_name = "[NAMESPACE/]NAME")]
    claim: Option<String>,
    /// A PV in the cluster, as if its claim were deleted now
    #[arg(long, value_name = "NAME")]
    volume: Option<String>,
    /// Plan as if the scheduler had chosen this node
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    sidecar: SidecarFlags,
}

#[derive(Serialize)]
struct Report {
    policy: String,
    results: Vec<Explanation>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Explanation {
    kind: &'static str,
    name: String,
    class: String,
    notes: Notes,
    steps: Vec<Step>,
    /// The plugins that `classes` or `namespaces` leave out.
    not_selected: Vec<String>,
    verdict: &'static str,
    reason: Option<String>,
    request: Option<Value>,
    persistent_volume: Option<Value>,
}

impl Arguments {
    pub async fn run(self) -> Result<ExitCode> {
        let inventory = if self.files.is_empty() { self.fetch().await? } else { Inventory::read(&self.files)? };
        ensure!(
            !(inventory.claims.is_empty() && inventory.volumes.is_empty()),
            "the input holds no PersistentVolumeClaim or PersistentVolume"
        );
        let policy = candidate::load(&self.policy, &self.connection, None).await?;
        let claims = inventory.claims.iter().map(|claim| self.explain_claim(&policy, &inventory, claim));
        let results = claims.chain(inventory.volumes.iter().map(|volume| explain_volume(&policy, volume))).collect();
        let report = Report { policy: policy.digest().into(), results };
        self.output.print(&report)?;
        let is_fine = |result: &Explanation| match result.verdict {
            "defer" => result.kind == Volume::KIND.kind,
            verdict => ["allow", "delete", "keep"].contains(&verdict),
        };
        Ok(answer(report.results.iter().all(is_fine)))
    }

    async fn fetch(&self) -> Result<Inventory> {
        let (api, namespace) = self.connection.connect().await?;
        if let Some(name) = &self.volume {
            let volume = api.all::<Volume>().get(name).await?.with_context(|| format!("there is no PV {name}"))?;
            let mut inventory = Inventory::default();
            inventory.volumes.push(volume);
            return Ok(inventory);
        }
        let claim = self.claim.as_deref().unwrap_or_default();
        let (namespace, name) = claim.split_once('/').unwrap_or((&namespace, claim));
        ensure!(is_dns_label(namespace), "{namespace:?} is not a namespace's name");
        let claim = api.at(Claim::KIND, namespace).get(name).await?;
        let claim = claim.with_context(|| format!("there is no claim {name} in namespace {namespace}"))?;
        let mut inventory = Inventory::surroundings(&api).await?;
        inventory.claims.push(claim);
        Ok(inventory)
    }

    fn explain_claim(&self, policy: &Policy, inventory: &Inventory, claim: &Claim) -> Explanation {
        let mut claim = claim.clone();
        if let Some(node) = &self.node {
            let mut annotations = Map::clone(&claim.metadata.annotations);
            annotations.insert(SELECTED_NODE.into(), node.clone());
            claim.metadata.annotations = annotations.into();
        }
        let (claim, mut notes) = (Arc::new(claim), Notes::new());
        if !claim.is_unbound() {
            notes.push("the claim has its volume; this is what it would get if it were new");
        }
        if claim.source().is_some() && trial::source(&claim).is_none() {
            notes.push("a populator fills this claim, so the sidecar plans only the claim that the populator makes");
        }
        let class = inventory.class_or_stand_in(&claim, &mut notes);
        let mut explained =
            Explanation::new::<Claim>(claim.to_string(), &class.metadata.name, policy, &claim.metadata.namespace);
        let request = inventory.request(&claim, class, self.sidecar.topology, &mut notes).map(Arc::new);
        explained.notes = notes;
        let request = match request {
            Ok(request) => request,
            Err(error) => return explained.with((error.into(), Vec::new())),
        };
        let trial = trial::provision(Some(policy), &request, &self.sidecar.plan);
        if let Outcome::Create(decision) = &trial.0 {
            let mut volume = trial::persistent_volume(decision, &request);
            volume["metadata"]["annotations"][POLICY_ANNOTATION] = json!(policy.digest());
            (explained.request, explained.persistent_volume) = (Some(create_volume(decision)), Some(volume));
        }
        explained.with(trial)
    }
}

fn explain_volume(policy: &Policy, volume: &Arc<Volume>) -> Explanation {
    let (name, spec) = (volume.metadata.name.to_string(), &volume.spec);
    let explained = Explanation::new::<Volume>(name, &spec.storage_class_name, policy, &spec.claim_ref.namespace);
    explained.with(match spec.persistent_volume_reclaim_policy {
        Some(ReclaimPolicy::Delete) => trial::reclaim(Some(policy), volume, Timestamp::now()),
        _ => (Outcome::Keep("its reclaim policy is not Delete, so no plugin is asked".into()), Vec::new()),
    })
}

/// The CSI request, under the specification's names. The secret is a reference: its values are never read.
fn create_volume(decision: &Decision) -> Value {
    let capability = |mode| {
        let mount = json!({"fsType": decision.fs_type, "mountFlags": decision.mount_options});
        match decision.volume_mode {
            VolumeMode::Block => json!({"accessMode": mode, "block": {}}),
            VolumeMode::Filesystem => json!({"accessMode": mode, "mount": mount}),
        }
    };
    let mut request = json!({
        "name": decision.name,
        "capacityRange": {"requiredBytes": decision.size},
        "volumeCapabilities": decision.access_modes.iter().map(capability).collect::<Vec<_>>(),
        "parameters": decision.parameters,
    });
    if !decision.mutable_parameters.is_empty() {
        request["mutableParameters"] = json!(decision.mutable_parameters);
    }
    if let Some(secret) = decision.secrets.get(&SecretUse::Provisioner) {
        request["secrets"] = json!(format!("(from the Secret {}/{})", secret.namespace, secret.name));
    }
    if let Some(source) = &decision.source {
        request["volumeContentSource"] =
            json!({"kind": source.kind, "namespace": source.namespace, "name": source.name});
    }
    if let Some(topology) = &decision.topology {
        let preferred: Vec<_> = trial::preferred(decision).collect();
        request["accessibilityRequirements"] = json!({"requisite": topology.requisite.list(), "preferred": preferred});
    }
    request
}

impl Explanation {
    fn new<T: Object>(name: String, class: &str, policy: &Policy, namespace: &str) -> Self {
        let left_out = policy.plugins().iter().map(|plugin| plugin.entry()).filter(|e| !e.applies_to(class, namespace));
        Self {
            kind: T::KIND.kind,
            name,
            class: class.into(),
            notes: Notes::new(),
            steps: Vec::new(),
            not_selected: left_out.map(|entry| entry.name.clone()).collect(),
            verdict: "",
            reason: None,
            request: None,
            persistent_volume: None,
        }
    }

    fn with(self, (outcome, steps): (Outcome, Vec<Step>)) -> Self {
        Self { steps, verdict: outcome.verdict(), reason: outcome.reason(), ..self }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Policy {}", self.policy)?;
        self.results.iter().try_for_each(|result| write!(f, "\n{result}"))
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} {}, of class {:?}", self.kind, self.name, self.class)?;
        self.notes.iter().try_for_each(|note| writeln!(f, "  note: {note}"))?;
        write!(f, "{}", Steps { steps: &self.steps, indent: "  " })?;
        if !self.not_selected.is_empty() {
            writeln!(f, "  not selected: {}", self.not_selected.join(", "))?;
        }
        let reason = self.reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default();
        writeln!(f, "  verdict: {}{reason}", self.verdict)?;
        let request = self.request.clone().map(abridge);
        for (title, object) in [("CreateVolume request", &request), ("PersistentVolume", &self.persistent_volume)] {
            let Some(object) = object else { continue };
            writeln!(f, "\n  {title}:")?;
            to_yaml(object).map_err(|_| fmt::Error)?.lines().try_for_each(|line| writeln!(f, "    {line}"))?;
        }
        Ok(())
    }
}

fn abridge(mut request: Value) -> Value {
    let lists = request.get_mut("accessibilityRequirements").and_then(Value::as_object_mut);
    for list in lists.into_iter().flat_map(|lists| lists.values_mut()).filter_map(Value::as_array_mut) {
        if list.len() > SEGMENTS_SHOWN {
            let rest = list.split_off(SEGMENTS_SHOWN).len();
            list.push(json!(format!("(and {rest} more)")));
        }
    }
    request
}

/// Each plugin's call, with its cost beside its limits.
pub struct Steps<'a> {
    pub steps: &'a [Step],
    pub indent: &'a str,
}

impl fmt::Display for Steps<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let indent = self.indent;
        for step in self.steps {
            let shadow = if step.mode == Mode::Shadow { " (shadow, no effect)" } else { "" };
            let unchanged = step.hook == Hook::Provision && step.verdict == Verdict::Allow && step.changes.is_empty();
            let (memory, limit) = (Bytes(step.memory as i64), Bytes(step.limits.memory as i64));
            write!(
                f,
                "{indent}{}{shadow}: {}{}",
                step.plugin,
                step.verdict,
                if unchanged { ", unchanged" } else { "" }
            )?;
            writeln!(f, "  [{:.0?} of {:?}, {memory} of {limit}]", step.time, step.limits.time)?;
            step.changes.iter().try_for_each(|change| writeln!(f, "{indent}  {change}"))?;
            step.log.iter().try_for_each(|line| writeln!(f, "{indent}  log: {line}"))?;
        }
        Ok(())
    }
}
