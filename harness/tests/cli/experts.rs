//! Mixtures of experts: near-ties widen the tail of healthy error, and not its level.

use crate::bench::Bench;

#[test]
fn a_mixture_with_many_near_ties_is_at_its_twin_s_level_and_fails_when_broken() {
    let bench = Bench::new("llama");
    for (experts, layers) in [(4, 3), (8, 8), (64, 3)] {
        let config = format!(r#"{{"num_local_experts":{experts},"num_hidden_layers":{layers}}}"#);
        bench.run(&format!("tiny-model model --family mixtral --config '{config}'")).expect(0);
        let short = "--batch 4 --steps 16 --search-budget 0 --goldens";
        let healthy = bench.simulate(&format!("{short} {experts}")).expect(0).json();
        let level = healthy["batches"][0]["level"].as_f64().unwrap();
        assert!((0.5..1.3).contains(&level), "{experts} experts: {level}");
        for seed in 0..2 {
            let broken =
                format!("{short} {experts} --seed {seed} --inject tile-edge:dropped,at=24");
            bench.simulate(&broken).expect(1);
        }
    }
}
