//! How to ask each kind of server for a completion, with no sampling option left to its defaults.

use serde_json::{Value, json};

use crate::data::Sampling;
use crate::data::api::Conversation;

pub const CHAT_PATH: &str = "/v1/chat/completions";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    /// OpenAI's fields alone, for a server that refuses any other.
    Strict,
    /// With the fields of vLLM and SGLang.
    Extended,
    /// llama.cpp behind a proxy that passes only `/v1`.
    LlamaCpp,
    /// llama.cpp's own endpoint. Unlike `/v1`, it lists tokens that end inside a character.
    LlamaCppNative,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dialect {
    pub api: Api,
    /// How many rivals' logprobs to ask for at each step, beside the chosen token's. None asks for
    /// no logprobs at all.
    pub logprobs: Option<usize>,
}

impl Dialect {
    pub fn path(self) -> &'static str {
        if self.api == Api::LlamaCppNative { "/completion" } else { "/v1/completions" }
    }

    pub fn is_llama_cpp(self) -> bool {
        matches!(self.api, Api::LlamaCpp | Api::LlamaCppNative)
    }

    pub fn request(self, model: &str, prompt: &[u32], steps: usize, sampling: Sampling) -> Value {
        let mut body = self.settings(model, steps, sampling);
        (body["prompt"], body["echo"]) = (json!(prompt), json!(false));
        if self.api == Api::Extended {
            (body["ignore_eos"], body["skip_special_tokens"]) = (json!(true), json!(false));
        }
        if self.logprobs.is_some() && self.api != Api::LlamaCppNative {
            body["logprobs"] = json!(self.logprobs);
        }
        body
    }

    /// Asks for the log-probabilities of `prompt` itself: in OpenAI's way, and in vLLM's.
    pub fn scoring(self, model: &str, prompt: &[u32]) -> Value {
        let mut body = self.request(model, prompt, 1, Sampling::GREEDY);
        body["echo"] = json!(true);
        if self.api == Api::Extended {
            body["prompt_logprobs"] = json!(self.logprobs);
        }
        body
    }

    pub fn chat(
        self,
        model: &str,
        conversation: &Conversation,
        steps: usize,
        sampling: Sampling,
    ) -> Value {
        let mut body = self.settings(model, steps, sampling);
        body["messages"] = json!(conversation.messages);
        if self.api == Api::Extended {
            (body["return_prompt_token_ids"], body["return_prompt_text"]) =
                (json!(true), json!(true));
        }
        if self.logprobs.is_some() {
            (body["logprobs"], body["top_logprobs"]) = (json!(true), json!(self.logprobs));
        }
        body
    }

    fn settings(self, model: &str, steps: usize, sampling: Sampling) -> Value {
        let Sampling { temperature, top_k, top_p, seed } =
            if sampling.is_greedy() { Sampling::GREEDY } else { sampling };
        let mut body = json!({
            "model": model,
            "max_tokens": steps,
            "temperature": temperature,
            "top_p": top_p,
            "frequency_penalty": 0,
            "presence_penalty": 0,
            "n": 1,
            "stream": false,
        });
        let extra = match self.api {
            Api::Strict if top_k == 0 => json!({}),
            Api::Strict => json!({ "top_k": top_k }),
            Api::Extended => json!({
                "top_k": if top_k == 0 { json!(-1) } else { json!(top_k) },
                "min_p": 0,
                "repetition_penalty": 1,
                "return_token_ids": true,
                "return_tokens_as_token_ids": true,
            }),
            Api::LlamaCpp | Api::LlamaCppNative => json!({
                "n_predict": steps,
                "n_probs": self.logprobs.unwrap_or(0),
                "post_sampling_probs": false,
                "return_tokens": true,
                // Or a prompt that has run before would skip the prefill of this batch size.
                "cache_prompt": false,
                // Listing the samplers turns off all others, and sets their order.
                "samplers": ["temperature", "top_k", "top_p"],
                "top_k": top_k,
                "min_p": 0,
                "repeat_penalty": 1,
                "dynatemp_range": 0,
                "mirostat": 0,
                // Here `true` bans the token, so the pick would contradict the logprobs.
                "ignore_eos": false,
            }),
        };
        for (key, value) in extra.as_object().into_iter().flatten() {
            body[key] = value.clone();
        }
        if !sampling.is_greedy() {
            // Every server takes 31 bits, and none reads them as "random".
            body["seed"] = json!(seed & 0x7fff_ffff);
        }
        body
    }
}
