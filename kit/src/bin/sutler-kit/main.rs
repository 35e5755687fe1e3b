//! The kit's command line, which the Makefile calls.

mod demo;

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::Result;
use clap::Parser;
use sutler_kit::driver::{Capability, DriverOptions};
use sutler_kit::{Driver, plugins, tools};
use tokio::signal::unix::{SignalKind, signal};

/// A local control plane and a small CSI driver, for Sutler's demo, tests and benchmarks
#[derive(Parser)]
enum Task {
    /// Show a claim become a volume that a plugin names, on a throwaway control plane
    Demo {
        /// The sidecar to run
        #[arg(long)]
        sutler: PathBuf,
        /// Leave the cluster up until Ctrl-C, and print its kubeconfig
        #[arg(long)]
        keep: bool,
    },
    /// Build the bundled plugins into target/plugins
    Plugins,
    /// Run a tool, after installing it into the cache folder if it is missing
    Tool {
        program: String,
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<String>,
    },
    /// Run a cargo that can build for WebAssembly
    WasmCargo {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<String>,
    },
    /// Serve a CSI driver whose volumes are directories, and print its calls
    Driver {
        /// The Unix socket to listen on
        #[arg(long)]
        socket: PathBuf,
        /// The folder to keep the volumes in
        #[arg(long)]
        root: PathBuf,
        #[arg(long, default_value_t = DriverOptions::default().name)]
        name: String,
        #[arg(long, default_value_t = DriverOptions::default().node_id)]
        node_id: String,
    },
}

#[tokio::main]
async fn main() -> ExitCode {
    match run(Task::parse()).await {
        Ok(code) => code,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run(task: Task) -> Result<ExitCode> {
    match task {
        Task::Demo { sutler, keep } => return demo::run(&sutler, keep).await,
        Task::Plugins => println!("The plugins are in {}", plugins::bundled()?.display()),
        Task::Tool { program, args } => return Err(Command::new(tools::find(&program)?).args(args).exec().into()),
        Task::WasmCargo { args } => return Err(tools::wasm_cargo()?.args(args).exec().into()),
        Task::Driver { socket, root, name, node_id } => {
            let stopped = stop_signal()?;
            let mut options =
                DriverOptions { name, node_id, root: Some(root), print_calls: true, ..Default::default() };
            options.capabilities.push(Capability::PublishUnpublishVolume);
            let _driver = Driver::start(&socket, options)?;
            stopped.await;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Catches Ctrl-C and SIGTERM from now on. The future ends with the first of them.
fn stop_signal() -> Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
