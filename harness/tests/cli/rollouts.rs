//! One log-probability for each token, as servers give by default and trainers save.

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::served::{Engine, Step, ids};

const ROWS: usize = 4;
const STEPS: usize = 24;

struct Rollout {
    prompt: Vec<u32>,
    tokens: Vec<u32>,
    logprobs: Vec<f32>,
}

fn rollouts(engine: &Engine, temperature: f32, damage: fn(&mut Step)) -> Vec<Rollout> {
    rollouts_from(engine, 70, temperature, damage)
}

/// The tokens are no fair draws, so that only their log-probabilities can pass.
fn rollouts_from(
    engine: &Engine,
    first: u32,
    temperature: f32,
    damage: fn(&mut Step),
) -> Vec<Rollout> {
    let rollout = |row: usize| {
        let prompt = vec![first, 300, 41 + row as u32];
        let mut steps = engine.generate(&prompt, STEPS, 3 * row);
        steps.iter_mut().for_each(damage);
        let logprobs = steps.iter().map(|step| step.logprob(step.id, temperature)).collect();
        Rollout { prompt, tokens: ids(&steps), logprobs }
    };
    (0..ROWS).map(rollout).collect()
}

fn blur(step: &mut Step) {
    let phase = step.logits[0];
    step.logits
        .iter_mut()
        .enumerate()
        .for_each(|(at, it)| *it += 0.3 * (at as f32 + 50.0 * phase).sin());
}

fn plain(it: &Rollout) -> Value {
    json!({"prompt_token_ids": it.prompt, "tokens": it.tokens, "logprobs": it.logprobs})
}

fn check(
    engine: &Engine,
    lines: impl Iterator<Item = Value>,
    flags: &str,
) -> crate::bench::Outcome {
    engine.bench.write("rollouts", String::from_iter(lines.map(|line| format!("{line}\n"))));
    engine.bench.run(&format!("check rollouts --model model --search-budget 0 --json {flags}"))
}

#[test]
fn each_trainers_shape_passes_until_the_engine_errs() {
    let engine = Engine::new();
    // A tool's result stands in the middle, and padding follows.
    fn columns(it: &Rollout) -> (Vec<u32>, Vec<u8>, Vec<f32>) {
        let mut mask = [&[0; 3][..], &[1; STEPS], &[0; 2]].concat();
        let mut logprobs = [&[0.0; 3][..], &it.logprobs, &[0.0; 2]].concat();
        (mask[9], logprobs[9]) = (0, 0.0);
        ([&it.prompt[..], &it.tokens, &[0; 2]].concat(), mask, logprobs)
    }
    let nemo_rl = |it: &Rollout| {
        let (ids, mask, logprobs) = columns(it);
        json!({"token_ids": [ids], "token_loss_mask": [mask], "generation_logprobs": [logprobs], "idx": 0})
    };
    let prime_rl = |it: &Rollout| {
        let (ids, mask, logprobs) = columns(it);
        let mask = Vec::from_iter(mask.iter().map(|&bit| bit == 1));
        json!({"token_ids": ids, "loss_mask": mask, "inference_logprobs": logprobs})
    };
    let vllm_prompt = |it: &Rollout| {
        let scored = it
            .tokens
            .iter()
            .zip(&it.logprobs)
            .map(|(id, it)| json!({id.to_string(): {"logprob": it}}));
        let prompt_logprobs = Value::from_iter(vec![Value::Null; 3].into_iter().chain(scored));
        let choice =
            json!({"text": "", "prompt_logprobs": prompt_logprobs, "finish_reason": "length"});
        json!({"request": {"prompt": ([&it.prompt[..], &it.tokens].concat())}, "response": {"choices": [choice]}})
    };
    let (healthy, blurred) = (rollouts(&engine, 1.0, |_| {}), rollouts(&engine, 1.0, blur));
    for shape in [plain, nemo_rl, prime_rl, vllm_prompt] {
        let batch =
            check(&engine, healthy.iter().map(shape), "").expect(0).json()["batches"][0].take();
        assert!((0.7..1.3).contains(&batch["level"].as_f64().unwrap()), "{batch}");
        let [own, of_dtype] =
            ["logprobs", "logprobs_of_numerics"].map(|key| batch[key]["k3"].as_f64().unwrap());
        approx::assert_relative_eq!(own, of_dtype, max_relative = 0.05);
        check(&engine, blurred.iter().map(shape), "").expect(1);
    }
    let with = |logprobs: Value| json!({"prompt_token_ids": healthy[0].prompt, "tokens": healthy[0].tokens, "logprobs": logprobs});
    check(&engine, [with(json!(vec![-50; STEPS]))].into_iter(), "").expect(1);
    let uneven = check(&engine, [with(json!(healthy[0].logprobs[1..]))].into_iter(), "").expect(2);
    assert!(uneven.stdout.contains("more or fewer log-probabilities"));
}

#[test]
fn a_temperature_is_needed_only_where_the_log_probabilities_follow_it() {
    let engine = Engine::new();
    let run = |taken_at, damage, flags| {
        check(&engine, rollouts(&engine, taken_at, damage).iter().map(plain), flags)
    };
    for taken_at in [1.0, 0.7] {
        run(taken_at, |_| {}, "--forced --temperature 0.7").expect(0);
        run(taken_at, blur, "--forced --temperature 0.7").expect(1);
    }
    assert!(run(0.7, |_| {}, "").expect(2).stdout.contains("temperature of about 0.7"));
    run(1.0, |_| {}, "--temperature 0").expect(1);
}

#[test]
fn a_tensor_of_log_probabilities_is_judged_too() {
    let engine = Engine::new();
    for (damage, code) in [(blur as fn(&mut Step), 1), (|_| {}, 0)] {
        let all = rollouts(&engine, 1.0, damage);
        let bytes = |of: fn(&Rollout) -> Vec<u32>| {
            Vec::from_iter(all.iter().flat_map(of).flat_map(u32::to_le_bytes))
        };
        let (prompts, tokens) = (bytes(|it| it.prompt.clone()), bytes(|it| it.tokens.clone()));
        let logprobs = bytes(|it| it.logprobs.iter().map(|it| it.to_bits()).collect());
        let tensors = [
            ("input_ids", Dtype::I32, &prompts),
            ("tokens", Dtype::I32, &tokens),
            ("logprobs", Dtype::F32, &logprobs),
        ];
        let tensors = tensors.map(|(name, dtype, bytes)| {
            (name, TensorView::new(dtype, vec![ROWS, bytes.len() / 4 / ROWS], bytes).unwrap())
        });
        engine.bench.write("capture", safetensors::serialize(tensors, None).unwrap());
        engine.bench.run("check capture --model model --forced --search-budget 0").expect(code);
    }
}

#[test]
fn a_fault_below_the_limit_shows_in_the_direction_of_a_rows_errors() {
    let engine = Engine::new();
    let lines =
        Vec::from_iter((0..4).flat_map(|set| rollouts_from(&engine, 70 + set, 1.0, |_| {})));
    let path = engine.bench.path("model/config.json");
    let mut config: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let theta = config["rope_theta"].as_f64().unwrap();
    let mut fails_faintly = |factor: f64| {
        config["rope_theta"] = json!(theta * factor);
        engine.bench.write("model/config.json", config.to_string());
        let outcome = check(&engine, lines.iter().map(plain), "");
        outcome.code == 1 && outcome.json()["batches"][0]["level"].as_f64() < Some(1.3)
    };
    assert!(!fails_faintly(1.0));
    assert!([1.03, 1.05, 1.08, 1.12, 1.2, 1.3].into_iter().any(fails_faintly));
}
