//! What to run: a model, prompts, batch sizes and workloads, as TOML that users copy.

mod builtin;
mod definition;
mod difference;
mod overrides;
mod prompt;
mod prompt_file;
mod suite;
mod sweep;
mod validate;

pub use builtin::PASSAGE;
pub use definition::{Scenario, Schedule, Workload};
pub use prompt::{Message, Prompt, Special, Tokenised};
pub use prompt_file::read as read_prompts;
pub use suite::Suite;
