//! Turning files into a policy. It is all or nothing, and nothing slow happens on the caller's thread.

use std::{collections::HashMap, path::Path, sync::Arc};

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::sync::OnceCell;

use super::{Entry, Files, Plugin, Policy, compile, config, sandbox::Module, source, trace::one_line};

/// Loads a policy. Modules that `previous` holds are not compiled again, and up to `jobs` others are at once.
/// Dropping the future ends any compiler.
pub async fn load(files: &Files, previous: Option<&Policy>, jobs: usize) -> Result<Policy> {
    load_with(&compile::own_binary()?, files, previous, jobs).await
}

/// Like [`load`], for a process that is not itself the `sutler` binary, which is at `compiler`.
pub async fn load_with(compiler: &Path, files: &Files, previous: Option<&Policy>, jobs: usize) -> Result<Policy> {
    // A message may quote the file or a plugin, and has to fit in an event.
    assemble(compiler, files, previous, jobs).await.map_err(|error| anyhow::anyhow!(one_line(&format!("{error:#}"))))
}

async fn assemble(compiler: &Path, files: &Files, previous: Option<&Policy>, jobs: usize) -> Result<Policy> {
    let text: Arc<str> = source::text(files)?.into();
    let entries = blocking(text.clone(), |text| config::parse(&text)).await?;
    let files = Arc::new(files.clone());
    let known = |plugin: &Plugin| (plugin.module.digest.clone(), Arc::new(OnceCell::from(plugin.module.clone())));
    let modules: Mutex<HashMap<_, _>> =
        Mutex::new(previous.iter().flat_map(|policy| &policy.plugins).map(known).collect());

    let (files, text, modules) = (&files, &text, &modules);
    let prepare = move |entry: Entry| async move {
        let (stored, digest) = blocking((files.clone(), text.clone(), entry.clone()), |(files, text, entry)| {
            let read = source::module(&files, &entry).and_then(|stored| Ok((source::digest(&stored)?, stored)));
            let (digest, stored) = read.map_err(|error| entry.blame(&text, "module", error))?;
            check_pin(&entry, &digest).map_err(|error| entry.blame(&text, "digest", error))?;
            Ok((stored.into_owned(), digest))
        })
        .await?;
        let cell = modules.lock().entry(digest.clone()).or_default().clone();
        let module = cell.get_or_try_init(|| build(compiler, stored, digest)).await.cloned();
        blocking(text.clone(), |text| configure(&text, entry, module)).await
    };
    let plugins: Vec<Plugin> = stream::iter(entries).map(prepare).buffered(jobs).try_collect().await?;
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
