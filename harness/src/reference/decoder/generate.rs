//! Decoding a step at a time, with a KV cache that rows can branch from.

use ndarray::{Array2, Axis};

use super::gemm::Order;
use super::packed::{Path, Place, Turns};
use super::{Attention, Decoder, Qkv};
use crate::support::{Error, Result};

/// Every row's keys and values share one list for each layer, in order of arrival.
pub struct Cache<'a> {
    decoder: &'a Decoder<'a>,
    layers: Vec<[Vec<f32>; 2]>,
    stored: usize,
    paths: Vec<Path>,
    places: Vec<Place>,
    turns: Turns,
}

/// A row that is being decoded. A clone shares the keys and values that are cached so far.
#[derive(Clone)]
pub struct Branch {
    pub tokens: Vec<u32>,
    /// Where the cache holds each token that has been through the decoder.
    keys: Vec<usize>,
}

impl Branch {
    pub fn new(tokens: Vec<u32>) -> Self {
        Self { tokens, keys: Vec::new() }
    }
}

impl Attention for Cache<'_> {
    fn attend(&mut self, layer: usize, mut qkv: Qkv) -> Result<Array2<f32>> {
        self.decoder.position(layer, &mut qkv, &self.places, &mut self.turns);
        let [keys, values] = &mut self.layers[layer];
        keys.extend(&qkv.k);
        values.extend(&qkv.v);
        self.decoder.attend(layer, &qkv.q, [keys, values], &self.paths)
    }
}

impl<'a> Cache<'a> {
    pub fn new(decoder: &'a Decoder<'a>) -> Self {
        let layers = vec![Default::default(); decoder.model.config.layers];
        Self { decoder, layers, stored: 0, paths: vec![], places: vec![], turns: Turns::default() }
    }

    /// The logits that follow each branch. Each must have gained a token since its last call.
    pub fn next_logits<'b>(
        &mut self,
        branches: impl IntoIterator<Item = &'b mut Branch>,
    ) -> Result<Array2<f32>> {
        self.decoder.logits(self.next_hidden(branches)?.view())
    }

    fn next_hidden<'b>(
        &mut self,
        branches: impl IntoIterator<Item = &'b mut Branch>,
    ) -> Result<Array2<f32>> {
        let (mut fed, mut last_of_each) = (Vec::new(), Vec::new());
        (self.paths, self.places, self.turns) = Default::default();
        for Branch { tokens, keys } in branches {
            let (first, first_query) = (keys.len(), fed.len());
            for (position, &token) in tokens.iter().enumerate().skip(first) {
                keys.push(self.stored + fed.len());
                self.places.push(Place { position, length: tokens.len() });
                fed.push(token);
            }
            self.paths.push(Path { keys: keys.clone(), first, first_query });
            last_of_each.push(fed.len() - 1);
        }
        self.stored += fed.len();
        let positions: Vec<usize> = self.places.iter().map(|place| place.position).collect();
        let decoder = self.decoder;
        let hidden = decoder.forward(&fed, &positions, self)?;
        Ok(hidden.select(Axis(0), &last_of_each))
    }
}

/// A prompt's last hidden state, and each layer's keys and values.
pub struct Prefill {
    pub hidden: Array2<f32>,
    pub layers: Vec<[Vec<f32>; 2]>,
}

impl Decoder<'_> {
    pub fn prefill(&self, prompt: &[u32]) -> Result<Prefill> {
        let mut cache = Cache::new(self);
        let hidden = cache.next_hidden([&mut Branch::new(prompt.to_vec())])?;
        Ok(Prefill { hidden, layers: cache.layers })
    }

    /// The `steps` greedy tokens that follow each prefix. End-of-text tokens do not stop a row.
    pub fn generate(&self, prefixes: &[Vec<u32>], steps: usize) -> Result<Vec<Vec<u32>>> {
        if prefixes.iter().any(Vec::is_empty) {
            return Err(Error::input("a prompt has no tokens", "remove it, or give it some text"));
        }
        let decoder = Self { order: Order::Adaptive, ..self.clone() };
        let longest = prefixes.iter().map(Vec::len).max().unwrap_or(0) + steps;
        let mut rows = Vec::new();
        for group in prefixes.chunks((self.cached_tokens() / longest.max(1)).max(1)) {
            let mut cache = Cache::new(&decoder);
            let mut branches: Vec<Branch> = group.iter().cloned().map(Branch::new).collect();
            for _ in 0..steps {
                let logits = cache.next_logits(&mut branches)?;
                for (branch, logits) in branches.iter_mut().zip(logits.rows()) {
                    let best = (0..logits.len())
                        .fold(0, |best, id| if logits[id] > logits[best] { id } else { best });
                    branch.tokens.push(best as u32);
                }
            }
            let made =
                |(branch, prefix): (&Branch, &Vec<u32>)| branch.tokens[prefix.len()..].to_vec();
            rows.extend(branches.iter().zip(group).map(made));
        }
        Ok(rows)
    }
}
