//! `sutler new`: a plugin project that is also a policy folder.
//!
//! The SDK and the WIT travel inside this binary, so the project needs no checkout and always matches its host.

use std::{fmt, fs, path::PathBuf, process::ExitCode};

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::Output;
use crate::{objects::syntax::is_dns_label, policy};

/// `scaffold/` links to the SDK's manifest and sources apart, since `cargo package` skips a folder that holds a crate.
macro_rules! embed {
    ($($to:literal: $from:literal,)*) => {
        &[$(($to, include_str!(concat!("../../", $from)))),*]
    };
}

const TEMPLATES: &[(&str, &str)] = embed! {
    "Cargo.toml": "scaffold/manifest.toml",
    "src/lib.rs": "scaffold/lib.rs",
    "policy.yaml": "scaffold/policy.yaml",
    "policy.test.yaml": "scaffold/policy.test.yaml",
    "example.yaml": "scaffold/example.yaml",
};

const SDK: &[(&str, &str)] = embed! {
    "sdk/Cargo.toml": "scaffold/sdk.toml",
    "sdk/src/guest/arena.rs": "scaffold/sdk-src/guest/arena.rs",
    "sdk/src/guest/fields.rs": "scaffold/sdk-src/guest/fields.rs",
    "sdk/src/guest/mod.rs": "scaffold/sdk-src/guest/mod.rs",
    "sdk/src/lazy.rs": "scaffold/sdk-src/lazy.rs",
    "sdk/src/lib.rs": "scaffold/sdk-src/lib.rs",
    "sdk/src/provision.rs": "scaffold/sdk-src/provision.rs",
    "sdk/src/reclaim.rs": "scaffold/sdk-src/reclaim.rs",
    "sdk/src/settings.rs": "scaffold/sdk-src/settings.rs",
    "sdk/src/testing.rs": "scaffold/sdk-src/testing.rs",
    "sdk/wit/policy.wit": "wit/policy.wit",
};

#[derive(clap::Args)]
pub struct Arguments {
    /// The folder to make. Its name is the plugin's
    dir: PathBuf,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Made {
    plugin: String,
    dir: PathBuf,
}

impl Arguments {
    pub fn run(self) -> Result<ExitCode> {
        let dir = std::path::absolute(&self.dir)?;
        let name = dir.file_name().unwrap_or_default().to_string_lossy();
        ensure!(
            is_dns_label(&name) && name.starts_with(|c: char| c.is_ascii_lowercase()),
            "{name:?} cannot name a plugin: use lower-case letters, digits and dashes, and start with a letter"
        );
        ensure!(name != "sutler-sdk", "sutler-sdk is the name of the SDK; choose another");
        ensure!(!dir.read_dir().is_ok_and(|mut files| files.next().is_some()), "{} is not empty", self.dir.display());

        let write = |file: &str, content: &str| {
            let path = dir.join(file);
            let written = fs::create_dir_all(path.parent().unwrap_or(&dir)).and_then(|()| fs::write(&path, content));
            written.with_context(|| format!("cannot write {}", path.display()))
        };
        for (file, template) in TEMPLATES {
            let content = template
                .replace("PLUGIN_NAME", &name)
                .replace("SUTLER_VERSION", env!("CARGO_PKG_VERSION"))
                .replace("RUST_VERSION", env!("CARGO_PKG_RUST_VERSION"));
            write(file, &content)?;
        }
        SDK.iter().try_for_each(|(file, content)| write(file, content))?;
        write("policy.schema.json", &format!("{:#}\n", policy::schema()))?;
        write(".gitignore", "/target\n")?;
        self.output.print(&Made { plugin: name.into(), dir: self.dir })?;
        Ok(ExitCode::SUCCESS)
    }
}

impl fmt::Display for Made {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Made the plugin {}. Its code is src/lib.rs and its settings are in policy.yaml.\n", self.plugin)?;
        writeln!(f, "  cd {}\n  sutler build\n  sutler test\n  sutler explain -f example.yaml", self.dir.display())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_source_of_the_sdk_is_embedded() {
        let root = PathBuf::from(env!("CARGO_MANIFEST_DIR"));
        let mut left =
            vec![(root.join("scaffold/sdk-src"), "sdk/src".to_owned()), (root.join("wit"), "sdk/wit".into())];
        while let Some((from, to)) = left.pop() {
            match from.read_dir() {
                Ok(files) => {
                    left.extend(files.flatten().map(|f| (f.path(), format!("{to}/{}", f.file_name().display()))))
                }
                Err(_) => assert!(SDK.iter().any(|(embedded, _)| *embedded == to), "{to} is not in the list"),
            }
        }
    }
}
