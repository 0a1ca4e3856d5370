//! `logitdiff logits`.

use crate::bench::Bench;

#[test]
fn the_last_positions_and_their_best_tokens_are_those_of_the_whole_prompt() {
    let bench = Bench::new("llama");
    bench.write("p.json", r#"[[5, 6, 7, 8], {"prompt": [5, 6, 7, 8], "last": 2}]"#);
    bench.run("logits --model model --prompts p.json --out out").expect(0);
    let bytes = std::fs::read(bench.path("out")).unwrap();
    let file = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let [whole, end] = ["logits.0", "logits.1"].map(|name| file.tensor(name).unwrap());
    assert_eq!(end.shape()[0], 2);
    assert!(whole.data().ends_with(end.data()));

    let values: Vec<f32> =
        whole.data().as_chunks().0.iter().map(|it| f32::from_le_bytes(*it)).collect();
    let best = |step: &[f32]| (0..step.len()).max_by(|&a, &b| step[a].total_cmp(&step[b])).unwrap();
    let best: Vec<usize> = values.chunks(whole.shape()[1]).map(best).collect();
    let printed = bench.run("logits --model model --prompts p.json").expect(0).stdout;
    assert_eq!(printed, format!("{best:?}\n{:?}\n", &best[2..]));
}
