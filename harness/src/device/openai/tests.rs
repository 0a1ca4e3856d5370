//! The backend against mocks shaped like each server's replies.

use std::sync::Barrier;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::json;

use super::client::ATTEMPTS;
use super::dialect::{Api, Dialect};
use super::mock::*;
use super::*;
use crate::data::{Options, Sampling, Scores, Stage, api};
use crate::support::Silent;

const KEY: &str = "sk-hunter2";
const SHAPE: Shape = Shape {
    batch: 4,
    longest_prompt: 1,
    longest_row: 9,
    hidden_states: false,
    forced: false,
    serving: crate::data::Serving::PLAIN,
};

fn connect_to(mock: &Mock, options: Options) -> Result<OpenAi<'static>> {
    let options = Options::of(json!({"url": mock.url})).or(options);
    OpenAi::connect(&Setup::for_tests("".as_ref(), 12, options), Some(KEY), spelling())
}

fn serve(complete: impl Fn(&Request) -> (u16, Value) + Send + Sync + 'static) -> Mock {
    Mock::serve(move |request| match &*request.path {
        "/v1/models" => {
            (200, json!({"data": [{"id": "served", "owned_by": "vllm", "max_model_len": 64}]}))
        }
        "/version" => (200, json!({"version": "0.11.0"})),
        _ => complete(request),
    })
}

fn completion(choice: Value) -> (u16, Value) {
    (200, json!({ "choices": [choice] }))
}

fn always(choice: Value) -> Mock {
    serve(move |_| completion(choice.clone()))
}

fn admission(slot: usize, steps: usize, sampling: Sampling) -> Admission {
    Admission {
        slot,
        prompt: vec![C],
        steps,
        sampling,
        forced: false,
        forced_tokens: Vec::new(),
        serving: SHAPE.serving,
        tensor_steps: 0,
    }
}

fn sampled_row(mock: &Mock, steps: usize, sampling: Sampling) -> (Vec<Output>, Option<String>) {
    let mut backend = connect_to(mock, Options::default()).unwrap();
    let mut session = backend.open(&SHAPE, &Silent).unwrap();
    let mut outputs = session.admit(&[admission(0, steps, sampling)]).unwrap();
    for _ in 1..steps {
        outputs.extend(session.step(&[Feed { slot: 0, token: 0 }]).unwrap());
    }
    (outputs, session.release(&[0]).unwrap().remove(0))
}

fn row(mock: &Mock, steps: usize) -> Vec<Output> {
    sampled_row(mock, steps, Sampling::GREEDY).0
}

fn tokens(outputs: &[Output]) -> Vec<u32> {
    outputs.iter().filter(|output| !output.text_only).filter_map(|output| output.token).collect()
}

fn scored(outputs: &[Output]) -> Vec<bool> {
    outputs.iter().map(|output| output.scores != Scores::Absent).collect()
}

fn vllm_choice() -> Value {
    json!({"text": "ab", "token_ids": [A, B], "finish_reason": "length", "logprobs": {
        "tokens": ["token_id:1", "token_id:2"],
        "token_logprobs": [-0.5, -0.25],
        "top_logprobs": [
            {"token_id:1": -0.5, "token_id:3": -1.5, "token_id:4": -9999.0},
            {"token_id:2": -0.25, "token_id:3": -2.0}]}})
}

#[test]
fn vllm_gives_ids_and_logprobs() {
    let mock = always(vllm_choice());
    let (outputs, text) = sampled_row(&mock, 2, Sampling::GREEDY);
    assert_eq!((tokens(&outputs), text.as_deref()), (vec![A, B], Some("ab")));
    assert_eq!(outputs[0].scores, Scores::Top(vec![(A, -0.5), (C, -1.5)]));
    let Request { body, authorization, .. } = mock.requests().pop().unwrap();
    assert_eq!(authorization, format!("Bearer {KEY}"));
    let expected = json!({"model": "served", "prompt": [C], "max_tokens": 2, "temperature": 0.0,
        "top_k": -1, "top_p": 1.0, "repetition_penalty": 1, "ignore_eos": true, "logprobs": 20});
    expected.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(&body[key], value));
    assert_eq!(
        connect_to(&mock, Options::default()).unwrap().describe().versions["vllm"],
        "0.11.0"
    );
}

