//! A known failure covers that failure and nothing worse, and set-ups are kept apart.

use serde_json::Value;

use crate::bench::{Bench, Outcome, copy_folder};

const SHORT: &str = "--batch 4 --steps 8";
const MILD: &str = "--inject kv-scale:values,strength=0.1";
const GROSS: &str = "--inject kv-scale:values,strength=3";

fn entry(cause: &str, more: &str) -> String {
    format!(
        "[[known]]\nmodel = 'model'\nscenario = 'quick'\nbatch = [4, 8]\ncause = '{cause}'\n\
         reason = 'Reported'\n{more}\n"
    )
}

fn with(bench: &Bench, list: &str, flags: &str) -> Outcome {
    bench.write("known.toml", list);
    bench.simulate(&format!("--steps 8 --known-failures known.toml {flags}"))
}

#[track_caller]
fn assert_noted(report: &Value, words: &str) {
    assert!(report["notes"].to_string().contains(words), "{}", report["notes"]);
}

#[test]
fn a_known_failure_passes_alone_and_complains_once_fixed() {
    let bench = Bench::new("llama");
    let faulty = "--batch 1,4,8 --inject row-stride";
    let report = with(&bench, &entry("row-stride", ""), faulty).expect(0).json();
    assert_eq!(report["findings"][0]["known"], "Reported");
    assert_noted(&report, "covers an error of any size: add `max_level = ");
    with(&bench, &entry("row-stride", "").replace("4, 8", "4"), faulty).expect(1);
    with(&bench, &entry("pad-leak", ""), faulty).expect(1);
    with(&bench, &entry("unconfirmed", ""), faulty).expect(1);
    let fixed = with(&bench, &entry("row-stride", ""), "--batch 4,8").expect(0).json();
    assert_noted(&fixed, "now passes at batch 4 and 8");
    assert!(with(&bench, &entry("row-strid", ""), "").expect(2).stderr.contains("row-strid"));
}

#[test]
fn the_printed_entry_covers_the_failure_and_not_a_far_larger_one() {
    let bench = Bench::new("llama");
    bench.write("known.toml", "");
    let run = format!("run --backend sim --model model {SHORT} --known-failures known.toml");
    let screen = bench.run(&format!("{run} {MILD}")).expect(1).stdout;
    bench.write("known.toml", &screen[screen.find("[[known]]").unwrap()..]);
    let known = bench.run(&format!("{run} {MILD} --seed 4 --out mild")).expect(0);
    assert!(known.stdout.starts_with("KNOWN  Nothing new"), "{}", known.stdout);
    assert!(known.stdout.contains("mild/report.html"));
    assert!(bench.read("mild/report.json").contains("\"verdict\": \"pass\""));
    let gross = bench.run(&format!("{run} {GROSS} --json")).expect(1).json();
    assert_noted(&gross, "covers an error of at most");
}

#[test]
fn nan_is_covered_only_by_an_entry_that_says_so() {
    let bench = Bench::new("llama");
    let nan = "--batch 4 --inject stale-slot:nan";
    let cause = with(&bench, "", nan).expect(1).json()["findings"][0]["cause"].clone();
    let cause = cause.as_str().unwrap_or("unconfirmed");
    assert_noted(&with(&bench, &entry(cause, ""), nan).expect(1).json(), "`nan = true`");
    with(&bench, &entry(cause, "nan = true"), nan).expect(0);
}

#[test]
fn an_entry_holds_until_it_expires_and_only_for_its_label() {
    let bench = Bench::new("llama");
    let run = |more: &str, flags: &str| {
        with(&bench, &entry("row-stride", more), &format!("--batch 4 --inject row-stride {flags}"))
    };
    run("expires = 2999-01-01", "").expect(0);
    assert_noted(&run("expires = '2020-01-31'", "").expect(1).json(), "expired on 2020-01-31");
    assert!(run("expires = 'soon'", "").expect(2).stderr.contains("a date such as"));
    run("label = 'trn2'", "--label trn2").expect(0);
    assert_noted(&run("label = 'trn2'", "--label inf2").expect(1).json(), "matches no run");
}

