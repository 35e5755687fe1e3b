//! The two rules that stand between a deleted attachment and its unpublish. Nothing here does I/O.
//!
//! First, a publish whose outcome is unknown is settled, or it could land after the unpublish and strand the disk.
//! Second, a disk is not pulled from a healthy node that has it mounted, which would corrupt its filesystem.

use std::time::Duration;

use crate::objects::{Attachment, Node};

/// Lets a held detach go ahead.
pub const RELEASE: &str = "sutler.io/release";

pub fn is_released(attachment: &Attachment) -> bool {
    attachment.metadata.annotation(RELEASE).is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

#[derive(Debug, PartialEq)]
pub enum Hold {
    /// The attachment was deleted under a running pod.
    WhileMounted,
    /// The node is slow to unmount, or a pod that has come back merely wants the volume and must not wait for ever.
    AtMost(Duration),
}

/// Whether to hold a detach. `left` is what remains of the limit, counted from the deletion.
pub fn hold(node: Option<&Node>, driver: &str, handle: &str, left: Duration) -> Option<Hold> {
    let node = node.filter(|node| node.is_ready() && !node.is_out_of_service() && node.uses(driver, handle))?;
    if node.lists_attached(driver, handle) {
        Some(Hold::WhileMounted)
    } else {
        (!left.is_zero()).then_some(Hold::AtMost(left))
    }
}

/// What is known when an uncertain publish is about to be repeated.
pub struct Unsettled {
    pub node_is_gone: bool,
    pub node_is_out_of_service: bool,
    pub is_wanted_elsewhere: bool,
    pub left: Duration,
}

impl Unsettled {
    pub fn reason_to_stop(&self) -> Option<&'static str> {
        let reasons = [
            (self.node_is_gone, "the node is gone"),
            (self.node_is_out_of_service, "the node is out of service"),
            (self.is_wanted_elsewhere, "the volume has an attachment on another node"),
            (self.left.is_zero(), "--attach-settle-limit has passed"),
        ];
        reasons.into_iter().find_map(|(holds, reason)| holds.then_some(reason))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_healthy_node_that_uses_the_volume_holds_it() {
        let minute = Duration::from_secs(60);
        for (state, left, expected) in [
            ("ready in-use attached", minute, Some(Hold::WhileMounted)),
            ("ready in-use attached", Duration::ZERO, Some(Hold::WhileMounted)),
            ("ready in-use", minute, Some(Hold::AtMost(minute))),
            ("ready in-use", Duration::ZERO, None),
            ("ready attached", minute, None),
            ("in-use attached", minute, None),
            ("ready in-use attached tainted", minute, None),
        ] {
            let name = |flag| format!("kubernetes.io/csi/d^{}", if state.contains(flag) { "h" } else { "other" });
            let taint = if state.contains("tainted") { "node.kubernetes.io/out-of-service" } else { "other" };
            let node = json!({"spec": {"taints": [{"key": taint}]}, "status": {
                "conditions": [{"type": "Ready", "status": if state.contains("ready") { "True" } else { "Unknown" }}],
                "volumesInUse": [name("in-use"), "kubernetes.io/csi/another-driver^h"],
                "volumesAttached": [{"name": name("attached")}],
            }});
            assert_eq!(hold(Some(&serde_json::from_value(node).unwrap()), "d", "h", left), expected, "{state}");
        }
        assert_eq!(hold(None, "d", "h", minute), None);
    }
}
