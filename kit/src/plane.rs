//! Launches etcd, kube-apiserver and kube-controller-manager on loopback, as whoever runs us.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use crate::etcd::Etcd;
use crate::process::{Process, Scratch, free_port};
use crate::{tools, until};

/// What to start.
#[derive(Clone)]
pub struct PlaneOptions {
    /// The controller manager's `--controllers`. With none it is not started.
    pub controllers: Vec<&'static str>,
    /// Whether etcd waits for the disk, as it would in production.
    pub fsync: bool,
    /// More flags for the API server.
    pub apiserver_args: Vec<String>,
}

impl Default for PlaneOptions {
    /// The controllers that bind, release and protect claims and volumes.
    fn default() -> Self {
        let controllers = vec![
            "persistentvolume-binder-controller",
            "persistentvolume-protection-controller",
            "persistentvolumeclaim-protection-controller",
        ];
        Self { controllers, fsync: false, apiserver_args: Vec::new() }
    }
}

impl PlaneOptions {
    /// No controller manager, so nothing is bound or released; and no protection finalizers, which it would remove.
    pub fn bare() -> Self {
        let apiserver_args = vec!["--disable-admission-plugins=StorageObjectInUseProtection".to_owned()];
        Self { controllers: Vec::new(), apiserver_args, ..Self::default() }
    }
}

/// A running control plane. Dropping it stops the processes and removes their files.
pub struct ControlPlane {
    // Dropped in this order: the processes, then their folder.
    controller_manager: Option<Process>,
    apiserver: Mutex<Process>,
    pub etcd: Etcd,
    apiserver_args: Vec<String>,
    url: String,
    scratch: Scratch,
}

impl ControlPlane {
    /// The one control plane that the tests of a process share, started on first use.
    pub async fn shared() -> Result<Arc<Self>> {
        static SHARED: OnceCell<Result<Arc<ControlPlane>>> = OnceCell::const_new();
        let started = SHARED.get_or_init(|| Self::start(PlaneOptions::default())).await;
        started.as_ref().cloned().map_err(|error| anyhow!("{error:#}"))
    }

    /// Starts a control plane and waits until its API server is ready.
    pub async fn start(options: PlaneOptions) -> Result<Arc<Self>> {
        let scratch = Scratch::new()?;
        let dir = &scratch.path;
        let token = write_credentials(dir)?;
        let etcd = Etcd::start(dir, options.fsync).await?;

        let port = free_port()?;
        let mut apiserver_args = Vec::from(APISERVER_ARGS.map(String::from));
        apiserver_args.extend([format!("--etcd-servers={}", etcd.url), format!("--secure-port={port}")]);
        apiserver_args.extend(options.apiserver_args);

        let apiserver = Mutex::new(run(dir, "kube-apiserver", &apiserver_args)?);

        let url = format!("https://127.0.0.1:{port}");
        let mut plane = Self { controller_manager: None, apiserver, etcd, apiserver_args, url, scratch };
        plane.write_kubeconfig(&plane.kubeconfig(), &token, "default")?;
        plane.ready().await?;
        if !options.controllers.is_empty() {
            let mut args = Vec::from(CONTROLLER_MANAGER_ARGS.map(String::from));
            args.push(format!("--controllers={}", options.controllers.join(",")));
            plane.controller_manager = Some(run(plane.dir(), "kube-controller-manager", &args)?);
        }
        Ok(Arc::new(plane))
    }

    /// The folder of its files: logs, `apiserver.crt`, and whatever callers add. It goes with the control plane.
    pub fn dir(&self) -> &Path {
        &self.scratch.path
    }

    /// The API server's address.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The administrator's kubeconfig.
    pub fn kubeconfig(&self) -> PathBuf {
        self.dir().join("admin.kubeconfig")
    }

    /// An administrator's client, which lives as long as the calling runtime.
    pub async fn client(&self) -> Result<Client> {
        Ok(Client::try_from(client_config(&self.kubeconfig()).await?)?)
    }

