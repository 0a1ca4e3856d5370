//! Every known kind of fault is caught by `nightly` and named, on tiny models.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use crate::bench::Bench;

fn causes(bench: &Bench, flags: &str) -> Vec<String> {
    let report = bench.simulate(flags).expect(1).json();
    let findings = report["findings"].as_array().unwrap().iter();
    findings.map(|finding| finding["cause"].as_str().unwrap_or("null").to_owned()).collect()
}

#[test]
fn every_kind_is_caught_and_named() {
    let (llama, mistral) = (Bench::new("llama"), Bench::new("mistral"));
    let experts = Bench::new("qwen3_moe");
    let kinds = llama.run("faults --json").expect(0).json();
    let planted = kinds.as_array().unwrap().iter().filter(|kind| kind["can_inject"] == true);
    let names: Vec<&str> = planted.map(|kind| kind["name"].as_str().unwrap()).collect();
    assert!(names.len() >= 25);
    for name in names {
        let bench = match name {
            "window" => &mistral,
            "router-weights" => &experts,
            _ => &llama,
        };
        let batch = if name == "index-wrap" { "4,32" } else { "1,4" };
        assert_eq!(causes(bench, &format!("nightly --batch {batch} --inject {name}")), [name]);
    }
}

#[test]
fn variants_strengths_and_onsets_are_named_too() {
    let bench = Bench::new("llama");
    for fault in [
        "pad-leak:always,strength=0.2",
        "row-stride:prefill,strength=0.37,slot=2",
        "tile-edge:dropped,at=27",
        "kv-scale:keys,strength=0.23",
        "kv-scale:fp8",
        "decode-position:longest",
        "rope-config:strength=0.41",
        "weight-mapping:kv-heads",
        "token-feedback:neighbour,at=9,slot=3",
        "preemption:lost,at=7",
        "chunked-prefill:unwritten,at=12",
    ] {
        let kind = fault.split(':').next().unwrap();
        for batching in ["static", "continuous"] {
            let flags = format!("--batch 4 --batching {batching} --inject {fault}");
            assert_eq!(causes(&bench, &flags), [kind], "{flags}");
        }
    }
}

#[test]
fn a_fault_below_the_noise_is_found_by_its_direction() {
    let outcome = Bench::new("llama").simulate("--batch 4 --inject decode-position:strength=0.04");
    let outcome = outcome.expect(1);
    assert!(outcome.json()["batches"][0]["level"].as_f64().unwrap() < 1.2);
    assert_eq!(outcome.json()["findings"][0]["cause"], "decode-position");
    assert_eq!(outcome.flagged(["step"]), [[1]].into());
}

/// Records a run, and judges it as if the device had given no logits.
fn cause_from_tokens(bench: &Bench, fault: &str) -> serde_json::Value {
    let record = format!("record --backend sim --model model --batch 1,8 --inject {fault} --out t");
    bench.run(&record).expect(0);
    for trace in std::fs::read_dir(bench.path("t/traces")).unwrap().map(|e| e.unwrap().path()) {
        let bytes = std::fs::read(&trace).unwrap();
        let (body, footer) = bytes.split_last_chunk().unwrap();
        let (steps, index) = body.split_at(u64::from_le_bytes(*footer) as usize);
        let index = str::from_utf8(index).unwrap().replace(r#""bf16""#, r#""absent""#);
        std::fs::write(trace, [steps, index.as_bytes(), footer].concat()).unwrap();
    }
    let report = bench.run("judge t --json").expect(1).json();
    assert!(report["batches"][0]["level"].is_null());
    report["findings"][0]["cause"].clone()
}

#[test]
fn tokens_alone_get_a_cause_where_a_replay_picks_the_same_ones() {
    let bench = Bench::new("llama");
    for kind in ["row-stride", "rope-layout", "pad-leak"] {
        assert_eq!(cause_from_tokens(&bench, kind), kind);
    }
    assert!(cause_from_tokens(&bench, "weight-mapping:head").is_null());
}

/// Records with `quantised` declared, and judges as if it had not been.
fn undeclared(bench: &Bench, quantised: &str) -> serde_json::Value {
    bench.simulate(&format!("--batch 4 {quantised}")).expect(0);
    bench
        .run(&format!("record --backend sim --model model --batch 4 {quantised} --out q"))
        .expect(0);
    let mut manifest: serde_json::Value = serde_json::from_str(&bench.read("q/run.json")).unwrap();
    manifest["precision"] = serde_json::json!({"dtype": "bf16"});
    bench.write("q/run.json", manifest.to_string());
    bench.run("judge q --json").expect(1).json()["findings"][0].clone()
}

#[test]
fn quantisation_passes_only_where_it_is_declared() {
    let bench = Bench::new("llama");
    assert_eq!(undeclared(&bench, "--kv-cache fp8")["cause"], "kv-scale");
    let weights = undeclared(&bench, "--weights fp8");
    assert_eq!(weights["cause"], "rounding");
    assert!(weights["advice"].as_str().unwrap().contains("--weights fp8"));
}

#[test]
fn a_search_that_runs_out_of_budget_says_what_it_did_not_try() {
    let outcome = Bench::new("llama").simulate("--batch 4 --inject row-stride --search-budget 0");
    let finding = &outcome.expect(1).json()["findings"][0];
    assert!(finding["cause"].is_null());
    assert_eq!(finding["suspected"], "row-stride");
    let evidence = finding["evidence"].to_string();
    assert!(evidence.contains("unconfirmed") && evidence.contains("Not fully tried"), "{evidence}");
}

#[test]
fn the_verdict_is_saved_before_the_search_and_outlives_ctrl_c() {
    let bench = Bench::new("llama");
    bench.write("long.toml", "batch = [1]\nsteps = 8\n[[prompts]]\npassage = 0\nlength = 2000");
    let run = "run long.toml --backend sim --model model --inject rope-layout --out run --json";
    let mut child =
        bench.command(run).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.starts_with("FAIL")));
    assert!(bench.read("run/report.json").contains(r#""verdict": "fail""#));
    Command::new("kill").args(["-INT", &child.id().to_string()]).status().unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stdout).contains("did not finish"));
}
