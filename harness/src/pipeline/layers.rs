//! `layers.json`. Finding a layer needs the device, so the result is kept when the run is judged
//! again.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::{Folder, advice, reports};
use crate::data::{Finding, Layers, Report, upgrade};
use crate::support::{Result, files};

const SCHEMA: u32 = 1;
const FILE: &str = "layers.json";

/// The batch size, index and onset of each row.
type Places = Vec<(usize, Option<usize>, usize)>;

#[derive(Default, Serialize, Deserialize)]
pub struct Stored {
    schema: u32,
    /// Each result, with the rows of its finding.
    found: Vec<(Places, Layers)>,
}

fn places(finding: &Finding) -> Places {
    finding.rows.iter().map(|row| (row.batch, row.row, row.step)).collect()
}

fn store(folder: &Folder, report: &Report) -> Result<()> {
    let keyed = |it: &Layers| Some((places(report.findings.get(it.finding)?), it.clone()));
    let found = report.layers.iter().filter_map(keyed).collect();
    files::write_json(&folder.path().join(FILE), &Stored { schema: SCHEMA, found })
}

/// Stores `found`, and shows it in the run's reports.
pub fn add_layers(folder: &Folder, mut report: Report, found: Layers) -> Result<()> {
    report.layers.retain(|earlier| earlier.finding != found.finding);
    report.layers.push(found);
    store(folder, &report)?;
    locate(&mut report);
    reports::save(folder, report, folder.rows(&folder.manifest()?)?).map(drop)
}

/// Gives findings the locations that the device's tensors showed.
pub fn locate(report: &mut Report) {
    for layers in &report.layers {
        let Some(finding) = report.findings.get_mut(layers.finding) else { continue };
        let is_placed = layers.location.is_some();
        finding.advice = finding.advice.take().and_then(|it| advice::after_layers(&it, is_placed));
        let Some(mut location) = layers.location.clone() else { continue };
        // Tensors show no config key, so one that the logits confirmed stays.
        if let Some(earlier) = finding.location.take().filter(|it| it.config.is_some()) {
            let said = earlier.summary.trim_end_matches(&location.summary).trim_end();
            location.summary = format!("{said} {}", location.summary);
            location.config = earlier.config;
        }
        finding.location = Some(location);
    }
}

/// The run's earlier `layers` results. Call this before the report is overwritten.
pub fn stored(folder: &Folder) -> Result<Stored> {
    let path = folder.path().join(FILE);
    if let Some(upgraded) = (!path.exists()).then(|| upgrade::layers(&folder.report())).flatten() {
        files::write_json(&path, &upgraded)?;
    }
    let stored = path.exists().then(|| files::read_versioned(&path, SCHEMA)).transpose()?;
    Ok(stored.unwrap_or_default())
}

impl Stored {
    /// The results whose finding is still there, with most of the same rows.
    pub fn of(self, findings: &[Finding]) -> Vec<Layers> {
        let placed = |(rows, layers): (Places, Layers)| {
            let rows: HashSet<_> = rows.iter().map(|place| place.1).collect();
            let is_same = |finding: &Finding| {
                let shared = finding.rows.iter().filter(|it| rows.contains(&it.row)).count();
                2 * shared > rows.len().max(finding.rows.len())
            };
            Some(Layers { finding: findings.iter().position(is_same)?, ..layers })
        };
        self.found.into_iter().filter_map(placed).collect()
    }
}
