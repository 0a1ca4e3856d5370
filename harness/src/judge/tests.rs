//! Properties of the test, on steps that are resampled from healthy engines.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use super::samples::{self, ENGINES, Engine, LONG_ROWS};
use super::*;
use crate::data::{
    Evidence, Feature, Manifest, Measured, Region, Scenario, Scope, Step, Term, Verdict,
};

fn policy() -> Policy {
    Policy::new(0.01, None)
}

/// Of a dense model, with the error multiplied by `times(slot, step)`.
fn run(seed: u64, rows: usize, steps: usize, times: impl Fn(usize, usize) -> f32) -> Vec<Measured> {
    let dense: Vec<&Engine> = ENGINES.iter().filter(|it| !it.has_experts()).collect();
    dense[seed as usize % dense.len()].resample(seed, rows, steps, times)
}

fn any_engine(seed: u64) -> &'static Engine {
    &ENGINES[seed as usize % ENGINES.len()]
}

fn faults(rows: &[Measured]) -> Vec<Fault> {
    Judgement::new(rows, &policy()).faults
}

fn fails(rows: &[Measured]) -> bool {
    !faults(rows).is_empty()
}

fn onsets(rows: &[Measured], policy: &Policy) -> Vec<(usize, usize)> {
    let judgement = Judgement::new(rows, policy);
    let mut onsets = Vec::from_iter(judgement.flags().map(|it| (rows[it.row].row.slot, it.onset)));
    onsets.sort_unstable();
    onsets
}

fn when(is_wrong: bool, times: f32) -> f32 {
    if is_wrong { times } else { 1.0 }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), cases: 64, failure_persistence: None, ..Config::default() })]

    #[test]
    fn the_order_of_rows_changes_nothing(seed: u64, size in 1f32..6.0, from in 0usize..20) {
        let mut rows = run(seed, 12, 24, |slot, step| when(slot % 3 == 0 && step >= from, size));
        let before = onsets(&rows, &policy());
        rows.shuffle(&mut ChaCha8Rng::seed_from_u64(seed));
        prop_assert_eq!(onsets(&rows, &policy()), before);
    }

    /// Read backwards, a smaller error never turns a pass into a fail.
    #[test]
    fn a_larger_error_never_turns_a_fail_into_a_pass(
        seed: u64, rows in 1usize..9, steps in 1usize..25, growth in prop::collection::vec(0u8..4, 7),
    ) {
        // Steps grow at different rates, and the first slot stands for batch 1.
        let is_failed = (0..14).map(|round| {
            let times = |slot: usize, step: usize| 0.3 * 1.12f32.powi(round * i32::from(growth[(3 * slot + step) % 7]));
            let mut rows = any_engine(seed).resample(seed, rows, steps, times);
            rows[0].row.batch = 1;
            fails(&rows)
        });
        prop_assert!(is_failed.is_sorted());
    }

    #[test]
    fn nan_is_never_a_pass(seed: u64, slot in 0usize..4, step in 0usize..8) {
        let mut rows = any_engine(seed).resample(seed, 4, 8, |_, _| 1.0);
        rows[slot].steps[step] = Step { non_finite: true, ..Step::default() };
        prop_assert_eq!(onsets(&rows, &policy()), vec![(slot, step)]);
    }

    #[test]
    fn a_cliff_in_one_row_is_placed_and_no_other_row_is_blamed(seed: u64, from in 1usize..60) {
        let rows = run(seed, 32, 64, |slot, step| when(slot == 30 && step >= from, 200.0));
        prop_assert_eq!(onsets(&rows, &policy()), vec![(30, from)]);
        let region = &faults(&rows)[0].region;
        prop_assert_eq!(&region[&Feature::Slot], &Term::among([30]));
        prop_assert_eq!(&region[&Feature::Step], &Term::range(Some(from), None));
    }

    #[test]
    fn a_second_gross_fault_always_shows(
        seed: u64, first in 1.8f32..100.0, first_slots in 1usize..=8, slot in 0usize..8, from in 0usize..16,
    ) {
        let second = |own: usize, step: usize| when(own == slot && step >= from, 30.0 * first);
        let rows = run(seed, 8, 24, |own, step| when(own < first_slots, first).max(second(own, step)));
        let shows = |fault: &Fault| fault.flags.iter().any(|it| it.row == slot && it.level > Some(15.0 * first));
        prop_assert!(faults(&rows).iter().any(shows));
    }
}

