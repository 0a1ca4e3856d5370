//! Reports made of fixed numbers, for tests.

use serde_json::{Value, json};

use crate::data::{BatchFailure, Errors, Finding, Gauge, Measured, Report, Row, Step, Verdict};

fn parsed<T: serde::de::DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

pub fn passing() -> Report {
    let batch = |size: usize, level: f32| {
        json!({
            "batch": size, "verdict": "pass", "rows": 4, "steps": 128, "level": level,
            "harmless_flips": 3, "slots": vec![json!({"rows": 4 / size, "flagged": 0}); size],
        })
    };
    parsed(json!({
        "schema": 1, "verdict": "pass", "summary": "Within rounding noise over 8 rows and 256 steps",
        "findings": [], "errors": [], "examples": [], "batches": [batch(1, 1.0), batch(4, 1.1)],
        "not_checked": ["Mixed-length prompts fed a fixed text: the backend takes no forced tokens, only its own picks"],
        "sensitivity": {"in_every_row": 1.5, "in_one_row": 2.4, "in_one_step": 32.0, "noise": 0.05},
        "false_alarm_rate": 0.01, "scenario": "quick", "precision": {"dtype": "bf16"},
        "model": {"name": "acme/small_model", "revision": "0123abcd"},
        "backend": {"name": "exec", "versions": {"compiler": "2.20"}, "facts": {"tp": "2"}},
        "command": "logitdiff run --backend exec --command 'python worker.py' --batch 1,4",
        "logitdiff": "0.1.0", "started": "2026-03-01T02:00:00Z",
    }))
}

pub fn finding(cause: Option<&str>, batch: usize, slots: &[usize], step: usize) -> Finding {
    let row = |slot: &usize| {
        json!({
            "batch": batch, "slot": slot, "prompt": "memory", "step": step, "position": 7 + step,
            "symptom": "repetition", "pass": "free", "row": 4 + slot, "ratio": 40.0,
        })
    };
    parsed(json!({
        "summary": "Slots 1-3 go wrong from the first decode step at batch 4; batch 1 is clean",
        "region": {"batch": {"in": [batch]}, "slot": {"in": slots}, "step": {"from": step}},
        "cause": cause, "meaning": cause.and_then(meaning),
        "rows": slots.iter().map(row).collect::<Vec<_>>(),
        "level": 40.0, "evidence": ["The other rows are at 1.0x the rounding noise."],
        "advice": "Run `logitdiff layers` on it, then turn off the fused kernel.",
    }))
}

pub fn failing() -> Report {
    let mut report = passing();
    (report.verdict, report.summary) = (Verdict::Fail, "Wrong in 3 of 8 rows".into());
    report.sensitivity = None;
    report.findings = vec![finding(Some("row-stride"), 4, &[1, 2, 3], 1)];
    report.examples = vec![parsed(json!({
        "finding": 0, "row": 5, "before": "One of my fondest memory is of",
        "device": " a a a a a a a a", "reference": " the time I spent with my family",
    }))];
    let batch = &mut report.batches[1];
    (batch.verdict, batch.level) = (Verdict::Fail, Some(38.0));
    batch.slots[1..].iter_mut().for_each(|slot| (slot.flagged, slot.onset) = (1, Some(1)));
    report
}

pub fn known() -> Report {
    let mut report = failing();
    (report.verdict, report.summary) = (Verdict::Pass, "Wrong only where it is known".into());
    report.notes.push("The known failure `pad-leak` now passes".into());
    report.findings[0].known = Some("Reported to the vendor".into());
    report
}

pub fn error(batch: Option<usize>, kind: &str) -> BatchFailure {
    parsed(json!({
        "batch": batch, "kind": kind, "message": "the compiler exited with code 70",
        "remedy": "try a shorter --seq-len", "log_tail": "lowering\nout of scratch space",
        "log": "logs/worker.log",
    }))
}

pub fn broken() -> Report {
    let mut report = passing();
    (report.verdict, report.summary) = (Verdict::Error, "The backend broke at batch 4".into());
    (report.sensitivity, report.errors) = (None, vec![error(Some(4), "compile")]);
    let batch = &mut report.batches[1];
    (batch.verdict, batch.rows, batch.steps, batch.level) = (Verdict::Error, 0, 0, None);
    batch.slots.iter_mut().for_each(|slot| slot.rows = 0);
    report
}

/// A healthy row at batch 4, whose ids are drawn from `next_id`.
pub fn row(slot: usize, steps: usize, mut next_id: impl FnMut() -> u32) -> Measured {
    let gauge = Gauge { error: 0.06, noise: 0.05 };
    let mut step = |_| {
        let mut top = || (0..5).map(|rank| (next_id(), -1.3 * rank as f32)).collect();
        let errors = Some(Errors { plain: gauge, head: gauge, peak: gauge });
        Step { errors, reference_top: top(), device_top: top(), ..Step::default() }
    };
    let steps: Vec<Step> = (0..steps).map(&mut step).collect();
    let tokens = steps.iter().map(|step| step.device_top[0].0).collect();
    let row = Row { tokens, ..Row::example(slot, 0) };
    Measured { row, steps, text_damage: None, overrun: None, residuals: Default::default() }
}

fn meaning(cause: &str) -> Option<&'static str> {
    (cause == "row-stride")
        .then_some("A kernel handles the first rows of a batch and botches the rest.")
}
