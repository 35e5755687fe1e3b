//! What would keep Sutler from doing all that the stock sidecars do now.
//!
//! The driver cannot be asked from here, so which permissions it needs is read from what it has left in the cluster.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::{
    authorization::v1::ResourceAttributes,
    core::v1::{Container, Pod},
    storage::v1::CSIDriver,
};
use serde::{Deserialize, de::IgnoredAny};

use super::{
    Finding, Level,
    permissions::{Account, shipped},
};
use crate::{
    cli::{Connection, Output, inventory::list},
    cluster::api::Api,
    flags::go,
    lease::Role,
    objects::{Attachment, Claim, Class, CsiNode, Meta, Volume, in_tree_plugin, syntax::is_dns_label},
    plan::SecretUse,
};

#[derive(clap::Args)]
#[group(skip)]
#[command(mut_arg("detach_guard", go::switch))]
pub struct Arguments {
    /// The CSI driver's name
    #[arg(long, value_name = "NAME")]
    driver: String,
    /// The sidecars' service account [default: that of the only pods that run them]
    #[arg(long, value_name = "[NAMESPACE/]NAME")]
    service_account: Option<String>,
    /// The roles to swap [default: provisioner, and attacher if the driver attaches]
    #[arg(long, value_delimiter = ',')]
    roles: Vec<Role>,
    /// Whether the attacher will run with its detach guard, which reads Nodes
    #[arg(long, default_value_t = true)]
    detach_guard: bool,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    pub(super) output: Output,
}

/// What the cluster shows of the driver.
struct Signs {
    /// Its own, and those of its in-tree plugin.
    classes: Vec<Class>,
    attaches: bool,
    topology: bool,
    capacity: bool,
    claims: ClaimSigns,
}

/// What the claims of those classes ask for.
#[derive(Default)]
struct ClaimSigns {
    snapshots: bool,
    attributes_classes: bool,
    other_namespaces: bool,
    /// Those that wait for an in-tree volume.
    in_tree: Vec<String>,
}

impl ClaimSigns {
    fn note(&mut self, claim: &Claim, is_in_tree: bool) {
        self.attributes_classes |= !claim.spec.volume_attributes_class_name.is_empty();
        if let Some(source) = claim.source() {
            self.snapshots |= source.kind == "VolumeSnapshot";
            self.other_namespaces |= *claim.namespace_of(source) != claim.metadata.namespace;
        }
        self.in_tree.extend((is_in_tree && claim.is_unbound()).then(|| format!("claim {claim}")));
    }
}

impl Arguments {
    pub(super) async fn check(&self) -> Result<Vec<Finding>> {
        let (api, namespace) = self.connection.connect().await?;
        let signs = self.signs(&api).await?;
        let account = self.account(&api, &namespace).await?;
        let mut findings = self.permissions(&api, &account, &signs).await?;
        findings.extend(self.in_tree(&api, &signs).await?);
        Ok(findings)
    }

    async fn signs(&self, api: &Api) -> Result<Signs> {
        let driver = self.driver.as_str();
        let object: Option<CSIDriver> = api.resource("storage.k8s.io/v1", "csidrivers", "").get(driver).await?;
        let mut classes = list::<Class>(api).await?;
        classes.retain(|class| class.provisioner == driver || Some(&*class.provisioner) == in_tree_plugin(driver));
        ensure!(object.is_some() || !classes.is_empty(), "no CSIDriver or StorageClass names the driver {driver}");
        let spec = object.map(|object| object.spec);
        let mut attaches = spec.as_ref().is_some_and(|spec| spec.attach_required != Some(false));
        if spec.is_none() {
            api.all::<Attachment>().each(|found: Attachment| attaches |= *found.spec.attacher == driver).await?;
        }
        let topology = list::<CsiNode>(api).await?.iter().any(|node| !node.topology_keys(driver).is_empty());
        let mut claims = ClaimSigns::default();
        let note = |claim: Claim| {
            if let Some(class) = classes.iter().find(|class| *class.metadata.name == *claim.class_name()) {
                claims.note(&claim, class.provisioner != driver);
            }
        };
        api.all::<Claim>().each(note).await?;
        Ok(Signs {
            classes,
            claims,
            attaches,
            topology,
            capacity: spec.is_some_and(|spec| spec.storage_capacity == Some(true)),
        })
    }

