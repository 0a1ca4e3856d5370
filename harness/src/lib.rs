//! Finds where an LLM on an accelerator goes wrong, by comparing its logits with a CPU reference.
//!
//! The stable interface is the command line with its exit codes and JSON, so this library
//! exposes only its entry point.

mod backend;
mod bisect;
mod capture;
mod cause;
mod child;
mod cli;
mod conformance;
mod decoder;
mod doctor;
mod drive;
mod error;
mod escape;
mod fault;
mod files;
mod golden;
mod http;
mod input;
mod interrupt;
mod judge;
mod layers;
mod log;
mod measure;
mod model;
mod precision;
mod progress;
mod releases;
mod report;
mod rerun;
mod run;
mod sampling;
mod scan;
mod scenario;
mod secrets;
mod shrink;
mod simd;
mod stats;
mod trace;
mod verdict;

pub use cli::main;
