//! The storage backend: which volumes exist and where they are published, under CSI's rules for repeated calls.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use tonic::Status;

use super::DriverOptions;
use crate::csi::volume_capability::access_mode::Mode;
use crate::csi::{self, list_volumes_response};

#[derive(Clone, Debug)]
pub struct Volume {
    /// The request that made it.
    pub request: csi::CreateVolumeRequest,
    /// What the driver answered.
    pub csi: csi::Volume,
    /// The IDs of the nodes that it is published to.
    pub nodes: BTreeSet<String>,
}

pub struct Ledger {
    /// By volume ID. No ID is given out twice, even for the same name.
    pub volumes: BTreeMap<String, Volume>,
    /// How many volumes have ever been made.
    pub created: usize,
    /// The IDs for which a delete came while they were published. It was refused.
    pub deletes_while_published: Vec<String>,
    pub(super) by_name: BTreeMap<String, String>,
    root: Option<PathBuf>,
    topology: bool,
}

impl Ledger {
    pub(super) fn new(options: &DriverOptions) -> std::io::Result<Self> {
        options.root.iter().try_for_each(fs::create_dir_all)?;
        Ok(Self {
            volumes: BTreeMap::new(),
            created: 0,
            deletes_while_published: Vec::new(),
            by_name: BTreeMap::new(),
            root: options.root.clone(),
            topology: options.topology,
        })
    }

    pub fn named(&self, name: &str) -> Option<&Volume> {
        self.volumes.get(self.by_name.get(name)?)
    }

    /// Every pair of a volume ID and a node ID that it is published to.
    pub fn publications(&self) -> Vec<(String, String)> {
        self.volumes.iter().flat_map(|(id, v)| v.nodes.iter().map(|node| (id.clone(), node.clone()))).collect()
    }

    /// Makes a volume behind the cluster's back, and returns its ID.
    pub fn seed(&mut self, name: &str) -> Result<String, Status> {
        let volume_capabilities = vec![csi::VolumeCapability::default()];
        self.create(&csi::CreateVolumeRequest { name: name.to_owned(), volume_capabilities, ..Default::default() })?;
        Ok(self.by_name[name].clone())
    }

    pub(super) fn directory(&self, name: &str) -> Option<PathBuf> {
        self.root.as_ref().map(|root| root.join(name))
    }

    pub(super) fn create(&mut self, request: &csi::CreateVolumeRequest) -> Result<csi::CreateVolumeResponse, Status> {
        let name = &request.name;
        if name.is_empty() || name.len() > 128 || name.contains('/') || name.starts_with('.') {
            return Err(Status::invalid_argument(format!("{name:?} is not a usable volume name")));
        }
        if request.volume_capabilities.is_empty() {
            return Err(Status::invalid_argument("no volume capabilities"));
        }
        let size = request.capacity_range.map_or(0, |range| range.required_bytes);
        if let Some(existing) = self.named(name) {
            if !existing.satisfies(request, size) {
                return Err(Status::already_exists(format!("{name} exists with other properties")));
            }
            return Ok(csi::CreateVolumeResponse { volume: Some(existing.csi.clone()) });
        }

        self.directory(name).iter().try_for_each(fs::create_dir_all)?;
        self.created += 1;
        let requirement = request.accessibility_requirements.iter().filter(|_| self.topology);
        let csi = csi::Volume {
            capacity_bytes: size,
            volume_id: format!("vol-{:06}", self.created),
            volume_context: request.parameters.clone(),
            content_source: request.volume_content_source.clone(),
            accessible_topology: requirement
                .flat_map(|requirement| requirement.preferred.iter().chain(&requirement.requisite))
                .take(1)
                .cloned()
                .collect(),
        };
        self.by_name.insert(name.clone(), csi.volume_id.clone());
        let volume = Volume { request: request.clone(), csi: csi.clone(), nodes: BTreeSet::new() };
        self.volumes.insert(csi.volume_id.clone(), volume);
        Ok(csi::CreateVolumeResponse { volume: Some(csi) })
    }

