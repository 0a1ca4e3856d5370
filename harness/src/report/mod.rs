//! Renderings of a report, `diff` and the history. All of them take loaded values.

mod contrast;
pub mod diff;
mod exhibit;
pub mod history;
mod html;
mod junit;
mod loaded;
pub mod location;
pub mod markdown;
mod packing;
mod page;
pub mod phrases;
mod plot;
#[cfg(test)]
mod samples;
pub mod setup;
pub mod suite;
pub mod terminal;
#[cfg(test)]
mod tests;
mod wording;

pub use contrast::Contrast;
pub use loaded::Loaded;
pub use page::{EARLIER, HTML, RUNS};
