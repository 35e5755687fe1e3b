//! `sutler preflight`: whether it is safe to swap Sutler in, or to put the stock sidecars back. It stores nothing.

mod permissions;
mod rollback;
mod swap_in;

use std::{fmt, process::ExitCode};

use anyhow::Result;
use serde::Serialize;

use super::{Output, answer};

/// How many of a finding's objects the text lists.
const LISTED: usize = 20;

#[derive(clap::Subcommand)]
pub enum Direction {
    /// Check the service account's permissions, and that the driver serves no in-tree volumes
    SwapIn(swap_in::Arguments),
    /// Check for open journal entries, unbound PVs that a plugin named, and deferred deletions
    Rollback(rollback::Arguments),
}

impl Direction {
    pub async fn run(self) -> Result<ExitCode> {
        match self {
            Self::SwapIn(arguments) => conclude("swap in", arguments.check().await?, &arguments.output),
            Self::Rollback(arguments) => conclude("roll back", arguments.check().await?, &arguments.output),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    Warning,
    Blocker,
}

#[derive(Serialize)]
struct Finding {
    check: String,
    level: Level,
    objects: Vec<String>,
    /// What is at stake and what to do, unless all is well.
    advice: Option<String>,
}

impl Finding {
    /// The check passes if no object is at fault, and otherwise counts as `level`.
    fn new(check: impl Into<String>, objects: Vec<String>, level: Level, advice: &str) -> Self {
        let (level, advice) = if objects.is_empty() { (Level::Ok, None) } else { (level, Some(advice.into())) };
        Self { check: check.into(), level, objects, advice }
    }
}

#[derive(Serialize)]
struct Report {
    #[serde(skip)]
    action: &'static str,
    safe: bool,
    findings: Vec<Finding>,
}

fn conclude(action: &'static str, findings: Vec<Finding>, output: &Output) -> Result<ExitCode> {
    let safe = findings.iter().all(|finding| finding.level != Level::Blocker);
    output.print(&Report { action, safe, findings })?;
    Ok(answer(safe))
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Finding { check, level, objects, advice } in &self.findings {
            let level = match level {
                Level::Ok => "ok",
                Level::Warning => "warning",
                Level::Blocker => "BLOCKER",
            };
            writeln!(f, "{level:8} {check}")?;
            objects.iter().take(LISTED).try_for_each(|object| writeln!(f, "           {object}"))?;
            if objects.len() > LISTED {
                writeln!(f, "           and {} more, which -o json lists", objects.len() - LISTED)?;
            }
            advice.iter().try_for_each(|advice| writeln!(f, "         {advice}"))?;
        }
        writeln!(f, "\nIt is {}safe to {}.", if self.safe { "" } else { "NOT " }, self.action)
    }
}
