//! How a token is picked from logits.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::support::{Error, Result, kernels};

/// Applied in this order: temperature, top-k, top-p.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Sampling {
    /// 0 is greedy.
    pub temperature: f32,
    /// 0 keeps every token.
    pub top_k: usize,
    /// 1 keeps every token.
    pub top_p: f32,
    pub seed: u64,
}

impl Sampling {
    pub const GREEDY: Self = Self { temperature: 0.0, top_k: 0, top_p: 1.0, seed: 0 };
    /// The model's own distribution.
    pub(crate) const PLAIN: Self = Self { temperature: 1.0, ..Self::GREEDY };

    pub fn is_greedy(&self) -> bool {
        self.temperature == 0.0 || self.top_k == 1
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let Self { temperature, top_p, .. } = *self;
        if (0.0..=100.0).contains(&temperature) && top_p > 0.0 && top_p <= 1.0 {
            return Ok(());
        }
        Err(Error::input(
            format!("cannot sample with temperature {temperature} and top_p {top_p}"),
            "use a temperature from 0 to 100, and a top_p above 0 and at most 1",
        ))
    }

    /// The log-probability of `id` under these settings, which sample. It counts as kept by the filters.
    pub(crate) fn logprob(&self, logits: &[f32], id: usize) -> f32 {
        let cutoff = self.cutoff(logits).min(logits[id]);
        let kept = logits.iter().filter(|&&logit| logit >= cutoff);
        -kernels::log_sum_exp(&Vec::from_iter(
            kept.map(|logit| (logit - logits[id]) / self.temperature),
        ))
    }

    /// The lowest logit that top-k and top-p keep. Ties with it are kept too.
    pub(crate) fn cutoff(&self, logits: &[f32]) -> f32 {
        let limited = (1..logits.len()).contains(&self.top_k);
        if !limited && self.top_p >= 1.0 {
            return f32::NEG_INFINITY;
        }
        let descending = |a: &f32, b: &f32| b.total_cmp(a);
        let mut kept = logits.to_vec();
        if limited {
            kept.select_nth_unstable_by(self.top_k - 1, descending);
            kept.truncate(self.top_k);
        }
        kept.sort_unstable_by(descending);
        let weight = |logit: f32| f64::from(((logit - kept[0]) / self.temperature).exp());
        let mut wanted = kept.iter().map(|&l| weight(l)).sum::<f64>() * f64::from(self.top_p);
        let reaches_top_p = |&&logit: &&f32| {
            wanted -= weight(logit);
            self.top_p < 1.0 && wanted <= 0.0
        };
        kept.iter().find(reaches_top_p).or(kept.last()).copied().unwrap_or(f32::NEG_INFINITY)
    }
}

impl Default for Sampling {
    fn default() -> Self {
        Self::GREEDY
    }
}

/// Where in its sampler a server takes the log-probabilities that it returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// As llama.cpp does, and vLLM by default.
    Raw,
    /// After the temperature, as SGLang does.
    Tempered,
    /// After top-k and top-p too, as vLLM does with `processed_logprobs`.
    Filtered,
}

impl Stage {
    pub const ALL: [Self; 3] = [Self::Raw, Self::Tempered, Self::Filtered];

    /// The settings under which the values are log-probabilities.
    pub fn of(self, sampling: Sampling) -> Sampling {
        match self {
            _ if sampling.temperature == 0.0 => Sampling::PLAIN,
            Self::Raw => Sampling::PLAIN,
            Self::Tempered => Sampling { temperature: sampling.temperature, ..Sampling::PLAIN },
            Self::Filtered => Sampling { seed: 0, ..sampling },
        }
    }
}

/// The lowest id among the largest logits. NaN never wins, so all-NaN logits give 0.
pub fn argmax(logits: &[f32]) -> u32 {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    logits.iter().position(|&logit| logit == largest).unwrap_or(0) as u32
}

/// One row's settings and random state.
#[derive(Clone)]
pub struct Sampler {
    settings: Sampling,
    rng: ChaCha8Rng,
}

impl Sampler {
    pub fn new(settings: Sampling) -> Self {
        Self { settings, rng: ChaCha8Rng::seed_from_u64(settings.seed) }
    }

    pub fn settings(&self) -> Sampling {
        self.settings
    }

    pub fn pick(&mut self, logits: &[f32]) -> u32 {
        let uniform = self.rng.random();
        self.pick_at(logits, uniform)
    }

    /// The token that a random number from 0 to 1 picks.
    pub fn pick_at(&self, logits: &[f32], uniform: f64) -> u32 {
        let best = argmax(logits);
        if self.settings.is_greedy() || logits.is_empty() {
            return best;
        }
        let (largest, cutoff) = (logits[best as usize], self.settings.cutoff(logits));
        let weight = |&logit: &f32| match logit >= cutoff {
            true => f64::from(((logit - largest) / self.settings.temperature).exp()),
            false => 0.0,
        };
        let weights: Vec<f64> = logits.iter().map(weight).collect();
        let mut left = uniform * weights.iter().sum::<f64>();
        let drawn = weights.iter().position(|weight| {
            left -= weight;
            left < 0.0
        });
        drawn.map_or(best, |id| id as u32)
    }
}

/// How far a token's logit is below the best.
pub fn regret(logits: &[f32], token: u32) -> f32 {
    logits.get(token as usize).map_or(f32::INFINITY, |logit| kernels::largest(logits) - logit)
}

#[cfg(test)]
mod tests {
    use approx::assert_abs_diff_eq;

    use super::*;

    #[test]
    fn ties_go_to_the_lowest_id_and_nan_never_wins() {
        assert_eq!(argmax(&[f32::NAN, 2.0, 2.0]), 1);
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        let logits = [0.5f32, 0.3, 0.15, 0.05].map(f32::ln);
        let settings = Sampling { temperature: 1.0, top_k: 3, top_p: 0.8, seed: 1 };
        let mut sampler = Sampler::new(settings);
        let mut counts = [0.0; 4];
        (0..4000).for_each(|_| counts[sampler.pick(&logits) as usize] += 1.0 / 4000.0);
        assert_abs_diff_eq!(counts[0], 0.625, epsilon = 0.03);
        assert_eq!(counts[2..], [0.0, 0.0]);
    }
}
