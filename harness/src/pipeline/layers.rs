//! `layers.json`: finding a layer takes the device, so the result outlives a report.

use serde::{Deserialize, Serialize};

use super::{Folder, reports};
use crate::data::{Finding, Layers, Manifest, Report};
use crate::support::{Result, files};

const SCHEMA: u32 = 1;
const FILE: &str = "layers.json";

/// The batch size, index and onset of each row.
type Places = Vec<(usize, Option<usize>, usize)>;

#[derive(Serialize, Deserialize)]
struct Stored {
    schema: u32,
    /// Each with its finding's rows.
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
    reports::save(folder, report, folder.rows(&folder.manifest()?)?).map(drop)
}

/// The stored results whose finding is unchanged.
pub fn of_findings(
    folder: &Folder,
    manifest: &Manifest,
    findings: &[Finding],
) -> Result<Vec<Layers>> {
    let path = folder.path().join(FILE);
    // logitdiff 0.1 kept them only in the report.
    if manifest.id.is_none() && !path.exists() {
        reports::read(folder)
            .iter()
            .filter(|it| !it.layers.is_empty())
            .try_for_each(|it| store(folder, it))?;
    }
    let stored =
        path.exists().then(|| files::read_versioned::<Stored>(&path, SCHEMA)).transpose()?;
    let placed = |(rows, layers): (Vec<_>, Layers)| {
        Some(Layers { finding: findings.iter().position(|it| places(it) == rows)?, ..layers })
    };
    Ok(stored.into_iter().flat_map(|it| it.found).filter_map(placed).collect())
}
