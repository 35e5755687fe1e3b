//! Measures Sutler on a real control plane, beside the stock sidecars if it is given their binaries.
//!
//! No controller manager runs: the benchmark binds and releases objects itself, outside the time that it takes.

mod chart;
mod cluster;
mod contender;
mod features;
mod life;
mod offline;
mod phase;
mod population;
mod replay;
mod report;
mod scale;
mod steady;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};

use contender::Contender;
use population::Owner;
use report::Table;

/// Measure Sutler on a throwaway control plane
#[derive(Parser)]
struct Options {
    /// What to measure [default: all but churn]
    scenarios: Vec<Scenario>,
    /// The sidecar to measure, which should be a release build
    #[arg(long)]
    sutler: PathBuf,
    /// A folder with csi-provisioner and csi-attacher, to measure in turn with Sutler
    #[arg(long)]
    stock: Option<PathBuf>,
    /// The size of each scenario, in place of its own
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    size: Option<u32>,
    /// How often each sidecar is measured [default: 3; for churn 1]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    runs: Option<u32>,
    /// The folder for each scenario's JSON, and for results.md and chart.svg, which show all the JSON that is there
    #[arg(long, default_value = "target/bench")]
    out: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Scenario {
    /// The life of 5,000 volumes, beside unthrottled stock and the bare writes
    Life,
    /// The first phase of that life alone, which is quick enough for many runs
    Provision,
    /// The life of 100 volumes, beside stock with its default flags
    Shipped,
    /// The life of 200 volumes, with the EBS chart's rate limit on both
    Throttled,
    /// 2,000 claims against a driver that takes 1 s a call
    Slow,
    /// 200 claims, one at a time, from creation to PV
    Latency,
    /// Memory after 3 seconds in an empty cluster
    Idle,
    /// Start, relist and commands among 20,000 claims, PVs and attachments, with a node for every 20
    Memory,
    /// The same among 20,000 volumes of another driver
    Foreign,
    /// Claims whose requisite topology is 5,000 nodes
    Topology,
    /// Capacity objects for 1,000 nodes and two classes
    Capacity,
    /// The ListVolumes reconcile over 20,000 attachments
    Reconcile,
    /// 10 reloads of the policy, from the ConfigMap's write until it is in force
    Reload,
    /// A plugin call, and the commands that work on files, with an export of 20,000 claims
    Offline,
    /// Memory while volumes come and go for 1,800 seconds
    Churn,
}

impl Scenario {
    fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    fn default_size(self) -> u32 {
        match self {
            Self::Life | Self::Provision | Self::Topology => 5000,
            Self::Shipped => 100,
            Self::Throttled | Self::Latency => 200,
            Self::Slow => 2000,
            Self::Idle => 3,
            Self::Memory | Self::Foreign | Self::Reconcile | Self::Offline => 20_000,
            Self::Capacity => 1000,
            Self::Reload => 10,
            Self::Churn => 1800,
        }
    }

    fn contenders(self, options: &Options) -> Vec<Contender> {
        const EBS: &[&str] = &["--kube-api-qps=20", "--kube-api-burst=100", "--worker-threads=100"];
        const UNTHROTTLED: &[&str] = &["--kube-api-qps=100000", "--kube-api-burst=100000", "--worker-threads=100"];
        let (ours, theirs) = match self {
            Self::Reload | Self::Offline | Self::Churn => (&[][..], None),
            Self::Shipped => (&[][..], Some(("stock as shipped", &[][..]))),
            Self::Throttled => (EBS, Some(("stock", EBS))),
            _ => (&[][..], Some(("stock unthrottled", UNTHROTTLED))),
        };
        let stock = options.stock.as_ref().zip(theirs);
        let stock = stock.map(|(folder, (name, args))| Contender::stock(name, folder, args));
        [Contender::sutler(&options.sutler, ours)].into_iter().chain(stock).collect()
    }

    async fn measure(self, options: &Options) -> Result<Table> {
        let size = options.size.unwrap_or(self.default_size()) as usize;
        let runs = options.runs.unwrap_or(if self == Self::Churn { 1 } else { 3 });
        let mut table = Table::new(&self.name(), size);
        // Filling a large cluster takes longer than measuring in it, and these runs leave it as it was.
        let filled = match self {
            Self::Memory => Some(population::fill(size, Owner::Ours).await?),
            Self::Foreign => Some(population::fill(size, Owner::Another).await?),
            Self::Reconcile => Some(population::fill(size, Owner::OursWithListing).await?),
            _ => None,
        };
        for _ in 0..runs {
            for who in self.contenders(options) {
                let figures = match (self, &filled) {
                    (Self::Reconcile, Some(cluster)) => scale::reconcile(cluster, &who).await?,
                    (_, Some(cluster)) => scale::start_and_relist(cluster, &who).await?,
                    (Self::Provision, _) => life::first_phase(&who, size, Duration::ZERO).await?,
                    (Self::Slow, _) => life::first_phase(&who, size, Duration::from_secs(1)).await?,
                    (Self::Latency, _) => steady::latency(&who, size).await?,
                    (Self::Idle, _) => steady::idle(&who, size).await?,
                    (Self::Churn, _) => steady::churn(&who, size).await?,
                    (Self::Topology, _) => features::topology(&who, size).await?,
                    (Self::Capacity, _) => features::capacity(&who, size).await?,
                    (Self::Offline, _) => offline::measure(&who, size)?,
                    (Self::Reload, _) => features::reload(&who, size).await?,
                    _ => life::whole(&who, size).await?,
                };
                table.add(who.name, figures);
            }
            match (self, &filled) {
                (Self::Life, _) => table.add("bare writes", replay::life(size).await?),
                (Self::Memory, Some(cluster)) => table.add("bare lists", replay::lists(cluster).await?),
                _ => {}
            }
        }
        Ok(table)
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    for binary in Scenario::Life.contenders(&options).iter().flat_map(|who| &who.binaries) {
        ensure!(binary.is_file(), "there is no {}", binary.display());
    }
    let usual = Scenario::value_variants().iter().filter(|scenario| **scenario != Scenario::Churn);
    let scenarios = if options.scenarios.is_empty() { usual.copied().collect() } else { options.scenarios.clone() };
    for scenario in scenarios {
        let started = Instant::now();
        let table = scenario.measure(&options).await?;
        println!("{}", table.markdown());
        report::save(&options.out, &table)?;
        eprintln!("{} took {:.0?}", table.scenario, started.elapsed());
    }
    eprintln!("The results are in {}", options.out.display());
    Ok(())
}
