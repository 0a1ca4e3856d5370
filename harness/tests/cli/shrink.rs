//! `logitdiff shrink` on the simulator.

use serde_json::{Value, json};

use crate::bench::Bench;

/// Shrinks a failing run, and checks that the scenario written fails alone with the same cause.
fn shrink(bench: &Bench, run: &str, more: &str) -> Value {
    let whole = bench.run(&format!("run {run} --backend sim --model model --json --out whole"));
    let whole = whole.expect(1).json();
    let answer = bench.run(&format!("shrink whole --json {more}")).expect(0).json();
    let command = answer["command"].as_str().unwrap().strip_prefix("logitdiff ").unwrap();
    let again = bench.run(&format!("{command} --json")).expect(1).json();
    assert_eq!(again["findings"][0]["cause"], whole["findings"][0]["cause"]);
    assert_eq!(again["findings"][0]["rows"], answer["finding"]["rows"]);
    answer
}

#[test]
fn row_stride_at_batch_32_comes_down_to_two_rows() {
    let bench = Bench::new("llama");
    let answer = shrink(&bench, "--batch 32 --inject row-stride", "");
    let after = &answer["after"];
    assert_eq!(
        [&after["batch"], &after["rows"], &after["prompts"]],
        [&json!([2]), &json!(2), &json!(1)]
    );
    assert!(after["steps"].as_u64().unwrap() <= 4, "{after}");
    assert_eq!(answer["new_batch_sizes"], json!([1, 2]));
    assert_eq!(answer["finding"]["cause"], "row-stride");

    let read = |name: &str| std::fs::read_to_string(bench.path("whole/shrunk").join(name)).unwrap();
    assert!(read("bug-report.md").contains(&read("scenario.toml")));
    assert!(read("bug-report.md").contains("batch 2, slot 1"));
}

#[test]
fn a_fault_in_a_high_slot_keeps_the_batch_that_reaches_it() {
    let run = "--batch 1,8 --steps 6 --inject row-stride:slot=5";
    let answer = shrink(&Bench::new("llama"), run, "");
    assert_eq!(
        [&answer["after"]["batch"], &answer["new_batch_sizes"]],
        [&json!([6]), &json!([5, 6])]
    );
}

#[test]
fn a_fault_at_one_position_keeps_a_row_that_reaches_it() {
    let answer = shrink(&Bench::new("llama"), "--batch 4 --inject tile-edge", "");
    let size = |name: &str| answer["after"][name].as_u64().unwrap();
    assert_eq!(answer["after"]["batch"], json!([1]));
    assert!((33..=38).contains(&(size("longest_prompt") + size("steps"))), "{answer}");
}

#[test]
fn without_a_compile_the_batch_stays_and_the_answer_says_why() {
    let run = "--batch 4 --steps 6 --inject row-stride";
    let answer = shrink(&Bench::new("llama"), run, "--max-compiles 0");
    assert_eq!([&answer["after"]["batch"], &answer["new_batch_sizes"]], [&json!([4]), &json!([])]);
    assert!(answer["notes"][0].as_str().unwrap().contains("--max-compiles"));
}

#[test]
fn a_fault_that_is_gone_or_was_never_there_gives_no_case() {
    let bench = Bench::new("llama");
    bench.simulate("--batch 2 --steps 4 --out healthy").expect(0);
    assert!(bench.run("shrink healthy").expect(2).stderr.contains("no finding"));
    bench.simulate("--batch 2 --steps 4 --inject row-stride --out failed").expect(1);
    assert!(bench.run("shrink failed --finding 2").expect(2).stderr.contains("only 1 finding"));
    bench.run("shrink failed --out failed").expect(2);
    bench.run("shrink failed --inject row-stride:slot=9").expect(4);
    assert!(!bench.path("failed/shrunk/bug-report.md").exists());
}