    /// Kills the API server, starts it again on the same port, and waits until it is ready.
    pub async fn restart_apiserver(&self) -> Result<()> {
        {
            let mut apiserver = self.apiserver.lock();
            apiserver.kill();
            *apiserver = run(self.dir(), "kube-apiserver", &self.apiserver_args)?;
        }
        self.ready().await
    }

    /// Writes a kubeconfig for the holder of `token`.
    pub fn write_kubeconfig(&self, path: &Path, token: &str, namespace: &str) -> Result<()> {
        let cluster = json!({"server": self.url, "certificate-authority": self.dir().join("apiserver.crt")});
        write_kubeconfig(path, cluster, json!({"token": token}), namespace)
    }

    async fn ready(&self) -> Result<()> {
        let client = self.client().await?;
        until("the API server is ready", async || {
            self.etcd.process.ensure_running()?;
            self.apiserver.lock().ensure_running()?;
            Ok(client.request_text(http::Request::get("/readyz").body(Vec::new())?).await.is_ok())
        })
        .await
    }
}

const APISERVER_ARGS: [&str; 13] = [
    "--bind-address=127.0.0.1",
    "--advertise-address=127.0.0.1",
    // The reconciler refuses a loopback address.
    "--endpoint-reconciler-type=none",
    "--service-cluster-ip-range=10.0.0.0/24",
    "--authorization-mode=RBAC",
    "--token-auth-file=tokens.csv",
    "--tls-cert-file=apiserver.crt",
    "--tls-private-key-file=apiserver.key",
    "--service-account-issuer=https://kubernetes.default.svc",
    "--service-account-key-file=accounts.pub",
    "--service-account-signing-key-file=accounts.key",
    "--allow-privileged",
    "--profiling=false",
];

const CONTROLLER_MANAGER_ARGS: [&str; 7] = [
    "--kubeconfig=admin.kubeconfig",
    "--root-ca-file=apiserver.crt",
    "--leader-elect=false",
    "--secure-port=0",
    // The default is a folder that only root may create.
    "--flex-volume-plugin-dir=flex",
    "--kube-api-qps=10000",
    "--kube-api-burst=10000",
];

pub(crate) fn run(dir: &Path, program: &str, args: &[String]) -> Result<Process> {
    let mut command = Command::new(tools::find(program)?);
    // With no environment, no proxy, `ETCD_*` or `KUBECONFIG` setting of the user's can point it elsewhere.
    command.args(args).current_dir(dir).env_clear();
    Process::spawn(command, &dir.join(format!("{program}.log")))
}

/// Writes the API server's keys, and returns the administrator's token.
fn write_credentials(dir: &Path) -> Result<String> {
    let serving = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned(), "localhost".to_owned()])?;
    fs::write(dir.join("apiserver.crt"), serving.cert.pem())?;
    fs::write(dir.join("apiserver.key"), serving.signing_key.serialize_pem())?;
    let accounts = rcgen::KeyPair::generate()?;
    fs::write(dir.join("accounts.key"), accounts.serialize_pem())?;
    fs::write(dir.join("accounts.pub"), accounts.public_key_pem())?;
    let token: String = std::iter::repeat_with(fastrand::alphanumeric).take(32).collect();
    fs::write(dir.join("tokens.csv"), format!("{token},admin,admin,system:masters\n"))?;
    Ok(token)
}

pub(crate) fn write_kubeconfig(path: &Path, cluster: Value, user: Value, namespace: &str) -> Result<()> {
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "sutler", "cluster": cluster}],
        "users": [{"name": "sutler", "user": user}],
        "contexts": [{"name": "sutler", "context": {"cluster": "sutler", "user": "sutler", "namespace": namespace}}],
        "current-context": "sutler",
    });
    Ok(fs::write(path, serde_json::to_vec_pretty(&kubeconfig)?)?)
}

pub(crate) async fn client_config(kubeconfig: &Path) -> Result<Config> {
    let mut config =
        Config::from_custom_kubeconfig(Kubeconfig::read_from(kubeconfig)?, &KubeConfigOptions::default()).await?;
    // The user's HTTPS_PROXY cannot reach our loopback.
    config.proxy_url = None;
    Ok(config)
}
