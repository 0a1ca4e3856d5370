//! The part of logitdiff's `data` that reads API traffic.

#[path = "../../harness/src/data/api/mod.rs"]
pub mod api;
