//! What a trace reduces to. Verdicts, reports, resuming and merging need nothing else.

use half::bf16;
use ndarray::Array2;
use serde::{Deserialize, Serialize};

use crate::data::{Draw, NearTie, Row};
use crate::support::median;

/// How many times the twin's error a healthy device may show: it may round in a few more places.
pub const ALLOWANCE: f32 = 1.3;
/// The median size of a standard normal value. One error is a single draw, where that of many logits
/// is their root mean square. It is divided by this, so that the twin's typical level is 1 in both.
pub const TYPICAL_DRAW: f32 = 0.674;
/// How many rival explanations of a token are weighed.
pub const RIVALS: usize = 5;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Measured {
    pub row: Row,
    /// One for each of the row's tokens, up to the first fed id that the model does not have.
    /// A row that the device ended has one more, which judges the ending as an end-of-text token.
    pub steps: Vec<Step>,
    /// Set where the device's text is not the text of its tokens.
    pub text_damage: Option<TextDamage>,
    /// The first step after the one at which the request said to stop.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overrun: Option<usize>,
    /// For each step, the error's coordinates in the column space of the output head.
    /// Empty without full logits.
    #[serde(skip)]
    pub residuals: Array2<bf16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TextDamage {
    pub step: usize,
    /// The text is what decoding each token alone gives.
    pub token_by_token: bool,
    /// Only the text of the same request, when it was streamed, is wrong.
    #[serde(default)]
    pub is_streamed: bool,
}

/// Every number is finite, so that JSON can hold it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Step {
    /// None where the device gave a token alone, or logits that are not finite.
    pub errors: Option<Errors>,
    pub non_finite: bool,
    /// The standard deviation of the reference's logits.
    pub spread: f32,
    /// In a mixture of experts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub near_tie: Option<NearTie>,
    /// How far the token's reference logit is below the reference's best.
    pub regret: f32,
    /// The token's negative log-probability under the reference, and its expected value.
    pub surprise: f32,
    pub entropy: f32,
    pub ends_text: bool,
    /// Against a recording: the two rows' tokens part here, so no later step can be compared.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub parts: bool,
    /// Against a recording: the token or some bit of the scores is not the same.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub differs: bool,
    /// The device's own scores rule the token out.
    pub forbidden: bool,
    /// Log-likelihood ratios of a sampled token: each rival explanation against a healthy device.
    pub evidence: [f32; RIVALS],
    /// Takes the place of `evidence` where the token depends on how noisy the device is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pick: Option<Pick>,
    /// With full logits: what the device's error does to the model,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub harm: Option<Harm>,
    /// and what the twin's does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub twin_harm: Option<Harm>,
    /// A hash of the device's logits, where it gave any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digest: Option<u64>,
    /// For a sampled token: by the device's own logits if it gave all, or else the reference's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub draw: Option<Box<Draw>>,
    /// Where the device gave one log-probability: the reference's less that, and less the twin's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mismatch: Option<[f32; 2]>,
    /// How far that log-probability moves with the logit of each of a few ids, in units of its noise.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gradient: Vec<(u32, f32)>,
    /// The best few ids of each side, with logits relative to the best.
    pub reference_top: Vec<(u32, f32)>,
    pub device_top: Vec<(u32, f32)>,
    /// Where the device gave only some ids: the error at each.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sparse_errors: Vec<(u32, f32)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Harm {
    /// From the reference's distribution, in nats.
    pub kl: f32,
    /// The rise in the forced token's negative log-probability. In a free row, its expected value.
    pub loss: f32,
    /// The best token is one of the reference's best.
    pub agrees: bool,
}

/// A token against the reference's logits, where the device did not give all of its own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pick {
    /// How far the token is below the best that could have been picked.
    pub shortfall: f32,
    /// The same for the likeliest other tokens.
    pub others: Vec<f32>,
    /// The twin's error in the gap between two tokens.
    pub noise: f32,
}

/// In logits, after taking off the mean error, which changes no probability.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Errors {
    /// Root mean square.
    pub plain: Gauge,
    /// The part of that which lies in the column space of the output head. Rounding the logits
    /// adds almost nothing there, and a fault in any layer adds all that it has.
    pub head: Gauge,
    /// The largest error of any one logit.
    pub peak: Gauge,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gauge {
    /// The device against the reference.
    pub error: f32,
    /// The twin against the reference: what rounding alone costs. Above 0.
    pub noise: f32,
}

impl Errors {
    pub fn channels(&self) -> [Gauge; 3] {
        [self.head, self.plain, self.peak]
    }
}

impl Gauge {
    pub fn ratio(self) -> f32 {
        self.error / self.noise
    }
}

impl Step {
    /// The device gave all of its logits, and they are finite.
    pub fn has_all_logits(&self) -> bool {
        self.errors.is_some() && self.sparse_errors.is_empty()
    }

    /// The device gave one log-probability, and no rival to hold it against.
    pub fn is_lone(&self) -> bool {
        self.mismatch.is_some()
    }

    /// Rounding could well have chosen another expert for this token.
    pub fn is_fragile(&self) -> bool {
        let of_pick = self.pick.as_ref().map(|pick| pick.noise / std::f32::consts::SQRT_2);
        let noise = self.errors.map(|it| it.head.noise).or(of_pick).unwrap_or(0.0);
        self.near_tie.is_some_and(|tie| tie.margin * self.spread < 2.0 * noise)
    }

    /// The device's token is not one of the reference's best.
    pub fn flipped(&self) -> bool {
        self.regret > 0.0
    }
}

impl Measured {
    #[cfg(test)]
    pub fn example(row: Row, steps: Vec<Step>) -> Self {
        Self { row, steps, text_damage: None, overrun: None, residuals: Array2::default((0, 0)) }
    }

    /// A step's error, as a multiple of the twin's.
    pub fn ratio(&self, step: usize) -> Option<f32> {
        Some(self.steps.get(step)?.errors?.head.ratio())
    }

    pub fn position(&self, step: usize) -> usize {
        self.row.prompt_tokens.len() + step
    }
}

/// The typical error of `rows`, as a multiple of the twin's.
pub fn level<'a>(rows: impl IntoIterator<Item = &'a Measured>) -> Option<f32> {
    let steps = rows.into_iter().flat_map(|row| &row.steps);
    median(steps.filter_map(|step| Some(step.errors?.head.ratio())))
}
