//! `sutler test`: runs YAML cases against a policy folder.

use std::{
    fmt,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::{Output, answer, candidate, case::Suite, explain::Steps, input, trial::SidecarFlags};
use crate::policy::Step;

#[derive(clap::Args)]
pub struct Arguments {
    /// The policy's folder
    #[arg(default_value = ".")]
    dir: PathBuf,
    /// Files of cases; - is standard input [default: the folder's *.test.yaml]
    #[arg(long = "filename", short, value_name = "FILE", num_args = 1..)]
    files: Vec<PathBuf>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    sidecar: SidecarFlags,
}

#[derive(Serialize)]
struct Report {
    policy: String,
    passed: usize,
    failed: usize,
    cases: Vec<Ran>,
}

#[derive(Serialize)]
struct Ran {
    file: PathBuf,
    name: String,
    failures: Vec<String>,
    steps: Vec<Step>,
}

impl Arguments {
    pub async fn run(self) -> Result<ExitCode> {
        let files = if self.files.is_empty() { case_files(&candidate::folder(&self.dir))? } else { self.files };
        let mut cases = Vec::new();
        for file in files {
            let suites = input::documents::<Suite>(&file)?;
            ensure!(suites.iter().any(|suite| !suite.cases.is_empty()), "{} holds no cases", file.display());
            cases.extend(suites.into_iter().flat_map(|suite| suite.cases).map(|case| (file.clone(), case)));
        }
        let (_, policy) = candidate::load_folder(&self.dir, None).await?;

        let mut report = Report { policy: policy.digest().into(), passed: 0, failed: 0, cases: Vec::new() };
        for (file, case) in cases {
            let ran = case.run(&policy, &self.sidecar);
            let (failures, steps) = ran.with_context(|| format!("{}: case {:?}", file.display(), case.name))?;
            *if failures.is_empty() { &mut report.passed } else { &mut report.failed } += 1;
            report.cases.push(Ran { file, name: case.name, failures, steps });
        }
        self.output.print(&report)?;
        Ok(answer(report.failed == 0))
    }
}

fn case_files(dir: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in dir.read_dir().with_context(|| format!("cannot read {}", dir.display()))? {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if !name.starts_with('.') && (name.ends_with(".test.yaml") || name.ends_with(".test.yml")) {
            files.push(path);
        }
    }
    ensure!(!files.is_empty(), "there is no *.test.yaml in {}; name the cases with -f", dir.display());
    files.sort();
    Ok(files)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Ran { file, name, failures, steps } in &self.cases {
            if failures.is_empty() {
                writeln!(f, "ok    {name}")?;
                continue;
            }
            writeln!(f, "FAIL  {name} ({})", file.display())?;
            failures.iter().try_for_each(|failure| writeln!(f, "      {failure}"))?;
            write!(f, "{}", Steps { steps, indent: "        " })?;
        }
        writeln!(f, "\n{} passed, {} failed, with policy {}", self.passed, self.failed, self.policy)
    }
}
