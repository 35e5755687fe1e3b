//! The commands, run as a user runs them.

mod bundled;
mod cluster;
mod files;
mod preflight;
mod tutorial;

use std::ffi::OsStr;
use std::fs;
use std::path::Path;

use tempfile::TempDir;

use crate::harness::*;

/// A working folder, in which commands see no cluster but the one that they are given.
struct Desk {
    dir: TempDir,
    kubeconfig: std::path::PathBuf,
}

#[derive(Debug)]
struct Ran {
    code: Option<i32>,
    out: String,
    err: String,
}

impl Desk {
    /// One that holds the bundled plugins.
    fn new() -> Result<Self> {
        let dir = tempfile::tempdir()?;
        for name in ["naming", "parameters", "placement", "retention", "sizing"] {
            fs::write(dir.path().join(format!("{name}.wasm")), sutler_kit::plugins::component(name)?)?;
        }
        let nowhere = json!({"apiVersion": "v1", "kind": "Config"});
        fs::write(dir.path().join("kubeconfig"), nowhere.to_string())?;
        Ok(Self { kubeconfig: dir.path().join("kubeconfig"), dir })
    }

    fn on(rig: &Rig) -> Result<Self> {
        Ok(Self { kubeconfig: rig.plane.kubeconfig(), ..Self::new()? })
    }

    fn write(&self, file: &str, content: impl AsRef<[u8]>) -> Result<()> {
        let path = self.dir.path().join(file);
        fs::create_dir_all(path.parent().context("a file has a folder")?)?;
        Ok(fs::write(path, content)?)
    }

    /// Runs `sutler` with these words.
    async fn sutler(&self, words: &str) -> Result<Ran> {
        self.run(binary(), words).await
    }

    async fn kubectl(&self, words: &str) -> Result<Ran> {
        self.run(sutler_kit::tools::find("kubectl")?, words).await
    }

    async fn run(&self, program: impl AsRef<OsStr>, words: &str) -> Result<Ran> {
        let mut command = tokio::process::Command::new(program);
        command.args(words.split_whitespace()).env_clear().env("HOME", self.dir.path());
        Ran::of(command.env("KUBECONFIG", &self.kubeconfig).current_dir(&self.dir)).await
    }
}

impl Ran {
    async fn of(command: &mut tokio::process::Command) -> Result<Self> {
        let output = command.stdin(std::process::Stdio::null()).kill_on_drop(true).output().await?;
        let (out, err) = (String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?);
        Ok(Self { code: output.status.code(), out, err })
    }

    #[track_caller]
    fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{}\n{}", self.out, self.err);
        self
    }

    /// Checks that each text is on standard output or error.
    #[track_caller]
    fn says(self, texts: &[&str]) -> Self {
        for text in texts {
            assert!(self.out.contains(text) || self.err.contains(text), "no {text:?} in:\n{}\n{}", self.out, self.err);
        }
        self
    }

    fn json(&self) -> Result<Value> {
        serde_json::from_str(&self.out).with_context(|| self.out.clone())
    }
}

/// The fenced blocks of one language in a page of the manual.
fn blocks(page: &str, language: &str) -> Result<Vec<String>> {
    let text = fs::read_to_string(sutler_kit::workspace().join(Path::new("docs").join(page)))?;
    let opening = format!("{language}\n");
    Ok(text.split("```").skip(1).step_by(2).filter_map(|block| block.strip_prefix(&opening)).map(Into::into).collect())
}

/// The `naming` component, with a custom section of this many bytes that do not compress.
fn padded(bytes: usize) -> Result<Vec<u8>> {
    let mut module = sutler_kit::plugins::component("naming")?;
    let size = [bytes as u8 | 0x80, (bytes >> 7) as u8 | 0x80, (bytes >> 14) as u8];
    module.extend([0].into_iter().chain(size).chain([1, b'x']));
    let mut random = fastrand::Rng::with_seed(1);
    module.extend((2..bytes).map(|_| random.u8(..)));
    Ok(module)
}
