//! The plan that the stock provisioner would follow, and how any plan becomes a decision.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::{Decision, Name, Plan, Request, SecretUse, secrets, topology::Topology};
use crate::objects::{AccessMode, Map, ReclaimPolicy};

/// Class parameters under this prefix speak to the sidecar, not to the driver.
pub const RESERVED_PREFIX: &str = "csi.storage.k8s.io/";

/// The stock flags that shape a request.
#[derive(Clone, Debug, clap::Args)]
#[group(skip)]
pub struct Settings {
    /// Start of a volume's name, when no plugin chooses one
    #[arg(long, default_value = "pvc", value_name = "TEXT")]
    pub volume_name_prefix: String,
    /// Characters of the claim's UID in that name; -1 keeps it whole
    #[arg(long, default_value_t = -1, value_name = "N", allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(i8).range(-1..=32))]
    pub volume_name_uuid_length: i8,
    /// Filesystem type when the class, or for the attacher the PV, gives none
    #[arg(long, default_value = "", hide_default_value = true, value_name = "TYPE")]
    pub default_fstype: String,
    /// Add the claim's and the PV's names to the driver's parameters
    #[arg(long)]
    pub extra_create_metadata: bool,
    /// Mark a PV read-only when its only access mode is ReadOnlyMany
    #[arg(long)]
    pub controller_publish_readonly: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            volume_name_prefix: "pvc".into(),
            volume_name_uuid_length: -1,
            default_fstype: String::new(),
            extra_create_metadata: false,
            controller_publish_readonly: false,
        }
    }
}

/// The deprecated way to give the filesystem type, which also reaches the driver.
pub(super) fn is_bare_fs_type(key: &str) -> bool {
    key.eq_ignore_ascii_case("fstype")
}

impl Plan {
    pub fn stock(request: &Request, settings: &Settings) -> Result<Self> {
        let (claim, class) = (&request.claim, &request.class);
        ensure!(claim.spec.selector.is_none(), "a claim with a selector cannot be provisioned");
        ensure!(!settings.volume_name_prefix.is_empty(), "--volume-name-prefix is empty");
        let uid = match usize::try_from(settings.volume_name_uuid_length) {
            Ok(length) => claim.metadata.uid.chars().filter(|c| *c != '-').take(length).collect(),
            Err(_) => claim.metadata.uid.to_string(),
        };

        let mut parameters = Map::new();
        let mut fs_type = None;
        for (key, value) in &class.parameters {
            let reserved = key.strip_prefix(RESERVED_PREFIX);
            if reserved == Some("fstype") || is_bare_fs_type(key) {
                ensure!(fs_type.replace(value).is_none(), "the class gives the filesystem type twice, once as {key}");
            } else if reserved.is_some_and(|key| !secrets::is_reference_key(key)) {
                bail!("the class has the unknown parameter {key}; keys under {RESERVED_PREFIX} are reserved");
            }
            if reserved.is_none() {
                parameters.insert(key.clone(), value.clone());
            }
        }
        let mut secrets = BTreeMap::new();
        for secret in SecretUse::ALL {
            secrets.extend(secret.template(&class.parameters)?.map(|template| (secret, template)));
        }

        Ok(Self {
            name: Name::Stock(format!("{}-{uid}", settings.volume_name_prefix)),
            parameters,
            size: claim.requested_bytes(),
            fs_type: fs_type.filter(|name| !name.is_empty()).unwrap_or(&settings.default_fstype).clone(),
            mount_options: class.mount_options.clone(),
            preferred: request.topology.as_ref().map(|topology| topology.preferred.clone()).unwrap_or_default(),
            labels: Map::new(),
            annotations: Map::new(),
            reclaim_policy: class.reclaim_policy.unwrap_or(ReclaimPolicy::Delete),
            secrets,
        })
    }

    /// Fixes the name, and with it all that depends on the name.
    pub fn decide(self, request: &Request, settings: &Settings) -> Result<Decision> {
        let name = self.name.resolve(&request.claim.metadata.uid).map_err(|problem| anyhow!(problem))?;
        let exact = matches!(self.name, Name::Exact(_));
        self.decide_as(name, exact, request, settings)
    }

