//! Two replicas under kills, pauses, outages, driver faults and reloads, while claims and attachments come and go.
//!
//! `SUTLER_CHAOS_KILLS` and `SUTLER_CHAOS_CLAIMS` set the size. `SUTLER_CHAOS_SEED` fixes every choice, though not
//! the timing. At the end the driver's ledger must agree with the cluster exactly.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use futures::{StreamExt, TryStreamExt, stream};
use sutler_kit::{Proxy, eventually_within};
use tokio::time::sleep;

use crate::harness::*;

const DEADLINE: Duration = Duration::from_secs(1);
/// How many claims are on their way at once.
const CROWD: usize = 60;
/// Any one claim may be unlucky for long, so a wait under chaos gets more than the usual patience.
const STUCK: Duration = Duration::from_secs(300);

fn setting(name: &str, default: u64) -> Result<u64> {
    std::env::var(name).map_or(Ok(default), |text| text.parse().with_context(|| format!("{name} is not a number")))
}

async fn dawdle(rng: &mut Rng, most_ms: u64) {
    sleep(Duration::from_millis(rng.u64(..most_ms))).await;
}

fn driver_fault(rng: &mut Rng) -> Option<Fault> {
    Some(match rng.u8(..100) {
        0..2 => Fault::Delay(DEADLINE.mul_f64(1.0 + rng.f64())),
        2 => Fault::Hang,
        3 => Fault::HangAfter,
        4 => Fault::fail_after(Code::Unavailable),
        5 => Fault::fail_after(Code::Internal),
        6 => Fault::fail(Code::Aborted),
        // Slow enough for a kill to catch calls in flight.
        7..40 => Fault::Delay(Duration::from_millis(rng.u64(..300))),
        _ => return None,
    })
}

struct Replica {
    launch: Launch,
    proxy: Proxy,
    process: Sidecar,
}

impl Replica {
    async fn start(rig: &Rig, pod: &str, mut rng: Rng) -> Result<Self> {
        let proxy = rig.proxy().await?;
        let faults = [ApiFault::Cut, ApiFault::CutAfter, ApiFault::Refuse(500), ApiFault::CutAfter];
        proxy.script(move |request| faults.get(rng.usize(..200)).copied().filter(|_| request.is_write()));
        let launch = hasty(rig).via(&proxy).policy().args(SHORT_LEASE).arg("--roles=provisioner,attacher");
        let launch = in_pod(rig, pod, launch.arg(format!("--timeout={}ms", DEADLINE.as_millis())))?;
        Ok(Self { process: launch.start().await?, launch, proxy })
    }

    /// Kills it with SIGKILL and starts it again after `downtime`. It must not have died by itself.
    async fn crash(&mut self, downtime: Duration) -> Result<()> {
        self.process.ensure_running()?;
        self.process.kill();
        sleep(downtime).await;
        self.process = self.launch.start().await?;
        Ok(())
    }
}

/// How far each half of the run has come. Each waits for the other, so that all kills fall under load.
struct Progress {
    kills: Cell<u64>,
    claims: Cell<u64>,
    total_kills: u64,
    total_claims: u64,
}

async fn havoc(rig: &Rig, replicas: &mut [Replica; 2], progress: &Progress, mut rng: Rng) -> Result<()> {
    for round in 0..progress.total_kills {
        let due = round * progress.total_claims / progress.total_kills;
        eventually_within(STUCK, "claims move", async || Ok((progress.claims.get() >= due).then_some(()))).await?;
        dawdle(&mut rng, 300).await;

        let lease = if rng.bool() { rig.provisioner_lease() } else { rig.attacher_lease() };
        let leader = usize::from(rig.holder(&lease).await?.is_some_and(|holder| holder.starts_with('b')));
        let victim = &mut replicas[if rng.u8(..10) == 0 { 1 - leader } else { leader }];
        // Some mishaps outlast the Lease, so that the other replica takes over: the first of each kind, and a few more.
        let span = Duration::from_millis(if round < 8 || rng.u8(..10) == 0 { 6500 } else { rng.u64(..1000) });
        let mut downtime = Duration::ZERO;
        // In turn, so that a short run has every kind too.
        match round % 8 {
            0 | 4 => drop(rig.set_naming_policy(&format!("p{round}-{{claim}}")).await?),
            1 => {
                victim.process.pause()?;
                sleep(span).await;
                victim.process.resume()?;
            }
            2 | 5 => {
                let faults = [ApiFault::Cut, ApiFault::Hang, ApiFault::Refuse(429), ApiFault::Refuse(503)];
                let outage = victim.proxy.outage(faults[rng.usize(..faults.len())]);
                sleep(span).await;
                outage.lift();
            }
            3 => victim.proxy.expire_watches(),
            6 => downtime = span,
            _ => {
                victim.proxy.lag(["persistentvolumes", "persistentvolumeclaims"][rng.usize(..2)]);
                dawdle(&mut rng, 1500).await;
                victim.proxy.catch_up();
            }
        }
        progress.kills.set(round + 1);
        dawdle(&mut rng, 500).await;
        victim.crash(downtime).await?;
        if (round + 1) % 25 == 0 {
            println!("{} kills, {} claims", round + 1, progress.claims.get());
        }
    }
    Ok(())
}

