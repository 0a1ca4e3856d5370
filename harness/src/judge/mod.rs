//! Statistics and the evidence of replays in, verdict out. Nothing else decides any part of it.
//!
//! Nothing here touches a file, a model or a backend.

mod accepted;
pub mod aligned;
mod cases;
mod channel;
mod control;
mod coverage;
mod describe;
pub mod draws;
mod faults;
mod flags;
mod judgement;
pub mod known;
mod null;
mod picks;
pub mod reach;
pub mod repeats;
mod ruling;
mod scan;
mod sensitivity;
mod symptom;

pub use cases::Case;
pub use faults::{Fault, has_control, has_control_by};
pub use judgement::{Judgement, Policy};
pub use ruling::{Ruling, rule};
pub use scan::is_above_limit;

#[cfg(test)]
mod samples;
#[cfg(test)]
mod tests;
