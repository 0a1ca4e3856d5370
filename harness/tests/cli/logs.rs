//! Logs of API traffic, as gateways write them.

use serde_json::{Value, json};

use crate::bench::Outcome;
use crate::served::{Engine, Step, ids};

const STEPS: usize = 12;
const ASKED: &str = "<|im_start|>user\nWhere is\nthe road?<|im_end|>\n<|im_start|>assistant\n";

fn check(engine: &Engine, lines: &[impl ToString], flags: &str) -> Outcome {
    engine.bench.write("log", Vec::from_iter(lines.iter().map(ToString::to_string)).join("\n"));
    engine.bench.run(&format!("check log --model model --search-budget 0 --json {flags}"))
}

fn gaps(outcome: &Outcome) -> String {
    outcome.json()["not_checked"].to_string()
}

fn request(settings: Value) -> Value {
    let mut request = json!({"messages": [{"role": "user", "content": "Where is\nthe road?"}]});
    request.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    request
}

/// A chat completion, with the field by which `server` is known.
fn reply(
    engine: &Engine,
    steps: &[Step],
    server: &str,
    rivals: Option<usize>,
    temperature: f32,
) -> Value {
    let entries =
        rivals.map(|rivals| Value::from_iter(steps.iter().map(|it| it.entry(rivals, temperature))));
    let mut reply = json!({
        "id": "chatcmpl-1",
        "choices": [{"message": {"role": "assistant", "content": engine.decode(&ids(steps))},
            "logprobs": {"content": entries}, "finish_reason": "length"}],
        "usage": {"prompt_tokens": engine.encode(ASKED).len(), "completion_tokens": steps.len()},
    });
    match server {
        "llama.cpp" => reply["timings"] = json!({}),
        "vllm" => reply["choices"][0]["stop_reason"] = Value::Null,
        _ => reply["choices"][0]["matched_stop"] = Value::Null,
    }
    reply
}

fn chunks(engine: &Engine, steps: &[Step]) -> Vec<Value> {
    let text =
        |count: usize| engine.decode(&ids(&steps[..count])).trim_end_matches('\u{fffd}').to_owned();
    let chunk = |(at, step): (usize, &Step)| {
        json!({"id": "chatcmpl-2", "choices": [{"delta": {"content": text(at + 1)[text(at).len()..]},
            "token_ids": [step.id], "logprobs": {"content": [step.entry(5, 1.0)]}, "finish_reason": null}]})
    };
    steps.iter().enumerate().map(chunk).collect()
}

fn blurred(steps: &[Step]) -> Vec<Step> {
    let mut steps = steps.to_vec();
    for step in &mut steps {
        let id = step.id as usize;
        step.logits.iter_mut().enumerate().for_each(|(at, it)| *it += (at as f32).sin());
        step.logits[id] += 2.0;
    }
    steps
}

#[test]
fn a_reply_is_judged_however_the_gateway_kept_it() {
    let engine = Engine::new();
    let healthy = engine.answer(&engine.encode(ASKED), STEPS, 0);
    let logs = |steps: &[Step]| {
        let (asked, whole) =
            (request(json!({"temperature": 0})), reply(&engine, steps, "vllm", Some(5), 1.0));
        let chunks = chunks(&engine, steps);
        let events = String::from_iter(chunks.iter().map(|chunk| format!("data: {chunk}\n\n")));
        let parts = ["Where is", "the road?"].map(|text| json!({"type": "text", "text": text}));
        let in_parts = json!({"messages": [{"role": "user", "content": parts}], "temperature": 0});
        let by_line =
            chunks.iter().map(|chunk| json!({"request_id": 7, "chunk": chunk}).to_string());
        [
            json!({"request": in_parts, "response": whole}).to_string(),
            json!({"request": asked.to_string(), "response": whole.to_string()}).to_string(),
            serde_json::to_string_pretty(&json!([{"request": asked, "response": whole}])).unwrap(),
            format!(
                "12:00:01 INFO {}",
                json!({"request": {"body": asked}, "response": {"status_code": 200, "body": whole}})
            ),
            json!({"request": asked, "chunks": chunks}).to_string(),
            json!({"request": asked, "response": events[..events.len() - 9]}).to_string(),
            format!("{asked}\n{events}data: [DONE]\n"),
            format!(
                "{}\n{}",
                json!({"request_id": 7, "request": asked}),
                Vec::from_iter(by_line).join("\n")
            ),
        ]
    };
    for (good, bad) in logs(&healthy).into_iter().zip(logs(&blurred(&healthy))) {
        let batch = &check(&engine, &[&good], "").expect(0).json()["batches"][0];
        assert!(
            batch["batch"] == 1 && batch["steps"].as_u64() >= Some(healthy.len() as u64 - 1),
            "{good}"
        );
        check(&engine, &[bad], "").expect(1);
    }
}