#[test]
fn an_entry_for_no_member_of_a_suite_is_noted() {
    let bench = Bench::new("llama");
    bench.write("suite.toml", "[[runs]]\nscenarios = ['quick']\ndtypes = ['bf16', 'f16']");
    let list = entry("pad-leak", "dtype = 'f16'") + &entry("window", "dtype = 'f32'");
    let notes = with(&bench, &list, "suite.toml --batch 1").expect(0).json()["notes"].clone();
    assert_eq!(notes.as_array().unwrap().len(), 1);
    assert!(notes[0].as_str().unwrap().contains("window (Reported) matches no run"));
}

#[test]
fn diff_fails_on_a_finding_that_has_worsened_even_if_it_is_known() {
    let bench = Bench::new("llama");
    let list = entry("kv-scale", "") + &entry("masked-row-nan", "");
    for (out, fault) in
        [("mild", MILD), ("again", MILD), ("gross", GROSS), ("nan", "--inject masked-row-nan")]
    {
        with(&bench, &list, &format!("--batch 4 {fault} --seed {} --out {out}", out.len()))
            .expect(0);
    }
    bench.run("diff mild again").expect(0);
    bench.run("diff gross mild").expect(0);
    assert!(bench.run("diff mild gross").expect(1).stdout.contains("worsened"));
    let to_nan = bench.run("diff mild nan --json").expect(1).json();
    assert_eq!(to_nan["runs"][0]["fixed"], serde_json::json!([]));
}

#[test]
fn labels_keep_series_and_baselines_apart_and_a_moved_model_keeps_its_own() {
    let bench = Bench::new("llama");
    let series = || std::fs::read_dir(bench.path("h/series")).unwrap().count();
    let night = |flags: &str| {
        bench.run(&format!("run --backend sim {SHORT} --history h --goldens g --json {flags}"))
    };
    night("--model model --label a --out first").expect(0);
    bench.run("golden accept first --goldens g").expect(0);
    copy_folder(&bench.path("model"), &bench.path("elsewhere"));
    assert!(night("--model elsewhere --label a").expect(0).json()["baseline"].is_number());
    assert_eq!(series(), 1);
    night("--model model --label b --inject row-stride").expect(1);
    assert!(night("--model model").expect(0).json()["baseline"].is_null());
    assert_eq!(series(), 3);
    assert!(bench.read("h/index.html").contains("2 of 3 series passed"));
}

#[test]
fn a_known_failure_leaves_the_test_of_direction_on_for_the_other_rows() {
    let bench = Bench::new("llama");
    let outcome =
        with(&bench, &entry("row-stride", ""), "--batch 1,4 --inject row-stride").expect(0);
    assert!(outcome.stderr.contains("Looking for faults below the noise"));
    assert!(
        outcome.json()["not_checked"].to_string().contains("Faults smaller than a known failure")
    );
}

#[test]
fn an_unconfirmed_entry_covers_no_confirmed_cause_and_a_bounded_one_no_salad() {
    let bench = Bench::new("llama");
    let named = with(
        &bench,
        &entry("unconfirmed", ""),
        "--batch 4 --inject chunked-prefill:unwritten,at=12",
    );
    assert_eq!(named.expect(1).json()["findings"][0]["cause"], "chunked-prefill");

    let reply = |row: u32| {
        let salad: Vec<u32> = (0..24).map(|step| 20 + (step * 37 + row * 101) % 400).collect();
        serde_json::json!({"prompt_token_ids": [5, 6, 7 + row], "tokens": salad, "temperature": 0})
    };
    bench.write("quick", (0..4).map(|row| format!("{}\n", reply(row))).collect::<String>());
    let check = |more: &str| {
        bench.write("known.toml", entry("unconfirmed", more));
        bench.run("check quick --model model --known-failures known.toml --json")
    };
    assert_noted(&check("max_level = 2").expect(1).json(), "wrong tokens");
    check("max_level = 2\ntokens = true").expect(0);
}