    pub(super) fn delete(&mut self, id: &str) -> Result<(), Status> {
        require("volume ID", id)?;
        let Some(volume) = self.volumes.get(id) else { return Ok(()) };
        if let Some(node) = volume.nodes.first() {
            self.deletes_while_published.push(id.to_owned());
            return Err(Status::failed_precondition(format!("{id} is published to {node}")));
        }
        self.directory(&volume.request.name).iter().try_for_each(fs::remove_dir_all)?;
        self.by_name.remove(&volume.request.name);
        self.volumes.remove(id);
        Ok(())
    }

    pub(super) fn publish(
        &mut self,
        request: &csi::ControllerPublishVolumeRequest,
    ) -> Result<csi::ControllerPublishVolumeResponse, Status> {
        let (id, node) = (&request.volume_id, &request.node_id);
        require("node ID", node)?;
        let volume = self.volumes.get_mut(id).ok_or_else(|| Status::not_found(format!("no volume {id:?}")))?;
        let mode = request.volume_capability.as_ref().and_then(|capability| capability.access_mode);
        let shared = matches!(
            mode.ok_or_else(|| Status::invalid_argument("no access mode"))?.mode(),
            Mode::MultiNodeReaderOnly | Mode::MultiNodeSingleWriter | Mode::MultiNodeMultiWriter
        );
        if let Some(other) = volume.nodes.iter().find(|other| *other != node && !shared) {
            return Err(Status::failed_precondition(format!("{id} is published to {other}")));
        }
        volume.nodes.insert(node.clone());
        Ok(csi::ControllerPublishVolumeResponse {
            publish_context: [("device".to_owned(), format!("/dev/{id}"))].into(),
        })
    }

    pub(super) fn unpublish(&mut self, request: &csi::ControllerUnpublishVolumeRequest) -> Result<(), Status> {
        require("volume ID", &request.volume_id)?;
        if let Some(volume) = self.volumes.get_mut(&request.volume_id) {
            // Without a node ID, the specification has it unpublished from every node.
            volume.nodes.retain(|node| !request.node_id.is_empty() && *node != request.node_id);
        }
        Ok(())
    }

    /// A page of volumes. Its token is the ID of the first volume on the next page.
    pub(super) fn list(&self, request: &csi::ListVolumesRequest) -> Result<csi::ListVolumesResponse, Status> {
        let page = usize::try_from(request.max_entries).map_err(|_| Status::invalid_argument("negative page size"))?;
        let mut rest = self.volumes.range(request.starting_token.clone()..);
        let entries = (&mut rest)
            .take(if page == 0 { usize::MAX } else { page })
            .map(|(_, volume)| list_volumes_response::Entry {
                volume: Some(volume.csi.clone()),
                status: Some(list_volumes_response::VolumeStatus {
                    published_node_ids: volume.nodes.iter().cloned().collect(),
                }),
            })
            .collect();
        Ok(csi::ListVolumesResponse { entries, next_token: rest.next().map(|(id, _)| id.clone()).unwrap_or_default() })
    }

    pub(super) fn capacity(&self, total: i64) -> csi::GetCapacityResponse {
        let free = self.volumes.values().fold(total, |free, volume| free.saturating_sub(volume.csi.capacity_bytes));
        csi::GetCapacityResponse { available_capacity: free.max(0), maximum_volume_size: None }
    }
}

impl Volume {
    /// Whether a second create of this name may be answered with this volume.
    fn satisfies(&self, request: &csi::CreateVolumeRequest, size: i64) -> bool {
        let requisite = request.accessibility_requirements.as_ref().map_or(&[][..], |wanted| &wanted.requisite);
        size <= self.csi.capacity_bytes
            && request.parameters == self.request.parameters
            && request.volume_content_source == self.request.volume_content_source
            && (requisite.is_empty() || self.csi.accessible_topology.iter().all(|place| requisite.contains(place)))
    }
}

fn require(what: &str, value: &str) -> Result<(), Status> {
    if value.is_empty() { Err(Status::invalid_argument(format!("no {what}"))) } else { Ok(()) }
}