#[test]
fn lines_that_cannot_be_judged_are_counted_and_spoil_no_other() {
    let engine = Engine::new();
    let steps = engine.answer(&engine.encode(ASKED), STEPS, 0);
    let line = |id: &str, asked: Value, steps: &[Step]| {
        json!({"request_id": id, "request": request(asked), "response": reply(&engine, steps, "vllm", Some(5), 1.0)}).to_string()
    };
    let good = line("good", json!({"temperature": 0}), &steps);
    let said = |content: Value| json!({"messages": [{"role": "user", "content": content}]});
    let odd = [
        (good[90..].to_owned(), "not JSON", 2),
        (
            json!({"request": request(json!({})), "response": {"error": "busy"}}).to_string(),
            "an error",
            4,
        ),
        (
            line("seen", said(json!([{"type": "image_url", "image_url": {}}])), &steps),
            "(seen): it holds an image",
            2,
        ),
        (line("other", said(json!("Where?")), &steps), "(other): the server counted", 2),
    ];
    for (odd, reason, alone) in &odd {
        let outcome = check(&engine, &[odd, &good, &good], "").expect(0);
        assert!(
            gaps(&outcome).contains("1 request, at line 1") && gaps(&outcome).contains(reason),
            "{}",
            gaps(&outcome)
        );
        assert!(
            gaps(&check(&engine, &[odd, &good, odd], "").expect(4))
                .contains("2 requests, at line 1")
        );
        assert!(check(&engine, &[odd], "").expect(*alone).stdout.contains(reason));
    }
    let bad = line("req-9", json!({"temperature": 0}), &blurred(&steps));
    let report = check(&engine, &[&odd[0].0, "", &good, &bad], "").expect(1).json();
    assert_eq!(report["findings"][0]["rows"][0]["prompt"], "line 4 (req-9)");
}

#[test]
fn a_setting_that_is_not_modelled_never_blames_the_server() {
    let engine = Engine::new();
    let overruled = engine.answer(&engine.encode(ASKED), STEPS, 200);
    let line = |settings: &Value, steps: &[Step], server, rivals| {
        [
            json!({"request": request(settings.clone()), "response": reply(&engine, steps, server, rivals, 1.0)}),
        ]
    };
    check(
        &engine,
        &line(&json!({"temperature": 0, "presence_penalty": 0}), &overruled, "vllm", Some(5)),
        "",
    )
    .expect(1);
    // For each setting, the servers whose logprobs come before it.
    for (settings, spared) in [
        (json!({}), "llama.cpp vllm sglang"),
        (json!({"temperature": 0, "frequency_penalty": 1}), "llama.cpp vllm"),
        (json!({"temperature": 0, "logit_bias": {"5": 9}}), "llama.cpp vllm"),
        (json!({"temperature": 0, "response_format": {"type": "json_object"}}), "llama.cpp"),
    ] {
        for server in ["llama.cpp", "vllm", "sglang"] {
            let code = |steps: &[Step], rivals| {
                check(&engine, &line(&settings, steps, server, rivals), "").code
            };
            let codes = [
                code(&overruled, Some(5)),
                code(&blurred(&overruled), Some(5)),
                code(&overruled, None),
            ];
            assert_eq!(
                codes,
                if spared.contains(server) { [0, 1, 4] } else { [4; 3] },
                "{server} {settings}"
            );
        }
    }
    check(&engine, &line(&json!({}), &overruled, "vllm", Some(5)), "--temperature 0").expect(1);
}

#[test]
fn a_filter_excuses_picks_that_are_too_tame_but_not_too_wild() {
    let engine = Engine::new();
    let code = |settings: Value, rank, server| {
        let steps = engine.answer(&engine.encode(ASKED), 3 * STEPS, rank);
        check(&engine, &[json!({"request": request(settings), "response": reply(&engine, &steps, server, Some(0), 1.0)})], "").code
    };
    assert_eq!(code(json!({"temperature": 1.5}), 0, "vllm"), 1);
    assert_eq!(code(json!({"temperature": 1.5, "min_p": 0.9}), 0, "vllm"), 0);
    assert_eq!(code(json!({"temperature": 1.5}), 0, "llama.cpp"), 0);
    assert_eq!(code(json!({"temperature": 0.5, "min_p": 0.1}), 300, "llama.cpp"), 1);
}

