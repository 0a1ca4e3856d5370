//! How a request had its tokens picked, and so how much of its reply can be held against the model.

use serde_json::Value;

use crate::data::api::json::{self, is_filled};
use crate::data::api::{Input, Reply, Request, Server};
use crate::data::{Picks, Sampling, Stage};
use crate::support::Result;

/// Below this, rounding decides as many picks as the temperature does.
const COLDEST: f32 = 0.1;

/// What a setting that we do not model does to a pick.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Effect {
    /// It rules out some of the least likely tokens.
    Narrows,
    /// It changes the logits, as a penalty does.
    Alters,
    /// It is a grammar.
    Masks,
}

fn effect(key: &str, value: &Value) -> Option<Effect> {
    let is_not = |neutral: f64| value.as_f64().is_some_and(|number| number != neutral);
    let is_positive = value.as_f64().is_some_and(|number| number > 0.0);
    let (effect, is_set) = match key {
        "min_p" | "top_a" | "top_n_sigma" | "epsilon_cutoff" | "eta_cutoff" => {
            (Effect::Narrows, is_positive)
        }
        "repetition_penalty" | "repeat_penalty" | "typical_p" | "tfs_z" | "best_of"
        | "num_beams" => (Effect::Alters, is_not(1.0)),
        "frequency_penalty"
        | "presence_penalty"
        | "dry_multiplier"
        | "xtc_probability"
        | "mirostat"
        | "dynatemp_range"
        | "logit_bias"
        | "allowed_token_ids"
        | "bad_words"
        | "min_tokens"
        | "min_new_tokens"
        | "no_repeat_ngram_size"
        | "logits_processors"
        | "custom_logit_processor"
        | "use_beam_search"
        | "watermark"
        | "thinking_token_budget" => (Effect::Alters, is_filled(value)),
        "adaptive_target" => (Effect::Alters, is_positive),
        "response_format" => (Effect::Masks, is_filled(value) && value["type"] != "text"),
        "tool_choice" => (Effect::Masks, value != "auto" && value != "none"),
        "grammar" | "json_schema" | "structured_outputs" | "structural_tag" | "regex" | "ebnf"
        | "format" | "guided_json" | "guided_regex" | "guided_choice" | "guided_grammar"
        | "guided_decoding" => (Effect::Masks, is_filled(value)),
        _ => return None,
    };
    is_set.then_some(effect)
}

pub struct Sampler {
    /// As far as they are known. An unknown temperature is 1.
    pub settings: Sampling,
    pub knows_temperature: bool,
    /// The setting that we do not model and that does the most, if there is any.
    unmodelled: Option<(Effect, String)>,
    /// The same, of those that can reach the log-probabilities of a server other than llama.cpp.
    on_logits: Option<Effect>,
    server: Server,
}

