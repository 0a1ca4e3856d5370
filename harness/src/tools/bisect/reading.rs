//! Reads what a test did as good, bad or skipped.

use serde::{Deserialize, Serialize};

use crate::data::{FailureKind, Finding, FlaggedRow};

/// What counts as bad.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Hunt {
    /// Wrong output: exit code 1
    #[default]
    Wrong,
    /// A failure to compile: exit code 3, for that reason where a report gives one
    Compile,
    /// A crash, hang or lack of memory: exit code 3, likewise
    Crash,
    /// A failure to install or set up
    Setup,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Mark {
    Skipped,
    Good,
    Bad,
}

/// One run of the test.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    /// False if installing or setting up failed, and the test never ran.
    pub installed: bool,
    pub exit: Option<i32>,
    /// What happened, in words.
    pub account: String,
    /// `findings` and `failures` come from the report, if the test is a logitdiff run.
    pub findings: Vec<Finding>,
    pub failures: Vec<FailureKind>,
    /// `log` and `report` are relative to the search's folder.
    pub log: Option<String>,
    pub report: Option<String>,
    /// The Neuron stack that the report names.
    pub stack: Option<String>,
}

impl Attempt {
    pub fn compared(&self) -> bool {
        matches!(self.exit, Some(0 | 1))
    }
}

/// The one finding that a search follows.
#[derive(Clone, Debug)]
pub struct Target {
    pub finding: Finding,
    /// The findings that the good end has too, which say nothing of the change.
    background: Vec<Finding>,
}

impl Target {
    /// The bad end's finding at `chosen`, or else its first that the good end lacks.
    pub fn new(at_bad: &[Finding], at_good: &[Finding], chosen: Option<usize>) -> Option<Self> {
        let is_new = |finding: &&Finding| !at_good.iter().any(|old| old.covers(finding));
        let finding = match chosen {
            Some(index) => at_bad.get(index)?,
            None => at_bad.iter().find(is_new).or(at_bad.first())?,
        };
        Some(Self { finding: finding.clone(), background: at_good.to_vec() })
    }

    fn read(&self, attempt: &Attempt) -> (Mark, String) {
        if let Some(again) =
            attempt.findings.iter().find(|found| found.is_same_fault(&self.finding))
        {
            return (Mark::Bad, again.summary.clone());
        }
        let is_new = |found: &&Finding| !self.background.iter().any(|old| old.covers(found));
        if let Some(other) = attempt.findings.iter().filter(is_new).find(|it| self.is_hidden_by(it))
        {
            (Mark::Skipped, format!("another finding may hide it: {}", other.summary))
        } else if attempt.failures.is_empty() {
            (Mark::Good, format!("only another finding: {}", attempt.account))
        } else {
            (
                Mark::Skipped,
                format!("part of the run broke, beside another finding: {}", attempt.account),
            )
        }
    }

    /// Whether `other` could mask the followed finding. A fault with a different known cause must
    /// cover all its rows to do so. If either cause is unknown, any overlap is enough, since the
    /// two may be one fault. Wrong tokens or text never mask wrong logits.
    fn is_hidden_by(&self, other: &Finding) -> bool {
        let is_in_logits = |it: &Finding| it.rows.iter().any(FlaggedRow::has_wrong_logits);
        let may_be_ours = self.finding.cause.is_none() || other.cause.is_none();
        self.finding.is_hidden_by(std::slice::from_ref(other))
            || may_be_ours
                && other.overlaps(&self.finding)
                && is_in_logits(&self.finding) == is_in_logits(other)
    }
}

