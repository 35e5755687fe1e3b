//! `sutler diff`: replays a cluster's claims through two policies, and shows where they part. It only reads.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    path::PathBuf,
    process::ExitCode,
    sync::Arc,
    thread,
};

use anyhow::{Result, ensure};
use serde::Serialize;

use super::{
    Connection, Output, answer, candidate,
    inventory::{self, Inventory, Notes},
    trial::{self, Outcome, SidecarFlags},
};
use crate::{
    objects::{Claim, Object, ReclaimPolicy, Timestamp, Volume},
    policy::{CONCURRENCY, Change, Policy},
};

#[derive(clap::Args)]
pub struct Arguments {
    /// The candidate policy: a folder, or configmap/NAME in the cluster
    #[arg(default_value = ".")]
    policy: PathBuf,
    /// The policy to compare with, such as configmap/sutler-policy [default: none, as with the stock provisioner]
    #[arg(long, value_name = "POLICY")]
    against: Option<PathBuf>,
    /// Exported claims, Namespaces, classes, Nodes and CSINodes; - is standard input [default: the cluster's]
    #[arg(long = "filename", short, value_name = "FILE", num_args = 1..)]
    files: Vec<PathBuf>,
    /// Only this driver's claims and volumes
    #[arg(long, value_name = "NAME")]
    driver: Option<String>,
    /// Also replay the deletion of each PV
    #[arg(long)]
    volumes: bool,
    /// How many changed objects to list; JSON lists all
    #[arg(long, value_name = "N", default_value_t = 20)]
    limit: usize,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    sidecar: SidecarFlags,
}

#[derive(Default, Serialize)]
struct Report {
    policy: String,
    against: Option<String>,
    replayed: usize,
    /// How many objects each note holds for.
    notes: BTreeMap<String, usize>,
    /// How many objects change in each field, or from one verdict to another.
    summary: BTreeMap<String, usize>,
    changed: Vec<Changed>,
    #[serde(skip)]
    limit: usize,
}

#[derive(Serialize)]
struct Changed {
    kind: &'static str,
    name: String,
    changes: Vec<Change>,
}

enum Replay {
    Done(Option<Changed>, Notes),
    Skipped(String),
}

struct Comparison<'a> {
    options: &'a Arguments,
    inventory: &'a Inventory,
    before: Option<&'a Policy>,
    after: &'a Policy,
}

impl Arguments {
    pub async fn run(self) -> Result<ExitCode> {
        let ((after, before), inventory) = futures::try_join!(self.policies(), self.inventory())?;
        let comparison = Comparison { options: &self, inventory: &inventory, before: before.as_ref(), after: &after };
        let mut replays = in_parallel(&inventory.claims, |claim| comparison.claim(claim));
        if self.volumes {
            replays.extend(in_parallel(&inventory.volumes, |volume| comparison.volume(volume)));
        }

        let against = before.as_ref().map(|policy| policy.digest().into());
        let mut report = Report { policy: after.digest().into(), against, limit: self.limit, ..Report::default() };
        replays.into_iter().for_each(|replay| report.add(replay));
        // "Nothing changes" would be a false comfort.
        ensure!(
            report.replayed > 0,
            "there is no claim to replay{}",
            report.notes.iter().map(|(note, count)| format!("; {count} {note}")).collect::<String>()
        );
        // A claim that stops getting its volume matters more than one that gets another name.
        report.changed.sort_by_key(|changed| !changed.changes.iter().any(|change| change.field == "verdict"));
        self.output.print(&report)?;
        Ok(answer(report.changed.is_empty()))
    }

    async fn policies(&self) -> Result<(Policy, Option<Policy>)> {
        let after = candidate::load(&self.policy, &self.connection, None).await?;
        let Some(against) = &self.against else { return Ok((after, None)) };
        let before = candidate::load(against, &self.connection, Some(&after)).await;
        Ok((after, Some(before.map_err(|error| error.context("--against"))?)))
    }

    async fn inventory(&self) -> Result<Inventory> {
        if !self.files.is_empty() {
            // On a thread of its own, while the modules compile.
            let files = self.files.clone();
            return tokio::task::spawn_blocking(move || Inventory::read(&files)).await?;
        }
        let (api, _) = self.connection.connect().await?;
        let mut inventory = Inventory::surroundings(&api).await?;
        inventory.claims = inventory::list::<Claim>(&api).await?.into_iter().map(Arc::new).collect();
        if self.volumes {
            inventory.volumes = inventory::list::<Volume>(&api).await?.into_iter().map(Arc::new).collect();
        }
        Ok(inventory)
    }
}

