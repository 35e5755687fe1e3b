//! The life of a volume on the real node, from installing Sutler to taking it out again.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{ContainerStatus, Event, PersistentVolume, Pod};
use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use sutler_kit::driver::{Capability, DriverOptions, Rpc};
use sutler_kit::{Driver, eventually, throughout, until};

use crate::node::{HOLD_LIMIT, Node};
use crate::registrar::register;
use crate::tenant::Tenant;

/// The folder of the driver's socket, which the controller's pod mounts.
const SOCKETS: &str = "/run/csi";
const BACKEND: &str = "/run/backend";
const PROVISIONER: &str = "csi-provisioner";

#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    /// A container for each role.
    Separate,
    /// One container with both roles, under an arbitrary UID.
    Combined,
}

impl Layout {
    /// Its kustomization in `deploy/test/node`.
    fn folder(self) -> &'static str {
        match self {
            Self::Separate => "separate",
            Self::Combined => "combined",
        }
    }

    /// The container that has the attacher role.
    fn attacher(self) -> &'static str {
        match self {
            Self::Separate => "csi-attacher",
            Self::Combined => PROVISIONER,
        }
    }
}

pub async fn run(node: &Node, layout: Layout) -> Result<()> {
    println!("deploy/test/node/{}:", layout.folder());
    let scenario = Scenario::new(node, layout)?;
    let _registrar = register(&scenario.driver)?;
    step("the chart and the components are applied, and the sidecars are ready", scenario.install()).await?;
    step("a pod writes to a volume that a plugin named", scenario.write()).await?;
    step("a new policy takes effect with no restart", scenario.change_policy()).await?;
    step("provisioning resumes after the container is killed", scenario.kill()).await?;
    step("deleting the attachment under the pod does not detach", scenario.delete_attachment()).await?;
    step("deleting the pod does", scenario.detach("first")).await?;
    step("a pod that comes straight back after a detach starts", scenario.come_back()).await?;
    step("so does one that is back before the attacher has seen the detach", scenario.overtake_detach()).await?;
    step("nothing is left in the cluster or the backend", scenario.remove()).await
}

async fn step(claim: &str, work: impl Future<Output = Result<()>>) -> Result<()> {
    let began = Instant::now();
    work.await.with_context(|| format!("it is not so that {claim}"))?;
    println!("{:>5.1}s  {claim}", began.elapsed().as_secs_f64());
    Ok(())
}

struct Scenario<'a> {
    node: &'a Node,
    layout: Layout,
    driver: Driver,
    tenant: Tenant,
    attachments: Api<VolumeAttachment>,
}

impl<'a> Scenario<'a> {
    fn new(node: &'a Node, layout: Layout) -> Result<Self> {
        // As open as the emptyDir that holds a real controller's socket.
        fs::create_dir(SOCKETS)?;
        fs::set_permissions(SOCKETS, Permissions::from_mode(0o777))?;
        let options = DriverOptions {
            capabilities: vec![Capability::CreateDeleteVolume, Capability::PublishUnpublishVolume],
            root: Some(BACKEND.into()),
            ..DriverOptions::default()
        };
        let driver = Driver::start(&Path::new(SOCKETS).join("csi.sock"), options)?;
        fs::set_permissions(driver.socket(), Permissions::from_mode(0o600))?;
        Ok(Self { node, layout, driver, tenant: Tenant::new(&node.client), attachments: Api::all(node.client.clone()) })
    }

    async fn install(&self) -> Result<()> {
        self.node.run("helm install sutler ../../chart --namespace=storage --values=values.yaml")?;
        self.node.run(&format!("kubectl apply --kustomize={}", self.layout.folder()))?;
        if self.layout == Layout::Combined {
            until("the sidecar reports the owner and mode of a socket that is root's alone", async || {
                let logs = self.node.sidecar_logs()?;
                Ok(logs.lines().any(|line| ["csi.sock", "0:0", "600"].iter().all(|fact| line.contains(fact))))
            })
            .await?;
            fs::set_permissions(self.driver.socket(), Permissions::from_mode(0o666))?;
        }
        let expected = if self.layout == Layout::Separate { 2 } else { 1 };
        until("the controller's containers are ready", async || {
            let containers = self.containers().await?;
            Ok(containers.len() == expected && containers.iter().all(|container| container.ready))
        })
        .await
    }

