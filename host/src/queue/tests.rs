use std::sync::Arc;

use tokio::time::{sleep, timeout};

use super::*;

const SECOND: Duration = Duration::from_secs(1);

fn queue(workers: usize) -> Queue {
    let lane = Lane { operation: "test", workers, tasks: workers };
    Queue::new("test", Backoff { start: SECOND, max: 8 * SECOND }, &[lane, lane])
}

/// Runs `queue` beside `script` for a minute. Keys that start with "hang" take 10 s, and those and "fail" fail.
/// Returns when each turn began.
async fn turns(queue: &Queue, script: impl Future<Output = ()>) -> Vec<(String, f64)> {
    let (log, start, stop) = (Arc::new(Mutex::new(Vec::new())), Instant::now(), CancellationToken::new());
    let run = queue.run(&stop, |key| {
        log.lock().push((key.to_string(), start.elapsed().as_secs_f64()));
        async move {
            assert!(&*key != "panic");
            if key.starts_with("hang") {
                sleep(10 * SECOND).await;
            }
            if key.starts_with("hang") || key.starts_with("fail") { Next::Retry } else { Next::Done }
        }
    });
    timeout(60 * SECOND, futures::future::join(run, script)).await.unwrap_err();
    log.lock().clone()
}

fn times(turns: &[(String, f64)], key: &str) -> Vec<f64> {
    turns.iter().filter(|(k, _)| k == key).map(|(_, time)| *time).collect()
}

#[tokio::test(start_paused = true)]
async fn failures_back_off_with_jitter_up_to_the_cap() {
    let queue = queue(4);
    let keys = ["fail-1", "fail-2", "panic"];
    keys.iter().for_each(|key| queue.add(&(*key).into(), &"a".into()));
    let turns = turns(&queue, async {}).await;
    for key in keys {
        let times = times(&turns, key);
        assert!(times.len() >= 6);
        for (pair, full) in times.windows(2).zip([1., 2., 4., 8., 8.]) {
            assert!((0.75 * full..=full + 0.01).contains(&(pair[1] - pair[0])), "{times:?}");
        }
    }
    assert_ne!(times(&turns, "fail-1"), times(&turns, "fail-2"));
}

#[tokio::test(start_paused = true)]
async fn an_add_cuts_backoff_short_but_never_overlaps_a_turn() {
    let queue = queue(4);
    let add = |key: &str| queue.add(&key.into(), &"a".into());
    add("fail");
    add("hang");
    let script = async {
        sleep(4 * SECOND).await;
        add("fail");
        add("hang");
    };
    let turns = turns(&queue, script).await;
    assert!(times(&turns, "fail").contains(&4.));
    assert_eq!(times(&turns, "hang")[..2], [0., 10.]);
}

#[tokio::test(start_paused = true)]
async fn hanging_work_delays_neither_another_lane_nor_new_work() {
    let queue = queue(4);
    (0..12).for_each(|n| queue.add(&format!("hang-{n}").into(), &"a".into()));
    let script = async {
        sleep(SECOND).await;
        queue.add_to(1, &"other-lane".into(), &"a".into());
        queue.add(&"other-group".into(), &"b".into());
        sleep(54 * SECOND).await;
        queue.add(&"late".into(), &"a".into());
    };
    let turns = turns(&queue, script).await;
    assert_eq!(["other-lane", "other-group", "late"].map(|key| times(&turns, key)), [[1.], [10.], [55.]]);
}

#[tokio::test(start_paused = true)]
async fn a_key_that_changes_lane_runs_once_and_there() {
    let queue = queue(1);
    queue.add(&"hang".into(), &"a".into());
    queue.add(&"moved".into(), &"a".into());
    queue.add_to(1, &"moved".into(), &"a".into());
    assert_eq!(times(&turns(&queue, async {}).await, "moved"), [0.]);
}
