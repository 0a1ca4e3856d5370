//! Measures a recording against an earlier one, which stands in for the reference.

mod noise;
mod rows;

pub use noise::{Settled, settle};
pub use rows::{Paired, pair, summarise};
