use super::coverage::Coverage;
use super::*;
use crate::data::Measured;
use crate::report::Loaded;
use crate::report::samples::{self, broken, failing, finding, known, passing};

fn diff(old: Report, new: Report) -> Diff {
    between_runs(
        &Side::from(Loaded::new(old, None, None)),
        &Side::from(Loaded::new(new, None, None)),
    )
}

/// Whether it is worse, and how many troubles broke, were fixed and remain.
fn tally(old: Report, new: Report) -> (bool, [usize; 3]) {
    let Diff { worse, runs, .. } = diff(old, new);
    (worse, [&runs[0].broke, &runs[0].fixed, &runs[0].remaining].map(Vec::len))
}

fn with(finding: Finding) -> Report {
    Report { findings: vec![finding], ..failing() }
}

#[test]
fn only_a_new_finding_or_error_is_worse() {
    for bad in [failing, broken] {
        assert_eq!(tally(passing(), bad()), (true, [1, 0, 0]));
        assert_eq!(tally(bad(), passing()), (false, [0, 1, 0]));
        assert_eq!(tally(bad(), bad()), (false, [0, 0, 1]));
    }
    assert_eq!(tally(passing(), known()), (false, [1, 0, 0]));
}

#[test]
fn a_pass_that_turns_inconclusive_is_worse() {
    let unsure = || Report { verdict: Verdict::Inconclusive, ..passing() };
    assert!(diff(passing(), unsure()).worse && !diff(unsure(), unsure()).worse);
}

#[test]
fn a_finding_that_was_not_looked_for_again_is_not_fixed() {
    assert_eq!(tally(failing(), broken()), (true, [1, 0, 0]));
}

#[test]
fn a_fault_is_the_same_though_its_rows_vary_or_its_cause_goes_unconfirmed() {
    assert_eq!(tally(failing(), with(finding(None, 4, &[2, 3], 2))), (false, [0, 0, 1]));
    assert_eq!(tally(with(finding(None, 4, &[1, 2, 3], 2)), failing()), (false, [0, 0, 1]));
}

#[test]
fn another_fault_or_one_that_spreads_is_worse() {
    let larger = Finding { level: Some(130.0), ..finding(None, 4, &[1, 2, 3], 1) };
    for other in [
        finding(Some("pad-leak"), 4, &[1, 2, 3], 1),
        finding(None, 4, &[1, 2, 3], 20),
        finding(None, 4, &[0], 1),
        finding(Some("row-stride"), 1, &[0], 1),
        larger,
    ] {
        assert!(diff(failing(), with(other.clone())).worse, "{other:?}");
    }
    let spread = |slots| with(finding(Some("index-wrap"), 4, slots, 9));
    assert_eq!(tally(spread(&[3]), spread(&[0, 1, 2, 3])), (true, [1, 0, 0]));
    assert_eq!(tally(spread(&[0, 1, 2, 3]), spread(&[3])), (false, [0, 0, 1]));
}

#[test]
fn an_error_of_another_kind_is_new_unless_nothing_started_before() {
    let stopped = |batch, kind| Report { errors: vec![samples::error(batch, kind)], ..broken() };
    assert!(diff(broken(), stopped(Some(4), "hang")).worse);
    assert!(diff(broken(), stopped(None, "compile")).worse);
    assert!(!diff(stopped(None, "missing"), broken()).worse);
}

#[test]
fn less_of_anything_is_lost_coverage() {
    let lost = |change: fn(&mut Vec<Measured>)| {
        let mut rows: Vec<Measured> = (0..4).map(|slot| samples::row(slot, 8, || 0)).collect();
        let side = |rows: &[Measured]| Side {
            coverage: Some(Coverage::of(rows)),
            ..Side::from(Loaded::new(passing(), None, None))
        };
        let old = side(&rows);
        change(&mut rows);
        between_runs(&old, &side(&rows)).runs.remove(0).lost_coverage.join("; ")
    };
    assert_eq!(lost(Vec::clear), "Batch 4: mixed-length prompts generating freely went unchecked");
    assert_eq!(lost(|rows| rows[1].row.prompt.clear()), "Batch 4: the prompt prompt-1 is gone");
    assert_eq!(
        lost(|rows| rows.iter_mut().for_each(|row| row.steps.truncate(7))),
        "Batch 4: rows of 7 steps, down from 8"
    );
    assert_eq!(
        lost(|rows| rows.iter_mut().flat_map(|r| &mut r.steps).for_each(|s| s.errors = None)),
        "Batch 4: tokens alone, down from all logits"
    );
    let end_by_themselves = |rows: &mut Vec<Measured>| {
        for row in rows {
            row.steps.truncate(3);
            row.row.ended_early = true;
        }
    };
    assert_eq!(lost(end_by_themselves), "");
}

#[test]
fn drift_and_changes_are_told_but_are_not_worse() {
    let mut new = passing();
    (new.batches[0].level, new.batches[1].level) = (Some(1.1), Some(1.4));
    new.backend.versions.insert("compiler".into(), "2.21".into());
    new.backend.facts.clear();
    insta::assert_snapshot!(render(&diff(passing(), new), 100, false), @r"
    NO WORSE  pass -> pass

    Drifted  Batch 4 still passes, but its error rose from 1.10x to 1.40x the rounding noise
    Changed  compiler: 2.20 -> 2.21
    Changed  tp: 2 -> (none)
    ");
}
