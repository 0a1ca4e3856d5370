//! What looks like a fault and is none, and the converse.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::bench::Bench;

/// A recorded trace's index.
fn index(bench: &Bench, trace: &str) -> Value {
    let bytes = std::fs::read(bench.path(&format!("run/traces/{trace}.trace"))).unwrap();
    let (body, offset) = bytes.split_last_chunk().unwrap();
    serde_json::from_slice(&body[u64::from_le_bytes(*offset) as usize..]).unwrap()
}

fn each(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap().iter()
}

fn tokens(bench: &Bench, trace: &str) -> Vec<Vec<Value>> {
    each(&index(bench, trace)["rows"]).map(|row| each(&row["tokens"]).cloned().collect()).collect()
}

/// For each row, the checksum of each step's logits.
fn logits(bench: &Bench, trace: &str) -> Vec<Vec<Value>> {
    let row = |steps| each(steps).map(|step| step["checksum"].clone()).collect();
    each(&index(bench, trace)["records"]).map(row).collect()
}

const KEPT: &str = "--keep-traces --out run";

#[test]
fn near_tie_flips_are_harmless() {
    let report = Bench::new("llama").simulate("--batch 4 --steps 64").expect(0).json();
    assert!(report["batches"][0]["harmless_flips"].as_u64().unwrap() > 0);
}

#[test]
fn rounding_may_change_with_the_batch_size_and_between_equal_prompts() {
    let bench = Bench::new("llama");
    // The second lap of a staggered batch decodes among fewer rows, and so rounds differently.
    let scenario = "dtype = 'f16'\nbatch = [1, 16]\nsteps = 100\n[[workloads]]\n\
        schedule = 'staggered'\npasses = ['forced']\n[[prompts]]\ntext = 'Equal prompts'";
    bench.write("same.toml", scenario);
    bench.simulate(&format!("same.toml {KEPT}")).expect(0);
    let [alone, together] =
        ["batch1-ragged-forced", "batch16-ragged-forced"].map(|trace| logits(&bench, trace));
    let differ = |a: &Vec<Value>, b: &Vec<Value>| a.iter().zip(b).any(|(a, b)| a != b);
    assert!(together.iter().any(|row| differ(row, &alone[1])));
    assert!(together.iter().any(|row| differ(row, &together[2])));
}

#[test]
fn a_natural_loop_is_no_finding() {
    let bench = Bench::new("llama");
    bench.run(r#"tiny-model model --seed 1 --config '{"num_hidden_layers": 1}'"#).expect(0);
    bench.simulate(&format!("--batch 4 --steps 300 {KEPT}")).expect(0);
    let loops = |tokens: &Vec<Value>| {
        let phrases = tokens[200..].windows(4).map(|phrase| format!("{phrase:?}"));
        phrases.collect::<BTreeSet<_>>().len() < 50
    };
    assert!(tokens(&bench, "batch4-ragged-free").iter().any(loops));
}

#[test]
fn hot_sampling_gives_salad_that_passes_where_it_is_declared() {
    let bench = Bench::new("llama");
    let report = bench.simulate("--batch 4 --temperature 3").expect(0).json();
    assert_eq!(report["findings"], serde_json::json!([]));
}

#[test]
fn our_own_padding_is_right_on_either_side() {
    for family in ["llama", "gpt2"] {
        for batching in ["static", "continuous"] {
            Bench::new(family)
                .simulate(&format!("--batch 4 --dtype f32 --batching {batching}"))
                .expect(0);
        }
    }
}

#[test]
fn matching_tokens_do_not_clear_wrong_logits() {
    let bench = Bench::new("llama");
    let flags = format!("--batch 4 --steps 8 --dtype f32 {KEPT}");
    bench.simulate(&flags).expect(0);
    let healthy = tokens(&bench, "batch4-ragged-free");
    bench.simulate(&format!("{flags} --inject kv-scale:strength=0.002")).expect(1);
    assert_eq!(tokens(&bench, "batch4-ragged-free"), healthy);
}

#[test]
fn other_neighbours_leave_a_row_bit_identical() {
    let bench = Bench::new("llama");
    let first_row = |neighbour: u32| {
        let prompts = [7, neighbour].map(|id| format!("[[prompts]]\nids = [{id}, 8, 9]\n"));
        let workload = "batch = [2]\nsteps = 200\n[[workloads]]\nschedule = 'ordered'\n";
        bench.write("pair.toml", workload.to_owned() + &prompts.concat());
        bench.simulate(&format!("pair.toml {KEPT}")).expect(0);
        logits(&bench, "batch2-ragged-free").remove(0)
    };
    assert_eq!(first_row(20), first_row(30));
}