#[test]
fn a_prompt_is_scored_only_by_a_vllm_that_survives_it() {
    for (version, is_asked) in [("0.11.0", true), ("0.10.2", false), ("0.1.dev28+neuron216", false)]
    {
        let mock = Mock::serve(move |request| match &*request.path {
            "/v1/models" => (200, json!({"data": [{"id": "served", "owned_by": "vllm"}]})),
            "/version" => (200, json!({ "version": version })),
            _ => {
                let scored = json!([null, {"41": {"logprob": -1}}, {"42": {"logprob": -2}}, {"43": {"logprob": -3}}]);
                let mut choice = vllm_choice();
                choice["prompt_logprobs"] = scored;
                completion(choice)
            }
        });
        let server = connect_to(&mock, Options::default()).unwrap().server;
        assert_eq!(server.endpoints.scores_prompts, is_asked);
        assert_eq!(mock.requests().iter().any(|it| it.body["echo"] == true), is_asked);
    }
}

/// It gives `A` three times the chance of `C`, and takes its logprobs at `stage`.
fn two_token_choice(body: &Value, stage: Stage) -> Value {
    let number = |key: &str| body[key].as_f64().unwrap() as f32;
    let asked =
        Sampling { temperature: number("temperature"), top_p: number("top_p"), ..Sampling::GREEDY };
    let under = stage.of(asked);
    let gap = if under.top_p < 0.5 { 1e4 } else { 3f32.ln() / under.temperature };
    let best = -(-gap).exp().ln_1p();
    let rivals =
        (body["logprobs"] != 0).then(|| json!([{"token_id:1": best, "token_id:3": best - gap}]));
    json!({"text": "a", "finish_reason": "length", "logprobs":
        {"tokens": ["token_id:1"], "token_logprobs": [best], "top_logprobs": rivals}})
}

#[test]
fn the_server_shows_where_it_takes_logprobs_and_a_temperature_is_undone() {
    for stage in Stage::ALL {
        let mock = serve(move |request| completion(two_token_choice(&request.body, stage)));
        let sampling = Sampling { temperature: 0.5, top_p: 0.9, ..Sampling::GREEDY };
        let server = connect_to(&mock, Options::default()).unwrap().server;
        assert_eq!(server.logprobs_under(sampling), Some(stage.of(sampling)));
        let Scores::Top(top) = &sampled_row(&mock, 1, sampling).0[0].scores else { panic!() };
        approx::assert_relative_eq!(top[0].1 - top[1].1, 3f32.ln(), max_relative = 1e-4);
    }
}

#[test]
fn sglang_neuron_is_asked_only_for_what_its_sampler_does() {
    let sampling = Sampling { temperature: 0.5, ..Sampling::GREEDY };
    type Refuses = fn(&Value) -> bool;
    let greedy: Refuses = |body| body["logprobs"].as_u64() > Some(0) || body["temperature"] != 0.0;
    let host: Refuses = |body| !body["seed"].is_null();
    for (refuses, logprobs, samples) in
        [(greedy, "the chosen token's alone", false), (host, "top 20", true)]
    {
        let mock = serve(move |request| match refuses(&request.body) {
            true => (400, json!({"object": "error", "message": "not applied by this sampler"})),
            false => completion(two_token_choice(&request.body, Stage::Tempered)),
        });
        let mut backend = connect_to(&mock, Options::default()).unwrap();
        let outputs = backend.open(&SHAPE, &Silent).unwrap().admit(&[admission(0, 1, sampling)]);
        assert_eq!(outputs.unwrap()[0].sampling, (!samples).then_some(Sampling::GREEDY));
        let Description { facts, not_checked, .. } = backend.describe();
        assert_eq!(facts["logprobs"], logprobs);
        assert_eq!(not_checked.iter().any(|gap| gap.starts_with("Sampling")), !samples);
    }
}

