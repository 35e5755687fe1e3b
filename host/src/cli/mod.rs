//! The commands that operators and policy authors run.
//!
//! Each exits with 0 for yes, 1 for no (a refusal, a failed case, a difference, an unsafe swap) and 2 if it could not
//! find out.

mod build;
mod candidate;
mod case;
mod connect;
mod diff;
mod dismiss;
mod explain;
mod input;
mod inventory;
mod manifest;
mod new;
mod pack;
mod preflight;
mod status;
mod test;
mod trial;

use std::{
    fmt::Display,
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Result;
use clap::Subcommand;
use serde::Serialize;

use self::connect::Connection;
use crate::{flags::Flags, policy};

#[derive(Subcommand)]
pub enum Command {
    /// Make a plugin project, with a policy and passing tests
    New(new::Arguments),
    /// Compile a plugin project into a component
    Build(build::Arguments),
    /// Show what each plugin does to a claim, and the request and PV that come of it
    Explain(explain::Arguments),
    /// Run YAML cases against a policy folder
    Test(test::Arguments),
    /// Replay a cluster's claims through a policy, and show what would change
    Diff(diff::Arguments),
    /// Check a policy folder as a reload would, and print its ConfigMap
    Pack(pack::Arguments),
    /// Show the leaders, the policy in force and the open journal entries
    Status(status::Arguments),
    /// Give up on journal entries that cannot be settled; their claims are planned afresh
    #[command(alias = "replan")]
    Dismiss(dismiss::Arguments),
    /// Check, read-only, whether it is safe to swap Sutler in or to roll back
    #[command(subcommand)]
    Preflight(preflight::Direction),
    /// Print the JSON Schema of policy.yaml
    Schema,
    /// Print the completion script for a shell
    Completions { shell: clap_complete::Shell },
}

impl Command {
    pub fn run(self) -> Result<ExitCode> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let outcome = runtime.block_on(self.dispatch());
        // A failure must not wait for a thread that is still reading standard input.
        runtime.shutdown_background();
        Ok(outcome.unwrap_or_else(|error| {
            eprintln!("sutler: {error:#}");
            ExitCode::from(2)
        }))
    }

    async fn dispatch(self) -> Result<ExitCode> {
        // For what the shared code has to say, such as that it passed over an unreadable object.
        tracing_subscriber::fmt().with_writer(io::stderr).with_max_level(tracing::Level::WARN).without_time().init();
        match self {
            Self::New(arguments) => arguments.run(),
            Self::Build(arguments) => arguments.run(),
            Self::Explain(arguments) => arguments.run().await,
            Self::Test(arguments) => arguments.run().await,
            Self::Diff(arguments) => arguments.run().await,
            Self::Pack(arguments) => arguments.run().await,
            Self::Status(arguments) => arguments.run().await,
            Self::Dismiss(arguments) => arguments.run().await,
            Self::Preflight(direction) => direction.run().await,
            Self::Schema => emit(&format!("{:#}\n", policy::schema())).map(|()| ExitCode::SUCCESS),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(
                    shell,
                    &mut Self::augment_subcommands(Flags::definition()),
                    "sutler",
                    &mut script,
                );
                emit(&String::from_utf8(script)?).map(|()| ExitCode::SUCCESS)
            }
        }
    }
}

#[derive(clap::Args)]
struct Output {
    /// The form of the output
    #[arg(short, long, default_value = "text", value_parser = ["text", "json"])]
    output: String,
}

impl Output {
    fn print(&self, report: &(impl Serialize + Display)) -> Result<()> {
        emit(&if self.output == "json" { serde_json::to_string_pretty(report)? + "\n" } else { report.to_string() })
    }
}

/// Writes to standard output. A reader such as `head` may stop early.
fn emit(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

fn to_yaml(value: &impl Serialize) -> Result<String> {
    // A folded line is harder to search for, and in base 64 it is another value.
    let options = serde_saphyr::ser_options! { folded_wrap_chars: usize::MAX };
    Ok(serde_saphyr::to_string_with_options(value, options)?)
}

fn answer(yes: bool) -> ExitCode {
    if yes { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