impl Comparison<'_> {
    fn claim(&self, claim: &Arc<Claim>) -> Replay {
        let (flags, mut notes) = (&self.options.sidecar, Notes::new());
        let Some(class) = self.inventory.class_of(claim) else {
            return Replay::Skipped("the claim has no StorageClass, or it was not found".into());
        };
        if !self.wants(&class.provisioner) {
            return Replay::Skipped("the claim is another driver's".into());
        }
        let request = match self.inventory.request(claim, class, flags.topology, &mut notes) {
            Ok(request) => Arc::new(request),
            Err(error) => return Replay::Skipped(format!("{error:#}")),
        };
        let changes = self.changes(|policy| trial::provision(policy, &request, &flags.plan).0);
        Replay::Done(changes.map(|changes| Changed { kind: Claim::KIND.kind, name: claim.to_string(), changes }), notes)
    }

    fn volume(&self, volume: &Arc<Volume>) -> Replay {
        if !volume.spec.csi.as_ref().is_some_and(|csi| self.wants(&csi.driver)) {
            return Replay::Skipped("the PV is another driver's".into());
        }
        if volume.spec.persistent_volume_reclaim_policy != Some(ReclaimPolicy::Delete) {
            return Replay::Skipped("the PV's reclaim policy is not Delete".into());
        }
        let (now, name) = (Timestamp::now(), volume.metadata.name.to_string());
        let changes = self.changes(|policy| trial::reclaim(policy, volume, now).0);
        Replay::Done(changes.map(|changes| Changed { kind: Volume::KIND.kind, name, changes }), Notes::new())
    }

    fn wants(&self, driver: &str) -> bool {
        // The in-tree provisioners, and `no-provisioner`, have no sidecar.
        self.options.driver.as_ref().map_or(!driver.starts_with("kubernetes.io/"), |wanted| wanted == driver)
    }

    fn changes(&self, decide: impl Fn(Option<&Policy>) -> Outcome) -> Option<Vec<Change>> {
        let (before, after) = (decide(self.before), decide(Some(self.after)));
        if before == after {
            return None;
        }
        let same_verdict = before.verdict() == after.verdict();
        let (before, after) = (before.fields(), after.fields());
        let fields: BTreeSet<&str> = match same_verdict {
            true => before.keys().chain(after.keys()).map(String::as_str).collect(),
            false => ["verdict", "reason"].into(),
        };
        let change = |field: &str| Change {
            field: field.into(),
            before: before.get(field).cloned(),
            after: after.get(field).cloned(),
        };
        let differing = fields.into_iter().filter(|field| before.get(*field) != after.get(*field));
        let mut changes: Vec<_> = differing.map(change).collect();
        changes.sort_by_key(|change| change.field != "verdict");
        Some(changes).filter(|changes| !changes.is_empty())
    }
}

/// Maps `items` in order, on as many threads as the sandbox can keep busy.
fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let threads = thread::available_parallelism().map_or(1, usize::from).min(CONCURRENCY);
    thread::scope(|scope| {
        let shares = items.chunks(items.len().div_ceil(threads).max(1));
        let workers: Vec<_> = shares.map(|share| scope.spawn(|| share.iter().map(&work).collect::<Vec<_>>())).collect();
        workers
            .into_iter()
            .flat_map(|worker| worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

impl Report {
    fn add(&mut self, replay: Replay) {
        let (changed, notes) = match replay {
            Replay::Done(changed, notes) => (changed, notes),
            Replay::Skipped(why) => return *self.notes.entry(format!("skipped: {why}")).or_default() += 1,
        };
        self.replayed += 1;
        notes.into_iter().for_each(|note| *self.notes.entry(note.into()).or_default() += 1);
        for change in changed.iter().flat_map(|changed| &changed.changes) {
            let what = match (&*change.field, &change.before, &change.after) {
                ("verdict", Some(before), Some(after)) => format!("verdict: {before} -> {after}"),
                (field, ..) => field.into(),
            };
            *self.summary.entry(what).or_default() += 1;
        }
        self.changed.extend(changed);
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Changed { kind, name, changes } in self.changed.iter().take(self.limit) {
            writeln!(f, "{kind} {name}")?;
            changes.iter().try_for_each(|change| writeln!(f, "  {change}"))?;
        }
        if self.changed.len() > self.limit {
            writeln!(f, "... and {} more; raise --limit, or use -o json", self.changed.len() - self.limit)?;
        }
        if !self.changed.is_empty() {
            writeln!(f)?;
        }
        let against = self.against.as_ref().map_or("no policy".into(), |digest| format!("policy {digest}"));
        writeln!(
            f,
            "From {against} to policy {}, {} of {} would change",
            self.policy,
            self.changed.len(),
            self.replayed
        )?;
        self.summary.iter().try_for_each(|(what, count)| writeln!(f, "{count:>8}  {what}"))?;
        if !self.notes.is_empty() {
            writeln!(f, "Notes")?;
        }
        self.notes.iter().try_for_each(|(note, count)| writeln!(f, "{count:>8}  {note}"))
    }
}
