//! The same cases through stock and through Sutler.

use crate::cases::{Outcomes, SUITES, Sidecars};
use crate::harness::*;

/// With `RECORD=1`, stock's outcomes become the record that `make test` holds Sutler to.
#[tokio::test]
async fn every_case_ends_alike_with_stock_and_with_sutler() -> Result<()> {
    let stock = Sidecars::Stock(crate::stock_folder()?);
    let (mut differences, mut by_stock) = (Vec::new(), Vec::new());
    for suite in SUITES {
        let theirs = suite.run(&stock).await?;
        if std::env::var_os("RECORD").is_some() {
            std::fs::write(suite.record_path(), render(&theirs))?;
        }
        let drift = suite.differences(&suite.recorded()?, &theirs);
        differences.extend(drift.iter().map(|line| format!("stock against its record: {line}")));
        by_stock.push(theirs);
    }
    for (suite, theirs) in SUITES.iter().zip(by_stock) {
        let ours = suite.run(&Sidecars::Sutler).await?;
        differences.extend(suite.differences(&suite.intended(theirs)?, &ours));
        println!("{}: {} cases", suite.name, ours.len());
    }
    ensure!(differences.is_empty(), "\n{}", differences.join("\n"));
    Ok(())
}

/// JSON with one line for each request or object, so that a change shows where it is.
fn render(outcomes: &Outcomes) -> String {
    let cases = outcomes.iter().map(|(name, outcome)| {
        let mut outcome = outcome.clone();
        outcome.sort_all_objects();
        let parts = outcome.as_object().into_iter().flatten().map(|(key, value)| format!("    \"{key}\": {value}"));
        format!("  \"{name}\": {{\n{}\n  }}", parts.collect::<Vec<_>>().join(",\n"))
    });
    format!("{{\n{}\n}}\n", cases.collect::<Vec<_>>().join(",\n"))
}
