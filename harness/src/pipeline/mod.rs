//! Records, judges, checks and merges runs. The command line and the public API both start here.

mod adapter;
mod advice;
mod against;
pub mod baselines;
pub mod capture;
mod check;
mod examples;
mod folder;
pub mod goldens;
mod job;
mod judging;
mod layers;
mod members;
mod merge;
mod outcome;
mod record;
mod reduce;
pub mod reports;
mod resume;
mod run;
mod shards;
pub mod stand_ins;
pub mod suite;
mod sweep;

pub use check::CheckOptions;
pub use folder::{Folder, set_aside};
pub use job::Job;
pub use judging::{JudgeOptions, Search, examine};
pub use layers::add_layers;
pub use members::Members;
pub use merge::merge;
pub use outcome::{Done, Judged, judge_saved};
pub use record::Device;
pub use run::Run;