#[test]
fn an_error_of_the_stated_sensitivity_is_caught_nine_times_in_ten() {
    const RUNS: u64 = 60;
    for (rows, steps) in [(1, 1), (1, 2), (2, 4), (8, 1), (1, 40), (8, 24), (32, 8)] {
        let mut caught = [0; 3];
        for seed in 0..RUNS {
            let healthy = any_engine(seed).resample(seed, rows, steps, |_, _| 1.0);
            let stated = Judgement::new(&healthy, &policy()).sensitivity();
            let (stated, last) = (stated.unwrap(), rows - 1);
            let planted: [&dyn Fn(usize, usize) -> f32; 3] = [
                &|_, _| stated.in_every_row,
                &|slot, _| when(slot == last, stated.in_one_row),
                &|slot, step| when((slot, step) == (last, steps / 2), stated.in_one_step),
            ];
            for (caught, times) in caught.iter_mut().zip(planted) {
                // The twin stays as it was, and the error scatters about it as in some other run.
                let (mut faulty, other) = (healthy.clone(), run(seed + RUNS, rows, steps, times));
                for (own, other) in faulty
                    .iter_mut()
                    .zip(&other)
                    .flat_map(|(a, b)| a.steps.iter_mut().zip(&b.steps))
                {
                    let (own, other) = (own.errors.as_mut().unwrap(), other.errors.unwrap());
                    own.head.error = own.head.noise * other.head.ratio();
                }
                *caught += u64::from(fails(&faulty));
            }
        }
        assert!(
            caught.iter().all(|&it| 10 * it >= 9 * RUNS),
            "{rows} rows of {steps} steps: {caught:?}"
        );
    }
}

/// In how many of `runs` each source of evidence alarms: logits, tokens alone, draws and direction.
fn alarms(runs: u64, rows: usize, steps: usize) -> [u64; 4] {
    let of_run = |seed| {
        let healthy = any_engine(seed).resample(seed, rows, steps, |_, _| 1.0);
        let long = &LONG_ROWS[seed as usize % LONG_ROWS.len()];
        let by_direction = samples::direction(seed, rows, steps.min(32));
        [
            fails(&healthy) || steps > 64 && fails(&long.resample(seed, rows, steps, |_, _| 1.0)),
            fails(&samples::tokens_alone(&healthy)),
            fails(&samples::sampled(seed, rows, steps.min(64))),
            aligned::shown(&healthy, &by_direction, policy().false_alarm_rate).is_some(),
        ]
    };
    (0..runs)
        .map(of_run)
        .fold([0; 4], |sums, own| std::array::from_fn(|at| sums[at] + u64::from(own[at])))
}

#[test]
fn healthy_runs_pass_whatever_their_size() {
    for (rows, steps, runs) in [(1, 1, 200), (4, 8, 200), (32, 64, 20), (8, 1024, 8)] {
        let counts = alarms(runs, rows, steps);
        assert!(counts.iter().all(|&count| count <= 1), "{rows} rows of {steps} steps: {counts:?}");
    }
}

#[test]
#[ignore = "takes a minute; `.ci/run` runs it"]
fn all_sources_of_evidence_together_stay_within_the_false_alarm_rate() {
    for (runs, rows, steps) in [(6000, 8, 32), (1000, 32, 8), (1000, 4, 1024)] {
        let counts = alarms(runs, rows, steps);
        println!("{runs} runs of {rows} rows and {steps} steps: {counts:?}");
        assert!(100 * counts.iter().sum::<u64>() <= runs);
    }
}