#[test]
fn logprobs_are_judged_before_or_after_the_temperature() {
    let engine = Engine::new();
    let steps = engine.answer(&engine.encode(ASKED), STEPS, 0);
    let log = |settings: Value, steps: &[Step], taken_at| {
        [
            json!({"request": request(settings), "response": reply(&engine, steps, "sglang", Some(5), taken_at)}),
        ]
    };
    for taken_at in [1.0, 0.6] {
        let stated = || json!({"temperature": 0.6, "min_p": 0.1});
        let report = check(&engine, &log(stated(), &steps, taken_at), "").expect(0).json();
        assert!(report["batches"][0]["level"].as_f64() > Some(0.5));
        check(&engine, &log(stated(), &blurred(&steps), taken_at), "").expect(1);
    }
    let unstated = check(&engine, &log(json!({}), &steps, 0.6), "").expect(2);
    assert!(unstated.stdout.contains("temperature of about 0.6"), "{}", unstated.stdout);
}

#[test]
fn the_template_is_given_tools_their_results_and_keywords() {
    let engine = Engine::new();
    let template = "{{ tools | tojson }}{{ mood }}{% for m in messages %}{{ m.content }}\
        {% for call in m.tool_calls %}{{ call.function.arguments.city }}{% endfor %}{% endfor %}";
    engine.bench.write("model/chat_template.jinja", template);
    let prompt =
        engine.encode(r#"[{"type": "function", "function": {"name": "sky"}}]calmRain?OsloYes"#);
    let steps = engine.answer(&prompt, STEPS, 0);
    let call = json!({"function": {"name": "sky", "arguments": "{\"city\": \"Oslo\"}"}});
    let asked = json!({
        "messages": [{"role": "user", "content": "Rain?"}, {"role": "assistant", "content": null, "tool_calls": [call]},
            {"role": "tool", "content": "Yes"}],
        "tools": [{"function": {"name": "sky"}, "type": "function"}],
        "chat_template_kwargs": {"mood": "calm"},
        "temperature": 0,
    });
    let mut answered = reply(&engine, &steps, "vllm", Some(5), 1.0);
    answered["usage"]["prompt_tokens"] = prompt.len().into();
    check(&engine, &[json!({"request": asked, "response": answered})], "").expect(0);
}

#[test]
fn a_text_is_held_to_its_ids_and_a_reply_to_its_stops() {
    let engine = Engine::new();
    let prompt = engine.encode(ASKED);
    let tokens = ids(&engine.generate(&prompt, STEPS, 0));
    let text = engine.decode(&tokens);
    let cause = |asked: Value, text: &str| {
        let choice =
            json!({"message": {"content": text}, "token_ids": tokens, "finish_reason": "length"});
        let mut asked = request(asked);
        asked["temperature"] = 0.into();
        let outcome =
            check(&engine, &[json!({"request": asked, "response": {"choices": [choice]}})], "");
        assert_eq!(outcome.code == 1, outcome.json()["findings"] != json!([]));
        outcome.json()["findings"][0]["cause"].clone()
    };
    assert_eq!(cause(json!({}), text.trim_start()), Value::Null);
    assert_eq!(cause(json!({}), &text.replace(' ', "")), "detokenize");
    assert_eq!(cause(json!({}), "hello"), "detokenize");
    assert_eq!(cause(json!({"stop": engine.decode(&tokens[1..3])}), &text), "stop-ignored");
    assert_eq!(cause(json!({"stop_token_ids": [tokens[4]]}), &text), "stop-ignored");
}

#[test]
fn sglangs_ids_are_read_and_reasoning_without_ids_is_not_judged() {
    let engine = Engine::new();
    let (prompt, asked) = (engine.encode(ASKED), request(json!({"temperature": 0})));
    for (rank, code) in [(0, 0), (200, 1)] {
        let tokens = ids(&engine.answer(&prompt, STEPS, rank));
        let native = json!({
            "request": {"input_ids": prompt, "sampling_params": {"temperature": 0}},
            "response": {"output_ids": tokens, "meta_info": {"finish_reason": {"type": "length"}}},
        });
        let message = json!({"content": "North.", "reasoning_content": "It is asked where."});
        let mut choice = json!({"message": message, "finish_reason": "length"});
        let chat = |choice: &Value| json!({"request": asked, "response": {"choices": [choice]}});
        assert!(check(&engine, &[chat(&choice)], "").stdout.contains("reasoning"));
        choice["response_token_ids"] = json!(tokens);
        for line in [native, chat(&choice)] {
            let report = check(&engine, &[line], "").expect(code).json();
            assert_eq!(report["batches"][0]["steps"], tokens.len());
        }
    }
}
