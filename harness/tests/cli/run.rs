//! `run`, `record` and `judge`: verdicts, saved files and refusals.

use std::collections::BTreeSet;
use std::process::Stdio;

use crate::bench::Bench;

const SHORT: &str = "--batch 1,4 --steps 8";

#[test]
fn a_healthy_simulator_passes_in_every_dtype_and_is_never_bit_equal() {
    for family in ["llama", "gpt2"] {
        let bench = Bench::new(family);
        for dtype in ["f32", "f16", "bf16"] {
            let report = bench.simulate(&format!("{SHORT} --dtype {dtype}")).expect(0).json();
            assert_eq!(report["backend"]["name"], "sim");
            assert!(report["batches"][1]["level"].as_f64().unwrap() > 0.0);
            assert!(report["sensitivity"]["in_every_row"].as_f64().unwrap() < 3.0);
        }
    }
}

#[test]
fn row_stride_is_pinned_to_the_slots_above_zero() {
    let outcome = Bench::new("llama").simulate("--steps 8 --inject row-stride").expect(1);
    let later = |batch: u64| (1..batch).map(move |slot| [batch, slot, 1]);
    let expected: BTreeSet<_> = later(4).chain(later(32)).collect();
    assert_eq!(outcome.flagged(["batch", "slot", "step"]), expected);
    assert_eq!(outcome.json()["findings"].as_array().unwrap().len(), 1);
}

#[test]
fn index_wrap_shows_only_late_at_batch_32() {
    let outcome = Bench::new("llama").simulate("--steps 18 --inject index-wrap").expect(1);
    assert_eq!(outcome.flagged(["batch", "slot"]), BTreeSet::from([[32, 0], [32, 31]]));
    assert_eq!(outcome.json()["findings"][0]["cause"], "index-wrap");
    assert!(outcome.flagged(["slot", "step"]).contains(&[31, 13]));
}

#[test]
fn a_recorded_run_can_be_moved_and_judged_elsewhere() {
    let bench = Bench::new("llama");
    let flags = format!("--backend sim --model model {SHORT} --inject row-stride");
    let whole = bench.run(&format!("run {flags} --json")).expect(1).json();
    bench.run(&format!("record {flags} --out here")).expect(0);
    std::fs::rename(bench.path("here"), bench.path("there")).unwrap();
    std::fs::rename(bench.path("model"), bench.path("copy")).unwrap();
    let judged = bench.run("judge there --model copy --json").expect(1).json();
    assert_eq!(judged["findings"], whole["findings"]);

    bench.run("tiny-model other --family llama --seed 2").expect(0);
    assert!(
        bench
            .run("judge there --model other")
            .expect(2)
            .stderr
            .contains("does not hold the weights")
    );
}

#[test]
fn a_run_with_a_lost_trace_is_not_a_pass() {
    let bench = Bench::new("llama");
    bench.run(&format!("record --backend sim --model model {SHORT} --out run")).expect(0);
    std::fs::remove_file(bench.path("run/traces/batch4-ragged-free.trace")).unwrap();
    assert_eq!(bench.run("judge run --json").expect(4).json()["verdict"], "inconclusive");
}

#[test]
fn the_saved_scenario_repeats_the_run_and_an_earlier_run_is_kept() {
    let bench = Bench::new("llama");
    let first = bench.simulate(&format!("{SHORT} --inject pad-leak --out run")).expect(1);
    assert_eq!(std::fs::read_to_string(bench.path("run/report.json")).unwrap(), first.stdout);
    let again = bench.run("run run/scenario.toml --backend sim --json --out run").expect(1);
    assert_eq!(again.json()["findings"], first.json()["findings"]);
    assert_eq!(
        std::fs::read_to_string(bench.path("run/earlier/1/report.json")).unwrap(),
        first.stdout
    );
}

#[test]
fn bad_input_exits_2_with_its_cause_and_a_remedy() {
    let bench = Bench::new("llama");
    bench.write("typo.toml", "stepz = 3\n");
    bench.write("empty.txt", "\r\n\r\n");
    bench.write("long.txt", "word ".repeat(5000));
    bench.write("ids.json", "[[1, 999999]]");
    for (arguments, cause) in [
        ("typo.toml", "stepz"),
        ("quik", "no scenario"),
        ("--prompts empty.txt", "no prompts"),
        ("--prompts long.txt", "context"),
        ("--prompts ids.json", "999999"),
        ("--batch 0", "batch size"),
        ("--steps 0", "steps"),
        ("--inject row-strid", "row-strid"),
        ("--inject window", "sliding window"),
    ] {
        let outcome = bench.simulate(arguments).expect(2);
        assert!(
            outcome.stderr.contains(cause) && outcome.stderr.contains("help:"),
            "{}",
            outcome.stderr
        );
        assert!(outcome.json()["error"]["message"].as_str().unwrap().contains(cause));
    }
}

#[test]
fn a_missing_backend_exits_3_and_never_falls_back() {
    let bench = Bench::new("llama");
    let outcome =
        bench.run("run --backend transformers --python ./absent --model model --json").expect(3);
    assert_eq!(outcome.json()["verdict"], "error");
    assert_eq!(outcome.json()["backend"]["name"], "transformers");
}

#[test]
fn the_terminal_report_fits_one_screen_and_keeps_text_as_text() {
    let bench = Bench::new("llama");
    bench.write("prompts.txt", "one \x1b[2J two \x1b]0;x\x07\nthree \x1b[31m\nfour five \x1b[H");
    let arguments =
        "run --backend sim --model model --steps 8 --prompts prompts.txt --inject row-stride";
    let screen = bench.run(arguments).expect(1).stdout;
    assert!(screen.lines().count() <= 24 && !screen.contains('\x1b'), "{screen}");
    assert!(screen.contains("    4  .XXX") && screen.contains(">>"), "{screen}");
    assert!(screen.contains(&format!("Repeat       logitdiff {arguments}")), "{screen}");
}

#[test]
fn ctrl_c_leaves_no_half_written_file() {
    let bench = Bench::new("llama");
    let mut command = bench.command("run --backend sim --model model --steps 1500 --out run");
    let mut child = command.stderr(Stdio::null()).spawn().unwrap();
    let partial = || {
        let entries = std::fs::read_dir(bench.path("run/traces")).into_iter().flatten().flatten();
        entries.filter(|entry| entry.file_name().to_string_lossy().starts_with('.')).count()
    };
    while partial() == 0 {
        assert!(child.try_wait().unwrap().is_none());
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    assert!(
        std::process::Command::new("kill")
            .args(["-INT", &child.id().to_string()])
            .status()
            .unwrap()
            .success()
    );
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert_eq!(partial(), 0);
}
