//! Backends, and taking one through a schedule. Nothing here knows of judging.

pub mod conformance;
pub mod doctor;
pub mod drive;
mod exec;
pub mod neuron;
pub mod openai;
mod registry;
pub mod releases;
pub mod sim;
pub mod transformers;
pub mod vllm;

pub use registry::{BackendFlags, BuiltIn, Kind};
