//! A finding says just where the fault is, and covers nothing beyond that.

use serde_json::{Value, json};

use crate::bench::Bench;

fn only_finding(report: &Value) -> &Value {
    let [finding] = &report["findings"].as_array().unwrap()[..] else {
        panic!("{}", report["findings"])
    };
    finding
}

/// Two prompts of each length.
fn write_prompts(bench: &Bench, lengths: &[usize]) {
    let ids = |length: usize, turn: usize| {
        Vec::from_iter((0..length).map(|at| 5 + (at * at + 31 * turn + length) % 400))
    };
    let prompts = lengths.iter().flat_map(|&length| [ids(length, 0), ids(length, 1)]);
    bench.write("prompts.json", json!(Vec::from_iter(prompts)).to_string());
}

#[test]
fn a_length_is_given_with_both_ends_of_its_edge() {
    let bench = Bench::new("llama");
    write_prompts(&bench, &[20, 90, 120, 140, 170]);
    let flags =
        "--prompts prompts.json --batch 1 --steps 4 --inject chunked-prefill:unwritten,at=128";
    let report = bench.simulate(flags).expect(1).json();
    let finding = only_finding(&report);
    assert_eq!(finding["region"]["prompt_length"], json!({"from": 140}));
    let summary = finding["summary"].as_str().unwrap();
    assert!(summary.starts_with("Prompts of 140 tokens or more go wrong"), "{summary}");
    assert!(summary.contains("those of 120 or fewer are clean"), "{summary}");
}

#[test]
fn an_edge_of_the_model_s_own_is_named() {
    let bench = Bench::new("mistral");
    let report = bench.simulate("--batch 1 --steps 48 --inject window").expect(1).json();
    let finding = only_finding(&report);
    assert!(
        finding["summary"].as_str().unwrap().contains("the sliding window ("),
        "{}",
        finding["summary"]
    );
    assert!(finding["region"]["position"]["from"].is_u64() && finding["uniform"] == false);
}

#[test]
fn a_fault_that_depends_on_the_batch_is_never_called_batch_invariant() {
    let bench = Bench::new("llama");
    let report = bench
        .simulate("nightly --batch 1,4 --search-budget 0 --inject row-stride")
        .expect(1)
        .json();
    assert_eq!(only_finding(&report)["region"], json!({"slot": {"from": 1}, "step": {"from": 1}}));
    assert_eq!(report["repeatability"]["batch_invariant"], false);
    assert!(!report["notes"].to_string().contains("and batch-invariant"));
}

#[test]
fn a_printed_entry_carries_its_region_and_covers_no_other() {
    let bench = Bench::new("llama");
    let run = |list: &str, fault: &str| {
        bench.write("known.toml", list);
        bench.simulate(&format!("--batch 4 --steps 8 --known-failures known.toml --inject {fault}"))
    };
    let report = run("", "row-stride:slot=3").expect(1).json();
    let entry = only_finding(&report)["known_failure_entry"].as_str().unwrap();
    assert!(entry.contains("region = { slot = "), "{entry}");
    run(entry, "row-stride:slot=3 --seed 5").expect(0);
    assert!(run(entry, "row-stride:slot=2").expect(1).stdout.contains("lie outside"));
}

#[test]
fn a_faint_fault_is_found_after_a_long_prompt_or_is_listed_as_not_checked() {
    let bench = Bench::new("llama");
    let run = |lengths: &[usize]| {
        write_prompts(&bench, lengths);
        bench.simulate(
            "--prompts prompts.json --batch 1 --steps 24 --inject kv-scale:values,strength=0.03",
        )
    };
    for lengths in [[240, 250], [260, 270]] {
        run(&lengths).expect(1);
    }
    let unchecked = run(&[1100]).json();
    assert!(
        unchecked["verdict"] == "fail"
            || unchecked["not_checked"].to_string().contains("direction")
    );
}
