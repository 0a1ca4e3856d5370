//! What the user can choose of a Neuron build.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::stack::Stack;
use crate::data::Batching;
use crate::device::vllm::EngineOptions;

#[derive(Clone, Default, Serialize, Deserialize, clap::Args)]
#[serde(default)]
pub struct NeuronOptions {
    /// neuron: the library that runs the model [default: the first installed one that has it]
    #[arg(long, value_enum)]
    pub stack: Option<Stack>,

    /// neuron: the tensor-parallel degree [default: the most visible cores that suit the model]
    #[arg(long, value_name = "N")]
    pub tp: Option<usize>,

    /// neuron: check this compiled model as it is, at its own batch size, length and dtype
    #[arg(long, value_name = "DIR")]
    pub compiled: Option<PathBuf>,

    /// neuron: let the device's own sampler pick the tokens of rows that generate freely
    #[arg(long)]
    pub device_sampler: bool,

    /// neuron: flags for neuronx-cc, after the stack's own
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true)]
    pub compiler_flags: Option<String>,

    /// neuron: compile even if disk, memory or cores seem short
    #[arg(long)]
    pub no_preflight: bool,

    /// neuron: compile afresh, and keep nothing for later runs
    #[arg(long)]
    pub recompile: bool,

    /// Passed to the stack's own configuration.
    #[arg(skip)]
    pub stack_options: Option<serde_json::Map<String, serde_json::Value>>,

    #[command(flatten)]
    #[serde(flatten)]
    pub engine: EngineOptions,

    // These have flags that other backends share.
    #[arg(skip)]
    pub seq_len: Option<usize>,
    #[arg(skip)]
    pub buckets: Option<Vec<usize>>,
    #[arg(skip)]
    pub batching: Option<Batching>,
}
