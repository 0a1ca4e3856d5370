//! Forced captures, and saved API replies.

use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::bench::Bench;

type Top = [(usize, f32)];

const VOCABULARY: usize = 512;
const PROMPT: [usize; 4] = [70, 300, 41, 9];

/// The reference's logits after each of `ids`, from the end of the prompt on.
fn logits(bench: &Bench, ids: &[usize]) -> Vec<Vec<f32>> {
    bench.write("prompts.json", json!([ids]).to_string());
    bench.run("logits --model model --prompts prompts.json --out logits.safetensors").expect(0);
    let bytes = std::fs::read(bench.path("logits.safetensors")).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let (_, tensor) = file.iter().find(|(name, _)| name.contains("logits")).unwrap();
    let values: Vec<f32> =
        tensor.data().as_chunks().0.iter().map(|b| f32::from_le_bytes(*b)).collect();
    values.chunks(VOCABULARY).skip(PROMPT.len() - 1).map(<[f32]>::to_vec).collect()
}

/// The best five ids of each greedy step, with their logits.
fn greedy(bench: &Bench, steps: usize) -> Vec<Vec<(usize, f32)>> {
    let mut ids = PROMPT.to_vec();
    let step = |_| {
        let mut ranked: Vec<_> =
            logits(bench, &ids).pop().unwrap().into_iter().enumerate().collect();
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        ids.push(ranked[0].0);
        ranked[..5].to_vec()
    };
    (0..steps).map(step).collect()
}

#[test]
fn a_forced_capture_passes_only_as_forced() {
    let bench = Bench::new("llama");
    let fed: Vec<usize> = (100..112).collect();
    let values = logits(&bench, &[&PROMPT, &fed[..11]].concat()).concat();
    let integers =
        |ids: &[usize]| Vec::from_iter(ids.iter().flat_map(|&id| (id as i64).to_le_bytes()));
    let (prompt, tokens) = (integers(&PROMPT), integers(&fed));
    let values = Vec::from_iter(values.into_iter().flat_map(f32::to_le_bytes));
    let view =
        |dtype, shape: &[usize], bytes| TensorView::new(dtype, shape.to_vec(), bytes).unwrap();
    let tensors = [
        ("input_ids", view(safetensors::Dtype::I64, &[1, 4], &prompt)),
        ("tokens", view(safetensors::Dtype::I64, &[1, 12], &tokens)),
        ("logits", view(safetensors::Dtype::F32, &[1, 12, VOCABULARY], &values)),
    ];
    bench.write("capture", safetensors::serialize(tensors, None).unwrap());
    bench.run("check capture --model model").expect(1);
    bench.run("check capture --model model --forced --goldens g --history past").expect(0);
    assert!(bench.path("g/states").is_dir() && bench.path("past/series").is_dir());
}

