use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;

use super::*;
use crate::data::{Errors, Gauge, Measured, Row, Step};

fn policy() -> Policy {
    Policy::new(0.01, None)
}

/// Rows whose error is the noise times `ratio(slot, step)`, with a healthy device's scatter.
fn run(seed: u64, rows: usize, steps: usize, ratio: impl Fn(usize, usize) -> f32) -> Vec<Measured> {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let mut draw = |deviation: f32| (rng.sample::<f32, _>(StandardNormal) * deviation).exp();
    let row = |slot: usize| {
        let luck = draw(0.1);
        let step = |step: usize| {
            let noise = 0.05 * draw(0.2);
            let gauge = Gauge { error: noise * luck * draw(0.25) * ratio(slot, step), noise };
            Step {
                errors: Some(Errors { plain: gauge, head: gauge, peak: gauge }),
                spread: 2.5,
                ..Step::default()
            }
        };
        Measured {
            row: Row { batch: rows, ..Row::example(slot, steps) },
            steps: (0..steps).map(step).collect(),
            text_damage: None,
            residuals: Default::default(),
        }
    };
    (0..rows).map(row).collect()
}

fn onsets(rows: &[Measured], settings: &Policy) -> Vec<(usize, usize)> {
    let flags = flag(rows, settings).flags;
    let mut onsets: Vec<_> =
        flags.iter().map(|flag| (rows[flag.row].row.slot, flag.onset)).collect();
    onsets.sort_unstable();
    onsets
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), cases: 48, failure_persistence: None, ..Config::default() })]

    #[test]
    fn the_order_of_rows_changes_nothing(seed: u64, size in 1f32..6.0, from in 0usize..20) {
        let mut rows = run(seed, 12, 24, |slot, step| if slot % 3 == 0 && step >= from { size } else { 1.0 });
        let before = onsets(&rows, &policy());
        rows.shuffle(&mut ChaCha8Rng::seed_from_u64(seed));
        prop_assert_eq!(onsets(&rows, &policy()), before);
    }

    #[test]
    fn nan_is_never_a_pass(seed: u64, slot in 0usize..4, step in 0usize..8, fragile: bool) {
        let mut rows = run(seed, 4, 8, |_, _| 1.0);
        rows[slot].steps[step] = Step { non_finite: true, fragile, ..Step::default() };
        prop_assert_eq!(onsets(&rows, &policy()), vec![(slot, step)]);
    }

    #[test]
    fn a_cliff_in_one_row_is_placed_and_no_other_row_is_blamed(seed: u64, from in 0usize..60) {
        let rows = run(seed, 32, 64, |slot, step| if slot == 31 && step >= from { 20.0 } else { 1.0 });
        prop_assert_eq!(onsets(&rows, &policy()), vec![(31, from)]);
    }
}

#[test]
fn healthy_runs_pass_whatever_their_size() {
    for (rows, steps, runs) in [(1, 1, 200), (4, 8, 200), (32, 64, 20), (64, 1024, 1)] {
        let fails =
            |&seed: &u64| !onsets(&run(seed, rows, steps, |_, _| 1.1), &policy()).is_empty();
        assert_eq!((0..runs).filter(fails).count(), 0, "{rows} rows of {steps} steps");
    }
}

#[test]
fn one_spike_is_not_an_onset() {
    let rows = run(1, 8, 40, |slot, step| if (slot, step) == (3, 17) { 12.0 } else { 1.0 });
    assert_eq!(onsets(&rows, &policy()), []);
}

#[test]
fn a_faint_fault_in_every_row_is_found_by_pooling_and_given_one_onset() {
    let rows = run(2, 16, 40, |_, step| if step >= 1 { 1.8 } else { 1.0 });
    let found = onsets(&rows, &policy());
    assert!(found.len() >= 14 && found.iter().all(|&(_, onset)| onset == 1), "{found:?}");
    assert_eq!(onsets(&rows[..1], &policy()), []);
}

#[test]
fn an_accepted_run_tightens_the_band_and_never_loosens_it() {
    let with = |level| Policy::new(0.01, Some(level));
    let drifted = run(3, 32, 64, |_, _| 1.35);
    assert_eq!(onsets(&drifted, &policy()), []);
    assert_ne!(onsets(&drifted, &with(0.7)), []);
    assert_ne!(onsets(&run(3, 32, 64, |_, _| 2.0), &with(2.0)), []);
}

#[test]
fn a_fault_just_past_the_stated_sensitivity_is_caught() {
    let limit = flag(&run(4, 8, 40, |_, _| 1.0), &policy()).sensitivity.unwrap();
    assert_ne!(onsets(&run(4, 8, 40, |_, _| limit.in_every_row * 1.15), &policy()), []);
    let one_row = |slot, _| if slot == 2 { limit.in_one_row * 1.3 } else { 1.0 };
    assert_eq!(onsets(&run(4, 8, 40, one_row), &policy()), [(2, 0)]);
}

#[test]
fn nothing_compared_is_not_conclusive() {
    assert!(!flag(&[], &policy()).conclusive);
}

#[test]
fn an_unlucky_row_is_not_blamed_for_a_gross_fault_in_others() {
    let blamed = |seed: u64, fault: f32| {
        let ratio = |slot, _| [1.95, fault, 0.9, fault][if slot == 0 { 0 } else { 1 + slot % 3 }];
        onsets(&run(seed, 16, 8, ratio), &policy()).iter().any(|&(slot, _)| slot == 0)
    };
    let count = |fault| (0..60).filter(|&seed| blamed(seed, fault)).count();
    assert!(2 * count(60.0) < count(3.0), "{} and {}", count(60.0), count(3.0));
}
