//! A report, together with the parts of its run that the renderings need.

use super::page::{HTML, JUNIT, MARKDOWN};
use super::setup::{self, Setup};
use super::{html, junit, markdown, phrases};
use crate::data::{FlaggedRow, Measured, Pieces, Report};

pub struct Loaded {
    pub report: Report,
    pub setup: Setup,
    /// The name of the suite's folder, for a member.
    pub suite: Option<String>,
    /// None if the saved rows are missing, or are not those that the report refers to.
    pub measured: Option<(Vec<Measured>, Pieces)>,
}

impl Loaded {
    /// `scenario` is the run's TOML.
    pub fn new(
        report: Report,
        scenario: Option<&str>,
        measured: Option<(Vec<Measured>, Pieces)>,
    ) -> Self {
        let counted: usize = report.batches.iter().map(|batch| batch.rows).sum();
        let measured = measured.filter(|(rows, _)| {
            let is_there = |flagged: &FlaggedRow| {
                let row =
                    flagged.row.map(|index| rows.get(index).map(|it| (it.row.batch, it.row.slot)));
                row.is_none_or(|place| place == Some((flagged.batch, flagged.slot)))
            };
            rows.len() == counted && report.findings.iter().flat_map(|it| &it.rows).all(is_there)
        });
        Self { setup: setup::read(&report, scenario), report, suite: None, measured }
    }

    /// Each rendering, with the name of its file.
    pub fn renderings(&self) -> [(&'static str, String); 3] {
        let (report, none) = (&self.report, Default::default());
        let (rows, pieces) = self.measured.as_ref().unwrap_or(&none);
        [
            (MARKDOWN, markdown::render(report, markdown::COMMENT_BYTES)),
            (JUNIT, junit::render(&[(&phrases::subject(report), Some(report))])),
            (HTML, html::render(report, &self.setup, self.suite.is_some(), rows, pieces)),
        ]
    }
}
