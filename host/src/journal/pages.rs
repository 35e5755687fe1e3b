//! Reads and writes the journal's Leases. Every write is conditional and signed, so a page that another
//! provisioner has rewritten stops this one.

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use serde::Deserialize;

use super::{book::MAX_PAGES, format};
use crate::{
    cluster::api::{ApiError, Resource},
    objects::{Map, Text, Timestamp, Version},
};

#[derive(Debug, thiserror::Error)]
pub enum PageError {
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error("another provisioner, {0}, has taken over the journal")]
    Fenced(String),
}

/// One page, as far as we know the API server's copy of it.
pub struct Page {
    leases: Resource,
    number: usize,
    name: String,
    /// Unique to this term.
    signature: String,
    /// `None` if the page does not exist.
    version: Option<String>,
    /// Our last write failed, and may or may not have landed.
    in_doubt: bool,
    pub uid: Text,
    /// Operators' requests that have been read and not yet acted on.
    pub dismissals: Vec<String>,
}

impl Page {
    /// Reads all the pages that there may be: the stock roles need not grant `list`.
    pub async fn read_all(
        leases: &Resource,
        stem: &str,
        signature: &str,
    ) -> Result<Vec<(Self, Option<Lease>)>, ApiError> {
        let read = |number| async move {
            let mut page = Self {
                leases: leases.clone(),
                number,
                name: format!("{stem}-{number}"),
                signature: signature.into(),
                version: None,
                in_doubt: false,
                uid: Text::default(),
                dismissals: Vec::new(),
            };
            let lease = leases.get(&page.name).await?;
            page.observe(lease.as_ref());
            Ok((page, lease))
        };
        stream::iter(0..MAX_PAGES).map(read).buffered(4).try_collect().await
    }

    fn observe(&mut self, lease: Option<&Lease>) {
        self.version = lease.and_then(|lease| lease.metadata.resource_version.clone());
        self.dismissals.extend(lease.into_iter().flat_map(format::dismissals).map(String::from));
        self.in_doubt = false;
    }

    /// Catches up with an operator's edit, or with a write of ours whose answer was lost.
    /// Returns whether the page exists.
    pub async fn refresh(&mut self) -> Result<bool, PageError> {
        let lease: Option<Lease> = self.leases.get(&self.name).await?;
        let signer = lease.as_ref().map(|lease| lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_deref()));
        if let Some(signer) = signer.filter(|signer| *signer != Some(&self.signature)) {
            return Err(PageError::Fenced(signer.unwrap_or("unnamed").into()));
        }
        self.observe(lease.as_ref());
        Ok(lease.is_some())
    }

    pub async fn write(&mut self, annotations: Map) -> Result<(), PageError> {
        let mut lease = Lease::default();
        lease.metadata.name = Some(self.name.clone());
        lease.metadata.labels = Some(Map::from([(format::LABEL.into(), self.number.to_string())]));
        lease.metadata.annotations = Some(annotations);
        lease.spec = Some(LeaseSpec {
            holder_identity: Some(self.signature.clone()),
            renew_time: Some(MicroTime(Timestamp::now())),
            ..LeaseSpec::default()
        });
        match self.try_write(&mut lease).await {
            Err(PageError::Api(error)) if error.is_conflict() => self.try_write(&mut lease).await,
            result => result,
        }
    }

    async fn try_write(&mut self, lease: &mut Lease) -> Result<(), PageError> {
        #[derive(Deserialize)]
        struct Written {
            metadata: WrittenMeta,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct WrittenMeta {
            resource_version: Version,
            uid: Text,
        }
        if self.in_doubt {
            self.refresh().await?;
        }
        self.in_doubt = true;
        lease.metadata.resource_version = self.version.clone();
        let written: Written = match self.version {
            Some(_) => self.leases.update(&self.name, lease).await?,
            None => self.leases.create(lease).await?,
        };
        (self.version, self.in_doubt) = (Some(written.metadata.resource_version.to_string()), false);
        self.uid = written.metadata.uid;
        Ok(())
    }
}
