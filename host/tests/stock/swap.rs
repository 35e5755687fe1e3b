//! From stock to Sutler and back, in the documented order, while volumes come and go.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use futures::future::try_join_all;

use crate::harness::*;

const TENANTS: usize = 8;

/// Long enough that a loaded machine does not cost stock its Lease, which it answers by exiting.
const ELECTION: &[&str] = &[
    "--leader-election",
    "--leader-election-lease-duration=10s",
    "--leader-election-renew-deadline=8s",
    "--leader-election-retry-period=1s",
    "--kube-api-qps=1000",
    "--kube-api-burst=1000",
    "--retry-interval-start=200ms",
    "--retry-interval-max=1s",
];

#[tokio::test]
async fn a_busy_cluster_goes_to_two_sutler_containers_and_back() -> Result<()> {
    there_and_back(&["--roles=provisioner", "--roles=attacher"]).await
}

#[tokio::test]
async fn a_busy_cluster_goes_to_one_sutler_container_and_back() -> Result<()> {
    there_and_back(&["--roles=provisioner,attacher"]).await
}

async fn there_and_back(containers: &[&str]) -> Result<()> {
    let rig = Setup::new("swap").own_plane(PlaneOptions::default()).attaching().grants(&["policy"]).start().await?;
    rig.driver.script(|call| call.is_effect().then_some(Fault::Delay(Duration::from_millis(100))));
    rig.set_naming_policy("named-{claim}").await?;
    let swap = Swap {
        node: rig.add_node("a", "east").await?,
        rig,
        containers,
        lives: Cell::new(0),
        closing: Cell::new(false),
        pods: RefCell::default(),
    };
    let tenants = try_join_all((0..TENANTS).map(|tenant| swap.come_and_go(tenant)));
    let ((), _) = tokio::try_join!(swap.roll_out_and_back(), tenants)?;

    // Stock may still be at the last volumes, so the pod that `roll_out_and_back` left is kept until here.
    nothing_is_left(&swap.rig).await?;
    assert!(swap.rig.list::<VolumeAttachment>().await?.is_empty());
    assert!(swap.rig.list::<PersistentVolumeClaim>().await?.is_empty());
    assert!(swap.rig.driver.ledger().deletes_while_published.is_empty());
    assert_eq!(swap.rig.driver.ledger().created, swap.lives.get(), "each claim has had exactly one volume");
    for role in [[Rpc::Create, Rpc::Delete], [Rpc::Publish, Rpc::Unpublish]] {
        let calls = swap.rig.driver.record();
        let mut actors: Vec<_> = calls.iter().filter(|call| role.contains(&call.rpc)).map(|call| call.caller).collect();
        actors.dedup();
        let distinct: BTreeSet<_> = actors.iter().collect();
        assert_eq!(actors.len(), distinct.len(), "two processes took turns at {role:?}: {actors:?}");
        assert!(actors.len() >= 5, "only {actors:?} made {role:?} calls");
    }
    println!("{} volumes lived through the swap", swap.lives.get());
    Ok(())
}

struct Swap<'a> {
    /// The containers of the pod that is serving.
    pods: RefCell<Vec<Sidecar>>,
    rig: Rig,
    node: String,
    containers: &'a [&'a str],
    lives: Cell<usize>,
    closing: Cell<bool>,
}

