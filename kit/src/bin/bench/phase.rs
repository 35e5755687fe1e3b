//! Times one backlog, from the start of the sidecar's processes to its last write, while adding next to no load.
//!
//! Progress is read from the driver, which is in this process. The API server is watched only for the last few hundred
//! objects, and listed only once that watch has fallen silent.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::{AsyncBufReadExt, Stream, TryStreamExt};
use sutler_kit::driver::Rpc;
use tokio::time::{sleep, timeout};

use crate::cluster::{Cluster, EVENTS};
use crate::contender::Running;

/// Long enough for stock at 5 requests a second; it only bounds a failure.
pub const PATIENCE: Duration = Duration::from_secs(3600);
const WATCHED_TAIL: usize = 500;
const SILENCE: Duration = Duration::from_millis(500);
/// Longer than the journal takes to settle, and than the gap between two events under stock's default rate limit.
const AFTERMATH: Duration = Duration::from_millis(1200);
/// How long to wait for events that are still owed. Under a rate limit they come only once the burst has refilled.
const OWED_EVENTS: Duration = Duration::from_secs(8);

/// Polls `probe` every few milliseconds.
pub async fn wait(what: &str, running: &Running, mut probe: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    let started = Instant::now();
    while !probe().await? {
        running.ensure_running()?;
        ensure!(started.elapsed() < PATIENCE, "waited {PATIENCE:?} in vain until {what}");
        sleep(Duration::from_millis(5)).await;
    }
    Ok(())
}

/// The changes to a collection from now on, one line each.
pub async fn watch(cluster: &Cluster, collection: &str) -> Result<impl Stream<Item = std::io::Result<String>>> {
    let page = cluster.wire.get(&format!("{collection}?limit=1")).await?;
    let version = page["metadata"]["resourceVersion"].as_str().context("a list has no resource version")?;
    let request = http::Request::get(format!("{collection}?watch=true&resourceVersion={version}")).body(Vec::new())?;
    Ok(cluster.wire.0.request_stream(request).await?.lines())
}

/// Work that is waiting when the sidecar starts.
pub struct Backlog {
    pub rpc: Rpc,
    pub calls: usize,
    /// Where the last write of each piece of work lands.
    pub collection: &'static str,
}

/// Times are in seconds since the processes were started.
pub struct Phase {
    pub first_call: f64,
    pub done: f64,
    /// When the last event had arrived too.
    pub events_done: f64,
    pub cpu: f64,
    pub peak_mib: f64,
    pub writes: f64,
    /// Requests for single objects.
    pub reads: f64,
}

impl Backlog {
    pub async fn drain(
        self,
        cluster: &Cluster,
        spawn: impl FnOnce() -> Result<Running>,
        is_done: impl AsyncFn() -> Result<bool>,
    ) -> Result<Phase> {
        let driver = &cluster.rig.driver;
        let (writes, reads) = (cluster.writes().await?, cluster.requests(&["GET"]).await?);
        let (earlier, mut events) = (driver.count(self.rpc), cluster.wire.count(EVENTS).await?);
        let started = Instant::now();
        let running = spawn()?;
        let is_near = async || Ok(driver.count(self.rpc) + WATCHED_TAIL >= earlier + self.calls);
        wait("the backlog is nearly done", &running, is_near).await?;

        let mut changes = Box::pin(watch(cluster, self.collection).await?);
        let mut done = Instant::now();
        // Events are counted on the side, or the wait for silence would hide when they ended.
        let mut events_done = started;
        let owed = events + if self.rpc == Rpc::Create { self.calls } else { 0 };
        let mut count_events = async || {
            let mut last_news = Instant::now();
            loop {
                sleep(Duration::from_millis(100)).await;
                let now = cluster.wire.count(EVENTS).await?;
                if std::mem::replace(&mut events, now) != now {
                    (events_done, last_news) = (Instant::now(), Instant::now());
                } else if last_news.elapsed() > if events < owed { OWED_EVENTS } else { AFTERMATH } {
                    return anyhow::Ok(());
                }
            }
        };
        let finish = wait("the backlog is done", &running, async || {
            while let Ok(change) = timeout(SILENCE, changes.try_next()).await {
                // A busy API server drops watchers. What was missed then ended no later than now.
                if change?.is_none() {
                    changes = Box::pin(watch(cluster, self.collection).await?);
                }
                done = Instant::now();
            }
            Ok(driver.count(self.rpc) >= earlier + self.calls && is_done().await?)
        });
        let (finished, counted) = tokio::join!(finish, count_events());
        finished.and(counted)?;
        count_events().await?;

        let since_start = |time: Instant| (time - started).as_secs_f64();
        Ok(Phase {
            first_call: since_start(driver.calls(self.rpc).get(earlier).context("no call was made")?.at),
            done: since_start(done),
            events_done: since_start(events_done.max(done)),
            cpu: running.cpu()?,
            peak_mib: running.peak_mib()?,
            writes: cluster.writes().await? - writes,
            reads: cluster.requests(&["GET"]).await? - reads,
        })
    }
}
