//! Runs smaller cases on the device, within a budget, and keeps those that show the finding.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::answer::Size;
use super::case::Case;
use crate::data::{Feature, Finding, NO_CAUSE, Outcome, Shape, Term, plan};
use crate::judge::Policy;
use crate::pipeline::{self, Search};
use crate::reference::measure::Reference;
use crate::support::{Progress, Result, Silent, files};
use crate::tools::rerun::{Device, Failed};

#[derive(Clone, Copy)]
pub struct Limits {
    pub compiles: usize,
    pub trials: usize,
    pub memory: Option<u64>,
}

pub struct Trials<'a, 'm> {
    pub failed: &'a Failed,
    pub reference: &'a Reference<'m>,
    pub device: Device<'m>,
    pub limits: Limits,
    pub progress: &'a dyn Progress,
    /// The saved run's lengths. Every trial is compiled for them, so only a new batch size
    /// needs a new graph.
    pub shape: Shape,
    /// The file that holds the smallest case so far, in case the search is interrupted.
    pub draft: PathBuf,
    pub policy: Policy,
    pub record: Record,
}

#[derive(Default)]
pub struct Record {
    /// The cases that showed the finding, each smaller than the last.
    pub kept: Vec<(Case, Finding)>,
    rejected: Vec<Case>,
    pub trials: usize,
    /// The batch sizes that were tried and that the saved run did not have.
    pub compiled: BTreeSet<usize>,
    /// The flags whose limit kept a case from being tried.
    pub limited_by: BTreeSet<&'static str>,
}

/// Whether a trial found the wanted fault. A smaller case moves it to other slots and lengths, so
/// only its phase (prefill or decode) must match, and its cause if it had one.
pub fn is_same(wanted: &Finding, found: &Finding) -> bool {
    let phase = |finding: &Finding| {
        let in_prefill =
            2 * finding.rows.iter().filter(|row| row.step == 0).count() > finding.rows.len();
        let steps = if in_prefill { Term::among([0]) } else { Term::range(Some(1), None) };
        Finding { region: [(Feature::Step, steps)].into(), ..finding.clone() }
    };
    let is_named = wanted.cause.is_none() || found.cause.is_some();
    is_named
        && phase(wanted).is_same_fault(&phase(found))
        && (wanted.cause.is_some() || wanted.has_nan() == found.has_nan())
}

impl Trials<'_, '_> {
    /// Whether `case` shows the finding. If so, it is the smallest so far.
    pub fn holds(&mut self, case: Case) -> Result<bool> {
        let Record { kept, rejected, trials, compiled, limited_by } = &mut self.record;
        if kept.last().is_some_and(|(best, _)| *best == case) {
            return Ok(true);
        }
        let sizes = case.scenario().batch.iter().copied();
        let new: BTreeSet<usize> =
            sizes.filter(|batch| !self.failed.scenario.batch.contains(batch)).collect();
        if rejected.contains(&case) {
            return Ok(false);
        } else if *trials >= self.limits.trials && !kept.is_empty() {
            limited_by.insert("--max-trials");
            return Ok(false);
        } else if compiled.union(&new).count() > self.limits.compiles {
            limited_by.insert("--max-compiles");
            return Ok(false);
        }
        compiled.extend(new);
        *trials += 1;

        let size = Size::of(case.scenario(), self.reference.model)?;
        self.progress.begin(&format!("Trial {trials}: {size}"), 0);
        match self.findings(&case)? {
            Ok(findings) => {
                let same = findings.into_iter().find(|it| is_same(self.failed.finding(), it));
                if let Some(finding) = same {
                    self.progress.note("  still fails");
                    let readable = case.readable(self.reference.model);
                    files::write(&self.draft, readable.to_toml()?.as_bytes())?;
                    self.record.kept.push((case, finding));
                    return Ok(true);
                }
            }
            // The saved run had these shapes, so a failure here means that the backend is broken.
            Err(failure) if self.record.kept.is_empty() => return Err(self.device.broke(failure)),
            Err(failure) => {
                let why = failure.message.lines().next().unwrap_or_default();
                self.progress.note(&format!("  the backend broke: {why}"));
            }
        }
        self.record.rejected.push(case);
        Ok(false)
    }

    /// Lets rejected cases be tried again at a higher false-alarm rate.
    pub fn forget_rejections(&mut self) {
        self.record.rejected.clear();
    }

    fn findings(&mut self, case: &Case) -> Result<Outcome<Vec<Finding>>> {
        let prompts = self.reference.model.tokenise(case.scenario())?;
        let cells = plan::cells(case.scenario(), &prompts);
        let mut rows = Vec::new();
        for own in cells.chunk_by(|a, b| a.id.batch == b.id.batch) {
            let shape = Shape { batch: own[0].id.batch, ..self.shape.clone() };
            match self.device.run(
                self.reference,
                &shape,
                [&[], own],
                &mut |_, _| Ok(()),
                &Silent,
            )? {
                Ok(more) => rows.extend(more),
                Err(failure) => return Ok(Err(failure)),
            }
        }
        // A trial asks only whether this fault is still there, so no other cause is replayed.
        let only = Some(self.failed.finding().cause.as_deref().unwrap_or(NO_CAUSE));
        let report = pipeline::examine(
            Some(self.reference),
            &self.failed.manifest,
            &rows,
            &self.policy,
            Search { only, ..Search::default() },
            &Silent,
        )?;
        Ok(Ok(report.findings))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::FlaggedRow;

    fn finding(cause: Option<&str>, step: usize, ratio: Option<f32>) -> Finding {
        let rows = vec![FlaggedRow { step, ratio, ..FlaggedRow::default() }];
        Finding { cause: cause.map(Into::into), rows, ..Finding::default() }
    }

    #[test]
    fn a_known_cause_must_be_named_again() {
        let wanted = finding(Some("row-stride"), 1, Some(9.0));
        assert!(is_same(&wanted, &finding(Some("row-stride"), 3, Some(2.0))));
        assert!(!is_same(&wanted, &finding(Some("pad-leak"), 1, Some(9.0))));
        assert!(!is_same(&wanted, &finding(None, 1, Some(9.0))));
    }

    #[test]
    fn without_a_cause_the_phase_and_the_manner_must_agree() {
        let wanted = finding(None, 5, Some(9.0));
        assert!(is_same(&wanted, &finding(None, 1, Some(2.0))));
        assert!(!is_same(&wanted, &finding(None, 0, Some(9.0))));
        assert!(!is_same(&wanted, &finding(None, 5, None)));
    }
}
