//! The sidecar process: it connects to the driver, and plays each role for as long as it holds that role's Lease.
//!
//! All the work runs on one thread, which is the cheapest way to wait on a network. Lease renewal has a thread of
//! its own, and plugins run on a few more.

mod http;
mod logging;
mod policies;
mod readiness;

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use futures::future::{BoxFuture, join_all};
pub use policies::Policies;
pub use readiness::Readiness;
use tokio::{
    runtime::{self, Handle},
    signal::unix::{SignalKind, signal},
    sync::mpsc,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    attacher,
    cluster::{
        Cluster, LEASE,
        api::{self, Api},
        events::Subject,
    },
    csi::{Capability, Driver},
    flags::Flags,
    lease::{Checkpoint, Elector, Identity, Role, Term},
    metrics, provisioner,
};

/// How long calls in flight get to finish on SIGTERM. The rest are parked: the next leader repeats them.
const GRACE: Duration = Duration::from_secs(3);

/// What outlives a term.
pub struct Sidecar {
    pub flags: Flags,
    pub identity: Identity,
    /// Where the Leases and the journal are.
    pub namespace: String,
    pub driver: Arc<Driver>,
    pub cluster: Cluster,
    pub policies: Option<Arc<Policies>>,
    pub readiness: Arc<Readiness>,
    /// The attacher has detached every attachment that vanished up to here.
    pub checkpoint: Checkpoint,
}

pub fn run(flags: Flags) -> Result<()> {
    logging::init(&flags);
    metrics::init();
    let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(async {
        let shutdown = CancellationToken::new();
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let signalled = shutdown.clone();
        tokio::spawn(async move {
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
            tracing::info!("shutting down");
            signalled.cancel();
        });
        let Some(started) = shutdown.run_until_cancelled(Sidecar::start(flags, &shutdown)).await else { return Ok(()) };
        let (sidecar, config, driver_changed) = started?;
        sidecar.serve(config, &shutdown).await?;
        if driver_changed.is_finished() { Err(driver_changed.await?) } else { Ok(()) }
    });
    runtime.shutdown_background();
    result
}

impl Sidecar {
    async fn start(
        flags: Flags,
        shutdown: &CancellationToken,
    ) -> Result<(Arc<Self>, kube::Config, tokio::task::JoinHandle<anyhow::Error>)> {
        let identity = Identity::new();
        tracing::info!(version = env!("CARGO_PKG_VERSION"), identity = identity.name, roles = ?flags.own.roles, "starting");
        if !flags.ignored.is_empty() || !flags.words.is_empty() {
            tracing::info!(flags = ?flags.ignored, words = ?flags.words, "ignoring arguments that mean nothing here");
        }
        let readiness = Arc::new(Readiness::default());
        if let Some(address) = flags.http_address() {
            http::serve(address, &flags.common.metrics_path, readiness.clone()).await?;
        }

        let common = &flags.common;
        let master = Some(&common.master)
            .filter(|url| !url.is_empty())
            .map(|url| url.parse())
            .transpose()
            .context("--master")?;
        let kubeconfig = Some(Path::new(&common.kubeconfig)).filter(|path| !path.as_os_str().is_empty());
        let config = api::configure(kubeconfig, master).await?;
        let api = Api::new(config.clone())?.limited(common.kube_api_qps, common.kube_api_burst);

        let deadline = flags.work(flags.own.roles[0]).deadline;
        let (driver, keep) =
            Driver::connect(common.csi_address.clone(), deadline, flags.provisioner.node_deployment).await?;
        let stop = shutdown.clone();
        let driver_changed = tokio::spawn(async move {
            let _stop = stop.drop_guard();
            keep.await
        });
        tracing::info!(driver = &*driver.info.name, "connected to the driver");
        if flags.plays(Role::Attacher) && flags.own.detach_guard && driver.info.can(Capability::PublishUnpublishVolume)
        {
            attacher::check_guard_permission(&api).await?;
        }

        let (cluster, namespace) = (Cluster::new(api, &driver.info.name, &identity.name), flags.lease_namespace());
        let policies =
            if flags.plays(Role::Provisioner) { Policies::follow(&flags.own, &namespace, &cluster)? } else { None };
        readiness.watch(driver.connected(), policies.clone());
        let checkpoint = Checkpoint::default();
        let sidecar = Self { flags, identity, namespace, driver, cluster, policies, readiness, checkpoint };
        Ok((Arc::new(sidecar), config, driver_changed))
    }

