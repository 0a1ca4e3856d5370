//! A saved run, and the steps that fill it: record, measure and conclude.

mod conclude;
mod examples;
mod folder;
mod manifest;
mod record;
mod reduce;

pub use conclude::conclude;
pub use folder::Folder;
pub use manifest::{BatchFailure, Manifest, ModelId};
pub use record::{check_backend, record, setup};
pub use reduce::{reduce, reduce_traces};
