//! With no policy, Sutler sends the requests and writes the objects that the stock sidecars were recorded to.

use crate::cases::{SUITES, Sidecars};
use crate::harness::*;

#[tokio::test]
async fn every_case_ends_as_it_did_with_stock() -> Result<()> {
    let mut differences = Vec::new();
    for suite in SUITES {
        let expected = suite.intended(suite.recorded()?)?;
        differences.extend(suite.differences(&expected, &suite.run(&Sidecars::Sutler).await?));
    }
    ensure!(differences.is_empty(), "\n{}", differences.join("\n"));
    Ok(())
}
