//! Claims and attachments that Sutler must treat as the stock sidecars do.
//!
//! The YAML files here hold the cases, and `stock/` what the stock sidecars did with each. `make test` holds Sutler to
//! that record; `make test-stock` holds both to each other, and the record to stock.
//!
//! In the files, `$rig` is the namespace and starts every cluster-wide name, `$driver` is the driver's name, and `$csi`
//! is `csi.storage.k8s.io`.

pub mod fixtures;
mod life;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use futures::future::join_all;
use serde::Deserialize;

use crate::harness::*;

/// One deployment of a driver and its sidecars, and the file of cases that it is given.
pub struct Suite {
    pub name: &'static str,
    file: &'static str,
    capabilities: &'static [Capability],
    topology: bool,
    provisioner: &'static [&'static str],
    attacher: &'static [&'static str],
}

const PLAIN: Suite = Suite {
    name: "plain",
    file: "plain",
    capabilities: &[Capability::PublishUnpublishVolume],
    topology: false,
    provisioner: &[],
    attacher: &[],
};
const ZONED: Suite = Suite { name: "zoned", file: "topology", capabilities: &[], topology: true, ..PLAIN };

pub const SUITES: &[Suite] = &[
    PLAIN,
    Suite { name: "secrets", file: "secrets", ..PLAIN },
    Suite { name: "attachments", file: "attachments", ..PLAIN },
    Suite {
        name: "flagged",
        file: "flagged",
        capabilities: &[
            Capability::PublishUnpublishVolume,
            Capability::PublishReadonly,
            Capability::SingleNodeMultiWriter,
        ],
        topology: true,
        provisioner: &[
            "--extra-create-metadata",
            "--default-fstype=ext4",
            "--controller-publish-readonly",
            "--volume-name-prefix=disk",
            "--volume-name-uuid-length=16",
            "--feature-gates=Topology=false",
        ],
        attacher: &["-default-fstype=btrfs", "-feature-gates=MutableCSINodeAllocatableCount=false"],
    },
    Suite {
        name: "sources",
        file: "sources",
        capabilities: &[Capability::CreateDeleteSnapshot, Capability::CloneVolume, Capability::ModifyVolume],
        provisioner: &["--feature-gates=CrossNamespaceVolumeDataSource=true"],
        ..PLAIN
    },
    ZONED,
    Suite { name: "strict", provisioner: &["--strict-topology", "--immediate-topology=false"], ..ZONED },
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    /// What exists before any case.
    #[serde(default)]
    objects: Vec<Value>,
    cases: BTreeMap<String, Case>,
}

/// A claim with a class of its own, unless it has a `volume`. Values are merge patches on small valid objects.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Case {
    parameters: Value,
    class: Value,
    spec: Value,
    annotations: Value,
    /// The scheduler's choice.
    node: Option<String>,
    /// The patches for [`fixtures::snapshot`], which the claim restores.
    snapshot: Option<Value>,
    /// The patches for [`fixtures::original`], which the claim clones.
    original: Option<Value>,
    /// A static PV, in place of the claim.
    volume: Option<Value>,
    attachment: Value,
    /// The claim fails, and Sutler's event has these words.
    refused: Option<String>,
    /// The attachment fails, and Sutler's status has these words.
    unattached: Option<String>,
    /// The claim is not for this provisioner to serve.
    ignored: bool,
    /// The static PV is released from the start, so it is deleted and never attached.
    released: bool,
    /// The patch that makes stock's outcome into Sutler's. `docs/compatibility.md` gives the reason for each.
    differs: Value,
}

/// What became of each case: the driver's requests, the PV, the attachment and the events.
pub type Outcomes = BTreeMap<String, Value>;

/// The two binaries of a deployment.
pub enum Sidecars {
    Sutler,
    Stock(PathBuf),
}