    async fn write(&self) -> Result<()> {
        self.tenant.claim("data", "scheduled").await?;
        self.tenant.start_writer("first").await?;
        self.expect_volume("data", "shop-data-").await?;
        self.writes("first").await
    }

    async fn change_policy(&self) -> Result<()> {
        let loads = || Ok::<_, anyhow::Error>(self.node.sidecar_logs()?.matches("policy loaded").count());
        let before = loads()?;
        self.node.run("kubectl apply --filename=new-policy.yaml")?;
        until("the new policy is loaded", async || Ok(loads()? > before)).await?;
        self.tenant.claim("second", "immediate").await?;
        self.expect_volume("second", "new-second-").await?;
        ensure!(self.restarts().await? == 0, "a container has restarted");
        Ok(())
    }

    async fn kill(&self) -> Result<()> {
        self.signal(PROVISIONER, "KILL").await?;
        self.tenant.claim("third", "immediate").await?;
        self.expect_volume("third", "new-third-").await?;
        until("the kubelet reports one restart", async || Ok(self.restarts().await? == 1)).await?;

        let creates = self.driver.calls(Rpc::Create);
        let (first, last) = creates.first().zip(creates.last()).context("nothing was created")?;
        ensure!(first.caller != last.caller, "the killed process made the volume");
        let hello = self.driver.record().into_iter().find(|call| call.caller == last.caller).context("no call")?;
        println!("        (CreateVolume came {:.2?} after the new process's first call)", last.at - hello.at);
        Ok(())
    }

    async fn delete_attachment(&self) -> Result<()> {
        until("the node lists the volume as in use and attached", async || Ok(self.listed().await? == (true, true)))
            .await?;
        let attachment = self.attachment().await?.context("there is no attachment")?;
        self.attachments.delete(&attachment.name_any(), &Default::default()).await?;
        self.held(&attachment).await?;

        // Only this kind of hold outlasts the limit.
        throughout(HOLD_LIMIT * 3 / 2, "the disk stays attached", async || Ok(self.driver.count(Rpc::Unpublish) == 0))
            .await?;
        self.writes("first").await
    }

    async fn detach(&self, pod: &str) -> Result<()> {
        self.tenant.stop_writer(pod).await?;
        until("the disk is detached", async || {
            Ok(self.attachment().await?.is_none() && self.driver.ledger().publications().is_empty())
        })
        .await?;
        // Until it has let go too, the controller manager would take the disk for attached, and check only once a minute.
        until("the node lists no volume", async || Ok(self.listed().await? == (false, false))).await
    }

    async fn come_back(&self) -> Result<()> {
        self.tenant.start_writer("before").await?;
        self.writes("before").await?;
        let detaches = self.driver.count(Rpc::Unpublish);
        self.tenant.stop_writer("before").await?;
        self.driver.called(Rpc::Unpublish, detaches + 1).await?;
        self.tenant.start_writer("back").await?;
        self.writes("back").await
    }

    /// The node wants the volume again while the old attachment is being deleted. An endless hold would deadlock.
    async fn overtake_detach(&self) -> Result<()> {
        self.signal(self.layout.attacher(), "STOP").await?;
        self.tenant.stop_writer("back").await?;
        let attachment = eventually("Kubernetes deletes the attachment", async || {
            Ok(self.attachment().await?.filter(|attachment| attachment.metadata.deletion_timestamp.is_some()))
        })
        .await?;
        self.tenant.start_writer("last").await?;
        until("the node lists the volume as in use only", async || Ok(self.listed().await? == (true, false))).await?;
        self.signal(self.layout.attacher(), "CONT").await?;
        self.writes("last").await?;
        let now = self.attachment().await?.context("there is no attachment")?;
        ensure!(now.uid() != attachment.uid(), "the pod started on the attachment that was being deleted");
        Ok(())
    }

