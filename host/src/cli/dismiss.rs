//! `sutler dismiss`. Only the leader writes entries, so this leaves a request on their pages and waits for it.

use std::{collections::HashSet, fmt, process::ExitCode, time::Duration};

use anyhow::{Result, ensure};
use kube::ResourceExt;
use serde::{Serialize, de::IgnoredAny};
use tokio::time::{Instant, sleep};

use super::{Output, connect::Connection, status::EntryReport};
use crate::{
    cluster::LEASE,
    flags::go,
    journal::{Entry, format},
};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("which").required(true))]
pub struct Arguments {
    /// The entry for this volume name; may be repeated
    #[arg(long, group = "which", value_name = "NAME")]
    volume: Vec<String>,
    /// All the entries that this policy decided
    #[arg(long, group = "which", value_name = "DIGEST")]
    policy: Option<String>,
    /// Only this driver's entries
    #[arg(long)]
    driver: Option<String>,
    /// How long to wait for the leader to act
    #[arg(long, default_value = "2m", value_parser = go::duration, value_name = "TIME")]
    timeout: Duration,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    possible_orphans: Vec<EntryReport>,
}

impl Arguments {
    pub async fn run(self) -> Result<ExitCode> {
        let (api, started) = (self.connection.api().await?, Instant::now());
        let mut journals = self.connection.journals(&api, self.driver.as_deref()).await?;
        let is_meant = |entry: &&Entry| {
            self.volume.contains(&entry.decision.name) || self.policy.as_ref() == Some(&entry.decision.policy)
        };
        let meant: Vec<&Entry> = journals.iter().flat_map(|journal| journal.entries()).filter(is_meant).collect();
        ensure!(!meant.is_empty(), "no open journal entry matches; `sutler status` lists them");
        let keys: HashSet<String> = meant.iter().copied().map(format::key).collect();
        self.output.print(&Report { possible_orphans: meant.into_iter().map(Into::into).collect() })?;

        loop {
            let mut open = 0;
            for (mut page, entries) in journals.into_iter().flat_map(|journal| journal.pages) {
                let meant: Vec<String> = entries.iter().map(format::key).filter(|key| keys.contains(key)).collect();
                open += meant.len();
                if !meant.is_empty() && format::dismissals(&page).next().is_none() {
                    page.annotations_mut().insert(format::DISMISS.into(), meant.join(" "));
                    match api
                        .at(LEASE, &page.namespace().unwrap_or_default())
                        .update::<IgnoredAny>(&page.name_any(), &page)
                        .await
                    {
                        Err(error) if !error.is_conflict() => return Err(error.into()),
                        _ => {}
                    }
                }
            }
            if open == 0 {
                return Ok(ExitCode::SUCCESS);
            }
            ensure!(
                started.elapsed() < self.timeout,
                "{open} entries are still open; the next leader to read the journal drops them"
            );
            sleep(Duration::from_millis(250)).await;
            journals = self.connection.journals(&api, self.driver.as_deref()).await?;
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Dismissing these entries. Each volume that gets no PV may be an orphan in the backend:")?;
        self.possible_orphans.iter().try_for_each(|entry| writeln!(f, "  {entry}"))
    }
}
