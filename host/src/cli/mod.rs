//! The commands that operators and policy authors run.

mod connect;
mod dismiss;
mod status;

use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the leaders, the policy in force and the open journal entries
    Status(status::Arguments),
    /// Give up on journal entries that cannot be settled; their claims are planned afresh
    #[command(alias = "replan")]
    Dismiss(dismiss::Arguments),
}

impl Command {
    pub fn run(self) -> Result<ExitCode> {
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            match self {
                Self::Status(arguments) => arguments.run().await,
                Self::Dismiss(arguments) => arguments.run().await,
            }
        })
    }
}

#[derive(clap::Args)]
struct Output {
    /// The form of the output
    #[arg(short, long, default_value = "text", value_parser = ["text", "json"])]
    output: String,
}

impl Output {
    fn print(&self, report: &(impl Serialize + std::fmt::Display)) -> Result<()> {
        use std::io::Write;
        let text =
            if self.output == "json" { serde_json::to_string_pretty(report)? + "\n" } else { report.to_string() };
        match std::io::stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
            written => Ok(written?),
        }
    }
}
