//! The results: every sample as JSON, and medians with their range as Markdown.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

/// What one run measured: for each figure its name, unit and value.
pub type Figures = Vec<(&'static str, &'static str, f64)>;

/// One scenario's samples.
#[derive(Deserialize, Serialize)]
pub struct Table {
    pub scenario: String,
    pub size: usize,
    machine: String,
    /// Sutler first, then stock if it ran.
    pub contenders: Vec<String>,
    pub rows: Vec<Row>,
}

#[derive(Deserialize, Serialize)]
pub struct Row {
    pub figure: String,
    pub unit: String,
    /// Each contender's runs, in the table's order.
    pub samples: Vec<Vec<f64>>,
}

impl Table {
    pub fn new(scenario: &str, size: usize) -> Self {
        Self { scenario: scenario.into(), size, machine: machine(), contenders: Vec::new(), rows: Vec::new() }
    }

    pub fn add(&mut self, contender: &str, figures: Figures) {
        let column = self.contenders.iter().position(|known| known == contender).unwrap_or_else(|| {
            self.contenders.push(contender.into());
            self.contenders.len() - 1
        });
        if let Some((figure, unit, value)) = figures.first() {
            eprintln!("{}, {contender}: {figure} {} {unit}", self.scenario, rounded(*value));
        }
        for (figure, unit, value) in figures {
            let row = self.rows.iter().position(|row| row.figure == figure).unwrap_or_else(|| {
                self.rows.push(Row { figure: figure.into(), unit: unit.into(), samples: Vec::new() });
                self.rows.len() - 1
            });
            self.rows[row].samples.resize(self.contenders.len(), Vec::new());
            self.rows[row].samples[column].push(value);
        }
    }

    pub fn markdown(&self) -> String {
        let runs = self.rows.first().map_or(0, |row| row.samples[0].len());
        let Self { scenario, size, machine, contenders, .. } = self;
        let mut text = format!("### {scenario}\n\nSize {size}; median and range of {runs} runs; {machine}.\n\n");
        let ratios = contenders[1..].iter().map(|other| format!("{other} / {}", contenders[0]));
        let head: Vec<_> = contenders.iter().cloned().chain(ratios).collect();
        text += &format!("| | {} |\n| --- |{}\n", head.join(" | "), " ---: |".repeat(head.len()));
        for row in &self.rows {
            let samples = |column: usize| row.samples.get(column).filter(|samples| !samples.is_empty());
            let cell = |column| {
                let [median, least, most] = [0.5, 0.0, 1.0].map(|at| Some(rounded(quantile(samples(column)?, at))));
                Some(if least == most { median? } else { format!("{} ({}–{})", median?, least?, most?) })
            };
            let ratio = |column| {
                let ratio = quantile(samples(column)?, 0.5) / quantile(samples(0)?, 0.5);
                ratio.is_finite().then(|| format!("{ratio:.2}"))
            };
            let cells = (0..contenders.len()).map(cell).chain((1..contenders.len()).map(ratio));
            let cells: Vec<_> = cells.map(Option::unwrap_or_default).collect();
            let unit = if row.unit.is_empty() { String::new() } else { format!(" ({})", row.unit) };
            text += &format!("| {}{unit} | {} |\n", row.figure, cells.join(" | "));
        }
        text
    }
}

/// Saves the table, and draws the Markdown and the chart anew from all the tables in the folder.
pub fn save(folder: &Path, table: &Table) -> Result<()> {
    fs::create_dir_all(folder)?;
    fs::write(folder.join(format!("{}.json", table.scenario)), serde_json::to_vec_pretty(table)?)?;
    let mut tables: Vec<Table> = Vec::new();
    for scenario in <crate::Scenario as clap::ValueEnum>::value_variants() {
        let path = folder.join(format!("{}.json", scenario.name()));
        if let Ok(json) = fs::read(&path) {
            tables.push(serde_json::from_slice(&json).with_context(|| format!("cannot read {}", path.display()))?);
        }
    }
    fs::write(folder.join("results.md"), tables.iter().map(Table::markdown).collect::<Vec<_>>().join("\n"))?;
    Ok(fs::write(folder.join("chart.svg"), crate::chart::draw(&tables))?)
}

/// The value at `share` of the way through the sorted samples, between two of them if need be.
pub fn quantile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    let at = share * (sorted.len() - 1) as f64;
    let (below, above) = (sorted[at.floor() as usize], sorted[at.ceil() as usize]);
    below + (above - below) * at.fract()
}

/// About three significant digits.
pub fn rounded(value: f64) -> String {
    let decimals = if value.fract() == 0.0 { 0 } else { (2.0 - value.abs().log10().floor()).clamp(0.0, 3.0) as usize };
    format!("{value:.decimals$}")
}

fn machine() -> String {
    let field = |file, name| {
        let text = fs::read_to_string(file).ok()?;
        Some(text.lines().find(|line| line.starts_with(name))?.split_once(':')?.1.trim().to_owned())
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let model = field("/proc/cpuinfo", "model name").unwrap_or_else(|| std::env::consts::ARCH.into());
    let kib = field("/proc/meminfo", "MemTotal").and_then(|total| total.trim_end_matches(" kB").parse::<f64>().ok());
    format!("{cores} cores of {model}, {:.0} GiB", kib.unwrap_or(0.0) / f64::from(1 << 20))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_shows_medians_ranges_and_ratios() {
        let mut table = Table::new("life", 5);
        for (ours, theirs) in [(3.0, 8.0), (1.5, 8.0), (2.0, 8.0)] {
            table.add("Sutler", vec![("Life", "s", ours), ("Ours alone", "", 0.01234)]);
            table.add("stock", vec![("Life", "s", theirs)]);
        }
        let text = table.markdown();
        assert!(text.ends_with("| Life (s) | 2 (1.50–3) | 8 | 4.00 |\n| Ours alone | 0.012 |  |  |\n"), "{text}");
    }
}
