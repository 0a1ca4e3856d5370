//! Takes a finding of a saved run back to the device, for `shrink` and `layers`.

mod device;

use std::path::Path;

use clap::ValueEnum;

pub use device::{Device, Watcher};

use crate::backend::{self, Kind, Options, Shape};
use crate::drive;
use crate::error::{Error, Result};
use crate::report::{self, Report, words};
use crate::run::{Folder, Manifest};
use crate::scenario::{Scenario, Tokenised};
use crate::verdict::Finding;

/// A saved run, and the finding that is followed.
pub struct Failed {
    pub folder: Folder,
    pub manifest: Manifest,
    pub report: Report,
    pub scenario: Scenario,
    pub kind: Kind,
    /// An index into the report's findings.
    pub index: usize,
}

impl Failed {
    /// Without an `index`, takes the first finding that is not a known failure. `options` override
    /// the saved ones.
    pub fn open(path: &Path, index: Option<usize>, options: Options) -> Result<Self> {
        let folder = Folder::open(path)?.locked()?;
        let (manifest, report) = (folder.manifest()?, report::load(&folder)?);
        let run = folder.path().display();
        if report.findings.is_empty() {
            return Err(Error::input(
                format!("{run} has no finding to narrow down. {}", report.summary),
                "give a run whose verdict is `fail`",
            ));
        }
        let news = report.findings.iter().position(|finding| finding.known.is_none());
        let index = index.or(news).unwrap_or(0);
        if report.findings.get(index).is_none_or(|finding| finding.rows.is_empty()) {
            let count = words::count(report.findings.len(), "finding");
            return Err(Error::input(format!("{run} has only {count}"), "lower --finding"));
        }
        let kind = Kind::from_str(&manifest.backend.name, false).ok();
        let Some(kind) = kind.filter(|_| folder.scenario().is_file()) else {
            return Err(Error::input(
                format!("{run} has no scenario and backend to run again"),
                "give a folder that `logitdiff run` wrote; a capture cannot be repeated",
            ));
        };
        let mut scenario = folder.saved_scenario()?;
        // The graphs of this installation are what is being examined, so they may be kept.
        scenario.backend = options.or(Options { recompile: false, ..scenario.backend });
        scenario.false_alarm_rate = report.false_alarm_rate;
        scenario.validate()?;
        backend::precheck(kind, &scenario.backend)?;
        Ok(Self { folder, manifest, report, scenario, kind, index })
    }

    pub fn finding(&self) -> &Finding {
        &self.report.findings[self.index]
    }

    /// What the run was compiled for at `batch`.
    pub fn shape(&self, batch: usize, prompts: &[Tokenised]) -> Shape {
        drive::shape(batch, &drive::plan(&self.scenario, prompts))
    }
}
