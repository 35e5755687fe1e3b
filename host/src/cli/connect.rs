//! How a command reaches a cluster, and finds Sutler's journals in it.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Result, anyhow, ensure};
use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;

use crate::{
    cluster::{
        LEASE,
        api::{self, Api},
    },
    journal::{
        Entry,
        format::{self, Status},
    },
    objects::syntax::is_dns_label,
};

#[derive(clap::Args)]
pub struct Connection {
    /// The cluster [default: as for kubectl, or the pod's own]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The sidecar's namespace [default: all, or for one named object the kubeconfig's]
    #[arg(short, long, default_value = "", hide_default_value = true)]
    pub namespace: String,
}

/// One provisioner's journal.
pub struct Journal {
    pub namespace: String,
    pub status: Status,
    pub pages: Vec<(Lease, Vec<Entry>)>,
}

impl Journal {
    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.pages.iter().flat_map(|(_, entries)| entries)
    }
}

impl Connection {
    pub async fn api(&self) -> Result<Api> {
        Ok(self.connect().await?.0)
    }

    /// A client, and the namespace in which to look for an object that is given by its name alone.
    pub async fn connect(&self) -> Result<(Api, String)> {
        let config = match &self.kubeconfig {
            Some(path) => api::configure(Some(path), None).await?,
            None => kube::Config::infer().await.map_err(|error| anyhow!("cannot find a cluster: {error}"))?,
        };
        let namespace = if self.namespace.is_empty() { &config.default_namespace } else { &self.namespace }.clone();
        ensure!(is_dns_label(&namespace), "{namespace:?} is not a namespace's name");
        Ok((Api::new(config)?, namespace))
    }

    /// The journals of `driver`, or of all drivers.
    pub async fn journals(&self, api: &Api, driver: Option<&str>) -> Result<Vec<Journal>> {
        let mut pages: Vec<Lease> = api.at(LEASE, &self.namespace).labelled(format::LABEL).list().await?;
        pages.sort_by_key(|page| page.labels().get(format::LABEL).and_then(|number| number.parse::<u32>().ok()));
        let mut journals = BTreeMap::new();
        for page in pages {
            let (namespace, status) = (page.namespace().unwrap_or_default(), format::status(&page));
            if driver.is_none_or(|driver| driver == status.driver) {
                let entries = format::entries(&page)?;
                let key = (status.driver.clone(), namespace.clone(), status.node.clone());
                journals
                    .entry(key)
                    .or_insert(Journal { namespace, status, pages: Vec::new() })
                    .pages
                    .push((page, entries));
            }
        }
        Ok(journals.into_values().collect())
    }
}
