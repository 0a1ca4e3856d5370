//! The simulator's sampler and detokeniser.

use super::Simulator;
use crate::data::{Mistake, Sampler, Sampling};
use crate::reference::fault::kinds;

/// How many shards the vocabulary has: as many as the cores that a large model's head is split
/// over.
const VOCABULARY_SHARDS: usize = 32;

pub fn sampler(sim: &Simulator, asked: Sampling) -> Sampler {
    let is_planted = |kind| sim.planted(kind).is_some();
    Sampler::new(match sim.planted(kinds::temperature_ignored::KIND) {
        _ if asked.is_greedy() => asked,
        Some(fault) if fault.variant == "greedy" => Mistake::Greedy.of(asked),
        Some(_) => Mistake::TemperatureOne.of(asked),
        None if is_planted(kinds::top_k_ignored::KIND) => Mistake::NoTopK.of(asked),
        None if is_planted(kinds::top_p_ignored::KIND) => Mistake::NoTopP.of(asked),
        None if is_planted(kinds::rng_shared::KIND) => Sampling { seed: 0, ..asked },
        None => asked,
    })
}

pub fn pick(sim: &Simulator, sampler: &mut Sampler, logits: &[f32]) -> u32 {
    match sim.planted(kinds::sampler_pick::KIND).map(|fault| fault.variant) {
        Some("shard") => sampler.pick(logits) % logits.len().div_ceil(VOCABULARY_SHARDS) as u32,
        Some(_) => sampler.pick(&[logits, &[0.0]].concat()),
        None if sim.planted(kinds::rng_stuck::KIND).is_some() => sampler.pick_at(logits, 0.55),
        None if sim.planted(kinds::rng_reseeded::KIND).is_some() => sampler.clone().pick(logits),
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
