use std::sync::LazyLock;

use half::f16;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::data::{
    Errors, Evidence, Finding, Gauge, Manifest, Measured, Row, Scenario, Scope, Step,
};

fn policy() -> Policy {
    Policy::new(0.01, None)
}

/// Steps that are drawn together, so that neighbours stay as alike as they were.
const BLOCK: usize = 16;

/// What healthy engines gave, by engine, row and step. `cargo xtask scorecard --parts statistics` writes it.
static ENGINES: LazyLock<Vec<Vec<Vec<Errors>>>> = LazyLock::new(|| {
    let bytes = std::fs::read(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../golden/statistics/healthy.safetensors"
    ))
    .unwrap();
    let mut tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors();
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    let engine = |(_, tensor): &(_, safetensors::tensor::TensorView)| {
        let values: Vec<f32> =
            tensor.data().as_chunks().0.iter().map(|&it| f16::from_le_bytes(it).to_f32()).collect();
        let step = |it: &[f32]| {
            let [head, plain, peak] =
                [0, 2, 4].map(|at| Gauge { error: it[at], noise: it[at + 1] });
            Errors { plain, head, peak }
        };
        values.chunks(6 * tensor.shape()[1]).map(|row| row.chunks(6).map(step).collect()).collect()
    };
    tensors.iter().map(engine).collect()
});

/// Rows resampled in blocks from one engine's, with their error multiplied by `ratio(slot, step)`.
fn run(seed: u64, rows: usize, steps: usize, ratio: impl Fn(usize, usize) -> f32) -> Vec<Measured> {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let engine = &ENGINES[seed as usize % ENGINES.len()];
    let row = |slot: usize| {
        let source = engine.choose(&mut rng).unwrap();
        let blocks = std::iter::repeat_with(|| {
            &source[rng.random_range(0..=source.len() - BLOCK)..][..BLOCK]
        });
        let step = |(step, errors): (usize, &Errors)| {
            let [head, plain, peak] =
                errors.channels().map(|it| Gauge { error: it.error * ratio(slot, step), ..it });
            Step { errors: Some(Errors { plain, head, peak }), spread: 2.5, ..Step::default() }
        };
        let drawn = blocks.flatten().take(steps).enumerate().map(step).collect();
        Measured::example(Row { batch: rows, ..Row::example(slot, steps) }, drawn)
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
        let rows = run(seed, 32, 64, |slot, step| if slot == 31 && step >= from { 200.0 } else { 1.0 });
        prop_assert_eq!(onsets(&rows, &policy()), vec![(31, from)]);
    }
}

/// In how many of `runs` the test of single rows alarms, and the pooled one alone.
fn alarms(runs: u64, rows: usize, steps: usize) -> [usize; 2] {
    let flags = |seed| flag(&run(seed, rows, steps, |_, _| 1.0), &policy()).flags;
    let is_pooled: Vec<bool> = (0..runs)
        .map(flags)
        .filter(|it| !it.is_empty())
        .map(|it| it.iter().all(|it| it.pooled))
        .collect();
    [false, true].map(|pooled| is_pooled.iter().filter(|&&it| it == pooled).count())
}

#[test]
fn healthy_runs_pass_whatever_their_size() {
    for (rows, steps, runs) in [(1, 1, 200), (4, 8, 200), (32, 64, 20), (8, 1024, 8)] {
        assert!(
            alarms(runs, rows, steps).iter().all(|&count| count <= 1),
            "{rows} rows of {steps} steps"
        );
    }
}

#[test]
#[ignore = "takes a minute; `.ci/run` runs it"]
fn each_test_stays_within_its_share_of_the_false_alarm_rate() {
    const RUNS: u64 = 10_000;
    for steps in [32, 1024] {
        let counts = alarms(RUNS, 8, steps);
        println!("{steps} steps: {counts:?}");
        assert!(counts.iter().all(|&count| count as f64 <= 1.5 * 0.3 * 0.01 * RUNS as f64));
    }
}

#[test]
fn a_broken_slot_stands_out_from_any_uniform_error() {
    for (seed, level) in (0..).zip([1.6, 4.0, 20.0, 100.0]) {
        let rows =
            run(seed, 8, 24, |slot, step| level * if slot == 5 && step >= 12 { 10.0 } else { 1.0 });
        let flags = flag(&rows, &policy()).flags;
        let own = flags.iter().filter(|it| it.scope == Scope::Local).map(|it| (it.row, it.onset));
        assert_eq!(own.collect::<Vec<_>>(), [(5, 12)], "{level}");
        assert!(
            !is_uniform(&rows, &policy()) && is_uniform(&run(seed, 8, 24, |_, _| level), &policy())
        );
    }
}

#[test]
fn two_slots_that_break_at_different_steps_are_two_findings() {
    let rows = run(0, 8, 32, |slot, step| {
        if (slot == 2 && step >= 5) || (slot == 6 && step >= 20) { 30.0 } else { 1.0 }
    });
    let manifest = Manifest::of(&Scenario::default(), "", String::new());
    let ruling = rule(&manifest, &rows, &policy(), &flag(&rows, &policy()), &Evidence::default());
    let places = |it: &Finding| Vec::from_iter(it.rows.iter().map(|row| (row.slot, row.step)));
    assert_eq!(Vec::from_iter(ruling.report.findings.iter().map(places)), [[(2, 5)], [(6, 20)]]);
}

#[test]
fn one_spike_is_not_an_onset() {
    let rows = run(1, 8, 40, |slot, step| if (slot, step) == (3, 17) { 12.0 } else { 1.0 });
    assert_eq!(onsets(&rows, &policy()), []);
}

#[test]
fn a_faint_fault_in_every_row_is_found_by_pooling_and_given_one_onset() {
    let rows = run(2, 16, 40, |_, step| if step >= 1 { 1.6 } else { 1.0 });
    let found = onsets(&rows, &policy());
    assert!(found.len() >= 14 && found.iter().all(|&(_, onset)| onset == 1), "{found:?}");
    assert!(flag(&rows, &policy()).flags.iter().any(|flag| flag.pooled));
}

#[test]
fn an_accepted_run_tightens_the_band_and_never_loosens_it() {
    let with = |level| Policy::new(0.01, Some(level));
    let drifted = run(2, 32, 64, |_, _| 1.3);
    assert_eq!(onsets(&drifted, &policy()), []);
    assert_ne!(onsets(&drifted, &with(0.7)), []);
    assert_ne!(onsets(&run(2, 32, 64, |_, _| 2.0), &with(2.0)), []);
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