impl Sampler {
    /// What a request does not set comes from `flags`, or else from the model's `defaults`.
    pub fn of(
        request: &Request,
        reply: &Reply,
        flags: Option<Sampling>,
        defaults: &Value,
    ) -> Result<Self> {
        let server = reply.server;
        let is_served = request.is_whole || server != Server::None;
        let stated = |key: &str| json::first([&reply.settings[key], request.get(key)]);
        let number = |key: &str| json::number(stated(key));
        let by_default = match stated("do_sample").as_bool() {
            Some(samples) => Some(f32::from(u8::from(samples))),
            // As in any capture.
            None if !is_served && reply.steps.iter().all(|step| step.logprob.is_none()) => {
                Some(0.0)
            }
            None => (server == Server::Tgi && number("top_k").or(number("top_p")).is_none())
                .then_some(0.0),
        };
        let temperature = number("temperature").or(flags.map(|it| it.temperature)).or(by_default);
        let flags = flags.unwrap_or_default();
        let settings = Sampling {
            temperature: temperature.unwrap_or(1.0).max(0.0),
            top_k: number("top_k").map_or(flags.top_k, |count| count as usize),
            top_p: number("top_p").unwrap_or(flags.top_p),
            seed: 0,
        };
        settings.validate()?;

        let defaults = defaults.as_object().into_iter().flatten();
        let defaults =
            Vec::from_iter(defaults.filter(|(key, _)| is_served && stated(key).is_null()));
        let given = reply.settings.as_object().into_iter().flatten().chain(&request.settings);
        let effects = given.chain(defaults.iter().copied());
        let mut effects =
            Vec::from_iter(effects.filter_map(|(key, it)| Some((effect(key, it)?, key.as_str()))));
        let has_filters = defaults.iter().any(|(key, _)| key.starts_with("top_"));
        effects.extend(has_filters.then_some((Effect::Narrows, "the model's default filters")));
        // Servers may hold a call of a tool to a grammar.
        effects.extend(reply.calls_tools.then_some((Effect::Masks, "tools")));
        let matters = |&effect: &Effect| effect != Effect::Narrows || !settings.is_greedy();
        let on_logits = effects.iter().map(|it| it.0).filter(matters).max();

        let may_be_llama_cpp =
            matches!(server, Server::Unknown | Server::LlamaCpp | Server::Ollama);
        let has_tools = request
            .inputs
            .iter()
            .any(|it| matches!(it, Input::Chat(chat) if !chat.tools.is_empty()));
        let omits_temperature = request
            .get("samplers")
            .as_array()
            .is_some_and(|it| !it.contains(&"temperature".into()));
        let implied = [
            // llama.cpp has filters on by default, and applies top-p before the temperature.
            (may_be_llama_cpp, Effect::Narrows, "the server's own filters"),
            (settings.temperature < COLDEST, Effect::Narrows, "a temperature near 0"),
            (
                server == Server::Ollama && stated("repeat_penalty").is_null(),
                Effect::Alters,
                "repeat_penalty",
            ),
            // llama.cpp bans the token.
            (may_be_llama_cpp && stated("ignore_eos") == true, Effect::Alters, "ignore_eos"),
            (omits_temperature, Effect::Alters, "samplers"),
            (reply.has_given_tokens, Effect::Alters, "tokens that a tool gave"),
            (
                may_be_llama_cpp && has_tools && stated("tool_choice") != "none",
                Effect::Masks,
                "tools",
            ),
        ];
        effects
            .extend(implied.into_iter().filter(|it| it.0).map(|(_, effect, name)| (effect, name)));
        effects.retain(|(effect, _)| matters(effect));
        let unmodelled = effects.into_iter().rev().max_by_key(|&(effect, _)| effect);
        let unmodelled = unmodelled.map(|(effect, name)| (effect, name.to_owned()));
        Ok(Self {
            settings,
            knows_temperature: temperature.is_some() || settings.is_greedy(),
            unmodelled,
            on_logits,
            server,
        })
    }

    /// For rows that no request describes.
    pub fn of_settings(settings: Sampling) -> Self {
        Self {
            settings,
            knows_temperature: true,
            unmodelled: None,
            on_logits: None,
            server: Server::None,
        }
    }

    /// How far the picks can be judged, and by which settings.
    pub fn picks(&self) -> (Picks, Sampling) {
        match self.unmodelled {
            None if self.knows_temperature => (Picks::Modelled, self.settings),
            Some((Effect::Narrows, _)) if self.knows_temperature => {
                let temperature = self.settings.temperature.max(COLDEST);
                (Picks::Narrowed, Sampling { temperature, top_p: 1.0, ..self.settings })
            }
            _ => (Picks::Unknown, Sampling::GREEDY),
        }
    }

    /// What keeps the picks from being judged in full, as it follows "because of".
    pub fn obstacle(&self) -> Option<&str> {
        match &self.unmodelled {
            Some((effect, name)) if *effect > Effect::Narrows || self.knows_temperature => {
                Some(name)
            }
            _ => (!self.knows_temperature).then_some("a missing temperature"),
        }
    }

    /// Whether log-probabilities that are taken at `stage` come before all that we do not model.
    pub fn spares(&self, stage: Stage) -> bool {
        match (self.on_logits, self.server) {
            (None, _) | (_, Server::LlamaCpp | Server::Ollama) => true,
            // vLLM takes them before all of its sampler, or after all of it.
            (Some(Effect::Narrows | Effect::Alters), Server::Vllm) => stage == Stage::Raw,
            (Some(Effect::Narrows), _) => stage != Stage::Filtered,
            _ => false,
        }
    }
}
