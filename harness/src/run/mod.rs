//! A saved run, and the steps that fill it: record, measure and conclude.

mod advice;
mod conclude;
mod examples;
mod folder;
pub mod known;
mod manifest;
pub mod merge;
mod record;
mod reduce;
pub mod resume;
mod shard;
pub mod suite;

pub use conclude::{Terms, conclude, conclude_on};
pub use folder::{Folder, set_aside};
pub use manifest::{BatchFailure, Manifest, ModelId, new_id};
pub use record::{check_backend, check_memory, record, setup};
pub use reduce::{reduce, reduce_traces};
pub use shard::Shard;
