//! A cluster of one real node: the control plane, a scheduler, containerd and a kubelet, with our images loaded.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{self as core, NodeStatus};
use kube::{Api, Client};
use sutler_kit::{ControlPlane, PlaneOptions, Process, output_of, tools, until, workspace};

/// Holds BusyBox. It serves as every pod's sandbox and as the tenant's program.
pub const BUSYBOX_IMAGE: &str = "registry.example/test/pause:v1";

/// How long the attacher holds a detach for a volume that is wanted but not attached. Its default would make us wait.
pub const HOLD_LIMIT: Duration = Duration::from_secs(10);

pub struct Node {
    pub client: Client,
    daemons: Vec<Process>,
    plane: Arc<ControlPlane>,
}

impl Node {
    pub async fn start(images: &Path) -> Result<Self> {
        let began = Instant::now();
        let plane = ControlPlane::start(PlaneOptions { controllers: vec!["*"], ..PlaneOptions::default() }).await?;
        let mut node = Self { client: plane.client().await?, daemons: Vec::new(), plane };

        // All pods use the node's network, but a node is not Ready until some network is configured.
        fs::create_dir("/run/cni")?;
        fs::write("/run/cni/none.conflist", r#"{"cniVersion":"0.3.1","name":"none","plugins":[{"type":"loopback"}]}"#)?;
        node.spawn("containerd --config=containerd.toml")?.logged("successfully booted").await?;
        node.import_images(images)?;

        let kubeconfig = format!("--kubeconfig={}", node.plane.kubeconfig().display());
        node.spawn(&format!("kube-scheduler {kubeconfig} --leader-elect=false --secure-port=0"))?;
        node.spawn(&format!("kubelet {kubeconfig} --config=kubelet.yaml --node-ip=192.0.2.1"))?;

        node.run("kubectl apply --server-side --filename=cluster.yaml")?;
        let port = node.plane.url().rsplit(':').next().context("the API server has no port")?;
        // With no kube-proxy, the address of the `kubernetes` Service leads nowhere.
        node.run(&format!(
            "kubectl create configmap environment --namespace=storage --from-literal=KUBERNETES_SERVICE_HOST=127.0.0.1 \
             --from-literal=KUBERNETES_SERVICE_PORT={port} --from-literal=SUTLER_DETACH_HOLD_LIMIT={HOLD_LIMIT:?}"
        ))?;
        until("the node is Ready", async || {
            node.daemons.iter().try_for_each(Process::ensure_running)?;
            let conditions = node.status().await?.conditions.unwrap_or_default();
            Ok(conditions.iter().any(|condition| condition.type_ == "Ready" && condition.status == "True"))
        })
        .await?;
        println!("{:>5.1}s  the node is Ready, with the images imported", began.elapsed().as_secs_f64());
        Ok(node)
    }

    /// Runs a command line as the cluster's administrator, in `deploy/test/node`, and returns what it printed.
    pub fn run(&self, line: &str) -> Result<String> {
        output_of(&mut self.command(line)?)
    }

    pub async fn status(&self) -> Result<NodeStatus> {
        let node = Api::<core::Node>::all(self.client.clone()).get_opt("node").await?;
        Ok(node.and_then(|node| node.status).unwrap_or_default())
    }

    /// All that the containers of the driver's controller have printed.
    pub fn sidecar_logs(&self) -> Result<String> {
        output_of(Command::new("find").args("/var/log/pods -path */storage_*.log -exec cat {} +".split(' ')))
    }

    /// Prints what a failure needs explained, since every file goes with the sandbox.
    pub fn print_diagnosis(&self) {
        let objects = self.run("kubectl get --all-namespaces pods,pvc,pv,volumeattachments,leases,events");
        for text in [objects, self.sidecar_logs()] {
            eprintln!("{}", text.unwrap_or_else(|error| format!("{error:#}")));
        }
        self.daemons.iter().for_each(|daemon| eprintln!("{}\n", daemon.log_tail(10)));
    }

    fn command(&self, line: &str) -> Result<Command> {
        let mut words = line.split_whitespace();
        let mut command = Command::new(tools::find(words.next().context("an empty command line")?)?);
        command.args(words).current_dir(workspace().join("deploy/test/node"));
        command.env("KUBECONFIG", self.plane.kubeconfig()).env("CONTAINERD_NAMESPACE", "k8s.io");
        Ok(command)
    }

    fn spawn(&mut self, line: &str) -> Result<&Process> {
        let log = self.plane.dir().join(format!("daemon-{}.log", self.daemons.len()));
        let daemon = Process::spawn(self.command(line)?, &log)?;
        Ok(self.daemons.push_mut(daemon))
    }

    fn import_images(&self, images: &Path) -> Result<()> {
        let image_script = || Command::new(workspace().join("deploy/image.sh"));
        let (root, busybox) = (self.plane.dir().join("busybox"), self.plane.dir().join("busybox.tar"));
        output_of(image_script().arg("program").arg(&root).arg(tools::find("busybox")?).arg("busybox"))?;
        fs::write(root.join("pause"), "#!/busybox sh\ntrap exit TERM\n/busybox sleep 86400 & wait\n")?;
        fs::set_permissions(root.join("pause"), Permissions::from_mode(0o755))?;
        output_of(image_script().arg("archive").arg(&root).args([BUSYBOX_IMAGE, "/pause"]).arg(&busybox))?;

        for archive in [busybox, images.join("csi-provisioner.tar"), images.join("csi-attacher.tar")] {
            output_of(self.command("ctr images import")?.arg(archive))?;
        }
        Ok(())
    }
}