/// A claim that stays to the end, with what it was first bound to.
struct Kept {
    claim: String,
    handle: String,
    attachment: Option<VolumeAttachment>,
}

async fn one_claim(rig: &Rig, nodes: &[String], name: String, mut rng: Rng) -> Result<Option<Kept>> {
    rig.claim(&name).create().await?;
    if rng.u8(..100) < 35 {
        dawdle(&mut rng, 1200).await;
        return rig.delete::<PersistentVolumeClaim>(&name).await.map(|()| None);
    }
    let volume = eventually_within(STUCK, &format!("{name} is bound"), async || {
        dawdle(&mut rng, 400).await;
        Ok(rig.get::<PersistentVolumeClaim>(&name).await?.spec.and_then(|spec| spec.volume_name))
    })
    .await?;
    let handle = handle_of(&rig.get(&volume).await?);
    let attachment = match nodes.get(rng.usize(..2 * nodes.len())) {
        Some(node) => Some(rig.attachment(&volume, node).create().await?),
        None => None,
    };
    if rng.u8(..100) < 8 {
        return Ok(Some(Kept { claim: name, handle, attachment }));
    }
    if let Some(attachment) = attachment {
        dawdle(&mut rng, 1200).await;
        rig.delete::<VolumeAttachment>(&attachment.name_any()).await?;
    }
    if rng.u8(..10) == 0 {
        rig.delete::<PersistentVolume>(&volume).await?;
    }
    rig.delete::<PersistentVolumeClaim>(&name).await.map(|()| None)
}

async fn workload(rig: &Rig, nodes: &[String], progress: &Progress, mut rng: Rng) -> Result<Vec<Kept>> {
    let lives = (0..progress.total_claims).map(|n| (n, rng.fork())).map(async |(n, mut rng)| {
        let due = n * progress.total_kills / progress.total_claims;
        eventually_within(STUCK, "kills move", async || Ok((progress.kills.get() >= due).then_some(()))).await?;
        dawdle(&mut rng, 700).await;
        progress.claims.set(progress.claims.get() + 1);
        one_claim(rig, nodes, format!("claim-{n}"), rng).await
    });
    stream::iter(lives).buffer_unordered(CROWD).try_filter_map(async |kept| Ok(kept)).try_collect().await
}

