//! A CSI driver that follows the specification until a script tells it not to.
//!
//! It keeps a [`Ledger`] of what exists in its backend and a record of every [`Call`], and both outlive a restart.

mod call;
mod ledger;
mod node;
mod server;

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use anyhow::Result;
use parking_lot::{Mutex, MutexGuard};
use tokio::task::JoinSet;
use tonic::Status;

pub use crate::csi::controller_service_capability::rpc::Type as Capability;
pub use call::{Call, Fault, Reply, Request, Rpc};
pub use ledger::{Ledger, Volume};
pub use tonic::Code;

use crate::script::{Rule, Script};
use crate::until;

/// What the driver says it is and can do.
#[derive(Clone)]
pub struct DriverOptions {
    pub name: String,
    pub capabilities: Vec<Capability>,
    /// Whether it reports `VOLUME_ACCESSIBILITY_CONSTRAINTS`, and puts each volume in the first preferred segment.
    pub topology: bool,
    /// The folder in which each volume is a directory. Without it, volumes exist only in the ledger.
    pub root: Option<PathBuf>,
    /// What `NodeGetInfo` answers.
    pub node_id: String,
    pub node_segment: BTreeMap<String, String>,
    /// The bytes that `GetCapacity` reports while there is no volume.
    pub capacity: i64,
    /// Whether each call is printed, without its secrets.
    pub print_calls: bool,
}

impl Default for DriverOptions {
    fn default() -> Self {
        Self {
            name: "kit.sutler.io".to_owned(),
            capabilities: vec![Capability::CreateDeleteVolume],
            topology: false,
            root: None,
            node_id: "node".to_owned(),
            node_segment: BTreeMap::new(),
            capacity: 1 << 50,
            print_calls: false,
        }
    }
}

/// A driver that listens on a Unix socket until it is dropped.
pub struct Driver {
    backend: Arc<Backend>,
    socket: PathBuf,
    server: Mutex<JoinSet<()>>,
}

impl Driver {
    pub fn start(socket: &Path, options: DriverOptions) -> Result<Self> {
        let backend = Backend {
            ledger: Mutex::new(Ledger::new(&options)?),
            options,
            calls: Mutex::default(),
            connections: AtomicUsize::new(0),
            busy: Mutex::default(),
            script: Script::default(),
        };
        let driver = Self { backend: Arc::new(backend), socket: socket.to_owned(), server: Mutex::default() };
        driver.listen()?;
        Ok(driver)
    }

    pub fn name(&self) -> &str {
        &self.backend.options.name
    }

    pub fn socket(&self) -> &Path {
        &self.socket
    }

    /// Closes the socket and every connection, as a crash would.
    pub async fn stop(&self) {
        let mut server = std::mem::take(&mut *self.server.lock());
        server.shutdown().await;
    }

    /// Listens again after [`Driver::stop`].
    pub fn listen(&self) -> Result<()> {
        let listener = server::bind(&self.socket)?;
        self.server.lock().spawn(server::serve(listener, self.backend.clone()));
        Ok(())
    }

    /// Meets every call of one kind with `fault`.
    pub fn on(&self, rpc: Rpc, fault: Fault) -> Rule {
        self.script(move |call| (call.rpc == rpc).then(|| fault.clone()))
    }

    /// Lets `choose` pick the fault, if any, for each call.
    pub fn script(&self, choose: impl FnMut(&Call) -> Option<Fault> + Send + 'static) -> Rule {
        self.backend.script.add(choose)
    }

    /// The backend's state. No call is served while the guard is held.
    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.backend.ledger.lock()
    }

    /// The names of the volumes that exist, sorted.
    pub fn volume_names(&self) -> Vec<String> {
        self.ledger().by_name.keys().cloned().collect()
    }

    /// How many connections it has accepted.
    pub fn connections(&self) -> usize {
        self.backend.connections.load(Ordering::Relaxed)
    }

    /// Every call so far, in order of arrival.
    pub fn record(&self) -> Vec<Call> {
        self.backend.calls.lock().clone()
    }

    /// The calls of one kind so far.
    pub fn calls(&self, rpc: Rpc) -> Vec<Call> {
        self.backend.calls.lock().iter().filter(|call| call.rpc == rpc).cloned().collect()
    }

    pub fn count(&self, rpc: Rpc) -> usize {
        self.backend.calls.lock().iter().filter(|call| call.rpc == rpc).count()
    }

    /// The `CreateVolume` requests so far.
    pub fn creates(&self) -> Vec<crate::csi::CreateVolumeRequest> {
        self.calls(Rpc::Create).iter().filter_map(|call| call.create().cloned()).collect()
    }

    /// Waits until `count` calls of one kind have arrived.
    pub async fn called(&self, rpc: Rpc, count: usize) -> Result<()> {
        until(&format!("the driver has had {count} {rpc:?} calls"), async || Ok(self.count(rpc) >= count)).await
    }

    /// Waits until exactly `count` volumes exist.
    pub async fn holds(&self, count: usize) -> Result<()> {
        until(&format!("the backend holds {count} volumes"), async || Ok(self.ledger().volumes.len() == count)).await
    }
}

