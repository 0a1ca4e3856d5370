//! A saved run.

use std::path::Path;

use super::{Folder, reports};
use crate::data::{CellId, Manifest, Report, Trace};
use crate::model::Model;
use crate::support::Result;

/// What a device did with one scenario, in a folder that can be judged on any machine.
///
/// ```no_run
/// use logitdiff::{JudgeOptions, Run, Silent, Verdict};
///
/// let report = Run::open("runs/tonight".as_ref())?.judge(&JudgeOptions::default(), &Silent)?;
/// assert_eq!(report.verdict, Verdict::Pass, "{}", report.summary);
/// # Ok::<(), logitdiff::Error>(())
/// ```
pub struct Run {
    pub(crate) folder: Folder,
    pub(crate) manifest: Manifest,
    /// Kept from recording until judging, which would load it again.
    pub(super) model: Option<Model>,
    /// A capture's logits, which are never copied into the folder.
    pub(super) traces: Vec<(CellId, Trace)>,
}

impl Run {
    /// Opens the folder that `run`, `record` or `check` wrote, and keeps other writers out of it.
    pub fn open(path: &Path) -> Result<Self> {
        Self::at(Folder::open(path)?.locked()?)
    }

    pub(super) fn at(folder: Folder) -> Result<Self> {
        Ok(Self { manifest: folder.manifest()?, folder, model: None, traces: Vec::new() })
    }

    /// The folder, which holds `report.html` once the run is judged.
    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// The report that was saved when the run was last judged.
    pub fn report(&self) -> Result<Report> {
        reports::read(&self.folder)
    }
}
