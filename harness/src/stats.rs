//! What a trace reduces to. Verdicts, reports, resuming and merging need nothing else.

use half::bf16;
use ndarray::Array2;
use serde::{Deserialize, Serialize};

use crate::trace::Row;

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
    /// A router nearly tied here, so the noise includes choosing another expert.
    pub fragile: bool,
    /// How far the token's reference logit is below the reference's best.
    pub regret: f32,
    /// The token's negative log-probability under the reference, and its expected value.
    pub surprise: f32,
    pub entropy: f32,
    pub ends_text: bool,
    /// The device's own scores rule the token out.
    pub forbidden: bool,
    /// Log-likelihood ratios of the token: each rival explanation against a healthy device.
    pub evidence: [f32; RIVALS],
    /// The best few ids of each side, with logits relative to the best.
    pub reference_top: Vec<(u32, f32)>,
    pub device_top: Vec<(u32, f32)>,
    /// Where the device gave only some ids: the error at each.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sparse_errors: Vec<(u32, f32)>,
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

impl Gauge {
    pub fn ratio(self) -> f32 {
        self.error / self.noise
    }
}

impl Step {
    /// The device's token is not one of the reference's best.
    pub fn flipped(&self) -> bool {
        self.regret > 0.0
    }
}

impl Measured {
    pub fn position(&self, step: usize) -> usize {
        self.row.prompt_tokens.len() + step
    }
}

/// As `hypot`, whose symbol would tie the binary to glibc 2.35 and so shut out older hosts.
pub trait Quadrature {
    /// The size of two independent errors together.
    fn in_quadrature(self, other: f32) -> f32;
}

impl Quadrature for f32 {
    fn in_quadrature(self, other: f32) -> f32 {
        (f64::from(self).powi(2) + f64::from(other).powi(2)).sqrt() as f32
    }
}
