//! How fast requests may go: an optional rate limit, and the pause that a 429 asks for.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

pub struct Pace {
    /// The time that one request costs; zero without a limit.
    interval: Duration,
    /// How far ahead of the rate a burst may run.
    slack: Duration,
    state: Mutex<State>,
}

struct State {
    /// When the requests admitted so far are paid for.
    paid_at: Instant,
    paused_until: Instant,
}

impl Pace {
    /// As in client-go, a rate that is not positive means no limit.
    pub fn new(per_second: f64, burst: u32) -> Self {
        let interval =
            Duration::try_from_secs_f64(per_second.recip()).unwrap_or_default().min(Duration::from_secs(3600));
        let state = State { paid_at: Instant::now(), paused_until: Instant::now() };
        Self { interval, slack: interval * burst.saturating_sub(1), state: Mutex::new(state) }
    }

    pub async fn admit(&self) {
        self.wait(self.charge().saturating_sub(self.slack)).await;
    }

    /// Counts a request against the rate, and returns what was owed before it.
    pub fn charge(&self) -> Duration {
        let (now, mut state) = (Instant::now(), self.state.lock());
        let owed = state.paid_at.saturating_duration_since(now);
        state.paid_at = now + owed + self.interval;
        owed
    }

    /// Waits for `time`, and until any pause is over.
    pub async fn wait(&self, time: Duration) {
        let time = time.max(self.state.lock().paused_until.saturating_duration_since(Instant::now()));
        if !time.is_zero() {
            sleep(time).await;
        }
    }

    /// Waits until the whole burst is unspent, so that what is admitted takes nothing that real work wanted.
    pub async fn admit_spare(&self) {
        loop {
            let owed = self.state.lock().paid_at.saturating_duration_since(Instant::now());
            if owed.is_zero() {
                return self.admit().await;
            }
            sleep(owed).await;
        }
    }

    pub fn pause(&self, time: Duration) {
        let mut state = self.state.lock();
        state.paused_until = state.paused_until.max(Instant::now() + time);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_burst_passes_and_then_the_rate_holds() {
        for (rate, millis) in [(10., 1500), (0., 0), (-1., 0)] {
            let (pace, start) = (Pace::new(rate, 5), Instant::now());
            for _ in 0..20 {
                pace.admit().await;
            }
            assert_eq!(start.elapsed().as_millis(), millis);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn spare_requests_wait_for_real_work_and_a_pause_holds_both() {
        let (pace, start) = (Pace::new(10., 5), Instant::now());
        let work = async {
            for _ in 0..20 {
                pace.admit().await;
            }
            start.elapsed().as_millis()
        };
        let spare = async {
            pace.admit_spare().await;
            start.elapsed().as_millis()
        };
        assert_eq!(tokio::join!(biased; work, spare), (1500, 2000));
        pace.pause(Duration::from_secs(1));
        pace.admit().await;
        assert_eq!(start.elapsed().as_millis(), 3000);
    }
}