#[test]
fn the_neuron_fork_reports_ids_in_place_of_logprobs() {
    let mock = always(json!({"text": "aé", "logprobs": {
        "tokens": ["a", "", "é"],
        "token_logprobs": [1.0, 8.0, 9.0],
        "top_logprobs": [{"a": 1.0}, {"": 8.0}, {"é": 9.0}]}}));
    let outputs = row(&mock, 3);
    assert_eq!((tokens(&outputs), scored(&outputs)), (vec![A, 8, 9], vec![false; 3]));
    let facts = connect_to(&mock, Options::default()).unwrap().describe().facts;
    assert!(facts["logprobs"].starts_with("placeholders"));
}

#[test]
fn constant_logprobs_are_placeholders() {
    for top in [json!({" a": 0.0, " b": 0.0}), json!({" a": -0.1, " b": -2.0})] {
        let logprobs = json!({"tokens": [" a", " b"], "token_logprobs": [0.0, 0.0], "top_logprobs": [top, top]});
        let outputs = row(&always(json!({"text": " a b", "logprobs": logprobs})), 2);
        assert_eq!((tokens(&outputs), scored(&outputs)), (vec![SPACE_A, SPACE_B], vec![false; 2]));
    }
}

#[test]
fn sglang_names_tokens_by_text_that_may_have_lost_its_space() {
    let mock = always(json!({"text": " abé", "logprobs": {
        "tokens": ["a", "b", "\u{fffd}", "\u{fffd}"],
        "token_logprobs": [-0.5, -0.25, -1.0, -1.0],
        "top_logprobs": [{"a": -0.5, "b": -1.0, "c": -2.0}, {"b": -0.25, "ab": -3.0}, {}, {}]}}));
    let outputs = row(&mock, 4);
    assert_eq!(outputs[0].scores, Scores::Top(vec![(SPACE_A, -0.5), (C, -2.0)]));
    assert_eq!(outputs[1].scores, Scores::Top(vec![(B, -0.25), (AB, -3.0)]));
    assert!(outputs[2].text_only && outputs[3].text_only);
}

#[test]
fn sglang_names_part_of_a_character_as_if_it_were_latin_1() {
    let read = |text| {
        let top = json!({"ä": -0.5, "c": -2.0, "¸": -3.0});
        let reply = json!({"choices": [{"text": text, "logprobs": {
            "tokens": ["ä", "¸", "\u{ad}", "ä"],
            "token_logprobs": [-0.5, -0.1, -0.2, -0.5],
            "top_logprobs": [top, {"¸": -0.1, "ä": -4.0, "c": -5.0}, {}, top]}}]});
        byte_level_spelling().outputs(&api::replies(&reply)[0], Some(Sampling::PLAIN))
    };
    let outputs = read("中ä");
    assert_eq!(tokens(&outputs), [2, 3, 4, 5]);
    assert_eq!(outputs[0].scores, Scores::Top(vec![(2, -0.5), (6, -2.0), (3, -3.0)]));
    // Nothing says which "ä" was not picked.
    assert_eq!(outputs[1].scores, Scores::Top(vec![(3, -0.1), (6, -5.0)]));
    assert!(read("\u{fffd}").is_empty());
}

#[test]
fn a_chosen_byte_that_is_named_by_a_letter_is_no_rival_to_itself() {
    let reply = json!({"choices": [{"text": "\u{fffd}", "token_ids": [4], "logprobs": {
        "tokens": ["c"], "token_logprobs": [-0.5], "top_logprobs": [{"c": -0.5}]}}]});
    let outputs = byte_level_spelling().outputs(&api::replies(&reply)[0], Some(Sampling::PLAIN));
    assert_eq!(outputs[0].scores, Scores::Logprob { id: 4, value: -0.5, under: Sampling::PLAIN });
}

#[test]
fn a_refusal_to_send_nan_is_nan_at_the_first_step_that_is_refused() {
    let refusal = "Out of range float values are not JSON compliant: nan";
    for (status, healthy) in [(400, 2), (500, 2), (400, 0)] {
        let mock = serve(move |request| match request.body["max_tokens"].as_u64().unwrap() {
            steps if steps <= healthy => completion(vllm_choice()),
            _ => (status, json!({"error": {"message": refusal}})),
        });
        let (outputs, onset) = (row(&mock, 8), healthy as usize);
        assert_eq!(tokens(&outputs[..onset]), [A, B][..onset]);
        assert!(matches!(&outputs[onset].scores, Scores::Top(top) if top[0].1.is_nan()));
        assert!(outputs[onset + 1].ended);
    }
}

