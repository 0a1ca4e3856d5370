//! Finds where an LLM on an accelerator goes wrong, by comparing its logits with a CPU reference.
//!
//! To check an engine that is written in Rust, implement [`Backend`] and [`Session`] for it,
//! [record](Run::record) a [`Scenario`], and [judge](Run::judge) the [`Run`]:
//!
//! ```no_run
//! use logitdiff::{Backend, Dtype, Run, Scenario, Silent, Verdict};
//!
//! fn check(engine: &mut dyn Backend) -> Result<(), logitdiff::Error> {
//!     let mut scenario = Scenario::load("quick")?;
//!     (scenario.model, scenario.dtype) = ("models/mine".into(), Dtype::F16);
//!     let mut run = Run::record(&scenario, engine, "target/logitdiff".as_ref(), &Silent)?;
//!     let report = run.judge(&Default::default(), &Silent)?;
//!     assert_eq!(report.verdict, Verdict::Pass, "{:#?}", report.findings);
//!     Ok(())
//! }
//! ```
//!
//! `examples/toy_engine.rs` is a whole program. Errors name their cause and their remedy:
//!
//! ```
//! let error = logitdiff::Scenario::load("quik").unwrap_err();
//! assert!(error.remedy().is_some_and(|remedy| remedy.contains("quick")));
//! ```

mod cli;
mod data;
mod device;
mod diagnose;
mod judge;
mod model;
mod pipeline;
mod reference;
mod report;
mod support;
mod tools;
mod worker;

pub use cli::main;
pub use data::layers::Location;
pub use data::{
    Admission, Backend, Capabilities, Description, Dtype, Failure, FailureKind, Feature,
    FeatureValue, Feed, Finding, FlaggedRow, Outcome, Output, Padding, Region, Report, Sampling,
    Scenario, Scores, Session, Shape, Symptom, Term, Verdict,
};
pub use pipeline::{CheckOptions, JudgeOptions, Run};
pub use support::{Error, Progress, Silent};