    /// Like [`Self::decide`], under a name that an earlier attempt has pinned.
    pub fn decide_as(mut self, name: String, exact: bool, request: &Request, settings: &Settings) -> Result<Decision> {
        let (claim, class) = (&request.claim, &request.class);
        for (key, value) in &mut self.parameters {
            if is_bare_fs_type(key) && !value.is_empty() {
                value.clone_from(&self.fs_type);
            } else if class.parameters.get(key) != Some(value) {
                // The class's own values reach the driver untouched, as with the stock provisioner.
                *value = value.replace("${pv.name}", &name);
            }
        }
        if settings.extra_create_metadata {
            let meta = &claim.metadata;
            for (key, value) in [("pvc/name", &*meta.name), ("pvc/namespace", &meta.namespace), ("pv/name", &name)] {
                self.parameters.insert(format!("{RESERVED_PREFIX}{key}"), value.into());
            }
        }
        for (secret, reference) in &mut self.secrets {
            *reference = secrets::resolve(reference, &name, &claim.metadata)
                .with_context(|| format!("the {} secret", secret.as_str()))?;
        }
        let topology = request.topology.as_ref();
        Ok(Decision {
            name,
            exact,
            size: self.size,
            access_modes: claim.spec.access_modes.clone(),
            volume_mode: claim.spec.volume_mode,
            fs_type: self.fs_type,
            mount_options: self.mount_options,
            parameters: self.parameters,
            mutable_parameters: request.mutable_parameters.clone(),
            attributes_class: claim.spec.volume_attributes_class_name.to_string(),
            source: None,
            topology: topology.map(|t| Topology { requisite: t.requisite.clone(), preferred: self.preferred }),
            node: claim.selected_node().unwrap_or_default().into(),
            secrets: self.secrets,
            class: class.metadata.name.to_string(),
            reclaim_policy: if exact { ReclaimPolicy::Retain } else { self.reclaim_policy },
            read_only: settings.controller_publish_readonly && claim.spec.access_modes == [AccessMode::ReadOnlyMany],
            labels: self.labels,
            annotations: self.annotations,
            policy: String::new(),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::plan::fixtures::{UID, request};

    fn decide(parameters: Value, change: impl FnOnce(&mut Plan)) -> Result<Decision> {
        let (request, settings) = (request(parameters), Settings::default());
        let mut plan = Plan::stock(&request, &settings)?;
        change(&mut plan);
        plan.decide(&request, &settings)
    }

    #[test]
    fn reserved_parameters_are_withheld_and_secrets_follow_the_final_name() {
        let parameters = json!({
            "type": "${pv.name}",
            "csi.storage.k8s.io/fstype": "xfs",
            "csi.storage.k8s.io/secret-name": "${pv.name}",
            "csi.storage.k8s.io/secret-namespace": "${pvc.namespace}",
            "csiNodeStageSecretName": "${pvc.name}-${pvc.annotations['team/key']}",
            "csiNodeStageSecretNamespace": "keys",
        });
        let decision = decide(parameters, |plan| {
            plan.name = Name::Exact("mine".into());
            plan.parameters.insert("dir".into(), "shop/${pv.name}".into());
        })
        .unwrap();
        assert_eq!((&*decision.parameters["type"], &*decision.parameters["dir"]), ("${pv.name}", "shop/mine"));
        assert_eq!(decision.parameters.len(), 4);
        assert_eq!((&*decision.fs_type, decision.reclaim_policy), ("xfs", ReclaimPolicy::Retain));
        assert_eq!(json!(decision.secrets[&SecretUse::NodeStage]), json!({"namespace": "keys", "name": "data-gold"}));
        assert_eq!(json!(decision.secrets[&SecretUse::NodeExpand]), json!({"namespace": "shop", "name": "mine"}));
    }

    #[test]
    fn the_deprecated_filesystem_parameter_follows_the_plan() {
        let decision = decide(json!({"fsType": "ext4"}), |plan| plan.fs_type = "xfs".into()).unwrap();
        assert_eq!((&*decision.name, &*decision.parameters["fsType"]), (&*format!("pvc-{UID}"), "xfs"));
    }

    #[test]
    fn a_bad_class_is_explained() {
        let secret =
            |name, namespace| json!({"csiProvisionerSecretName": name, "csiProvisionerSecretNamespace": namespace});
        for (parameters, expected) in [
            (json!({"csi.storage.k8s.io/typo": ""}), "unknown parameter csi.storage.k8s.io/typo"),
            (json!({"csi.storage.k8s.io/fstype": "a", "FSTYPE": "b"}), "twice"),
            (json!({"csi.storage.k8s.io/secret-name": "a"}), "must set both"),
            (json!({"csiProvisionerSecretName": "a", "csi.storage.k8s.io/provisioner-secret-name": "a"}), "sets both"),
            (secret("", "a"), "is empty"),
            (secret("a", "${pvc.name}"), "has no value here"),
            (secret("${pvc.annotations['none']}", "a"), "has no value here"),
            (secret("$word", "a"), "not a secret's name"),
            (secret("${pv.name", "a"), "unclosed"),
        ] {
            let error = format!("{:#}", decide(parameters, |_| ()).unwrap_err());
            assert!(error.contains(expected), "{error}");
        }
    }
}