#[test]
fn a_refusal_to_send_invalid_text_keeps_the_steps_before_it() {
    let mock = serve(|request| match request.body["max_tokens"].as_u64().unwrap() {
        ..=4 => completion(vllm_choice()),
        _ => (500, json!({"error": {"message": "Failed to parse input at pos 2"}})),
    });
    assert_eq!(tokens(&row(&mock, 8)), [A, B]);
}

#[test]
fn bare_text_is_passed_on_whole_with_a_placeholder_for_each_step() {
    for (reason, placeholders) in [("length", 4), ("stop", 3)] {
        let mock = always(json!({"text": "c bab", "finish_reason": reason}));
        let (outputs, text) = sampled_row(&mock, 4, Sampling::GREEDY);
        assert_eq!(outputs.iter().take_while(|output| output.text_only).count(), placeholders);
        assert_eq!((outputs[3].ended, text.as_deref()), (reason == "stop", Some("c bab")));
    }
}

#[test]
fn nan_logprobs_reach_the_judge() {
    let body = r#"{"choices": [{"text": "NaN", "logprobs": {"tokens": ["token_id:1"],
        "token_logprobs": [NaN], "top_logprobs": [{"token_id:1": NaN, "token_id:2": NaN}]}}]}"#;
    let (outputs, text) = sampled_row(&serve(|_| (200, body.into())), 1, Sampling::GREEDY);
    assert!(matches!(&outputs[0].scores, Scores::Top(top) if top[0].1.is_nan()));
    assert_eq!(text.as_deref(), Some("NaN"));
}

#[test]
fn a_server_that_stops_short_has_ended_the_row() {
    let outputs = row(&always(json!({"text": "a", "token_ids": [A], "finish_reason": "stop"})), 2);
    assert!(outputs[1].ended);
}

/// Makes "aé", stops at end-of-text, and makes "b" when asked to go on.
fn llama_server(native: bool) -> Mock {
    serve(move |request| {
        let entry = |id: u32, token: &str| {
            let logprob = -(id as f32) / 16.0;
            json!({"id": id, "token": token, "logprob": logprob, "top_logprobs": [
                {"id": id, "logprob": logprob}, {"id": C, "logprob": -4.0}]})
        };
        let (ids, entries, stop) = match request.body["prompt"].as_array().unwrap().last() {
            Some(last) if last == END => (json!([B]), json!([entry(B, "b")]), "limit"),
            _ => {
                let entries = json!([entry(A, "a"), entry(ACUTE[1], "é"), entry(END, "")]);
                (json!([A, ACUTE[0], ACUTE[1], END]), entries, "eos")
            }
        };
        match &*request.path {
            "/completion" if native => (
                200,
                json!({"content": "aé", "tokens": ids, "completion_probabilities": entries,
                    "stop_type": stop}),
            ),
            "/v1/completions" => (
                200,
                json!({"choices": [{"text": "aé", "logprobs": {"content": entries},
                    "finish_reason": "stop"}], "usage": {"completion_tokens": 4}}),
            ),
            _ => (404, Value::Null),
        }
    })
}

#[test]
fn llama_server_hides_partial_characters_and_stops_at_end_of_text() {
    let mock = llama_server(true);
    let outputs = row(&mock, 5);
    assert_eq!(tokens(&outputs), [A, ACUTE[0], ACUTE[1], END, B]);
    assert_eq!(scored(&outputs)[..4], [true, false, true, true]);
    assert_eq!(mock.requests().pop().unwrap().body["ignore_eos"], false);
}

#[test]
fn llama_server_behind_a_proxy_is_read_as_text_from_a_merged_entry_on() {
    let outputs = row(&llama_server(false), 5);
    assert_eq!(tokens(&outputs), [A]);
    assert!(outputs[1].text_only);
}

