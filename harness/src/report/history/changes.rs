//! What changed between the runs of a series.

use super::entry::Entry;
use crate::data::{Change, LastPass, LaterRun, Verdict};
use crate::report::setup::{self, Setup};

/// A backend that broke may not have reported its versions, so missing ones keep their earlier values.
fn setup_after(earlier: &Setup, run: &Entry) -> Setup {
    if run.has_result() {
        return run.setup.clone();
    }
    let mut setup = Setup { scenario: run.setup.scenario.clone(), ..earlier.clone() };
    setup.versions.extend(run.setup.versions.clone());
    setup.settings.extend(run.setup.settings.clone());
    setup
}

pub fn between(earlier: &Entry, run: &Entry) -> Vec<Change> {
    setup::changes(&earlier.setup, &setup_after(&earlier.setup, run))
}

/// The last pass before the newest of `runs`. None if the newest passed, or no run did.
pub fn last_pass(runs: &[Entry]) -> Option<LastPass> {
    let index = runs.iter().rposition(|run| run.verdict == Verdict::Pass)?;
    let (pass, later) = (&runs[index], &runs[index + 1..]);
    let (_, earlier) = later.split_last()?;
    let first_failure = earlier.iter().find(|run| run.verdict == Verdict::Fail);
    let (mut since, mut verdict, mut known) = (Vec::new(), pass.verdict, pass.setup.clone());
    for run in later {
        let now = setup_after(&known, run);
        let changes = setup::changes(&known, &now);
        if run.verdict != verdict || !changes.is_empty() {
            let (started, summary) = (run.started.clone(), run.summary.clone());
            since.push(LaterRun { started, verdict: run.verdict, summary, changes });
        }
        (verdict, known) = (run.verdict, now);
    }
    Some(LastPass {
        started: pass.started.clone(),
        known: pass.passes_as_known(),
        first_failure: first_failure.map(|run| run.started.clone()),
        changes: match first_failure {
            Some(run) => between(pass, run),
            None => setup::changes(&pass.setup, &known),
        },
        since,
    })
}
