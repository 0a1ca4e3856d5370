//! The simulator's sampler and detokeniser.

use super::Simulator;
use crate::data::Sampler;
use crate::reference::fault::kinds;

/// As many as the cores that a large model's head is split over.
const VOCABULARY_SHARDS: usize = 32;

pub fn pick(sim: &Simulator, sampler: &mut Sampler, logits: &[f32]) -> u32 {
    match sim.planted(kinds::sampler_pick::KIND).map(|fault| fault.variant) {
        Some("shard") => sampler.pick(logits) % logits.len().div_ceil(VOCABULARY_SHARDS) as u32,
        Some(_) => sampler.pick(&[logits, &[0.0]].concat()),
        None => sampler.pick(logits),
    }
}

pub fn text(sim: &Simulator, tokens: &[u32]) -> Option<String> {
    let tokenizer = sim.tokenizer?;
    Some(match sim.planted(kinds::detokenize::KIND) {
        Some(_) => tokens.iter().map(|&token| tokenizer.decode(&[token])).collect(),
        None => tokenizer.decode(tokens),
    })
}
