//! The public API, and engines that give less than was planned or odd logits.

#[path = "../../examples/toy_engine.rs"]
mod toy;

use logitdiff::{Output, Report, Run, Scores, Verdict};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use toy::{Engine, logits};

fn checked(step: impl FnMut(usize, u32) -> Output) -> Report {
    let dir = tempfile::tempdir().unwrap();
    toy::write_model(dir.path()).unwrap();
    let report = toy::check(dir.path(), &mut Engine(step)).unwrap();
    assert_eq!(Run::open(&dir.path().join("run")).unwrap().report().unwrap(), report);
    report
}

fn ended() -> Output {
    let mut output = Output::default();
    output.ended = true;
    output
}

/// The right token, with these scores.
fn with(token: u32, scores: Scores) -> Output {
    let (all, mut output) = (logits(token), Output::default());
    output.token =
        (0..all.len() as u32).max_by(|&a, &b| all[a as usize].total_cmp(&all[b as usize]));
    output.scores = scores;
    output
}

#[test]
fn the_example_passes_a_healthy_engine_and_places_a_fault() {
    toy::main().unwrap();
}

#[test]
fn rows_that_end_after_their_prefill_are_not_a_pass() {
    let report =
        checked(|_, token| if [6, 9].contains(&token) { logits(token).into() } else { ended() });
    assert_eq!(report.verdict, Verdict::Inconclusive);
    assert!(report.not_checked.concat().contains("without a likely stop token"));
}

#[test]
fn an_engine_that_ends_skips_or_thins_out_rows_at_random_never_passes() {
    let mut rng = ChaCha8Rng::seed_from_u64(1);
    for case in 0..24 {
        let (slot, share) = (rng.random_range(0..6), rng.random_range(0.6..0.95));
        let report = checked(|own, token| match (case % 3, slot > 3 || own == slot) {
            (0, true) if rng.random_bool(share) => ended(),
            (1, true) => {
                if slot > 3 && own == 0 {
                    logits(token).into()
                } else {
                    ended()
                }
            }
            (2, true) if rng.random_bool(share) => with(token, Scores::Absent),
            _ => logits(token).into(),
        });
        assert_ne!(report.verdict, Verdict::Pass, "{case}: {slot}, {share}");
    }
}

#[test]
fn best_logits_that_are_all_minus_infinity_fail() {
    let top = |token| with(token, Scores::Top((0..5).map(|id| (id, f32::NEG_INFINITY)).collect()));
    assert_eq!(checked(|_, token| top(token)).verdict, Verdict::Fail);
}

#[test]
fn logits_that_a_huge_shift_has_rounded_fail() {
    let shifted =
        |by: f32| checked(|_, token| Vec::from_iter(logits(token).iter().map(|x| x + by)).into());
    assert_eq!([20.0, 1e7].map(|by| shifted(by).verdict), [Verdict::Pass, Verdict::Fail]);
}

#[test]
fn zero_columns_after_log_probabilities_are_never_picked() {
    let report = checked(|_, token| {
        let total = logits(token).iter().map(|logit| logit.exp()).sum::<f32>().ln();
        Vec::from_iter(logits(token).iter().map(|logit| logit - total).chain([0.0; 8])).into()
    });
    assert_eq!(report.verdict, Verdict::Pass, "{:?}", report.findings);
}