    async fn account(&self, api: &Api, namespace: &str) -> Result<Account> {
        if let Some(given) = &self.service_account {
            let (namespace, name) = given.split_once('/').unwrap_or((namespace, given));
            ensure!(is_dns_label(namespace), "{namespace:?} is not a namespace's name");
            let found: Option<IgnoredAny> = api.resource("v1", "serviceaccounts", namespace).get(name).await?;
            found.with_context(|| format!("there is no service account {name} in namespace {namespace}"))?;
            return Ok(Account { namespace: namespace.into(), name: name.into() });
        }
        let is_sidecar = |container: &Container| {
            let image = container.image.as_deref().unwrap_or_default();
            ["csi-provisioner", "csi-attacher", "external-provisioner"].iter().any(|name| image.contains(name))
        };
        let mut accounts = BTreeSet::new();
        let note = |pod: Pod| {
            let name = pod
                .spec
                .filter(|spec| spec.containers.iter().any(is_sidecar))
                .and_then(|spec| spec.service_account_name);
            accounts.extend(pod.metadata.namespace.zip(name));
        };
        api.resource("v1", "pods", &self.connection.namespace).each(note).await?;
        match &Vec::from_iter(accounts)[..] {
            [(namespace, name)] => Ok(Account { namespace: namespace.clone(), name: name.clone() }),
            [] => bail!("found no pod that runs csi-provisioner or csi-attacher; give --service-account"),
            several => {
                let names: Vec<_> = several.iter().map(|(namespace, name)| format!("{namespace}/{name}")).collect();
                bail!("several drivers run here; give --service-account, one of {}", names.join(", "))
            }
        }
    }

    async fn permissions(&self, api: &Api, account: &Account, signs: &Signs) -> Result<Vec<Finding>> {
        let provisions = self.roles.is_empty() || self.roles.contains(&Role::Provisioner);
        let attaches = if self.roles.is_empty() { signs.attaches } else { self.roles.contains(&Role::Attacher) };
        let except = |roles, resource: &str| {
            let mut wanted = account.wants(roles)?;
            wanted.retain(|wanted| wanted.resource.as_deref() != Some(resource));
            anyhow::Ok(wanted)
        };
        let provisioner = except(shipped!("provisioner"), if signs.attaches { "" } else { "volumeattachments" })?;
        let (named_secrets, any_secret) = secrets(&signs.classes);
        let needed = |applies, what, wanted| (applies, what, wanted, Level::Blocker, "Grant these before the swap.");
        let optional = |applies, what, wanted, advice| (applies, what, wanted, Level::Warning, advice);
        let in_use = |applies, what, wanted| {
            optional(provisions && applies, what, wanted, "Some claims use this. New ones that do would stay Pending.")
        };
        // The other verbs only protect a snapshot during its restore.
        let mut snapshots = account.wants(shipped!("snapshots"))?;
        snapshots.retain(|wanted| wanted.verb.as_deref() == Some("get"));
        let ClaimSigns { attributes_classes, other_namespaces, .. } = signs.claims;
        let checks = [
            needed(provisions, "provision", provisioner),
            needed(true, "hold Leases and the journal", account.wants(shipped!("leases"))?),
            needed(provisions && signs.topology, "read the topology", account.wants(shipped!("topology"))?),
            needed(provisions && signs.capacity, "publish capacity", account.wants(shipped!("capacity"))?),
            needed(!named_secrets.is_empty(), "read the classes' secrets", named_secrets),
            needed(attaches, "attach", except(shipped!("attacher"), "events")?),
            needed(attaches && self.detach_guard, "guard detaches", account.wants(shipped!("detach-guard"))?),
            in_use(signs.claims.snapshots, "restore snapshots", snapshots),
            in_use(attributes_classes, "read VolumeAttributesClasses", account.wants(shipped!("attributes-classes"))?),
            in_use(other_namespaces, "use sources in other namespaces", account.wants(shipped!("cross-namespace"))?),
            optional(
                any_secret,
                "read secrets in any namespace",
                account.wants(shipped!("secrets"))?,
                "A class names its secret with a template. Make sure that each such secret can be read.",
            ),
            optional(
                provisions,
                "run a policy",
                account.wants(shipped!("policy"))?,
                "The swap does not need these. Sutler's chart grants them.",
            ),
        ];
        let mut findings = Vec::new();
        for (_, what, wanted, level, advice) in checks.into_iter().filter(|check| check.0) {
            let check = format!("Permissions of {}/{} to {what}", account.namespace, account.name);
            findings.push(Finding::new(check, account.lacks(api, &wanted).await?, level, advice));
        }
        Ok(findings)
    }

