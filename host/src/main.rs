//! The `sutler` binary: the sidecar, or one of its commands.

use std::{ffi::OsString, process::ExitCode};

use anyhow::Result;
use clap::{FromArgMatches, Subcommand};
use sutler::{
    cli::Command,
    flags::{Flags, go},
    policy, sidecar,
};

fn main() -> ExitCode {
    run(std::env::args_os().collect()).unwrap_or_else(|error| {
        eprintln!("sutler: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(arguments: Vec<OsString>) -> Result<ExitCode> {
    let first = arguments.get(1).map(|word| word.to_string_lossy()).unwrap_or_default();
    if first == policy::COMPILE_COMMAND {
        return policy::compile_child().map(|()| ExitCode::SUCCESS);
    }
    // The stock sidecars pass over stray words, but without a driver a first word can only be meant as a command.
    let names_driver = arguments.iter().any(|argument| argument.to_string_lossy().contains("-csi-address"));
    if !first.is_empty() && !first.starts_with('-') && (Command::has_subcommand(&first) || !names_driver) {
        let commands = Command::augment_subcommands(clap::Command::new("sutler").subcommand_required(true));
        return Command::from_arg_matches(&commands.get_matches_from(&arguments))?.run();
    }
    let program = arguments.first().cloned().unwrap_or_default();
    let matches =
        Command::augment_subcommands(Flags::definition()).get_matches_from(arguments.into_iter().map(go::normalize));
    sidecar::run(Flags::from_matches(&matches, &program)?).map(|()| ExitCode::SUCCESS)
}