#[test]
fn a_broken_slot_stands_out_from_any_uniform_error_at_its_own_level() {
    for (seed, level) in (0..).zip([1.8, 4.0, 20.0, 100.0]) {
        let rows = run(seed, 8, 24, |slot, step| level * when(slot == 5 && step >= 12, 10.0));
        let [own, uniform] = &faults(&rows)[..] else { panic!("{level}") };
        assert_eq!(Vec::from_iter(own.flags.iter().map(|it| (it.row, it.onset))), [(5, 12)]);
        assert!((7.0..13.0).contains(&(own.flags[0].level.unwrap() / level)));
        assert!(uniform.region.is_empty() && uniform.flags[0].scope == Scope::Uniform);
        assert!(!Judgement::new(&rows, &policy()).is_uniform());
        assert!(Judgement::new(&run(seed, 8, 24, |_, _| level), &policy()).is_uniform());
    }
}

#[test]
fn two_slots_that_break_at_different_steps_are_two_faults() {
    let rows =
        run(0, 8, 32, |slot, step| when(slot == 2 && step >= 5 || slot == 6 && step >= 20, 30.0));
    let places = |it: &Fault| Vec::from_iter(it.flags.iter().map(|flag| (flag.row, flag.onset)));
    assert_eq!(Vec::from_iter(faults(&rows).iter().map(places)), [[(2, 5)], [(6, 20)]]);
}

#[test]
fn an_early_fault_in_one_slot_and_a_late_one_in_all_are_two_faults() {
    let rows = run(0, 8, 32, |slot, step| when(slot == 1 || step >= 20, 30.0));
    let regions = Vec::from_iter(faults(&rows).into_iter().map(|it| it.region));
    let [early, late] =
        [(Feature::Slot, Term::among([1])), (Feature::Step, Term::range(Some(20), None))];
    assert_eq!(regions, [[early].into(), [late].into()]);
}

#[test]
fn a_fault_that_grows_with_the_prompt_is_one_fault() {
    let mut rows = run(0, 16, 24, |slot, _| 3.0 * 1.3f32.powi(slot as i32));
    rows.iter_mut().for_each(|it| (it.row.batch, it.row.slot) = (1, 0));
    assert_eq!(faults(&rows).len(), 1);
}

#[test]
fn slots_that_are_a_little_worse_are_a_second_fault_only_if_their_prompts_do_better_elsewhere() {
    let mut rows = run(0, 8, 24, |slot, _| 30.0 * when([1, 4].contains(&slot), 3.0));
    rows.iter_mut().for_each(|it| it.row.prompt_tokens.truncate(3));
    assert_eq!(faults(&rows).len(), 1);
    let prompts = rows.iter().map(|it| it.row.prompt_tokens.clone());
    let alike = Vec::from_iter(prompts.take(4).cycle().take(8));
    rows.iter_mut().zip(alike).for_each(|(it, prompt)| it.row.prompt_tokens = prompt);
    assert_eq!(faults(&rows).len(), 2);
}

#[test]
fn one_spike_is_harmless_and_repeated_ones_add_up() {
    assert!(!fails(&run(1, 8, 40, |slot, step| when((slot, step) == (3, 17), 12.0))));
    let every =
        |every, offset| Term { every: Some(every), offset: Some(offset), ..Term::default() };
    let by_step = run(1, 8, 40, |_, step| when(step % 8 == 7, 8.0));
    assert_eq!(
        Vec::from_iter(faults(&by_step).iter().map(|it| &it.region)),
        [&[(Feature::Step, every(8, 7))].into()]
    );
    let faint = run(1, 32, 32, |_, step| when(step % 8 == 7, 3.0));
    assert_eq!(faults(&faint)[0].region, [(Feature::Step, every(8, 7))].into());
    // The prompt in slot `n` has `n + 3` tokens.
    let by_position = run(1, 8, 40, |slot, step| when((slot + 3 + step) % 16 == 0, 8.0));
    assert_eq!(faults(&by_position)[0].region, [(Feature::Position, every(16, 0))].into());
    assert_eq!(faults(&by_position)[0].flags.len(), 8);
}