#[test]
fn replies_of_each_shape_pass_and_wrong_logprobs_fail() {
    let bench = Bench::new("llama");
    let healthy = greedy(&bench, 12);
    let lines = |steps: &[Vec<(usize, f32)>]| {
        let each = |of: &dyn Fn(&Top) -> Value| Vec::from_iter(steps.iter().map(|top| of(top)));
        let named = |top: &Top| {
            Value::from_iter(top.iter().map(|(id, it)| (format!("token_id:{id}"), *it)))
        };
        let by_id = |top: &Top| {
            Value::from_iter(top.iter().map(|(id, it)| (id.to_string(), json!({"logprob": it}))))
        };
        let entry = |&(id, logprob): &(usize, f32)| json!({"id": id, "logprob": logprob});
        let logprobs = json!({"tokens": each(&|top| json!(format!("token_id:{}", top[0].0))), "top_logprobs": each(&named)});
        let details = json!({"tokens": each(&|top| entry(&top[0])), "top_tokens": each(&|top| top.iter().map(entry).collect())});
        let output = json!({"token_ids": each(&|top| json!(top[0].0)), "logprobs": each(&by_id)});
        [
            json!({"request": {"prompt": PROMPT, "temperature": 0}, "response": {"choices": [{"text": "", "logprobs": logprobs}]}}),
            json!({"prompt_token_ids": PROMPT, "outputs": [output]}),
            json!({"inputs": PROMPT, "response": [{"generated_text": "", "details": details}]}),
        ]
    };
    let mut wrong = healthy.clone();
    wrong.iter_mut().skip(4).for_each(|top| top[0].1 += 2.0);
    for (good, bad) in lines(&healthy).into_iter().zip(lines(&wrong)) {
        bench.write("replies.jsonl", format!("\u{feff}{good}\r\n\r\n{good}\r\n"));
        bench.run("check replies.jsonl --model model").expect(0);
        bench.write("replies.jsonl", format!("{good}\n{bad}\n"));
        let failed = bench.run("check replies.jsonl --model model --json").expect(1);
        assert_eq!(failed.flagged(["slot", "step"]), [[1, 4]].into());
    }
    for (line, code, said) in [
        (json!({"prompt": "the cat", "text": "zq xj kv wq zz qx jj vk"}), 1, "gives wrong tokens"),
        (json!({"text": "a"}), 2, "line 1: it has no prompt"),
        (json!({"prompt": "a", "busy": true}), 2, "neither tokens nor text"),
        (json!({"prompt": "a", "text": "b", "frequency_penalty": 1}), 4, "frequency_penalty"),
    ] {
        bench.write("replies.jsonl", line.to_string());
        let outcome = bench.run("check replies.jsonl --model model --json").expect(code);
        assert!(outcome.stdout.contains(said), "{}", outcome.stdout);
    }
}

#[test]
fn a_capture_with_an_image_or_other_input_is_refused() {
    let bench = Bench::new("llama");
    let integers =
        |ids: &[usize]| Vec::from_iter(ids.iter().flat_map(|&id| (id as i64).to_le_bytes()));
    let picks = Vec::from_iter(greedy(&bench, 8).iter().map(|top| top[0].0));
    let (prompt, tokens) = (integers(&PROMPT), integers(&picks));
    let media = "pixel_values pixel_values_videos image_grid_thw inputs.input_features input_values \
        inputs_embeds audios flattened_patches";
    let harmless = "mm_token_type_ids token_type_ids image_token_id seconds";
    for (names, code) in [(media, 2), (harmless, 0)] {
        for name in names.split(' ') {
            let tensors = [("input_ids", &prompt), ("tokens", &tokens), (name, &prompt)];
            let tensors = tensors.map(|(name, bytes)| {
                let shape = vec![1, bytes.len() / 8];
                (name, TensorView::new(safetensors::Dtype::I64, shape, bytes).unwrap())
            });
            bench.write("capture", safetensors::serialize(tensors, None).unwrap());
            let said = bench.run("check capture --model model").expect(code).stderr;
            assert_eq!(said.contains(&format!("not text (`{name}`)")), code == 2, "{said}");
        }
    }
    let config = bench.read("model/config.json").replacen('{', "{\"image_token_index\": 300,", 1);
    bench.write("model/config.json", config);
    assert!(bench.run("check capture --model model").expect(2).stderr.contains("id 300"));
}

#[test]
fn a_reply_of_absurd_length_is_refused() {
    let bench = Bench::new("llama");
    let counted = json!({"choices": [{"text": "b"}], "usage": {"completion_tokens": 4e12 as u64}});
    for (reply, said) in [
        (counted.to_string(), "4000000000000 tokens"),
        (format!("{{\"tokens\": [{}1]}}", "1,".repeat(10_000_000)), "past the limit"),
        (json!({"text": "a ".repeat(10_000_000)}).to_string(), "the model's context"),
    ] {
        bench.write("replies.jsonl", format!("{{\"prompt\": \"a\", \"response\": {reply}}}"));
        let stderr = bench.run("check replies.jsonl --model model").expect(2).stderr;
        assert!(stderr.contains(said), "{stderr}");
    }
}
