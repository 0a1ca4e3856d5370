//! The types that pass between the stages of a run.

pub mod api;
mod backend;
pub mod baseline;
mod call;
mod comparison;
mod config_keys;
mod cover;
mod covered;
mod draw;
mod edges;
mod edit;
mod evidence;
mod false_alarms;
mod features;
mod history;
mod known;
pub mod layers;
mod levels;
mod manifest;
mod near_tie;
mod numerics;
mod options;
pub mod outline;
pub mod plan;
mod region;
mod report;
pub mod sampling;
mod scenario;
mod setup;
mod shard;
mod stats;
pub mod stats_file;
pub mod timeline;
mod trace;
pub mod trace_file;
mod unfair_draws;
pub mod upgrade;
mod verdict;

pub use backend::{
    Admission, Backend, Capabilities, Description, Endpoints, Failure, FailureKind, Feed, Outcome,
    Output, Serving, Session, Shape, Shown, Tensor,
};
pub use baseline::{Accepted, Baseline, Owner};
pub use call::{Call, Chat, ChatPrompt, Picks, PromptDifference};
pub use comparison::{BatchDifference, Comparison, FirstDifference};
pub use config_keys::Key;
pub use cover::{Excess, Reach};
pub use covered::{Covered, CoveredBatch, CoveredEdge, Repeatability};
pub use draw::{Draw, Mistake};
pub use edges::{Edge, Edges};
pub use edit::{Edit, Rewrite};
pub use evidence::{Alignment, Diagnosis, Direction, Evidence, Flag, Question, Scope, Sign};
pub use false_alarms::{check_false_alarm_rate, share_of_rate};
pub use features::Features;
pub use history::{Change, ChangeKind, History, LastPass, LaterRun};
pub use known::{Known, NO_CAUSE};
pub use layers::Layers;
pub use levels::Level;
pub use manifest::{BatchFailure, Manifest, ModelId, new_id};
pub use near_tie::{NearTie, RouterChoice};
pub use numerics::{
    Declared, Dtype, Extent, LongRope, Module, Modules, PRESETS, Quant, Recipe, Scale,
};
pub use options::{Batching, Options};
pub use outline::{Outline, Part, Weight};
pub use plan::{Cell, CellId, PlannedCell, Request};
pub use region::{Feature, FeatureValue, Region, Term};
pub use report::{
    Acceptance, BatchSummary, Example, Mismatch, Quality, Report, Sensitivity, SlotSummary,
};
pub use sampling::{Sampler, Sampling, Stage, argmax, regret};
pub use scenario::{
    Message, PASSAGE, Prompt, Scenario, Schedule, Special, Suite, Tokenised, Workload, read_prompts,
};
pub use setup::Setup;
pub use shard::Shard;
pub use stats::{
    ALLOWANCE, Errors, Gauge, Harm, Measured, Pick, RIVALS, Step, TYPICAL_DRAW, TextDamage, level,
};
pub use stats_file::{Pieces, Statistics};
pub use timeline::Timeline;
pub use trace::{Origin, Padding, Pass, REFERENCE_VERSION, Row, ScoreSource, Scores, Trace};
pub use unfair_draws::UnfairDraws;
pub use verdict::{Finding, FlaggedRow, ROUNDING, Symptom, Verdict};