/// Every way in which the cluster and the backend differ from what the kept claims call for.
async fn discrepancies(rig: &Rig, kept: &[Kept]) -> Result<Vec<String>> {
    fn compare(what: &str, expected: &BTreeSet<String>, found: &BTreeSet<String>) -> Vec<String> {
        let stray = found.difference(expected).map(|item| format!("stray {what}: {item}"));
        stray.chain(expected.difference(found).map(|item| format!("lost {what}: {item}"))).collect()
    }
    let owners: BTreeMap<_, _> = kept.iter().map(|kept| (kept.handle.clone(), &kept.claim)).collect();
    ensure!(owners.len() == kept.len(), "two claims share a volume");
    let attachments = || kept.iter().filter_map(|kept| Some((kept, kept.attachment.as_ref()?)));

    let (volumes, found_attachments) = (rig.volumes().await?, rig.list::<VolumeAttachment>().await?);
    let entries = journal(rig).await?;
    let ledger = rig.driver.ledger();
    let describe = |volume: &PersistentVolume| {
        let (handle, fields) = (handle_of(volume), json!(volume));
        let named_alike = ledger.named(&volume.name_any()).is_some_and(|disk| disk.csi.volume_id == handle);
        format!("{handle} {} {} {named_alike}", fields["spec"]["claimRef"]["name"], fields["status"]["phase"])
    };
    Ok([
        compare("disk", &owners.keys().cloned().collect(), &ledger.volumes.keys().cloned().collect()),
        compare(
            "PV",
            &owners.iter().map(|(handle, claim)| format!("{handle} {claim:?} \"Bound\" true")).collect(),
            &volumes.iter().map(describe).collect(),
        ),
        compare(
            "attachment",
            &attachments().map(|(_, attachment)| format!("{} true", attachment.name_any())).collect(),
            &found_attachments.iter().map(|a| format!("{} {}", a.name_any(), json!(a.status)["attached"])).collect(),
        ),
        compare(
            "publication",
            &attachments()
                .map(|(kept, attachment)| format!("{} id-{}", kept.handle, attachment.spec.node_name))
                .collect(),
            &ledger.publications().iter().map(|(handle, node)| format!("{handle} {node}")).collect(),
        ),
        compare("journal entry", &BTreeSet::new(), &entries.into_iter().collect()),
        compare("delete while published", &BTreeSet::new(), &ledger.deletes_while_published.iter().cloned().collect()),
    ]
    .concat())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_volume_is_leaked_lost_shared_or_stuck() -> Result<()> {
    let (total_kills, total_claims) = (setting("SUTLER_CHAOS_KILLS", 16)?, setting("SUTLER_CHAOS_CLAIMS", 300)?);
    ensure!(total_kills > 0 && total_claims > 0, "a chaos run needs kills and claims");
    let seed = setting("SUTLER_CHAOS_SEED", fastrand::u64(..))?;
    println!("SUTLER_CHAOS_SEED={seed}");
    let mut rng = Rng::with_seed(seed);
    let start = Instant::now();

    let rig =
        Setup::new("chaos").own_plane(PlaneOptions::default()).attaching().grants(&["policy"]).quiet().start().await?;
    let nodes = in_parallel(["a", "b", "c"].map(|name| rig.add_node(name, "east"))).await?;
    rig.set_naming_policy("{claim}").await?;
    let mut driver_rng = rng.fork();
    rig.driver.script(move |call| driver_fault(&mut driver_rng).filter(|_| call.is_effect()));
    let mut replicas = [Replica::start(&rig, "a", rng.fork()).await?, Replica::start(&rig, "b", rng.fork()).await?];

    let progress = Progress { kills: Cell::new(0), claims: Cell::new(0), total_kills, total_claims };
    let mayhem = havoc(&rig, &mut replicas, &progress, rng.fork());
    let ((), kept) = tokio::try_join!(mayhem, workload(&rig, &nodes, &progress, rng.fork()))?;

    let mut left = Vec::new();
    let settled = until("the ledger and the cluster agree", async || {
        left = discrepancies(&rig, &kept).await?;
        Ok(left.is_empty())
    });
    settled.await.with_context(|| left.join("\n"))?;
    // Long enough for any call that is still queued in the backend to land.
    throughout(3 * DEADLINE, "they go on agreeing", async || Ok(discrepancies(&rig, &kept).await?.is_empty())).await?;
    replicas.iter().try_for_each(|replica| replica.process.ensure_running())?;

    let calls = [Rpc::Create, Rpc::Publish, Rpc::Unpublish, Rpc::Delete].map(|rpc| (rpc, rig.driver.count(rpc)));
    let handovers = json!(rig.get::<Lease>(&rig.provisioner_lease()).await?)["spec"]["leaseTransitions"].take();
    let created = rig.driver.ledger().created;
    println!("{created} volumes made, {} kept, {handovers} changes of provisioner, calls: {calls:?}", kept.len());
    measured(&format!("chaos with {total_kills} kills and {total_claims} claims"), start.elapsed());
    Ok(())
}
