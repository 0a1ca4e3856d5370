//! Where each server and each trainer puts the parts of a reply.

use serde_json::Value;

use super::json::{count, first, ids, is_filled, items, under};
use super::reply::{Ending, Reply, Server};
use super::steps::{self, Name, Step};

/// An object that a server wrote has one of these.
pub const SERVER_KEYS: [&str; 7] =
    ["choices", "done", "token", "delta", "role", "meta_info", "stop"];
const TEXTS: [&str; 6] = ["text", "content", "generated_text", "completion", "output", "response"];
const IDS: [&str; 5] =
    ["token_ids", "response_token_ids", "output_ids", "completion_ids", "tokens"];

/// The completions in one reply, or the parts of them in one chunk. Empty for anything else.
pub fn pieces(json: &Value) -> Vec<Reply> {
    if let Some(rollout) = rollout(json) {
        return vec![rollout];
    }
    let piece = |(index, choice): (usize, &Value)| piece(json, choice, index);
    match under(json, &["choices", "outputs"]).as_array() {
        // A stream's last chunk holds only the counts.
        Some(choices) if choices.is_empty() => vec![Reply { is_streamed: true, ..envelope(json) }],
        Some(choices) => choices.iter().enumerate().filter_map(piece).collect(),
        None => piece((0, json)).into_iter().collect(),
    }
}

/// The fields that all of a reply's completions share.
fn envelope(json: &Value) -> Reply {
    let (meta, timings) = (&json["meta_info"], &json["timings"]);
    let (usage, native) = (first([&json["usage"], meta]), first([&json["__verbose"], json]));
    let timed = count(&timings["prompt_n"]).zip(count(&timings["cache_n"]));
    let made = [&usage["completion_tokens"], &timings["predicted_n"], &json["eval_count"]];
    let prompt_ids = ids(under(json, &["prompt_token_ids", "prompt_ids"]));
    Reply {
        id: first([&json["id"], &meta["id"]]).as_str().map(|id| id.chars().take(80).collect()),
        server: match json {
            _ if timings.is_object() || native["stop"].is_boolean() => Server::LlamaCpp,
            _ if json["done"].is_boolean() => Server::Ollama,
            _ if meta.is_object() => Server::Sglang,
            _ if !under(json, &["generated_text", "details"]).is_null() => Server::Tgi,
            _ if json["token"].is_object() => Server::Tgi,
            _ if json["outputs"].is_array() => Server::Vllm,
            _ if json["choices"].is_array() => Server::Unknown,
            _ => Server::None,
        },
        model: json["model"].as_str().map(str::to_owned),
        created: json["created"].as_i64(),
        settings: native["generation_settings"].clone(),
        count: count(first(made)),
        prompt_count: count(first([&usage["prompt_tokens"], &native["tokens_evaluated"]]))
            .or(timed.map(|(read, cached)| read.saturating_add(cached))),
        prompt_ids,
        prompt_text: json["prompt_text"].as_str().map(str::to_owned),
        ..Reply::default()
    }
}

/// `choice` is `json` itself where the server has no list of them.
fn piece(json: &Value, choice: &Value, index: usize) -> Option<Reply> {
    let mut reply = envelope(json);
    let (meta, native) = (&json["meta_info"], first([&json["__verbose"], json]));
    let message = first([&choice["message"], &choice["delta"], choice]);
    let (details, token) = (first([&choice["details"], choice]), &choice["token"]);
    let shown = if token["special"] == true { &Value::Null } else { &token["text"] };
    let text = match token.is_object() {
        true => text_of(shown),
        false => TEXTS.iter().find_map(|key| text_of(&message[key])).or_else(|| text_of(message)),
    };
    reply.steps = listed_steps(choice, details, meta);
    reply.ids = ids(first([under(details, &IDS), &native["tokens"]])).unwrap_or_default();
    let beside = items(under(details, &["logprobs", "token_logprobs"]));
    reply.is_uneven = beside.iter().any(Value::is_number) && beside.len() != reply.steps.len();
    reply.reasoning = text_of(under(message, &["reasoning_content", "reasoning", "thinking"]))
        .unwrap_or_default();
    reply.calls_tools =
        !items(&message["tool_calls"]).is_empty() || choice["finish_reason"] == "tool_calls";
    let has_message = ["message", "delta"].iter().any(|key| choice[key].is_object());
    if text.is_none() && reply.is_empty() && !has_message && details.get("finish_reason").is_none()
    {
        return None;
    }
    reply.text = text.unwrap_or_default();
    reply.choice = count(&choice["index"]).filter(|_| !token.is_object()).unwrap_or(index);
    reply.ending = ending(choice, details, native);
    reply.is_cumulative = meta.is_object();
    reply.is_streamed = choice["delta"].is_object()
        || choice["delta"].is_string()
        || token.is_object()
        || json["done"] == false
        || json["stop"] == false
        || reply.id.is_some() && first([meta, choice]).get("finish_reason") == Some(&Value::Null);
    reply.server = match choice {
        _ if choice.get("matched_stop").is_some() => Server::Sglang,
        _ if choice.get("stop_reason").is_some() && json["choices"].is_array() => Server::Vllm,
        _ if choice["logprobs"]["content"][0]["id"].is_number() => Server::LlamaCpp,
        _ => reply.server,
    };
    reply.prompt_ids = reply.prompt_ids.or_else(|| ids(&choice["prompt_token_ids"]));
    let prompt_logprobs = first([&choice["prompt_logprobs"], &json["prompt_logprobs"]]);
    reply.prompt_steps = match &meta["input_token_logprobs"] {
        Value::Null => {
            let unnamed = Value::from(vec![Value::Null; items(prompt_logprobs).len()]);
            steps::read(&unnamed, &Value::Null, prompt_logprobs)
        }
        listed => steps::read(listed, &Value::Null, &meta["input_top_logprobs"]),
    };
    Some(reply)
}

