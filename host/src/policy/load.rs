//! Turning files into a policy. It is all or nothing, and nothing slow happens on the caller's thread.

use std::{path::Path, sync::Arc};

use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};

use super::{Entry, Files, Plugin, Policy, compile, config, sandbox::Module, source, trace::one_line};

/// Loads a policy. Modules that `previous` holds are not compiled again. Dropping the future ends any compiler.
pub async fn load(files: &Files, previous: Option<&Policy>) -> Result<Policy> {
    load_with(&compile::own_binary()?, files, previous).await
}

/// Like [`load`], for a process that is not itself the `sutler` binary, which is at `compiler`.
pub async fn load_with(compiler: &Path, files: &Files, previous: Option<&Policy>) -> Result<Policy> {
    // A message may quote the file or a plugin, and has to fit in an event.
    assemble(compiler, files, previous).await.map_err(|error| anyhow::anyhow!(one_line(&format!("{error:#}"))))
}

async fn assemble(compiler: &Path, files: &Files, previous: Option<&Policy>) -> Result<Policy> {
    let text: Arc<str> = source::text(files)?.into();
    let entries = blocking(text.clone(), |text| config::parse(&text)).await?;
    let files = Arc::new(files.clone());

    let mut plugins: Vec<Plugin> = Vec::new();
    for entry in entries {
        let (stored, digest) = blocking((files.clone(), text.clone(), entry.clone()), |(files, text, entry)| {
            let read = source::module(&files, &entry).and_then(|stored| Ok((source::digest(&stored)?, stored)));
            let (digest, stored) = read.map_err(|error| entry.blame(&text, "module", error))?;
            check_pin(&entry, &digest).map_err(|error| entry.blame(&text, "digest", error))?;
            Ok((stored.into_owned(), digest))
        })
        .await?;

        let mut loaded = plugins.iter().chain(previous.iter().flat_map(|policy| &policy.plugins));
        let module = match loaded.find(|plugin| plugin.module.digest == digest) {
            Some(plugin) => Ok(plugin.module.clone()),
            None => build(compiler, stored, digest).await,
        };
        plugins.push(blocking(text.clone(), |text| configure(&text, entry, module)).await?);
    }
    let paths = plugins.iter().filter_map(|plugin| plugin.entry.path()).map(Into::into).collect();
    Ok(Policy { digest: digest(&plugins)?, plugins, paths })
}

fn check_pin(entry: &Entry, digest: &str) -> Result<()> {
    ensure!(entry.digest.as_ref().is_none_or(|pin| pin == digest), "{} has another digest, {digest}", entry.module);
    Ok(())
}

async fn build(compiler: &Path, stored: Vec<u8>, digest: String) -> Result<Arc<Module>> {
    let compiled = compile::run(compiler, stored).await?;
    blocking(compiled, |compiled| Ok(Arc::new(Module::link(&compiled.into_component()?, digest)?))).await
}

fn configure(text: &str, entry: Entry, module: Result<Arc<Module>>) -> Result<Plugin> {
    let module = module.map_err(|error| entry.blame(text, "module", error.context(entry.module.clone())))?;
    let settings = serde_json::to_string(&entry.settings.clone().unwrap_or_default())?.into();
    let plugin = Plugin { entry, settings, module };
    match plugin.configure() {
        Ok(Ok(())) => Ok(plugin),
        Ok(Err(invalid)) => {
            let key = format!("settings.{}", invalid.key);
            Err(plugin.entry.blame(text, key.trim_end_matches('.'), invalid.message))
        }
        Err(cause) => {
            Err(plugin.entry.blame(text, "module", format!("{} failed at load: {cause}", plugin.entry.module)))
        }
    }
}

/// Short, since every PV carries it and people type it. It tells policies apart; pins are what authenticate.
fn digest(plugins: &[Plugin]) -> Result<String> {
    let content: Vec<_> = plugins.iter().map(|plugin| (&plugin.entry, &plugin.module.digest)).collect();
    let mut content = serde_json::to_value(content)?;
    content.sort_all_objects();
    Ok(data_encoding::HEXLOWER.encode(&Sha256::digest(content.to_string())[..8]))
}

async fn blocking<I: Send + 'static, T: Send + 'static>(
    input: I,
    work: impl FnOnce(I) -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(|| work(input)).await?
}