impl Suite {
    fn read(&self, rig: &str) -> Result<File> {
        let path = sutler_kit::workspace().join(format!("host/tests/e2e/cases/{}.yaml", self.file));
        let text = std::fs::read_to_string(&path)?.replace("$driver", "$rig.kit.sutler.io");
        let text = text.replace("$rig", rig).replace("$csi", "csi.storage.k8s.io");
        serde_saphyr::from_str(&text).with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn record_path(&self) -> PathBuf {
        sutler_kit::workspace().join(format!("host/tests/e2e/cases/stock/{}.json", self.name))
    }

    /// What the stock sidecars did when they were last recorded.
    pub fn recorded(&self) -> Result<Outcomes> {
        Ok(serde_json::from_slice(&std::fs::read(self.record_path())?)?)
    }

    /// What Sutler should do, given what stock did.
    pub fn intended(&self, mut stock: Outcomes) -> Result<Outcomes> {
        for (name, case) in self.read("$rig")?.cases {
            let outcome = stock.entry(name).or_default();
            *outcome = fixtures::patched(outcome.take(), &case.differs);
        }
        Ok(stock)
    }

    pub async fn run(&self, sidecars: &Sidecars) -> Result<Outcomes> {
        let is_stock = matches!(sidecars, Sidecars::Stock(_));
        let setup = Setup::named(&format!("{}-{}", self.name, if is_stock { "stock" } else { "sutler" }));
        let setup = setup.on(&fixtures::extended_plane().await?).capabilities(self.capabilities).quiet();
        let grants = ["attacher", "topology", "secrets", "snapshots", "attributes-classes", "cross-namespace"];
        let rig = setup.driver(|driver| driver.topology = self.topology).grants(&grants).start().await?;
        rig.driver.script(life::misbehave);
        rig.add_node("a", "east").await?;

        // Everything exists before the sidecars do, so that no cache can be behind.
        let file = self.read(&rig.name)?;
        for object in file.objects {
            fixtures::create(&rig.client, object).await?;
        }
        let lives = file.cases.iter().map(|(name, case)| life::Life::begin(&rig, name, case, !is_stock));
        let (ignored, others): (Vec<_>, _) = in_parallel(lives).await?.into_iter().partition(|life| life.case.ignored);

        let (provisioner, attacher) = match sidecars {
            Sidecars::Sutler => (sutler(&rig), sutler(&rig).arg("--roles=attacher")),
            Sidecars::Stock(folder) => {
                let groups = ["snapshot.storage.k8s.io", "gateway.networking.k8s.io"];
                let rules = json!([{"apiGroups": groups, "resources": ["*"], "verbs": ["watch"]}]);
                rig.grant_rules("stock", true, &rules).await?;
                (rig.sidecar(folder.join("csi-provisioner")), rig.sidecar(folder.join("csi-attacher")))
            }
        };
        let unthrottled = ["--kube-api-qps=1000", "--kube-api-burst=1000"];
        let _provisioner = provisioner.args(&unthrottled).args(self.provisioner).start().await?;
        let _attacher = attacher.args(&unthrottled).args(self.attacher).start().await?;

        // By the time that the others have lived their lives, the ignored have had their chance.
        let mut outcomes = Outcomes::new();
        for lives in [others, ignored] {
            outcomes.extend(join_all(lives.into_iter().map(life::Life::outcome)).await);
        }
        Ok(outcomes)
    }

    /// One line for each value that is not as expected.
    pub fn differences(&self, expected: &Outcomes, seen: &Outcomes) -> Vec<String> {
        differences(self.name, &json!(expected), &json!(seen))
    }
}

fn differences(path: &str, expected: &Value, seen: &Value) -> Vec<String> {
    match (expected, seen) {
        _ if expected == seen => Vec::new(),
        (_, Value::Object(seen)) if seen.contains_key("stuck") => vec![format!("{path}: {}", seen["stuck"])],
        (Value::Object(left), Value::Object(right)) => {
            let keys: BTreeSet<_> = left.keys().chain(right.keys()).collect();
            keys.into_iter().flat_map(|key| differences(&format!("{path}/{key}"), &expected[key], &seen[key])).collect()
        }
        _ => vec![format!("{path}: expected {expected}, but saw {seen}")],
    }
}
