//! Statistics and the evidence of replays in, verdict out. Nothing else decides any part of it.
//!
//! Nothing here touches a file, a model or a backend.

mod accepted;
pub mod aligned;
mod band;
mod cases;
mod coverage;
pub mod draws;
mod flags;
pub mod known;
mod logits;
mod onset;
mod picks;
mod pooled;
pub mod reach;
pub mod repeats;
mod ruling;
mod segments;
mod symptom;
mod tokens;
mod uniform;

pub use cases::Case;
pub use flags::{Policy, flag, is_uniform};
pub use ruling::{Ruling, rule};

#[cfg(test)]
mod tests;
