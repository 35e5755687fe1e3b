//! Whose capacity objects these are: the label that the provisioner knows them by, and the owner that takes them along.

use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::{cluster::api::Api, flags::ProvisionerFlags};

/// The stock provisioner's `managed-by` label, so that each adopts the other's objects.
pub fn manager(node: Option<&str>) -> String {
    const BASE: &str = "external-provisioner";
    let fnv1a =
        |text: &str| text.bytes().fold(0x811c_9dc5_u32, |hash, b| (hash ^ u32::from(b)).wrapping_mul(0x0100_0193));
    let Some(node) = node else { return BASE.into() };
    match format!("{BASE}-{node}") {
        whole if whole.len() <= 63 => whole,
        _ if node.len() <= 52 => format!("{}-{:08x}-{node}", &BASE[..53 - node.len()], fnv1a(BASE)),
        whole => format!("{BASE}-{:08x}", fnv1a(&whole)),
    }
}

/// The owner reference, however long it takes to find: an object without it would outlive the driver.
pub async fn find(api: &Api, flags: &ProvisionerFlags) -> Option<Value> {
    let level = u8::try_from(flags.capacity_ownerref_level).ok()?;
    loop {
        match climb(api, flags, level).await {
            Ok(owner) => return Some(owner),
            Err(error) => tracing::error!(error = format!("{error:#}"), "cannot find the owner for capacity objects"),
        }
        tokio::time::sleep(Duration::from_secs(5)).await;
    }
}

async fn climb(api: &Api, flags: &ProvisionerFlags, level: u8) -> Result<Value> {
    let namespace = flags.namespace.as_deref().unwrap_or_default();
    let mut owner = json!({"apiVersion": "v1", "kind": "Pod", "name": flags.pod_name, "controller": true});
    // The last owner is known from its child's reference, so it need not be readable.
    for _ in 0..level.max(1) {
        let [version, kind, name] = ["apiVersion", "kind", "name"].map(|key| owner[key].as_str().unwrap_or_default());
        let object: Option<Value> =
            api.resource(version, &format!("{}s", kind.to_lowercase()), namespace).get(name).await?;
        let meta = &object.with_context(|| format!("{kind} {namespace}/{name} does not exist"))?["metadata"];
        if level == 0 {
            owner["uid"] = meta["uid"].clone();
            break;
        }
        let next = meta["ownerReferences"].as_array().into_iter().flatten().find(|next| next["controller"] == true);
        let next = next.with_context(|| format!("{kind} {namespace}/{name} has no controller"))?;
        owner = ["apiVersion", "kind", "name", "uid", "controller"]
            .into_iter()
            .map(|key| (key, next[key].clone()))
            .collect();
    }
    Ok(owner)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::objects::syntax::is_label_value;

    #[test]
    fn every_node_gets_a_legal_label_of_its_own() {
        assert_eq!(manager(Some("a")), "external-provisioner-a");
        assert!(manager(Some(&"n".repeat(52))).starts_with("e-"));
        let labels: std::collections::HashSet<_> = (1..=253).map(|length| manager(Some(&"n".repeat(length)))).collect();
        assert!(labels.len() == 253 && labels.iter().all(|label| is_label_value(label)));
    }
}