/// The mark, and the reason for it.
pub fn read(attempt: &Attempt, hunt: Hunt, target: Option<&Target>) -> (Mark, String) {
    use FailureKind::{Compile, Crash, Hang, OutOfMemory};
    let hunt_failure = |kinds: &[FailureKind]| {
        let unexplained = attempt.failures.is_empty();
        if attempt.failures.iter().any(|kind| kinds.contains(kind))
            || (unexplained && attempt.exit == Some(3))
        {
            Mark::Bad
        } else if unexplained && attempt.compared() {
            Mark::Good
        } else {
            Mark::Skipped
        }
    };
    let mark = match (hunt, attempt.exit) {
        (Hunt::Setup, _) if attempt.installed => Mark::Good,
        (Hunt::Setup, _) => Mark::Bad,
        (Hunt::Compile, _) => hunt_failure(&[Compile]),
        (Hunt::Crash, _) => hunt_failure(&[Crash, Hang, OutOfMemory]),
        (Hunt::Wrong, Some(0)) => Mark::Good,
        (Hunt::Wrong, Some(1)) => match target {
            Some(target) if !attempt.findings.is_empty() => return target.read(attempt),
            Some(_) => Mark::Skipped,
            None => Mark::Bad,
        },
        (Hunt::Wrong, _) => Mark::Skipped,
    };
    (mark, attempt.account.clone())
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;
    use crate::data::{Feature, Term};

    fn finding(cause: Option<&str>, slots: Range<usize>, step: usize) -> Finding {
        let row = |slot| FlaggedRow { batch: 8, slot, step, ..FlaggedRow::default() };
        Finding {
            cause: cause.map(Into::into),
            region: [
                (Feature::Slot, Term::among(slots.clone())),
                (Feature::Step, Term::range(Some(step), None)),
            ]
            .into(),
            rows: slots.map(row).collect(),
            ..Finding::default()
        }
    }

    fn mark(target: &Target, findings: &[Finding]) -> Mark {
        let attempt = Attempt { exit: Some(1), findings: findings.to_vec(), ..Attempt::default() };
        read(&attempt, Hunt::Wrong, Some(target)).0
    }

    #[test]
    fn only_the_same_finding_is_bad() {
        let target = Target::new(&[finding(Some("row-stride"), 1..7, 1)], &[], None).unwrap();
        assert_eq!(mark(&target, &[finding(Some("row-stride"), 1..2, 3)]), Mark::Bad);
        assert_eq!(mark(&target, &[finding(None, 1..6, 2)]), Mark::Bad);
        assert_eq!(mark(&target, &[finding(Some("pad-leak"), 0..3, 1)]), Mark::Good);
        assert_eq!(mark(&target, &[finding(None, 7..8, 1)]), Mark::Good);
    }

    #[test]
    fn a_finding_that_may_hide_ours_is_skipped() {
        let target = Target::new(&[finding(Some("row-stride"), 1..7, 1)], &[], None).unwrap();
        assert_eq!(mark(&target, &[finding(Some("rope-layout"), 0..8, 0)]), Mark::Skipped);
        assert_eq!(mark(&target, &[finding(None, 0..8, 0)]), Mark::Skipped);
        assert_eq!(mark(&target, &[finding(None, 2..3, 1)]), Mark::Skipped);
    }

    #[test]
    fn a_finding_at_both_ends_is_not_followed() {
        let both = [finding(Some("detokenize"), 0..8, 4), finding(Some("row-stride"), 1..7, 1)];
        let target = Target::new(&both, &both[..1], None).unwrap();
        assert_eq!((mark(&target, &both), mark(&target, &both[..1])), (Mark::Bad, Mark::Good));
    }

    #[test]
    fn each_hunt_blames_only_its_own_failure() {
        use Mark::{Bad, Good, Skipped};
        let marks = |exit: Option<i32>, failures: &[FailureKind]| {
            let (installed, failures) = (exit.is_some(), failures.to_vec());
            let attempt = Attempt { installed, exit, failures, ..Attempt::default() };
            [Hunt::Wrong, Hunt::Compile, Hunt::Crash, Hunt::Setup]
                .map(|h| read(&attempt, h, None).0)
        };
        assert_eq!(marks(Some(1), &[]), [Bad, Good, Good, Good]);
        assert_eq!(marks(Some(3), &[FailureKind::Compile]), [Skipped, Bad, Skipped, Good]);
        assert_eq!(marks(Some(3), &[FailureKind::Missing]), [Skipped, Skipped, Skipped, Good]);
        assert_eq!(marks(Some(3), &[]), [Skipped, Bad, Bad, Good]);
        assert_eq!(marks(None, &[]), [Skipped, Skipped, Skipped, Bad]);
    }
}
