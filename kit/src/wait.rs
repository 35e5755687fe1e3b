//! Waiting for a condition, so that nothing has to sleep and hope.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};

/// How long a condition may take. It only bounds a failure, so it is generous enough for a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Polls `probe` until it gives a value. An error ends the wait at once.
pub async fn eventually<T>(what: &str, probe: impl AsyncFnMut() -> Result<Option<T>>) -> Result<T> {
    eventually_within(PATIENCE, what, probe).await
}

/// Like [`eventually`], for work that takes longer than [`PATIENCE`].
pub async fn eventually_within<T>(
    limit: Duration,
    what: &str,
    mut probe: impl AsyncFnMut() -> Result<Option<T>>,
) -> Result<T> {
    let start = Instant::now();
    loop {
        let asked = Instant::now();
        if let Some(value) = probe().await.with_context(|| format!("while waiting until {what}"))? {
            return Ok(value);
        }
        ensure!(start.elapsed() < limit, "waited {limit:?} in vain until {what}");
        // Short waits are measured finely; long waits and costly probes leave the processor to the work.
        let pause = (start.elapsed() / 10).clamp(Duration::from_millis(5), Duration::from_millis(250));
        tokio::time::sleep(pause.max(asked.elapsed())).await;
    }
}

/// Polls `probe` until it is true.
pub async fn until(what: &str, mut probe: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    eventually(what, async || Ok(probe().await?.then_some(()))).await
}

/// Polls `probe` for all of `span`, and fails if it is ever false. This is how to show that something does not happen.
pub async fn throughout(span: Duration, what: &str, mut probe: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    eventually_within(span + PATIENCE, what, async || {
        let over = start.elapsed() >= span;
        ensure!(probe().await?, "after {:?} it was no longer true", start.elapsed());
        Ok(over.then_some(()))
    })
    .await
}

/// Runs many API requests, a few dozen at a time, and returns their results in order.
pub async fn in_parallel<T>(jobs: impl IntoIterator<Item = impl Future<Output = Result<T>>>) -> Result<Vec<T>> {
    stream::iter(jobs).buffered(32).try_collect().await
}
