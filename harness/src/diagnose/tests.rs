use super::fit::Probe;
use super::lanes::{LaneBuilder, compute};
use super::pattern;
use super::suspects::{Round, line_up};
use crate::data::{Errors, Flag, Gauge, Measured, Padding, Recipe, Row, Sign, Step, Timeline};
use crate::model::{Model, tiny};
use crate::reference::decoder::Decoder;
use crate::support::Silent;

/// Four rows of twelve steps, whose error at a step is `ratio(slot, step)` times the noise.
fn rows(ratio: impl Fn(usize, usize) -> f32) -> Vec<Measured> {
    let row = |slot: usize| {
        let step = |step| {
            let gauge = Gauge { error: 0.1 * ratio(slot, step), noise: 0.1 };
            Step {
                errors: Some(Errors { plain: gauge, head: gauge, peak: gauge }),
                ..Step::default()
            }
        };
        let padding = Some(Padding { left: 0, right: slot % 2, token: 0 });
        Measured::example(Row { padding, ..Row::example(slot, 12) }, (0..12).map(step).collect())
    };
    (0..4).map(row).collect()
}

fn flags(sign: Sign, slots: &[usize], onset: usize) -> Vec<Flag> {
    slots.iter().map(|&row| Flag::new(row, sign, onset)).collect()
}

#[test]
fn a_pattern_is_confirmed_only_with_clean_rows_as_its_control() {
    let cause = |rows: &[Measured], flags: &[Flag]| {
        pattern::unmistakable(rows, flags).map(|it| it.kind.name)
    };
    let clean = rows(|_, _| 1.0);
    assert_eq!(cause(&clean, &flags(Sign::NonFinite, &[1, 3], 0)), Some("masked-row-nan"));
    assert_eq!(cause(&clean, &flags(Sign::NonFinite, &[0, 1, 3], 0)), None);
    let prefill = rows(|slot, step| if slot % 2 == 1 && step == 0 { 50.0 } else { 1.0 });
    assert_eq!(cause(&prefill, &flags(Sign::Logits, &[1, 3], 0)), Some("last-logit-index"));
    let lasting = rows(|slot, _| if slot % 2 == 1 { 50.0 } else { 1.0 });
    assert_eq!(cause(&lasting, &flags(Sign::Logits, &[1, 3], 0)), None);
}

#[test]
fn a_replay_explains_an_error_only_in_its_direction_and_at_its_size() {
    let mut rows = rows(|_, _| 10.0);
    let error = |at: usize| (at as f32).sin() * 4.0;
    rows[0].residuals =
        ndarray::Array2::from_shape_fn((12, 32), |(_, at)| half::bf16::from_f32(error(at)));
    let probe = Probe::new(&rows, 0, 0, 12, 64);
    let explains = |effect: &dyn Fn(usize) -> f32| {
        probe.fit(&vec![(0..32).map(effect).collect(); 12]).is_whole()
    };
    assert!(explains(&error));
    assert!(
        !explains(&|at| error(at) / 2.0)
            && !explains(&|at| -error(at))
            && !explains(&|at| error(at * at))
    );
}

#[test]
fn a_fault_that_comes_and_goes_is_explained_by_a_replay_that_errs_at_the_same_steps() {
    let mut rows = rows(|_, _| 1.0);
    let fault = |wrong: &[usize], step, at: usize| {
        if wrong.contains(&step) { (at as f32).sin() * 9.0 } else { 0.0 }
    };
    let error =
        |(step, at)| half::bf16::from_f32(fault(&[2, 7], step, at) + 0.1 * (at as f32).cos());
    rows[0].residuals = ndarray::Array2::from_shape_fn((12, 32), error);
    let probe = Probe::new(&rows, 0, 2, 12, 32);
    let explains = |wrong: &[usize]| {
        let of_step = |step| (0..32).map(|at| fault(wrong, step, at)).collect();
        probe.fit(&(0..12).map(of_step).collect()).is_exact()
    };
    assert!(explains(&[2, 7]) && !explains(&[2, 4, 5, 9]) && !explains(&[]));
}

#[test]
fn replays_that_share_a_long_cache_give_what_each_gives_afresh() {
    for family in ["llama", "gpt2", "gemma3"] {
        let dir = tempfile::tempdir().unwrap();
        tiny::write(dir.path(), family, 0).unwrap();
        let model = Model::load(dir.path().to_str().unwrap(), None, &Silent).unwrap();
        let network = model.network().unwrap();
        let decoder = Decoder::new(network, Recipe::EXACT);
        let mut rows = rows(|_, _| 1.0);
        rows[0].row.prompt_tokens = (0..200).map(|at| at * 7 % 250).collect();
        let lanes = LaneBuilder { config: &network.config, rows: &rows, recipe: Recipe::EXACT };
        let whole = compute(&decoder, vec![lanes.fresh(0, 12, None, false)]).unwrap().remove(0);
        let starts = [200, 200, 205].map(|from| lanes.resumed(0, 12, from, &whole));
        for resumed in compute(&decoder, starts.into()).unwrap() {
            let right = whole.hidden.slice(ndarray::s![12 - resumed.hidden.nrows().., ..]);
            assert!((&resumed.hidden - &right).iter().all(|it| it.abs() < 1e-3), "{family}");
        }
    }
}

#[test]
fn the_pattern_of_rows_and_the_model_decide_which_kinds_are_suspects() {
    let dir = tempfile::tempdir().unwrap();
    tiny::write(dir.path(), "gpt2", 0).unwrap();
    let model = Model::load(dir.path().to_str().unwrap(), None, &Silent).unwrap();
    let rows = rows(|_, _| 9.0);
    let is_suspect = |name: &str, slots: &[usize]| {
        let flags = flags(Sign::Logits, slots, 1);
        line_up(&model.architecture().unwrap(), Timeline(&rows), &flags, &[], Round::Usual)
            .iter()
            .any(|it| it.name == name)
    };
    assert!(is_suspect("row-stride", &[1, 2, 3]) && !is_suspect("row-stride", &[0, 2, 3]));
    assert!(is_suspect("pad-leak", &[1, 3]) && !is_suspect("pad-leak", &[0, 2]));
    assert!(!is_suspect("rope-layout", &[0, 1, 2, 3]));
}

#[test]
fn an_onset_is_sudden_after_steps_that_are_a_little_noisy() {
    let is_sudden = |before: f32, after: f32| {
        let mut rows = rows(|_, _| 1.0);
        // At a noise of 0.1 in each of 32 logits, these errors are such multiples of it.
        let error = |(step, _)| half::bf16::from_f32(0.1 * if step < 6 { before } else { after });
        rows[0].residuals = ndarray::Array2::from_shape_fn((12, 32), error);
        Probe::new(&rows, 0, 6, 12, 32).has_sudden_onset()
    };
    assert!(is_sudden(1.0, 4.0) && is_sudden(2.0, 50.0));
    assert!(!is_sudden(1.0, 2.0) && !is_sudden(2.0, 8.0));
}
