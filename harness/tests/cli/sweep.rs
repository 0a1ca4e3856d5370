//! The sweep reaches what `nightly` does not, and reports say how far they got.

use crate::bench::Bench;

#[test]
fn a_fault_past_nightlys_longest_row_is_reached_and_named() {
    let (bench, fault) = (Bench::new("llama"), "--batch 1 --inject tile-edge:dropped,at=1024");
    let missed = bench.simulate(&format!("nightly {fault}")).expect(0).json();
    let covered = missed["covered"]["summary"].as_str().unwrap();
    assert!(covered.contains("Never reached: 1024 and the context's end (2048)"), "{covered}");
    let outcome = bench.simulate(&format!("sweep --seq-len 1100 {fault}")).expect(1);
    assert!(outcome.stderr.starts_with("The sweep's budget is"), "{}", outcome.stderr);
    assert_eq!(outcome.json()["findings"][0]["cause"], "tile-edge");
}

#[test]
fn a_healthy_sweep_crosses_every_edge_and_one_set_of_goldens_serves_every_seed() {
    let bench = Bench::new("mistral");
    let sweep = "name = 's'\nbatch = [1, 5]\nsteps = 4\n[sweep]\ncache_tokens = 300\n";
    bench.write("s.toml", format!("{sweep}[backend]\nseq_len = 100\nbuckets = [40]"));
    let report = bench.simulate("s.toml --goldens g --out run").expect(0).json();
    let edges = report["covered"]["edges"].as_array().unwrap();
    let crossed = edges.iter().filter(|edge| edge["in_decode"] == serde_json::json!([1, 5]));
    let crossed: Vec<u64> = crossed.map(|edge| edge["length"].as_u64().unwrap()).collect();
    assert_eq!(crossed, [4, 8, 16, 24, 32, 40, 48, 64]);
    assert_eq!(report["covered"]["batches"][1]["live_rows"], serde_json::json!([[1, 5]]));
    assert!(!report["covered"]["summary"].as_str().unwrap().contains("a full cache"));
    assert_eq!(report["repeatability"]["deterministic"], true);
    let [chunks, sampling] = &report["not_checked"].as_array().unwrap()[..] else { panic!() };
    assert!(chunks.to_string().contains("in chunks") && sampling.to_string().contains("Sampling"));

    let long_goldens = || {
        let list = bench.run("golden list --goldens g --json").expect(0).stdout;
        list.matches(", 96 tokens and").count()
    };
    let before = long_goldens();
    bench.simulate("s.toml --goldens g --seed 3").expect(0);
    assert!(before > 0 && long_goldens() == before);
    bench.simulate("run/scenario.toml").expect(0);
}

#[test]
fn shards_of_a_sweep_merge_and_its_finding_shrinks() {
    let bench = Bench::new("llama");
    let flags = "sweep --backend sim --model model --seq-len 40 --batch 1,3 --inject row-stride";
    for shard in 1..=2 {
        bench.run(&format!("record {flags} --shard {shard}/2 --out s{shard}")).expect(0);
    }
    let report = bench.run("merge s1 s2 --out all --json").expect(1).json();
    assert_eq!(report["findings"][0]["flaky"], false);
    bench.run("shrink all").expect(0);
}

#[test]
fn a_sweep_that_cannot_be_made_says_why() {
    let bench = Bench::new("llama");
    bench.write("prompts.txt", "Why?");
    assert!(bench.simulate("sweep --prompts prompts.txt").expect(2).stderr.contains("own prompts"));
    assert!(bench.simulate("sweep --seq-len 12").expect(2).stderr.contains("raise --seq-len"));
}
