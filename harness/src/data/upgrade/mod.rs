//! Brings stored files up to today's formats as they are read. Nothing else knows of older ones.
//!
//! Files on disk stay as they are. Where a format only gains a field whose absence means "none",
//! it needs no step here, and keeps its schema.

mod cells;
mod runs;

pub use cells::{golden, statistics, trace};
pub use runs::{baseline, layers, manifest, report, suite};