    async fn in_tree(&self, api: &Api, signs: &Signs) -> Result<Vec<Finding>> {
        #[derive(Deserialize)]
        struct AnyVolume {
            metadata: Meta,
            spec: BTreeMap<String, IgnoredAny>,
        }

        let classes = signs.classes.iter().filter(|class| class.provisioner != self.driver);
        let classes: Vec<String> = classes.map(|class| class.metadata.name.to_string()).collect();
        let mut used = Vec::new();
        if let Some(field) = in_tree_plugin(&self.driver).and_then(source_field) {
            let note =
                |pv: AnyVolume| used.extend(pv.spec.contains_key(field).then(|| format!("PV {}", pv.metadata.name)));
            api.all::<Volume>().each(note).await?;
        }
        used.extend(signs.claims.in_tree.iter().cloned());
        Ok(vec![
            Finding::new(
                "In-tree volumes",
                used,
                Level::Blocker,
                "Stock translates these for the driver. Sutler would not create, attach or delete them.",
            ),
            Finding::new(
                "In-tree classes",
                classes,
                Level::Warning,
                "They are harmless while unused. A new claim of one would stay Pending, with an event.",
            ),
        ])
    }
}

/// The reads of the secrets that the classes name outright, and whether any class names one with a template.
fn secrets(classes: &[Class]) -> (Vec<ResourceAttributes>, bool) {
    let uses =
        |class: &Class| [SecretUse::Provisioner, SecretUse::ControllerPublish].map(|u| u.template(&class.parameters));
    let references = classes.iter().flat_map(uses).filter_map(|found| found.ok()?);
    let (templates, named): (BTreeSet<_>, _) = (references.map(|secret| (secret.namespace, secret.name)))
        .partition(|(namespace, name)| namespace.contains('$') || name.contains('$'));
    let read = |(namespace, name)| ResourceAttributes {
        verb: Some("get".into()),
        resource: Some("secrets".into()),
        namespace: Some(namespace),
        name: Some(name),
        ..ResourceAttributes::default()
    };
    (named.into_iter().map(read).collect(), !templates.is_empty())
}

/// The field of a PV's spec that an in-tree plugin's volumes have. A static one has no annotation to go by.
fn source_field(plugin: &str) -> Option<&'static str> {
    Some(match plugin.strip_prefix("kubernetes.io/")? {
        "aws-ebs" => "awsElasticBlockStore",
        "gce-pd" => "gcePersistentDisk",
        "azure-disk" => "azureDisk",
        "azure-file" => "azureFile",
        "cinder" => "cinder",
        "vsphere-volume" => "vsphereVolume",
        "portworx-volume" => "portworxVolume",
        _ => return None,
    })
}
