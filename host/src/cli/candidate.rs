//! Where a command finds a policy: in a folder, or in a cluster as `configmap/NAME`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::ConfigMap;

use super::Connection;
use crate::policy::{self, Files, POLICY_FILE, Policy};

/// Loads a policy exactly as a reload would. Modules that `loaded` has are not compiled again.
pub async fn load(source: &Path, connection: &Connection, loaded: Option<&Policy>) -> Result<Policy> {
    match source.to_str().and_then(|source| source.strip_prefix("configmap/")) {
        Some(name) => with_stand_ins(from_cluster(name, connection).await?, Path::new("."), loaded).await,
        None => Ok(load_folder(source, loaded).await?.1),
    }
}

/// The folder's own files, and the policy that they make.
pub async fn load_folder(dir: &Path, loaded: Option<&Policy>) -> Result<(Files, Policy)> {
    let dir = folder(dir);
    let files = policy::read_dir(&dir)?;
    Ok((files.clone(), with_stand_ins(files, &dir, loaded).await?))
}

/// People also name a policy by its `policy.yaml`.
pub fn folder(source: &Path) -> PathBuf {
    if source.ends_with(POLICY_FILE) { Path::new(".").join(source.with_file_name("")) } else { source.into() }
}

async fn from_cluster(name: &str, connection: &Connection) -> Result<Files> {
    let (api, namespace) = connection.connect().await?;
    let found: Option<ConfigMap> = api.resource("v1", "configmaps", &namespace).get(name).await?;
    let found = found.with_context(|| format!("there is no ConfigMap {name} in namespace {namespace}"))?;
    let text = found.data.into_iter().flatten().map(|(key, text)| (key, text.into_bytes()));
    Ok(text.chain(found.binary_data.into_iter().flatten().map(|(key, bytes)| (key, bytes.0))).collect())
}

/// A module's absolute path is one in the sidecar's container. Here, a file of that name in `dir` may stand in for it.
async fn with_stand_ins(mut files: Files, dir: &Path, loaded: Option<&Policy>) -> Result<Policy> {
    for path in policy::paths(&files).into_iter().filter(|path| !path.exists()) {
        let (key, stand_in) = (path.display().to_string(), dir.join(path.file_name().unwrap_or_default()));
        if files.contains_key(&key) {
            continue;
        }
        let missing = || format!("{key} is not on this machine; put a copy at {} to stand in", stand_in.display());
        let bytes = std::fs::read(&stand_in).with_context(missing)?;
        eprintln!("note: {} stands in for {key}", stand_in.display());
        files.insert(key, bytes);
    }
    policy::load(&files, loaded, std::thread::available_parallelism()?.get()).await
}