#[test]
fn one_wholly_wrong_step_fails_even_in_a_large_run() {
    for (slot, step) in [(0, 0), (17, 9), (31, 31)] {
        let rows = run(2, 32, 32, |row, at| when((row, at) == (slot, step), 45.0));
        assert_eq!(onsets(&rows, &policy()), [(slot, step)]);
    }
}

#[test]
fn a_gross_error_in_two_steps_fails_however_uneven_it_is() {
    for (rows, times) in [(1, [26.0, 26.0]), (1, [8.0, 80.0]), (4, [1.0, 26.0])] {
        assert!((0..20).all(|seed| fails(&run(seed, rows, 2, |_, step| times[step]))), "{times:?}");
    }
}

#[test]
fn a_faint_fault_in_every_row_is_found_by_pooling_and_given_one_onset() {
    let rows = run(2, 16, 40, |_, step| when(step >= 1, 1.7));
    let found = onsets(&rows, &policy());
    assert!(found.len() >= 14 && found.iter().all(|&(_, onset)| onset == 1), "{found:?}");
    assert_eq!(
        faults(&rows)[0].region,
        Region::from([(Feature::Step, Term::range(Some(1), None))])
    );
}

#[test]
fn an_accepted_run_tightens_the_limit_and_never_loosens_it() {
    let with = |level| Policy::new(0.01, Some(level));
    let drifted = run(2, 32, 64, |_, _| 1.33);
    assert_eq!(onsets(&drifted, &policy()), []);
    assert_ne!(onsets(&drifted, &with(0.7)), []);
    assert_ne!(onsets(&run(2, 32, 64, |_, _| 2.0), &with(2.0)), []);
}

fn verdict_and_words(rows: &[Measured]) -> (Verdict, String) {
    let mut manifest = Manifest::of(&Scenario::default(), "", String::new());
    let cells = rows.chunk_by(|a, b| a.row.shares_cell_with(&b.row));
    manifest.set_plan(cells.map(samples::planned).collect());
    let report = rule(&manifest, &Judgement::new(rows, &policy()), &Evidence::default()).report;
    (report.verdict, [report.notes, report.not_checked].concat().join("\n"))
}

#[test]
fn a_run_that_could_miss_a_gross_error_is_no_pass() {
    assert_eq!(verdict_and_words(&[]).0, Verdict::Inconclusive);
    let experts = ENGINES.iter().find(|it| it.name.contains("mixtral-top1")).unwrap();
    let (verdict, words) = verdict_and_words(&experts.resample(0, 1, 1, |_, _| 1.0));
    assert!(verdict == Verdict::Inconclusive && words.contains("Errors below"), "{words}");
    assert_eq!(verdict_and_words(&experts.resample(0, 8, 16, |_, _| 1.0)).0, Verdict::Pass);
}

#[test]
fn no_error_of_several_times_the_limit_passes_in_few_prompts() {
    for (seed, engine) in (0..).zip(ENGINES.iter()) {
        for times in [5.0, 10.0, 20.0] {
            let verdict = verdict_and_words(&engine.resample(seed, 2, 8, |_, _| times)).0;
            assert_ne!(verdict, Verdict::Pass, "{} at {times}", engine.name);
        }
    }
}

#[test]
fn a_batch_size_that_is_far_worse_within_the_limit_passes_with_a_warning() {
    let mut rows = run(0, 16, 32, |slot, _| if slot < 8 { 0.1 } else { 1.15 });
    rows[..8].iter_mut().for_each(|it| (it.row.batch, it.row.slot) = (1, 0));
    let (verdict, words) = verdict_and_words(&rows);
    assert!(
        verdict == Verdict::Pass && words.contains("batch 16 errs far more than batch 1"),
        "{words}"
    );
}

#[test]
fn an_unlucky_row_is_not_blamed_for_a_gross_fault_in_others() {
    let is_blamed = |seed: u64| {
        let times = |slot, _| [1.5, 60.0, 0.9, 60.0][if slot == 0 { 0 } else { 1 + slot % 3 }];
        onsets(&run(seed, 16, 8, times), &policy()).iter().any(|&(slot, _)| slot == 0)
    };
    assert!((0..60).filter(|&seed| is_blamed(seed)).count() <= 3);
}
