//! Finds where an LLM on an accelerator goes wrong, by comparing its logits with a CPU reference.
//!
//! The stable interface is the command line with its exit codes and JSON, so this library
//! exposes only its entry point.

mod backend;

mod bisect;

mod child;

mod capture;

mod cli;

mod decoder;
mod doctor;

mod conformance;

mod error;

mod escape;

mod files;

mod http;

mod input;

mod interrupt;

mod model;

mod precision;

mod progress;

mod releases;

mod sampling;

mod trace;

mod verdict;

pub use cli::main;
