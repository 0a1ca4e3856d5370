//! Renderings of a report, `diff` and the history. All of them take loaded values.

pub mod diff;
pub mod history;
mod html;
mod junit;
mod loaded;
pub mod markdown;
mod packing;
mod page;
pub mod phrases;
#[cfg(test)]
mod samples;
mod setup;
pub mod suite;
pub mod terminal;
#[cfg(test)]
mod tests;

pub use loaded::Loaded;
pub use page::{HTML, RUNS};
