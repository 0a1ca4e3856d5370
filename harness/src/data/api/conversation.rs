//! What a chat template is given.

use serde_json::{Map, Value, json};

use super::json::{self, items, under};

/// Fields of a request that servers hand to the template under their own names.
const VARIABLES: [&str; 4] =
    ["documents", "reasoning_effort", "add_generation_prompt", "continue_final_message"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conversation {
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    pub variables: Map<String, Value>,
}

impl Conversation {
    pub(super) fn of_request(messages: &[Value], request: &Value) -> Self {
        let extra = [request, &request["extra_body"]];
        let named = VARIABLES.map(|key| (key, json::first(extra.map(|it| &it[key]))));
        let keywords = json::first(extra.map(|it| &it["chat_template_kwargs"])).as_object();
        let keywords = keywords.into_iter().flatten().map(|(key, value)| (key.as_str(), value));
        let variables = named.into_iter().filter(|(_, value)| !value.is_null()).chain(keywords);
        Self {
            messages: messages.to_vec(),
            tools: items(&request["tools"]).to_vec(),
            variables: variables.map(|(key, value)| (key.to_owned(), value.clone())).collect(),
        }
    }

    /// The type of a message's part that is not text, if there is one.
    pub fn media(&self) -> Option<&str> {
        let parts = self.messages.iter().flat_map(|message| items(&message["content"]));
        let mut others = parts.filter(|part| !part["text"].is_string() && !part.is_string());
        let attached = self.messages.iter().any(|message| !items(&message["images"]).is_empty());
        others
            .next()
            .map(|part| part["type"].as_str().unwrap_or("image"))
            .or(attached.then_some("images"))
    }

    /// The last message, if it is an assistant's reply for the model to continue.
    pub fn begun(&self) -> Option<&str> {
        self.messages.last().filter(|last| last["role"] == "assistant")?["content"].as_str()
    }

    /// Every server gives such a conversation to the template as it is.
    pub fn is_plain(&self) -> bool {
        self.tools.is_empty() && self.readings() == [self.clone()]
    }

    /// Its last message from the user, which any template has a place for.
    pub fn last_question(&self) -> Self {
        let last = self.messages.iter().rfind(|message| message["role"] == "user");
        Self { messages: Vec::from_iter(last.cloned()), ..Self::default() }
    }

    /// The variants of the conversation that healthy servers pass to the template, the usual one
    /// first.
    pub fn readings(&self) -> Vec<Self> {
        let mut readings = Vec::new();
        for separator in [Some("\n"), Some(""), None] {
            for is_strict in [None, Some(false)] {
                let messages = self.messages.iter().map(|it| message(it, separator)).collect();
                let tools = self.tools.iter().map(|it| tool(it, is_strict)).collect();
                let reading = Self { messages, tools, variables: self.variables.clone() };
                readings.extend((!readings.contains(&reading)).then_some(reading));
            }
        }
        // llama.cpp continues a final assistant message without being asked to.
        let mut continued = readings[0].clone();
        if self.begun().is_some() {
            continued.variables.insert("continue_final_message".into(), true.into());
            readings.push(continued);
        }
        readings
    }
}

/// With its parts joined by `separator`, and the arguments of its calls parsed.
fn message(given: &Value, separator: Option<&str>) -> Value {
    let mut message = given.clone();
    let Some(fields) = message.as_object_mut() else { return message };
    let parts = items(&given["content"]).iter();
    let parts = Vec::from_iter(parts.filter_map(|part| part["text"].as_str().or(part.as_str())));
    if let Some(separator) = separator.filter(|_| !given["content"].is_string()) {
        fields.insert("content".into(), parts.join(separator).into());
    }
    fields.retain(|key, value| key == "content" || !value.is_null());
    let calls = fields.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
    for arguments in calls.filter_map(|call| call.pointer_mut("/function/arguments")) {
        if let Some(parsed) = arguments.as_str().and_then(json::body) {
            *arguments = parsed;
        }
    }
    message
}

/// Servers write a tool out again with its fields in this order, and SGLang adds `strict`.
fn tool(given: &Value, is_strict: Option<bool>) -> Value {
    if !given["function"].is_object() {
        return given.clone();
    }
    let strict = is_strict.map(|default| given["function"]["strict"].as_bool().unwrap_or(default));
    let order = match strict {
        Some(_) => ["description", "name", "parameters"],
        None => ["name", "description", "parameters"],
    };
    let fields = order.map(|key| (key.to_owned(), under(&given["function"], &[key]).clone()));
    let mut function = Map::from_iter(fields.into_iter().filter(|(_, value)| !value.is_null()));
    function.extend(strict.map(|strict| ("strict".to_owned(), strict.into())));
    json!({"type": "function", "function": function})
}