    async fn remove(&self) -> Result<()> {
        self.detach("last").await?;
        self.node.run("kubectl delete persistentvolumeclaims --all --namespace=shop")?;
        let volumes = Api::<PersistentVolume>::all(self.node.client.clone());
        until("the PVs are gone", async || Ok(volumes.list(&ListParams::default()).await?.items.is_empty())).await?;
        self.driver.holds(0).await?;
        ensure!(fs::read_dir(BACKEND)?.next().is_none(), "a directory is left in the backend");
        ensure!(self.driver.ledger().created == 3, "three claims did not make three volumes");
        ensure!(self.driver.ledger().deletes_while_published.is_empty(), "an attached volume was to be deleted");
        ensure!(self.restarts().await? == 1, "a container restarted by itself");
        ensure!(!self.node.sidecar_logs()?.to_lowercase().contains("forbidden"), "the chart's RBAC lacks a rule");

        self.node.run(&format!("kubectl delete --cascade=foreground --kustomize={}", self.layout.folder()))?;
        self.node.run("helm uninstall sutler --namespace=storage")?;
        // The kubelet would remove these logs at some moment in the next scenario.
        self.node.run("find /var/log/pods -path */storage_* -delete")?;
        self.driver.stop().await;
        Ok(fs::remove_dir_all(SOCKETS)?)
    }

    async fn expect_volume(&self, claim: &str, prefix: &str) -> Result<()> {
        let volume = self.tenant.volume_of(claim).await?;
        ensure!(volume.strip_prefix(prefix).is_some_and(|rest| rest.len() == 8), "{claim} got the volume {volume}");
        ensure!(self.driver.volume_names().contains(&volume), "the backend has no {volume}");
        Ok(())
    }

    /// Waits until a pod's file grows in the backend.
    async fn writes(&self, pod: &str) -> Result<()> {
        let file: PathBuf = [BACKEND, &self.tenant.volume_of("data").await?, pod].iter().collect();
        let size = || fs::metadata(&file).map_or(0, |file| file.len());
        let before = size();
        until(&format!("{} grows", file.display()), async || Ok(size() > before)).await
    }

    /// Waits until a hold shows in the attachment's status and in an event.
    async fn held(&self, attachment: &VolumeAttachment) -> Result<()> {
        let events = Api::<Event>::all(self.node.client.clone());
        let about = format!("reason=DetachHeld,involvedObject.uid={}", attachment.uid().unwrap_or_default());
        until("the attacher reports the hold", async || {
            let status = self.attachments.get(&attachment.name_any()).await?.status;
            let events = events.list(&ListParams::default().fields(&about)).await?;
            Ok(status.is_some_and(|status| status.detach_error.is_some()) && !events.items.is_empty())
        })
        .await
    }

    /// Whether the node lists a volume in `volumesInUse`, and in `volumesAttached`.
    async fn listed(&self) -> Result<(bool, bool)> {
        let status = self.node.status().await?;
        let in_use = status.volumes_in_use.is_some_and(|volumes| !volumes.is_empty());
        Ok((in_use, status.volumes_attached.is_some_and(|volumes| !volumes.is_empty())))
    }

    async fn attachment(&self) -> Result<Option<VolumeAttachment>> {
        Ok(self.attachments.list(&ListParams::default()).await?.items.pop())
    }

    async fn containers(&self) -> Result<Vec<ContainerStatus>> {
        let pods = Api::<Pod>::namespaced(self.node.client.clone(), "storage").list(&ListParams::default()).await?;
        Ok(pods.into_iter().filter_map(|pod| pod.status?.container_statuses).flatten().collect())
    }

    async fn restarts(&self) -> Result<i32> {
        Ok(self.containers().await?.iter().map(|container| container.restart_count).sum())
    }

    async fn signal(&self, container: &str, signal: &str) -> Result<()> {
        let status = self.containers().await?.into_iter().find(|status| status.name == container);
        let id =
            status.and_then(|status| status.container_id).with_context(|| format!("{container} is not running"))?;
        self.node.run(&format!("ctr tasks kill --signal=SIG{signal} {}", id.trim_start_matches("containerd://")))?;
        Ok(())
    }
}
