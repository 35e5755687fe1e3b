//! Kills the sidecar between every two consecutive effects of a volume's life: create, attach, detach and delete.
//!
//! An effect is a call that changes the backend, or a write to the journal, a PV or an attachment. Round `n` lets `n`
//! of them through, holds the next for ever and kills the sidecar. Rounds go on until a life needs no more than that.

use std::sync::Arc;

use parking_lot::Mutex;
use sutler_kit::Proxy;

use crate::harness::*;

#[derive(Default)]
struct Tripwire {
    /// How many more effects may pass, while it is armed.
    allowance: Option<usize>,
    /// The first effect that was held.
    held: Option<String>,
}

impl Tripwire {
    fn holds(&mut self, effect: String) -> bool {
        let Some(allowance) = &mut self.allowance else { return false };
        if *allowance == 0 {
            self.held.get_or_insert(effect);
            return true;
        }
        *allowance -= 1;
        false
    }
}

/// Starts the sidecar and lets it finish its own first writes, which are no part of a life.
async fn take_over(rig: &Rig, launch: &Launch) -> Result<Sidecar> {
    let sutler = launch.start().await?;
    sutler.logged("provisioner started").await?;
    journal_is_taken_over(rig).await?;
    Ok(sutler)
}

struct Bench {
    rig: Rig,
    _proxy: Proxy,
    launch: Launch,
    sutler: Sidecar,
    wire: Arc<Mutex<Tripwire>>,
    /// Whether the user withdraws the request that was being served, while the sidecar is dead.
    withdraw: bool,
    killed_before: Vec<String>,
}

impl Bench {
    async fn start(withdraw: bool) -> Result<Self> {
        let rig = Setup::new("crash").attaching().start().await?;
        let (proxy, wire) = (rig.proxy().await?, Arc::<Mutex<Tripwire>>::default());
        let (api_wire, csi_wire) = (wire.clone(), wire.clone());
        proxy.script(move |request| {
            let effect = format!("{} {}", request.verb, request.resource);
            (request.is_effect() && api_wire.lock().holds(effect)).then_some(ApiFault::Hang)
        });
        rig.driver.script(move |call| {
            (call.is_effect() && csi_wire.lock().holds(format!("{:?}", call.rpc))).then_some(Fault::Hang)
        });
        let launch = hasty(&rig).via(&proxy).args(LONG_LEASE).arg("--roles=provisioner,attacher");
        let sutler = take_over(&rig, &launch).await?;
        Ok(Self { rig, _proxy: proxy, launch, sutler, wire, withdraw, killed_before: Vec::new() })
    }

    /// Waits for `step`, killing and restarting the sidecar if the wire trips. Gives nothing if it was withdrawn.
    async fn through<T>(
        &mut self,
        step: impl AsyncFn(&Rig) -> Result<T>,
        withdraw: impl AsyncFnOnce(&Rig) -> Result<()>,
    ) -> Result<Option<T>> {
        tokio::select! {
            done = step(&self.rig) => return done.map(Some),
            tripped = until("the wire trips", async || Ok(self.wire.lock().held.is_some())) => tripped?,
        }
        self.sutler.kill();
        if self.withdraw {
            withdraw(&self.rig).await?;
        }
        self.killed_before.extend(std::mem::take(&mut *self.wire.lock()).held);
        self.sutler = take_over(&self.rig, &self.launch).await?;
        if self.withdraw { Ok(None) } else { step(&self.rig).await.map(Some) }
    }

    /// Waits for a step that cannot be withdrawn.
    async fn finish(&mut self, step: impl AsyncFn(&Rig) -> Result<()>) -> Result<()> {
        self.through(&step, async |_| Ok(())).await?;
        step(&self.rig).await
    }

    async fn one_life(&mut self, node: &str) -> Result<()> {
        let claim = self.rig.claim("data").create().await?;
        let served = async |rig: &Rig| {
            let volume = rig.bound(&claim).await?;
            journal_is_empty(rig).await.map(|()| volume)
        };
        let remove_claim = async |rig: &Rig| rig.remove::<PersistentVolumeClaim>("data").await;
        if let Some(volume) = self.through(served, remove_claim).await? {
            ensure!(self.rig.driver.volume_names() == [volume.name_any()], "the PV is not the one volume");
            let attachment = self.rig.attachment(&volume.name_any(), node).create().await?;
            let name = attachment.name_any();
            let delete = async |rig: &Rig| rig.delete::<VolumeAttachment>(&name).await;
            if self.through(async |rig| rig.attached(&attachment).await, delete).await?.is_some() {
                ensure!(self.rig.driver.ledger().publications().len() == 1, "it is attached but not published");
                delete(&self.rig).await?;
            }
            self.finish(async |rig| rig.gone::<VolumeAttachment>(&name).await).await?;
            ensure!(self.rig.driver.ledger().publications().is_empty(), "the disk is still on the node");
            remove_claim(&self.rig).await?;
        }
        self.finish(nothing_is_left).await
    }
}

async fn kill_at_every_point(withdraw: bool) -> Result<()> {
    let mut bench = Bench::start(withdraw).await?;
    let node = bench.rig.add_node("a", "east").await?;
    for round in 0.. {
        let created = bench.rig.driver.ledger().created;
        bench.wire.lock().allowance = Some(round);
        bench.one_life(&node).await.with_context(|| format!("round {round}, kills: {:?}", bench.killed_before))?;
        assert!(bench.rig.driver.ledger().created <= created + 1, "round {round} made two volumes");
        if bench.killed_before.len() == round {
            break;
        }
    }

    println!("killed before each of {:?}", bench.killed_before);
    for effect in ["update leases", "Create", "create persistentvolumes", "Publish", "Unpublish", "Delete"] {
        assert!(bench.killed_before.iter().any(|held| held == effect), "it was never killed before {effect}");
    }
    assert!(bench.rig.driver.ledger().deletes_while_published.is_empty());
    Ok(())
}

#[tokio::test]
async fn a_life_goes_on_after_a_kill_at_any_point() -> Result<()> {
    kill_at_every_point(false).await
}

#[tokio::test]
async fn nothing_is_left_when_the_request_is_withdrawn_after_a_kill_at_any_point() -> Result<()> {
    kill_at_every_point(true).await
}
