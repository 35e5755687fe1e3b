//! The objects that decisions read, from files or from a cluster, and the request that the sidecar would make of them.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{Arc, OnceLock},
};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;

use super::{
    input,
    manifest::{Document, Manifest},
};
use crate::{
    cluster::api::{self, Api},
    objects::{
        AttributesClass, BindingMode, Claim, Class, CsiNode, Map, Meta, Namespace, Node, Object, Text, Timestamp,
        Volume,
    },
    plan::{Request, topology::Mode},
    provisioner::Nodes,
};

/// The driver of a class that was not given.
pub const STAND_IN_DRIVER: &str = "csi.example.com";

#[derive(Default)]
pub struct Inventory {
    pub claims: Vec<Arc<Claim>>,
    pub volumes: Vec<Arc<Volume>>,
    namespaces: HashMap<Text, Arc<Namespace>>,
    classes: HashMap<Text, Arc<Class>>,
    attributes_classes: HashMap<Text, Arc<AttributesClass>>,
    nodes: Vec<Arc<Node>>,
    csi_nodes: Vec<Arc<CsiNode>>,
    /// By driver: its view of the nodes, and whether any of them has topology keys for it.
    views: Mutex<HashMap<String, (Arc<Nodes>, bool)>>,
    default_class: OnceLock<Option<Arc<Class>>>,
}

/// What had to be assumed for want of an object, each in words that fit any claim.
pub type Notes = Vec<&'static str>;

impl Inventory {
    /// Of two objects with one name the later counts, as with `kubectl apply`.
    pub fn read(files: &[PathBuf]) -> Result<Self> {
        let mut all = Self::default();
        for file in files {
            for manifest in input::documents::<Document>(file)?.into_iter().flat_map(|document| document.0) {
                match manifest {
                    Manifest::Claim(claim) => all.claims.push(claim.into()),
                    Manifest::Volume(volume) => all.volumes.push(volume.into()),
                    Manifest::Namespace(namespace) => all.namespaces.extend(by_name([namespace])),
                    Manifest::Class(class) => all.classes.extend(by_name([*class])),
                    Manifest::AttributesClass(class) => all.attributes_classes.extend(by_name([class])),
                    Manifest::Node(node) => all.nodes.push(node.into()),
                    Manifest::CsiNode(node) => all.csi_nodes.push(node.into()),
                }
            }
        }
        Ok(all)
    }

    /// All that a cluster's claims refer to, without the claims.
    pub async fn surroundings(api: &Api) -> Result<Self> {
        let (namespaces, classes, attributes_classes, nodes, csi_nodes) = futures::join!(
            list::<Namespace>(api),
            list::<Class>(api),
            list::<AttributesClass>(api),
            list::<Node>(api),
            list::<CsiNode>(api)
        );
        Ok(Self {
            namespaces: by_name(namespaces?).collect(),
            classes: by_name(classes?).collect(),
            attributes_classes: by_name(optional(attributes_classes)?).collect(),
            nodes: optional(nodes)?.into_iter().map(Arc::new).collect(),
            csi_nodes: optional(csi_nodes)?.into_iter().map(Arc::new).collect(),
            ..Self::default()
        })
    }

    /// The claim's class. An unbound claim that names none gets the default class, as it does in a cluster.
    pub fn class_of(&self, claim: &Claim) -> Option<Arc<Class>> {
        let default = || {
            let is_default = |class: &&Arc<Class>| {
                class.metadata.annotation("storageclass.kubernetes.io/is-default-class") == Some("true")
            };
            self.classes.values().filter(is_default).min_by_key(|class| &class.metadata.name).cloned()
        };
        match claim.class_name() {
            "" if claim.is_unbound() => self.default_class.get_or_init(default).clone(),
            name => self.classes.get(name).cloned(),
        }
    }