/// A text, or a list of parts of which some are text.
fn text_of(content: &Value) -> Option<String> {
    let parts = Vec::from_iter(items(content).iter().filter_map(|part| part["text"].as_str()));
    content.as_str().map(str::to_owned).or((!parts.is_empty()).then(|| parts.concat()))
}

fn listed_steps(choice: &Value, details: &Value, meta: &Value) -> Vec<Step> {
    let logprobs = under(details, &["logprobs", "token_logprobs"]);
    let entries = first([&logprobs["content"], &choice["completion_probabilities"]]);
    let rivals = under(details, &["top_tokens", "top_logprobs"]);
    let none = &Value::Null;
    match (logprobs, &choice["token"]) {
        _ if entries.is_array() => steps::read(entries, none, none),
        // OpenAI's older layout has a list for each field.
        (Value::Object(_), _) => {
            steps::read(&logprobs["tokens"], &logprobs["token_logprobs"], &logprobs["top_logprobs"])
        }
        _ if meta.is_object() => {
            steps::read(&meta["output_token_logprobs"], none, &meta["output_top_logprobs"])
        }
        (_, token @ Value::Object(_)) => {
            steps::read(&vec![token.clone()].into(), none, &vec![rivals.clone()].into())
        }
        _ if logprobs[0]["token"].is_string() => steps::read(logprobs, none, none),
        _ => steps::read_by_id(under(details, &IDS), logprobs, rivals),
    }
}

fn ending(choice: &Value, details: &Value, native: &Value) -> Ending {
    let stated = first([&details["finish_reason"], &choice["meta_info"]["finish_reason"]]);
    let matched = first([under(choice, &["stop_reason", "matched_stop"]), &stated["matched"]]);
    let reason = first([&native["stop_type"], &stated["type"], stated, &choice["done_reason"]]);
    match reason.as_str().unwrap_or_default() {
        "stop" if matched.is_string() => Ending::StopString,
        "word" | "stop_sequence" => Ending::StopString,
        "eos" | "eos_token" => Ending::EndOfText,
        _ if native["stopped_eos"] == true => Ending::EndOfText,
        "stop" | "tool_calls" | "function_call" => Ending::Stop,
        "length" | "limit" => Ending::Limit,
        _ if choice["done"] == true || choice["stop"] == true => Ending::Limit,
        _ => Ending::Unstated,
    }
}

/// A trainer saves a whole sequence, and a mask of the tokens that the engine picked. Its lists of
/// masks and logprobs cover the sequence (NeMo RL, prime-rl) or only its end (slime).
fn rollout(json: &Value) -> Option<Reply> {
    // NeMo RL writes each sample as a batch of one.
    let column = |keys: &[&str]| {
        let list = under(json, keys);
        if list[0].is_array() { &list[0] } else { list }
    };
    let logprobs = column(&["generation_logprobs", "inference_logprobs", "rollout_log_probs"]);
    let (logprobs, sequence) = (logprobs.as_array()?, ids(column(&["token_ids", "tokens"]))?);
    let (mask, start) =
        (column(&["token_loss_mask", "loss_mask"]), sequence.len().checked_sub(logprobs.len())?);
    let is_picked = |at: &usize| {
        at.checked_sub(start).is_some_and(|at| mask[at].is_null() || is_filled(&mask[at]))
    };
    let mut picked = (0..sequence.len()).filter(is_picked);
    let Some(first) = picked.next() else { return Some(Reply::default()) };
    let step = |at: usize| Step {
        token: Some(Name::Id(sequence[at])),
        // prime-rl writes null for a number that is not finite.
        logprob: is_picked(&at)
            .then(|| super::json::number(&logprobs[at - start]).unwrap_or(f32::NAN)),
        top: Vec::new(),
    };
    let steps = Vec::from_iter((first..=picked.next_back().unwrap_or(first)).map(step));
    Some(Reply {
        has_given_tokens: steps.iter().any(|step| step.logprob.is_none()),
        steps,
        prompt_ids: Some(sequence[..first].to_vec()),
        ..Reply::default()
    })
}
