//! One test's share of a control plane: a driver, a namespace, a class and a service account of its own.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Client;
use serde_json::json;

use crate::driver::{Capability, DriverOptions};
use crate::{ControlPlane, Driver, Launch, PlaneOptions, Proxy};

/// The name of the policy's ConfigMap, which the shipped RBAC lets the sidecar read.
pub const POLICY_CONFIGMAP: &str = "sutler-policy";

/// How to set a [`Rig`] up.
pub struct Setup {
    name: String,
    plane: Plane,
    driver: DriverOptions,
    grants: Vec<&'static str>,
    quiet: bool,
}

enum Plane {
    Shared,
    Own(PlaneOptions),
    Given(Arc<ControlPlane>),
}

impl Setup {
    /// A rig named after `label` on the shared control plane, with the provisioner's permissions.
    pub fn new(label: &str) -> Self {
        static RIGS: AtomicUsize = AtomicUsize::new(1);
        Self::named(&format!("{label}-{}", RIGS.fetch_add(1, Ordering::Relaxed)))
    }

    /// Like [`Setup::new`], with exactly this name.
    pub fn named(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            plane: Plane::Shared,
            driver: DriverOptions { name: format!("{name}.kit.sutler.io"), ..DriverOptions::default() },
            grants: vec!["provisioner", "leases"],
            quiet: false,
        }
    }

    /// A control plane of its own, for a test that restarts it or fills it with hundreds of objects.
    pub fn own_plane(self, options: PlaneOptions) -> Self {
        Self { plane: Plane::Own(options), ..self }
    }

    pub fn on(self, plane: &Arc<ControlPlane>) -> Self {
        Self { plane: Plane::Given(plane.clone()), ..self }
    }

    /// A driver that attaches, and the attacher's permissions.
    pub fn attaching(self) -> Self {
        self.capabilities(&[Capability::PublishUnpublishVolume]).grants(&["attacher", "detach-guard"])
    }

    /// A driver with topology, and the permissions for it.
    pub fn topology(self) -> Self {
        self.driver(|driver| driver.topology = true).grants(&["topology"])
    }

    /// More capabilities for the driver.
    pub fn capabilities(self, capabilities: &[Capability]) -> Self {
        self.driver(|driver| driver.capabilities.extend(capabilities))
    }

    pub fn driver(mut self, change: impl FnOnce(&mut DriverOptions)) -> Self {
        change(&mut self.driver);
        self
    }

    /// More permissions, by the names of files in `deploy/chart/rbac`.
    pub fn grants(mut self, grants: &[&'static str]) -> Self {
        self.grants.extend(grants);
        self
    }

    /// These permissions and no others.
    pub fn only_grants(self, grants: &[&'static str]) -> Self {
        Self { grants: grants.to_vec(), ..self }
    }

    /// Sidecars do not print the end of their log when dropped. The test runner shows that only on failure.
    pub fn quiet(self) -> Self {
        Self { quiet: true, ..self }
    }

    pub async fn start(self) -> Result<Rig> {
        let plane = match self.plane {
            Plane::Shared => ControlPlane::shared().await?,
            Plane::Own(options) => ControlPlane::start(options).await?,
            Plane::Given(plane) => plane,
        };
        let dir = plane.dir().join(&self.name);
        std::fs::create_dir(&dir)?;
        let driver = Driver::start(&dir.join("csi.sock"), self.driver)?;
        let rig = Rig { driver, client: plane.client().await?, name: self.name, dir, quiet: self.quiet, plane };
        rig.namespace(&rig.name).create().await?;
        rig.class(&rig.name).create().await?;
        rig.create_account().await?;
        rig.grant(&self.grants).await?;
        Ok(rig)
    }
}

/// Everything that one sidecar needs around it. Rigs on one control plane do not disturb each other.
pub struct Rig {
    pub driver: Driver,
    /// An administrator's client.
    pub client: Client,
    /// The name of its namespace, which holds its claims, Leases and policy, and of its default class.
    pub name: String,
    dir: PathBuf,
    quiet: bool,
    pub plane: Arc<ControlPlane>,
}

impl Rig {
    /// A rig with the defaults of [`Setup::new`].
    pub async fn new(label: &str) -> Result<Self> {
        Setup::new(label).start().await
    }

    /// The folder of its socket, kubeconfigs and logs.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// The kubeconfig of the sidecar's service account.
    pub fn kubeconfig(&self) -> PathBuf {
        self.dir.join("sidecar.kubeconfig")
    }

    /// A name for a cluster-wide object that no other rig uses.
    pub fn scoped(&self, name: &str) -> String {
        format!("{}-{name}", self.name)
    }

    /// The name of the provisioner's Lease.
    pub fn provisioner_lease(&self) -> String {
        self.driver.name().replace('.', "-")
    }

    /// The name of the attacher's Lease.
    pub fn attacher_lease(&self) -> String {
        format!("external-attacher-leader-{}", self.provisioner_lease())
    }

    /// Starts a proxy to the API server that acts as the sidecar's service account.
    pub async fn proxy(&self) -> Result<Proxy> {
        Proxy::start(&self.kubeconfig()).await
    }

    /// Prepares to run `binary`, which is Sutler or a stock sidecar, against this rig.
    pub fn sidecar(&self, binary: impl AsRef<Path>) -> Launch {
        Launch::new(binary.as_ref(), &self.dir, self.kubeconfig(), self.quiet)
            .arg(format!("--csi-address={}", self.driver.socket().display()))
            .arg(format!("--leader-election-namespace={}", self.name))
    }

    /// Writes the policy's ConfigMap: `policy.yaml`, and each module under its key.
    pub async fn set_policy(&self, policy: &str, modules: &[(&str, &[u8])]) -> Result<ConfigMap> {
        let modules: serde_json::Map<_, _> =
            modules.iter().map(|(key, bytes)| (key.to_string(), json!(ByteString(bytes.to_vec())))).collect();
        self.draft(POLICY_CONFIGMAP).with(json!({"data": {"policy.yaml": policy}, "binaryData": modules})).put().await
    }

    /// Writes a policy that runs the bundled `naming` plugin with `template`.
    pub async fn set_naming_policy(&self, template: &str) -> Result<ConfigMap> {
        let policy = format!(
            "plugins:\n  - name: naming\n    module: naming.wasm\n    settings:\n      template: {}\n",
            json!(template)
        );
        self.set_policy(&policy, &[("naming.wasm", &crate::plugins::component("naming")?)]).await
    }
}
