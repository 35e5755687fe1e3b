//! A leader's calls to the driver: a bounded number at once, each with a deadline, and none after its term.

use std::{sync::Arc, time::Duration};

use tokio::sync::{Semaphore, SemaphorePermit};

use super::{CallError, Driver, Secrets, driver::Link, proto};
use crate::lease::Term;

pub struct Caller {
    driver: Arc<Driver>,
    term: Arc<Term>,
    deadline: Duration,
    workers: usize,
    permits: Semaphore,
}

/// The right to make a call now. Waiting for it can take long, so what guards a call is checked after.
pub struct Turn<'a> {
    caller: &'a Caller,
    _permit: Option<SemaphorePermit<'a>>,
}

/// Declares the calls; those marked `secrets` take a secret, which is also scrubbed from their errors.
macro_rules! calls {
    ($($call:ident $name:literal ($request:ident $(, $secrets:ident)?) -> $answer:ident;)*) => {$(
        pub async fn $call(self, request: proto::$request $(, $secrets: &Secrets)?) -> Result<proto::$answer, CallError> {
            let link = self.caller.link()?;
            let _secrets = &Secrets::default();
            $(let (request, _secrets) = (proto::$request { secrets: $secrets.expose(), ..request }, $secrets);)?
            let mut client = link.controller();
            let send = async move |request| client.$call(request).await;
            link.call(concat!("/csi.v1.Controller/", $name), self.caller.deadline, _secrets, request, send).await
        }
    )*};
}

impl Turn<'_> {
    calls! {
        create_volume "CreateVolume" (CreateVolumeRequest, secrets) -> CreateVolumeResponse;
        delete_volume "DeleteVolume" (DeleteVolumeRequest, secrets) -> Empty;
        controller_publish_volume "ControllerPublishVolume" (ControllerPublishVolumeRequest, secrets)
            -> ControllerPublishVolumeResponse;
        controller_unpublish_volume "ControllerUnpublishVolume" (ControllerUnpublishVolumeRequest, secrets) -> Empty;
        list_volumes "ListVolumes" (ListVolumesRequest) -> ListVolumesResponse;
        get_capacity "GetCapacity" (GetCapacityRequest) -> GetCapacityResponse;
    }
}

impl Caller {
    pub fn new(driver: &Arc<Driver>, term: &Arc<Term>, deadline: Duration, workers: usize) -> Self {
        Self { driver: driver.clone(), term: term.clone(), deadline, workers, permits: Semaphore::new(workers) }
    }

    pub async fn turn(&self) -> Turn<'_> {
        Turn { caller: self, _permit: self.permits.acquire().await.ok() }
    }

    /// How many turns are taken.
    pub fn busy(&self) -> usize {
        self.workers - self.permits.available_permits()
    }

    /// Fails if a call made now would not be sent.
    pub fn check(&self) -> Result<(), CallError> {
        if !self.term.is_valid() || self.term.stopping.is_cancelled() {
            Err(CallError::NotSent("this replica is handing over to another"))
        } else if !*self.driver.connected().borrow() {
            Err(CallError::NotSent("the driver's socket is not connected"))
        } else {
            Ok(())
        }
    }

    fn link(&self) -> Result<Link, CallError> {
        self.check().map(|()| self.driver.link())
    }
}
