//! `sutler pack`: checks a policy folder as a reload would, and prints its ConfigMap.

use std::{collections::BTreeMap, io::Read, path::PathBuf, process::ExitCode};

use anyhow::{Result, bail, ensure};
use data_encoding::BASE64;
use flate2::{Compression, read::GzEncoder};
use serde_json::{Value, json};

use super::{candidate, emit};
use crate::{
    objects::{
        POLICY_ANNOTATION,
        syntax::{is_dns_label, is_dns_subdomain},
    },
    policy::{self, Files, POLICY_FILE},
};

/// The API server's limit on the sum of a ConfigMap's values.
const CONFIGMAP_LIMIT: usize = 1 << 20;
/// Its limit on an object's annotations, in one of which client-side `kubectl apply` keeps the whole object.
const ANNOTATIONS_LIMIT: usize = 256 << 10;
/// What kubectl adds there: the annotation's key, ours once more and perhaps a namespace.
const KUBECTL_OVERHEAD: usize = 256;

#[derive(clap::Args)]
pub struct Arguments {
    /// The policy's folder
    #[arg(default_value = ".")]
    dir: PathBuf,
    /// The ConfigMap's name
    #[arg(long, default_value = "sutler-policy")]
    name: String,
    /// The ConfigMap's namespace [default: left to kubectl]
    #[arg(long, short)]
    namespace: Option<String>,
    /// What to print
    #[arg(long, short, value_enum, default_value = "yaml")]
    output: Form,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Form {
    Yaml,
    Json,
    /// Only the policy's digest, for `sutler status --wait-for`
    Digest,
}

impl Arguments {
    pub async fn run(self) -> Result<ExitCode> {
        ensure!(is_dns_subdomain(&self.name), "--name {:?} is not a legal name for a ConfigMap", self.name);
        ensure!(self.namespace.as_deref().is_none_or(is_dns_label), "--namespace is not a legal name");
        let (files, policy) = candidate::load_folder(&self.dir, None).await?;
        let config_map = self.config_map(files, policy.digest())?;
        emit(&match self.output {
            Form::Digest => return emit(&format!("{}\n", policy.digest())).map(|()| ExitCode::SUCCESS),
            Form::Json => format!("{config_map:#}\n"),
            Form::Yaml => yaml(&config_map)?,
        })?;
        if config_map.to_string().len() + KUBECTL_OVERHEAD > ANNOTATIONS_LIMIT {
            eprintln!("warning: this is too large for client-side `kubectl apply`; use `kubectl apply --server-side`");
        }
        Ok(ExitCode::SUCCESS)
    }

    fn config_map(&self, mut files: Files, digest: &str) -> Result<Value> {
        let text = policy::text(&files)?;
        files.remove(POLICY_FILE);
        // Under its own key: the sidecar knows gzip by its content, and no older, plain copy can linger beside it.
        for module in files.values_mut().filter(|module| !module.starts_with(&[0x1f, 0x8b])) {
            let plain = std::mem::take(module);
            GzEncoder::new(&plain[..], Compression::best()).read_to_end(module)?;
        }
        let bytes = text.len() + files.values().map(Vec::len).sum::<usize>();
        if let Some((key, largest)) = files.iter().max_by_key(|(_, module)| module.len())
            && bytes > CONFIGMAP_LIMIT
        {
            bail!(
                "the policy takes {} KiB compressed, and a ConfigMap holds 1 MiB. Mount {key} ({} KiB) in the sidecar's \
                 container, and give its absolute path as `module`",
                bytes.div_ceil(1024),
                largest.len().div_ceil(1024)
            );
        }

        let mut config_map = json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": self.name, "annotations": {POLICY_ANNOTATION: digest}},
            "data": {POLICY_FILE: text},
        });
        if let Some(namespace) = &self.namespace {
            config_map["metadata"]["namespace"] = json!(namespace);
        }
        if !files.is_empty() {
            let modules: BTreeMap<_, _> = files.iter().map(|(key, module)| (key, BASE64.encode(module))).collect();
            config_map["binaryData"] = json!(modules);
        }
        Ok(config_map)
    }
}

/// With the modules last, so that a reviewer sees the policy first.
fn yaml(config_map: &Value) -> Result<String> {
    let fields = ["apiVersion", "kind", "metadata", "data", "binaryData"].into_iter();
    let fields = fields.filter_map(|field| Some(json!({field: config_map.get(field)?})));
    fields.map(|field| super::to_yaml(&field)).collect()
}