    /// Like [`Self::class_of`], with a guess for a claim that is tried out without its class.
    pub fn class_or_stand_in(&self, claim: &Claim, notes: &mut Notes) -> Arc<Class> {
        let only = self.classes.values().next().filter(|_| self.classes.len() == 1 && claim.class_name().is_empty());
        match (self.class_of(claim), only) {
            (Some(class), _) => class,
            (None, Some(class)) => {
                notes.push("the claim names no class, so the only one given is used");
                class.clone()
            }
            (None, None) => {
                notes.push("the StorageClass was not found, so one with no parameters is assumed");
                let name = Some(claim.class_name()).filter(|name| !name.is_empty()).unwrap_or("standard");
                Arc::new(Class { metadata: named(name), provisioner: STAND_IN_DRIVER.into(), ..Class::default() })
            }
        }
    }

    pub fn request(&self, claim: &Arc<Claim>, class: Arc<Class>, mode: Mode, notes: &mut Notes) -> Result<Request> {
        let namespace = self.namespaces.get(&claim.metadata.namespace).cloned().unwrap_or_else(|| {
            notes.push("the Namespace was not found, so it is taken to have no labels or annotations");
            Arc::new(Namespace { metadata: named(&claim.metadata.namespace) })
        });
        let (nodes, registered) = self.view(&class.provisioner);
        let node = claim.selected_node().and_then(|name| nodes.node(name));
        match (claim.selected_node(), &node) {
            (Some(_), None) => notes.push("the chosen Node was not found, so the plan is made for no node"),
            (None, _) if class.volume_binding_mode == BindingMode::WaitForFirstConsumer => {
                notes.push("the class waits for a pod to be scheduled, so the plan is made for no node");
            }
            _ => {}
        }
        // Only the driver knows whether it has topology. These are the signs of it.
        let topology = match registered || !class.allowed_topologies.is_empty() {
            true => nodes.topology(mode, claim, &class, node.as_ref().map(|node| &*node.metadata.name))?,
            false => None,
        };
        Ok(Request {
            driver: class.provisioner.as_str().into(),
            mutable_parameters: self.mutable_parameters(claim, &class)?,
            claim: claim.clone(),
            namespace,
            class,
            node,
            topology,
            now: Timestamp::now(),
        })
    }

    fn view(&self, driver: &str) -> (Arc<Nodes>, bool) {
        let build = || {
            let registered = self.csi_nodes.iter().any(|node| !node.topology_keys(driver).is_empty());
            (Arc::new(Nodes::fixed(&driver.into(), &self.nodes, &self.csi_nodes)), registered)
        };
        self.views.lock().entry(driver.into()).or_insert_with(build).clone()
    }

    fn mutable_parameters(&self, claim: &Claim, class: &Class) -> Result<Map> {
        let name = &claim.spec.volume_attributes_class_name;
        if name.is_empty() {
            return Ok(Map::new());
        }
        let found = self.attributes_classes.get(name);
        let found = found.with_context(|| format!("VolumeAttributesClass {name:?} was not found"))?;
        ensure!(found.driver_name == class.provisioner, "VolumeAttributesClass {name:?} is for another driver");
        Ok(found.parameters.clone())
    }
}

pub async fn list<T: Object>(api: &Api) -> api::Result<Vec<T>> {
    api.all::<T>().list().await
}

/// For kinds that only some claims need: those claims say what they lack.
fn optional<T>(listed: api::Result<Vec<T>>) -> api::Result<Vec<T>> {
    match listed {
        Err(error) if error.is_forbidden() => {
            eprintln!("warning: going on without them: {error}");
            Ok(Vec::new())
        }
        listed => api::found(listed).map(Option::unwrap_or_default),
    }
}

fn by_name<T: Object>(objects: impl IntoIterator<Item = T>) -> impl Iterator<Item = (Text, Arc<T>)> {
    objects.into_iter().map(|object| (object.meta().name.clone(), Arc::new(object)))
}

fn named(name: &str) -> Meta {
    Meta { name: name.into(), ..Meta::default() }
}
