//! `logitdiff layers` on the simulator. Faults in transformers are end-to-end tests.

use serde_json::json;

use crate::bench::{Bench, Outcome};

fn layers(bench: &Bench, run: &str, more: &str) -> Outcome {
    bench.simulate(&format!("{run} --out failed")).expect(1);
    bench.run(&format!("layers failed --json {more}"))
}

#[test]
fn a_fault_in_the_windowed_layers_is_placed_in_the_first_of_them() {
    let bench = Bench::new("llama");
    let config = json!({"num_hidden_layers": 5, "max_window_layers": 3});
    bench.run(&format!("tiny-model model --family qwen2 --config '{config}'")).expect(0);
    for dtype in ["f32", "bf16"] {
        let run = format!("--batch 2 --dtype {dtype} --inject window:ignored");
        let first = &layers(&bench, &run, "").expect(0).json()["first_bad"];
        assert_eq!(json!([first["layer"], first["block"]]), json!([3, "attention"]));
    }
}

#[test]
fn every_report_shows_the_answer_once_even_after_judging_again() {
    let bench = Bench::new("llama");
    layers(&bench, "--batch 2 --steps 6 --inject row-stride", "").expect(0);
    bench.run("layers failed").expect(0);
    bench.run("judge failed").expect(1);
    let read = |name: &str| bench.read(&format!("failed/{name}"));
    let files = ["report.json", "report.html", "report.md", "junit.xml"].map(read);
    for text in files.iter().chain([&bench.run("report failed").stdout]) {
        assert_eq!(
            text.matches("first bad block is the attention of layer 0").count(),
            1,
            "{text}"
        );
    }
}

#[test]
fn a_fault_in_the_head_blames_no_layer() {
    let run = "--batch 1 --steps 4 --inject weight-mapping:head";
    let answer = layers(&Bench::new("llama"), run, "").expect(0).json();
    assert_eq!(json!([answer["outcome"], answer["first_bad"]]), json!(["after-layers", null]));
}

#[test]
fn nan_is_placed_and_stays_a_number_in_json() {
    let run = "--batch 4 --steps 4 --batching static --inject masked-row-nan";
    let answer = layers(&Bench::new("llama"), run, "").expect(0).json();
    assert!(answer["summary"].as_str().unwrap().contains("NaN"), "{answer}");
    assert!(answer["first_bad"]["own"].is_number());
}

#[test]
fn a_fault_that_is_gone_blames_no_layer() {
    let run = "--batch 2 --steps 4 --inject row-stride";
    let answer = layers(&Bench::new("llama"), run, "--inject row-stride:slot=9").expect(4).json();
    assert_eq!(json!([answer["outcome"], answer["first_bad"]]), json!(["not-reproduced", null]));
}

#[test]
fn a_finding_with_right_logits_is_refused() {
    let refused = layers(&Bench::new("llama"), "--batch 2 --inject sampler-pick", "").expect(2);
    assert!(refused.stderr.contains("sampler"));
}