struct Backend {
    options: DriverOptions,
    ledger: Mutex<Ledger>,
    calls: Mutex<Vec<Call>>,
    connections: AtomicUsize,
    /// The operations that a fault has queued, by subject and node.
    busy: Mutex<HashSet<(Rpc, String, String)>>,
    script: Script<Call, Fault>,
}

impl Backend {
    /// Records a call and answers it. The future is dropped when the caller gives up.
    async fn handle(self: Arc<Self>, request: Request, caller: u32) -> Result<Reply, Status> {
        let call = Call { rpc: request.rpc(), request: Arc::new(request), caller, at: Instant::now(), code: None };
        let index = {
            let mut calls = self.calls.lock();
            calls.push(call.clone());
            calls.len() - 1
        };
        let result = self.answer(&call).await;
        let code = result.as_ref().map_or_else(Status::code, |_| Code::Ok);
        self.calls.lock()[index].code = Some(code);
        if self.options.print_calls {
            println!("{:?} {} {} -> {code:?}", call.rpc, call.subject(), call.node());
        }
        result
    }

    async fn answer(self: &Arc<Self>, call: &Call) -> Result<Reply, Status> {
        let key = (call.rpc, call.subject().to_owned(), call.node().to_owned());
        if !call.subject().is_empty() && self.busy.lock().contains(&key) {
            return Err(Status::aborted(format!("an operation on {} is pending", call.subject())));
        }
        let Some((fault, rule)) = self.script.consult(call) else { return self.apply(&call.request) };
        match fault {
            Fault::Fail(code, message) => Err(Status::new(code, message)),
            Fault::FailAfter(code, message) => self.apply(&call.request).and(Err(Status::new(code, message))),
            Fault::Hang => {
                rule.lifted().await;
                self.apply(&call.request)
            }
            Fault::HangAfter => {
                let result = self.apply(&call.request);
                rule.lifted().await;
                result
            }
            Fault::Delay(delay) => self.queue(key, call, tokio::time::sleep(delay)).await,
            Fault::Late => self.queue(key, call, async move { rule.lifted().await }).await,
            Fault::Answer(reply) => Ok(reply),
            Fault::Garble(garble) => self.apply(&call.request).map(|mut reply| {
                if let Reply::Create(response) = &mut reply {
                    garble(response);
                }
                reply
            }),
        }
    }

    /// Applies a call once `turn` comes, in a task that goes on when the caller has given up.
    async fn queue(
        self: &Arc<Self>,
        key: (Rpc, String, String),
        call: &Call,
        turn: impl Future<Output = ()> + Send + 'static,
    ) -> Result<Reply, Status> {
        self.busy.lock().insert(key.clone());
        let (backend, request) = (self.clone(), call.request.clone());
        let task = tokio::spawn(async move {
            turn.await;
            let result = backend.apply(&request);
            backend.busy.lock().remove(&key);
            result
        });
        task.await.map_err(|error| Status::internal(error.to_string()))?
    }

    fn apply(&self, request: &Request) -> Result<Reply, Status> {
        let mut ledger = self.ledger.lock();
        match request {
            Request::Probe => Ok(Reply::Probe(true)),
            Request::Create(request) => ledger.create(request).map(Reply::Create),
            Request::Delete(request) => ledger.delete(&request.volume_id).map(|()| Reply::Done),
            Request::Publish(request) => ledger.publish(request).map(Reply::Publish),
            Request::Unpublish(request) => ledger.unpublish(request).map(|()| Reply::Done),
            Request::List(request) => ledger.list(request).map(Reply::List),
            Request::Capacity(_) => Ok(Reply::Capacity(ledger.capacity(self.options.capacity))),
            Request::Mount(request) => node::mount(&ledger, &self.options, request).map(|()| Reply::Done),
            Request::Unmount(request) => node::unmount(request).map(|()| Reply::Done),
        }
    }
}
