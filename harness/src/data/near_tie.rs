//! How close a router came to choosing other experts. Every reference uses this one rule.

use serde::{Deserialize, Serialize};

use crate::support::Quadrature;

/// Measured on Granite and on tiny models. Depth hardly matters, since one changed expert changes
/// others.
const SWING_OF_ONE_EXPERT: f32 = 0.3;

/// One router's choice for one token, in its logits.
#[derive(Clone, Copy)]
pub struct RouterChoice {
    pub last_chosen: f32,
    pub first_rejected: f32,
    /// The standard deviation over all experts.
    pub spread: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct NearTie {
    /// The least [`RouterChoice::margin`] in any layer.
    pub margin: f32,
    /// About how far another expert would move the logits, as a share of their spread.
    pub swing: f32,
}

impl RouterChoice {
    /// The relative error of the router's input and output that would typically reverse the choice.
    pub fn margin(self) -> f32 {
        let reach = (std::f32::consts::SQRT_2 * self.spread).in_quadrature(self.last_chosen / 2.0);
        let margin = (self.last_chosen - self.first_rejected) / reach;
        if margin.is_finite() { margin } else { 1.0 }
    }
}

impl NearTie {
    /// A token goes to `chosen` experts.
    pub fn new(margin: f32, chosen: usize) -> Self {
        Self { margin: margin.min(1.0), swing: SWING_OF_ONE_EXPERT / chosen as f32 }
    }
}