impl Swap<'_> {
    async fn come_and_go(&self, tenant: usize) -> Result<()> {
        for round in (0..).take_while(|_| !self.closing.get()) {
            let name = format!("busy-{tenant}-{round}");
            let volume = self.rig.provision(&name).await?.name_any();
            self.attach(&volume).await?;
            self.discard(&name, &volume).await?;
        }
        Ok(())
    }

    async fn attach(&self, volume: &str) -> Result<()> {
        self.rig.attached(&self.rig.attachment(volume, &self.node).create().await?).await.map(drop)
    }

    async fn discard(&self, claim: &str, volume: &str) -> Result<()> {
        self.rig.remove::<VolumeAttachment>(&format!("{volume}.{}", self.node)).await?;
        self.rig.delete::<PersistentVolumeClaim>(claim).await?;
        self.rig.gone::<PersistentVolume>(volume).await?;
        self.lives.update(|lives| lives + 1);
        Ok(())
    }

    async fn roll_out_and_back(&self) -> Result<()> {
        let rig = &self.rig;
        self.roll(self.stock("stock-1").await?).await?;
        self.busy_for_a_while().await?;
        let by_stock = rig.provision("by-stock").await?.name_any();
        self.attach(&by_stock).await?;

        command(rig, &["preflight", "swap-in", "--driver", rig.driver.name(), "--service-account", "sidecar"]).await?;
        self.roll(self.sutler("plain", |launch| launch).await?).await?;
        self.busy_for_a_while().await?;
        self.discard("by-stock", &by_stock).await?;

        self.roll(self.sutler("policy", Launch::policy).await?).await?;
        self.busy_for_a_while().await?;
        let (attached, idle) = (rig.provision("attached").await?.name_any(), rig.provision("idle").await?.name_any());
        assert!(attached.starts_with("named-attached-") && idle.starts_with("named-idle-"));
        self.attach(&attached).await?;

        // Draining with the policy off is the way back: what was begun is finished, and new claims wait for stock.
        self.roll(self.sutler("drain", |launch| launch.arg("--drain")).await?).await?;
        let preflight = ["preflight", "rollback", "--driver", rig.driver.name()];
        until("it is safe to roll back", async || Ok(command(rig, &preflight).await.is_ok())).await?;
        assert!(journal(rig).await?.is_empty());
        let calls = rig.driver.count(Rpc::Publish);
        self.attach(&idle).await?;
        rig.remove::<VolumeAttachment>(&format!("{idle}.{}", self.node)).await?;
        assert!(rig.driver.count(Rpc::Publish) > calls, "a draining pod still attaches");

        self.roll(self.stock("stock-2").await?).await?;
        self.busy_for_a_while().await?;
        self.attach(&idle).await?;
        self.discard("attached", &attached).await?;
        self.discard("idle", &idle).await?;
        self.closing.set(true);
        Ok(())
    }

    async fn busy_for_a_while(&self) -> Result<()> {
        let goal = self.lives.get() + 2 * TENANTS;
        until("more volumes have come and gone", async || Ok(self.lives.get() >= goal)).await
    }

    async fn stock(&self, pod: &str) -> Result<Vec<Sidecar>> {
        let (folder, pod) = (crate::stock_folder()?, self.pod(pod)?);
        let launch = |name| self.rig.sidecar(folder.join(name)).args(ELECTION).arg(&pod);
        Ok(vec![launch("csi-provisioner").start().await?, launch("csi-attacher").start().await?])
    }

    async fn sutler(&self, pod: &str, for_provisioner: impl Fn(Launch) -> Launch) -> Result<Vec<Sidecar>> {
        let launch = sutler(&self.rig).args(ELECTION).env("POD_NAME", pod).arg(self.pod(pod)?);
        let launches = self.containers.iter().map(|roles| match launch.clone().arg(roles) {
            launch if roles.contains("provisioner") => for_provisioner(launch),
            launch => launch,
        });
        try_join_all(launches.map(async |launch| launch.start().await)).await
    }

    /// Makes a folder in which only one pod sees the driver's socket, and returns the flag that names it.
    fn pod(&self, name: &str) -> Result<String> {
        let socket = self.rig.dir().join(name).join("csi.sock");
        std::fs::create_dir(self.rig.dir().join(name))?;
        std::fs::hard_link(self.rig.driver.socket(), &socket)?;
        Ok(format!("--csi-address={}", socket.display()))
    }

    /// A rolling update: the new pod runs beside the old one for a while, and then the old one is told to stop.
    async fn roll(&self, new: Vec<Sidecar>) -> Result<()> {
        let old = self.pods.take();
        if !old.is_empty() {
            let is_new = |call: &Call| call.is_effect() && new.iter().any(|sidecar| sidecar.pid() == call.caller);
            throughout(2 * QUIET, "the new pod stands by", async || Ok(!self.rig.driver.record().iter().any(is_new)))
                .await?;
        }
        let leases = [self.rig.provisioner_lease(), self.rig.attacher_lease()];
        let before = try_join_all(leases.iter().map(|lease| self.rig.holder(lease))).await?;
        old.iter().try_for_each(|sidecar| sidecar.terminate())?;
        try_join_all(old.iter().map(|sidecar| sidecar.exited())).await?;
        for (lease, before) in leases.iter().zip(before).filter(|_| !old.is_empty()) {
            let is_taken = async || Ok(self.rig.holder(lease).await?.is_some_and(|now| Some(now) != before));
            until(&format!("the new pod holds {lease}"), is_taken).await?;
        }
        self.pods.replace(new);
        Ok(())
    }
}
