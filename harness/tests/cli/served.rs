//! A healthy engine for the tiny model, from which tests make servers and their logs.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read};
use std::net::TcpStream;
use std::sync::Mutex;

use safetensors::SafeTensors;
use serde_json::{Value, json};
use tokenizers::Tokenizer;

use crate::bench::Bench;

pub const END: u32 = 0;

pub struct Engine {
    pub bench: Bench,
    tokenizer: Tokenizer,
    known: Mutex<HashMap<Vec<u32>, Vec<f32>>>,
}

/// A token, and the logits that it was picked from.
#[derive(Clone)]
pub struct Step {
    pub id: u32,
    pub logits: Vec<f32>,
}

impl Step {
    pub fn logprob(&self, id: u32, temperature: f32) -> f32 {
        let total: f32 = self.logits.iter().map(|logit| (logit / temperature).exp()).sum();
        self.logits[id as usize] / temperature - total.ln()
    }

    pub fn ranked(&self) -> Vec<u32> {
        let mut ids = Vec::from_iter(0..self.logits.len() as u32);
        ids.sort_by(|&a, &b| self.logits[b as usize].total_cmp(&self.logits[a as usize]));
        ids
    }

    /// As vLLM lists it in a chat completion.
    pub fn entry(&self, rivals: usize, temperature: f32) -> Value {
        let entry = |id| json!({"token": format!("token_id:{id}"), "logprob": self.logprob(id, temperature)});
        let mut chosen = entry(self.id);
        chosen["top_logprobs"] = self.ranked().into_iter().take(rivals).map(entry).collect();
        chosen
    }
}

pub fn ids(steps: &[Step]) -> Vec<u32> {
    steps.iter().map(|step| step.id).collect()
}

impl Engine {
    pub fn new() -> Self {
        let bench = Bench::new("llama");
        let tokenizer = Tokenizer::from_file(bench.path("model/tokenizer.json")).unwrap();
        Self { bench, tokenizer, known: Mutex::default() }
    }

    pub fn encode(&self, text: &str) -> Vec<u32> {
        self.tokenizer.encode(text, false).unwrap().get_ids().to_vec()
    }

    pub fn decode(&self, ids: &[u32]) -> String {
        self.tokenizer.decode(ids, true).unwrap()
    }

    /// In bf16.
    pub fn logits(&self, ids: &[u32]) -> Vec<f32> {
        let compute = || {
            self.bench.write("next.json", json!([{"prompt": ids, "last": 1}]).to_string());
            self.bench
                .run("logits --model model --dtype bf16 --prompts next.json --out next")
                .expect(0);
            let bytes = std::fs::read(self.bench.path("next")).unwrap();
            let file = SafeTensors::deserialize(&bytes).unwrap();
            let values = file.tensor("logits.0").unwrap().data().as_chunks().0;
            values.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect()
        };
        self.known.lock().unwrap().entry(ids.to_vec()).or_insert_with(compute).clone()
    }

    /// Picks the token of this `rank` at each step, and does not stop at end-of-text.
    pub fn generate(&self, prompt: &[u32], steps: usize, rank: usize) -> Vec<Step> {
        let mut context = prompt.to_vec();
        let step = |_| {
            let step = Step { id: 0, logits: self.logits(&context) };
            context.push(step.ranked()[rank]);
            Step { id: context[context.len() - 1], ..step }
        };
        (0..steps).map(step).collect()
    }

    /// The same, up to and with the first end-of-text token.
    pub fn answer(&self, prompt: &[u32], most: usize, rank: usize) -> Vec<Step> {
        let mut steps = self.generate(prompt, most, rank);
        steps.truncate(steps.iter().position(|step| step.id == END).map_or(most, |end| end + 1));
        steps
    }
}

/// The lines of a request's head, and its body.
pub fn request(stream: &TcpStream) -> (Vec<String>, Value) {
    let mut reader = BufReader::new(stream);
    let lines = reader.by_ref().lines().map(|line| line.unwrap().to_lowercase());
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body).unwrap();
    (head, serde_json::from_slice(&body).unwrap_or_default())
}
