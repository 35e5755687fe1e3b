//! The sidecar's metrics: first those of the stock sidecars, under their names and labels, then Sutler's own.
//! No label takes a value that a tenant can invent.

use std::sync::LazyLock;

use prometheus::{
    DEFAULT_BUCKETS, GaugeVec, HistogramOpts, HistogramVec, IntCounterVec, IntGaugeVec, Opts, core::Collector,
};

/// Declares metrics that register themselves on first use.
macro_rules! metrics {
    ($($name:ident: $kind:ident $metric:literal [$($label:literal),*] $help:literal $(, $buckets:expr)?;)*) => {$(
        #[doc = $help]
        pub static $name: LazyLock<$kind> =
            LazyLock::new(|| register($kind::new(metrics!(@options $metric $help $($buckets)?), &[$($label),*])));
    )*};
    (@options $metric:literal $help:literal) => { Opts::new($metric, $help) };
    (@options $metric:literal $help:literal $buckets:expr) => {
        HistogramOpts::new($metric, $help).buckets($buckets.to_vec())
    };
}

pub fn register<M: Collector + Clone + 'static>(metric: prometheus::Result<M>) -> M {
    let metric = metric.expect("a metric's name and labels are legal");
    prometheus::register(Box::new(metric.clone())).expect("a metric is declared once");
    metric
}

/// The label values of a metric that has no labels.
pub const UNLABELLED: &[&str] = &[];

const CALL_BUCKETS: [f64; 13] = [0.1, 0.25, 0.5, 1., 2.5, 5., 10., 15., 25., 50., 120., 300., 600.];
const QUEUE_BUCKETS: [f64; 10] = [1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 0.01, 0.1, 1., 10.];

metrics! {
    CALLS: HistogramVec "csi_sidecar_operations_seconds" ["driver_name", "method_name", "grpc_status_code"]
        "Time that CSI calls took", CALL_BUCKETS;
    CALLS_OF_MIGRATION_DRIVER: HistogramVec "csi_sidecar_operations_seconds"
        ["driver_name", "method_name", "grpc_status_code", "migrated"] "Time that CSI calls took", CALL_BUCKETS;

    WORKQUEUE_DEPTH: IntGaugeVec "workqueue_depth" ["name"] "Items ready for a worker";
    WORKQUEUE_UNFINISHED: GaugeVec "workqueue_unfinished_work_seconds" ["name"] "Summed age of the work in progress";
    WORKQUEUE_LONGEST: GaugeVec "workqueue_longest_running_processor_seconds" ["name"] "Age of the oldest work in progress";
    WORKQUEUE_ADDS: IntCounterVec "workqueue_adds_total" ["name"] "Items queued";
    WORKQUEUE_RETRIES: IntCounterVec "workqueue_retries_total" ["name"] "Items queued again after a failure";
    WORKQUEUE_WAIT: HistogramVec "workqueue_queue_duration_seconds" ["name"] "Time spent waiting for a worker", QUEUE_BUCKETS;
    WORKQUEUE_WORK: HistogramVec "workqueue_work_duration_seconds" ["name"] "Time that work took", QUEUE_BUCKETS;

    MASTER_STATUS: IntGaugeVec "leader_election_master_status" ["name"] "1 while this process holds a Lease";
    SLOW_RENEWALS: IntCounterVec "leader_election_slowpath_total" ["name"] "Renewals that had to read the Lease first";

    PROVISIONS: IntCounterVec "controller_persistentvolumeclaim_provision_total" ["class", "source"] "Volumes provisioned";
    PROVISION_FAILURES: IntCounterVec "controller_persistentvolumeclaim_provision_failed_total" ["class", "source"]
        "Failed attempts to provision";
    PROVISION_TIME: HistogramVec "controller_persistentvolumeclaim_provision_duration_seconds" ["class", "source"]
        "Time that successful attempts to provision took", DEFAULT_BUCKETS;
    DELETES: IntCounterVec "controller_persistentvolume_delete_total" ["class"] "Volumes deleted";
    DELETE_FAILURES: IntCounterVec "controller_persistentvolume_delete_failed_total" ["class"] "Failed attempts to delete";
    DELETE_TIME: HistogramVec "controller_persistentvolume_delete_duration_seconds" ["class"]
        "Time that successful attempts to delete took", DEFAULT_BUCKETS;
    CAPACITIES_GOAL: IntGaugeVec "csistoragecapacities_desired_goal" [] "CSIStorageCapacity objects that should exist";
    CAPACITIES_CURRENT: IntGaugeVec "csistoragecapacities_desired_current" [] "Those of them that do";
    CAPACITIES_OBSOLETE: IntGaugeVec "csistoragecapacities_obsolete" [] "CSIStorageCapacity objects due for deletion";

    LEADER: IntGaugeVec "sutler_leader" ["role"] "1 while this process acts in the role";
    DRIVER_CONNECTED: IntGaugeVec "sutler_driver_connected" [] "1 while the driver's socket is connected";
    POLICY_INFO: IntGaugeVec "sutler_policy_info" ["digest"] "The policy in force";
    POLICY_REJECTED: IntGaugeVec "sutler_policy_rejected" [] "1 while the policy's source cannot be loaded";
    POLICY_RELOADS: IntCounterVec "sutler_policy_reloads_total" ["result"] "Attempts to load a policy";
    JOURNAL_ENTRIES: IntGaugeVec "sutler_journal_entries" [] "Open journal entries";
    JOURNAL_UNSETTLED: IntGaugeVec "sutler_journal_unsettled_entries" [] "Open entries whose last attempt failed";
    JOURNAL_OLDEST: IntGaugeVec "sutler_journal_oldest_unsettled_seconds" [] "Age of the oldest such entry";
    JOURNAL_WRITES: IntCounterVec "sutler_journal_writes_total" [] "Journal pages written";
    QUEUE_DEPTH: IntGaugeVec "sutler_queue_depth" ["operation"] "Items ready, in progress or waiting to be retried";
    QUEUE_OLDEST: GaugeVec "sutler_queue_oldest_seconds" ["operation"] "Age of the oldest such item that is due or failing";
    DETACHES_HELD: IntGaugeVec "sutler_detach_held" [] "Detaches held because a healthy node uses the volume";
    IN_TREE_REFUSALS: IntCounterVec "sutler_in_tree_refusals_total" ["kind"] "Attempts refused for an in-tree volume";
    EVENTS_DROPPED: IntCounterVec "sutler_events_dropped_total" [] "Events that were not delivered";
}

/// Publishes, as zero, the metrics that alerts must be able to see before anything has happened.
pub fn init() {
    for gauge in
        [&DRIVER_CONNECTED, &POLICY_REJECTED, &JOURNAL_ENTRIES, &JOURNAL_UNSETTLED, &JOURNAL_OLDEST, &DETACHES_HELD]
    {
        gauge.with_label_values(UNLABELLED);
    }
    for counter in [&JOURNAL_WRITES, &EVENTS_DROPPED] {
        counter.with_label_values(UNLABELLED);
    }
    for result in ["loaded", "rejected"] {
        POLICY_RELOADS.with_label_values(&[result]);
    }
    for kind in ["claim", "volume", "attachment"] {
        IN_TREE_REFUSALS.with_label_values(&[kind]);
    }
}
