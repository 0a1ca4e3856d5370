//! One line of saved API traffic, in any of its shapes, as a request and an OpenAI completion.

use serde_json::{Map, Value, json};

pub struct Exchange<'a> {
    /// Token ids, a text, or chat messages.
    pub prompt: Option<&'a Value>,
    /// Where the sampling settings are, if it has any.
    pub settings: &'a Value,
    pub completion: Option<Value>,
}

fn first<'a>(candidates: impl IntoIterator<Item = &'a Value>) -> Option<&'a Value> {
    candidates.into_iter().find(|value| !value.is_null())
}

/// The outermost of these wrappers that is there, and so on inwards.
fn unwrapped<'a>(line: &'a Value, wrappers: &[&str]) -> &'a Value {
    let mut inner =
        wrappers.iter().map(|key| &line[key]).map(|it| if it.is_array() { &it[0] } else { it });
    inner.find(|it| it.is_object()).map_or(line, |inner| unwrapped(inner, wrappers))
}

pub fn exchange(line: &Value) -> Exchange<'_> {
    let request = unwrapped(line, &["request", "body"]);
    let reply = unwrapped(line, &["response", "reply", "body"]);
    let prompt = first([
        &reply["prompt_token_ids"],
        &reply["choices"][0]["prompt_token_ids"],
        &line["prompt_token_ids"],
        &request["prompt"],
        &request["messages"],
        &request["inputs"],
        &line["prompt"],
    ]);
    let settings = first([&request["parameters"], &request["sampling_params"]]).unwrap_or(request);
    Exchange { prompt, settings, completion: completion(reply) }
}

fn completion(reply: &Value) -> Option<Value> {
    if let Some(choice) = reply["choices"][0].as_object() {
        let mut choice = Value::Object(choice.clone());
        choice["text"] = first([&choice["text"], &choice["message"]["content"]])?.clone();
        return Some(json!({"choices": [choice], "usage": reply["usage"]}));
    }
    if reply["content"].is_string() {
        return Some(reply.clone());
    }
    // vLLM's offline interface and TGI keep the details one level down.
    let details = first([&reply["outputs"][0], &reply["details"]]).unwrap_or(reply);
    let texts = ["generated_text", "text", "completion", "output", "response"];
    let text = [details, reply]
        .into_iter()
        .flat_map(|it| texts.map(|key| &it[key]))
        .find(|it| it.is_string());
    let tokens = first([&details["token_ids"], &details["tokens"]]).and_then(Value::as_array);
    text.or(tokens.and_then(|tokens| tokens.first()))?;
    let step = |(index, token): (usize, &Value)| {
        let rivals = first([&details["top_tokens"][index], &details["logprobs"][index]]);
        let top: Vec<Value> = match rivals {
            Some(Value::Array(entries)) => entries.clone(),
            Some(Value::Object(by_id)) => listed(by_id),
            _ => Vec::new(),
        };
        let id = if token.is_object() { &token["id"] } else { token };
        json!({"id": id, "token": token.as_str(), "logprob": token["logprob"], "top_logprobs": top})
    };
    let steps: Vec<Value> = tokens.into_iter().flatten().enumerate().map(step).collect();
    let stopped =
        ["stop", "eos_token", "stop_sequence"].iter().any(|it| details["finish_reason"] == *it);
    let choice = json!({
        "text": text.unwrap_or(&json!("")),
        "logprobs": {"content": steps},
        "finish_reason": stopped.then_some("stop"),
    });
    Some(json!({"choices": [choice]}))
}

/// vLLM maps each id to its log-probability, or to an object that holds it.
fn listed(by_id: &Map<String, Value>) -> Vec<Value> {
    let entry = |(id, value): (&String, &Value)| {
        let logprob = if value.is_object() { &value["logprob"] } else { value };
        json!({"id": id.parse::<u32>().ok(), "token": id, "logprob": logprob})
    };
    by_id.iter().map(entry).collect()
}
