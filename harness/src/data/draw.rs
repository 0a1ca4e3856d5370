//! A sampled token, against the distribution that it should have come from.

use serde::{Deserialize, Serialize};

use crate::data::Sampling;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Draw {
    /// The token's probability under the row's settings; 0 where they rule it out.
    pub chance: f32,
    /// The cumulative probability before the token, in order of id and in order of probability.
    /// Inverse-CDF sampling picks the token for a random number in `start..start + chance`.
    pub starts: [f32; 2],
    /// Its probability under each of [`Mistake::ALL`].
    pub otherwise: [f32; Mistake::ALL.len()],
    /// The likeliest ids in order, with their probabilities.
    pub likeliest: Vec<(u32, f32)>,
}

/// Settings that a sampler may use in place of the row's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mistake {
    TemperatureOne,
    Greedy,
    NoTopK,
    NoTopP,
    Hotter,
    Colder,
}

impl Mistake {
    pub const ALL: [Self; 6] = [
        Self::TemperatureOne,
        Self::Greedy,
        Self::NoTopK,
        Self::NoTopP,
        Self::Hotter,
        Self::Colder,
    ];

    pub fn of(self, right: Sampling) -> Sampling {
        match self {
            Self::TemperatureOne => Sampling { temperature: 1.0, ..right },
            Self::Greedy => Sampling { top_k: 1, ..right },
            Self::NoTopK => Sampling { top_k: 0, ..right },
            Self::NoTopP => Sampling { top_p: 1.0, ..right },
            Self::Hotter => Sampling { temperature: right.temperature * 2.0, ..right },
            Self::Colder => Sampling { temperature: right.temperature / 2.0, ..right },
        }
    }
}
