//! A control plane's etcd, and ways around the API server to what it stores there.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use k8s_openapi::ByteString;
use kube::{Client, Config};
use serde_json::{Value, json};

use crate::plane::run;
use crate::process::{Process, free_port};

/// The most that etcd takes in one transaction.
const OPERATIONS: usize = 128;

/// Its keys are those below `/registry`, such as `volumeattachments/<name>`.
pub struct Etcd {
    pub(crate) process: Process,
    pub(crate) url: String,
}

impl Etcd {
    pub(crate) async fn start(dir: &Path, fsync: bool) -> Result<Self> {
        let url = format!("http://127.0.0.1:{}", free_port()?);
        let peers = format!("http://127.0.0.1:{}", free_port()?);
        let args = [
            "--data-dir=etcd".to_owned(),
            format!("--listen-client-urls={url}"),
            format!("--advertise-client-urls={url}"),
            format!("--listen-peer-urls={peers}"),
            format!("--initial-advertise-peer-urls={peers}"),
            format!("--initial-cluster=default={peers}"),
            format!("--quota-backend-bytes={}", 8_u64 << 30),
            format!("--unsafe-no-fsync={}", !fsync),
        ];
        let process = run(dir, "etcd", &args)?;
        // The API server would find etcd by itself, but only after a second's backoff.
        process.logged("serving").await?;
        Ok(Self { process, url })
    }

    pub async fn get(&self, key: &str) -> Result<Vec<u8>> {
        let value = self.call("range", json!({"key": encode(key)})).await?["kvs"][0]["value"].take();
        Ok(serde_json::from_value::<ByteString>(value).with_context(|| format!("etcd has no {key}"))?.0)
    }

    pub async fn put(&self, entries: Vec<(String, Vec<u8>)>) -> Result<()> {
        let put = |(key, value): (String, _)| json!({"requestPut": {"key": encode(&key), "value": ByteString(value)}});
        for puts in entries.into_iter().map(put).collect::<Vec<_>>().chunks(OPERATIONS) {
            self.call("txn", json!({"success": puts})).await?;
        }
        Ok(())
    }

    /// Removes an object, whatever finalizers it has.
    pub async fn erase(&self, key: &str) -> Result<()> {
        ensure!(self.call("deleterange", json!({"key": encode(key)})).await?["deleted"] == "1", "etcd has no {key}");
        Ok(())
    }

    async fn call(&self, method: &str, body: Value) -> Result<Value> {
        let request = http::Request::post(format!("/v3/kv/{method}")).body(serde_json::to_vec(&body)?)?;
        Ok(Client::try_from(Config::new(self.url.parse()?))?.request(request).await?)
    }
}

fn encode(key: &str) -> ByteString {
    ByteString(format!("/registry/{key}").into())
}