    async fn serve(self: &Arc<Self>, config: kube::Config, shutdown: &CancellationToken) -> Result<()> {
        let elections = self.flags.election.leader_election.then(|| election_thread(config)).transpose()?;
        let roles = [Role::Provisioner, Role::Attacher].into_iter().filter(|role| self.flags.plays(*role));
        let play = async |role: Role| {
            metrics::LEADER.with_label_values(&[role.as_str()]).set(0);
            let Some((runtime, api)) = &elections else {
                while !shutdown.is_cancelled() {
                    self.lead(role, &Term::new(None, shutdown)).await;
                    shutdown.run_until_cancelled(sleep(Duration::from_secs(1))).await;
                }
                return;
            };
            let (flags, name) = (&self.flags, role.lease_name(&self.driver.info.name));
            let socket = &flags.common.csi_address;
            let elector =
                Elector::new(api, &self.namespace, name, &self.identity, socket, flags.lease_labels(), flags.timing());
            let elector = if role == Role::Attacher { elector.publishing(self.checkpoint.clone()) } else { elector };
            let (sender, mut terms) = mpsc::channel(1);
            runtime.spawn(elector.run(sender, self.driver.connected(), shutdown.clone()));
            metrics::MASTER_STATUS.with_label_values(&[""]);
            tracing::info!(role = role.as_str(), "standing by");
            while let Some(term) = terms.recv().await {
                self.announce(role, true);
                self.lead(role, &term).await;
                self.announce(role, false);
            }
        };
        join_all(roles.map(play)).await;
        let _ = timeout(Duration::from_secs(2), self.cluster.events.delivered()).await;
        Ok(())
    }

    /// Plays a role for one term. When this returns, the role makes no more calls.
    async fn lead(self: &Arc<Self>, role: Role, term: &Arc<Term>) {
        let leader = metrics::LEADER.with_label_values(&[role.as_str()]);
        leader.set(1);
        self.readiness.await_role(role);
        let work: BoxFuture<Result<()>> = match role {
            Role::Provisioner => Box::pin(provisioner::run(self.clone(), term.clone())),
            Role::Attacher => Box::pin(attacher::run(self.clone(), term.clone())),
        };
        // Another replica's driver may be well. The stock sidecars get there by exiting.
        let driver_is_away = self.driver.away_for(self.flags.timing().lease_duration);
        tokio::select! {
            result = work => if let Err(error) = result {
                tracing::error!(role = role.as_str(), error = format!("{error:#}"), "stepping down");
            },
            () = term.lost.cancelled() => {}
            () = driver_is_away, if self.flags.election.leader_election => {
                tracing::error!(role = role.as_str(), "stepping down, since the driver is away");
            }
        }
        term.stopping.cancel();
        term.finished.cancel();
        self.readiness.forget_role(role);
        leader.set(0);
    }

    fn announce(&self, role: Role, leads: bool) {
        tracing::info!(role = role.as_str(), "{}", if leads { "became leader" } else { "standing by" });
        let leads_any = [Role::Provisioner, Role::Attacher].iter().any(|role| self.readiness.leads(*role));
        metrics::MASTER_STATUS.with_label_values(&[""]).set((leads || leads_any).into());
        let name = role.lease_name(&self.driver.info.name).into();
        let lease = Subject { kind: &LEASE, namespace: self.namespace.as_str().into(), name, uid: <_>::default() };
        let message = format!("{} {}", self.identity.name, if leads { "became leader" } else { "stopped leading" });
        self.cluster.events.normal(lease, "LeaderElection", &message);
    }

    /// Runs a role's `work`, which winds down by itself once the term is stopping, but only so long.
    pub async fn finish_or_park(&self, term: &Term, work: impl Future<Output = ()>) {
        let overdue = async {
            term.stopping.cancelled().await;
            sleep(GRACE).await;
        };
        tokio::select! { () = work => {}, () = overdue => tracing::info!("leaving unfinished calls to the next leader") }
    }
}

/// A thread that only holds elections, and a client whose connections belong to it.
fn election_thread(config: kube::Config) -> Result<(Handle, Api)> {
    let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    let api = {
        let _inside = handle.enter();
        Api::new(config)?
    };
    std::thread::Builder::new()
        .name("elections".into())
        .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok((handle, api))
}
