//! Greedy decoding with a plain cache.

use ndarray::{Array2, Axis};

use super::gemm::Order;
use super::packed::{Path, Place, Turns};
use super::{Attention, Decoder, Qkv};
use crate::error::{Error, Result};

/// Every row's keys and values share one list for each layer, in order of arrival.
struct Cache<'a> {
    decoder: &'a Decoder<'a>,
    layers: Vec<[Vec<f32>; 2]>,
    paths: Vec<Path>,
    places: Vec<Place>,
    turns: Turns,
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

impl Decoder<'_> {
    /// The `steps` tokens that follow each prefix. End-of-text tokens do not stop a row.
    pub fn generate(&self, prefixes: &[Vec<u32>], steps: usize) -> Result<Vec<Vec<u32>>> {
        if prefixes.iter().any(Vec::is_empty) {
            return Err(Error::input("a prompt has no tokens", "remove it, or give it some text"));
        }
        let decoder = Self { order: Order::Adaptive, ..self.clone() };
        let longest = prefixes.iter().map(Vec::len).max().unwrap_or(0) + steps;
        let together = self.budget.cached_tokens(&self.model.config) / longest.max(1);
        let mut rows = Vec::new();
        for group in prefixes.chunks(together.max(1)) {
            rows.extend(decoder.generate_together(group, steps)?);
        }
        Ok(rows)
    }

    fn generate_together(&self, prefixes: &[Vec<u32>], steps: usize) -> Result<Vec<Vec<u32>>> {
        let mut cache = Cache {
            decoder: self,
            layers: vec![Default::default(); self.model.config.layers],
            paths: prefixes
                .iter()
                .map(|_| Path { keys: vec![], first: 0, first_query: 0 })
                .collect(),
            places: Vec::new(),
            turns: Turns::default(),
        };
        let mut rows = prefixes.to_vec();
        let mut stored = 0;
        for _ in 0..steps {
            let (mut tokens, mut last_of_each) = (Vec::new(), Vec::new());
            (cache.places, cache.turns) = Default::default();
            for (row, path) in rows.iter().zip(&mut cache.paths) {
                (path.first, path.first_query) = (path.keys.len(), tokens.len());
                for (position, &token) in row.iter().enumerate().skip(path.first) {
                    path.keys.push(stored + tokens.len());
                    cache.places.push(Place { position, length: row.len() });
                    tokens.push(token);
                }
                last_of_each.push(tokens.len() - 1);
            }
            stored += tokens.len();
            let positions: Vec<usize> = cache.places.iter().map(|place| place.position).collect();
            let hidden = self.forward(&tokens, &positions, &mut cache)?;
            let logits = self.logits(hidden.select(Axis(0), &last_of_each).view())?;
            for (row, logits) in rows.iter_mut().zip(logits.rows()) {
                let best = (0..logits.len())
                    .fold(0, |best, id| if logits[id] > logits[best] { id } else { best });
                row.push(best as u32);
            }
        }
        Ok(rows.iter().zip(prefixes).map(|(row, prefix)| row[prefix.len()..].to_vec()).collect())
    }
}