#[test]
fn a_whole_batch_is_in_flight_at_once() {
    let everyone = Barrier::new(4);
    let mock = serve(move |request| {
        if request.body["prompt"] == json!([C]) {
            everyone.wait();
        }
        completion(json!({"text": "", "token_ids": [request.body["max_tokens"]]}))
    });
    let mut backend = connect_to(&mock, Options::default()).unwrap();
    let rows: Vec<_> = (0..4).map(|slot| admission(slot, slot + 1, Sampling::GREEDY)).collect();
    assert_eq!(tokens(&backend.open(&SHAPE, &Silent).unwrap().admit(&rows).unwrap()), [1, 2, 3, 4]);
}

#[test]
fn requests_shrink_to_what_the_server_accepts() {
    let settled = |refuses: fn(&Value) -> bool, status| {
        let mock = serve(move |request| match refuses(&request.body) {
            true => (status, Value::Null),
            false => completion(vllm_choice()),
        });
        let Dialect { api, logprobs } =
            connect_to(&mock, Options::default()).unwrap().server.dialect;
        (api, logprobs)
    };
    assert_eq!(settled(|body| body["logprobs"] == 20, 400), (Api::Extended, Some(5)));
    assert_eq!(settled(|body| !body["logprobs"].is_null(), 500), (Api::Extended, None));
    assert_eq!(settled(|body| !body["ignore_eos"].is_null(), 422), (Api::Strict, Some(20)));
}

#[test]
fn retries_are_bounded_and_errors_do_not_carry_the_key() {
    for (status, failures, succeeds) in [(429, 2, true), (503, ATTEMPTS, false), (401, 1, false)] {
        let seen = AtomicU32::new(0);
        let mock = serve(move |request| match seen.fetch_add(1, Ordering::Relaxed) < failures {
            true => (status, json!({ "error": request.authorization })),
            false => completion(vllm_choice()),
        });
        match connect_to(&mock, Options::default()) {
            Ok(_) => assert!(succeeds),
            Err(error) => assert!(!succeeds && error.to_string().contains("Bearer ***"), "{error}"),
        }
    }
}

#[test]
fn a_silent_server_is_asked_twice_and_then_has_hung() {
    let mock = serve(|request| {
        while request.body["prompt"] == json!([C]) {
            std::thread::park();
        }
        completion(vllm_choice())
    });
    let mut backend = connect_to(&mock, Options::default()).unwrap();
    backend.server.timeout = Some(1);
    let rows = [admission(0, 2, Sampling::GREEDY)];
    let failure = backend.open(&SHAPE, &Silent).unwrap().admit(&rows).unwrap_err();
    assert_eq!(failure.kind, FailureKind::Hang);
    assert!(failure.message.ends_with("(2 attempts)"));
}

#[test]
fn a_row_longer_than_the_servers_context_is_refused() {
    let mut backend = connect_to(&always(vllm_choice()), Options::default()).unwrap();
    assert!(backend.open(&Shape { longest_row: 64, ..SHAPE }, &Silent).is_ok());
    assert!(backend.open(&Shape { longest_row: 65, ..SHAPE }, &Silent).is_err());
}

#[test]
fn the_served_model_is_found_among_several() {
    let choose = |cards: Value, served_model: Option<&str>| {
        let options = Options::of(json!({"served_model": served_model}));
        let (setup, address) =
            (Setup::for_tests("".as_ref(), 1, options), Address::parse("h", None));
        choose_model(&json!({ "data": cards }), &setup, &address.unwrap()).ok().map(|(id, _)| id)
    };
    assert_eq!(choose(json!([{"id": "x"}, {"id": "y", "root": "/m/Model/"}]), None).unwrap(), "y");
    assert_eq!(choose(json!([{"id": "x"}, {"id": "y"}]), Some("x")).unwrap(), "x");
    assert_eq!(choose(json!([{"id": "x"}, {"id": "y"}]), None), None);
    assert_eq!(choose(json!([]), None).unwrap(), "org/model");
}

#[test]
fn stored_options_hold_no_credentials() {
    let options = Options::of(json!({"url": "http://me:pw@host/v1?k=v"}));
    assert_eq!(serde_json::to_value(options).unwrap()["url"], "http://host/v1");
}
