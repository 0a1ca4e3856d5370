//! A scenario's `[backend]` table, and the flags that override it.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::neuron::Stack;
use crate::secrets;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, clap::Args)]
#[serde(default, deny_unknown_fields)]
#[group(id = "backend-options")]
#[command(next_help_heading = "Backend options")]
pub struct Options {
    /// sim: a fault to plant, as KIND or KIND:key=value,... (see `logitdiff faults`)
    #[arg(long, value_name = "FAULT")]
    pub inject: Option<String>,

    /// The Python that runs the worker [default: the first python3 on PATH]
    #[arg(long, value_name = "PATH")]
    pub python: Option<PathBuf>,

    /// transformers: the torch device, such as cuda:1 or mps [default: cpu]
    #[arg(long)]
    pub device: Option<String>,

    /// transformers: the attention kernel [default: the model's own]
    #[arg(long, value_enum)]
    pub attention: Option<Attention>,

    /// exec: the worker to run, with any prefix such as `ssh HOST`
    #[arg(long)]
    pub command: Option<String>,

    /// exec: passed to the worker as it is
    #[arg(skip)]
    pub worker: Option<serde_json::Map<String, serde_json::Value>>,

    /// The silence that counts as a hang [default: 300; 60 at launch, 1800 while loading]
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..))]
    pub timeout: Option<u64>,

    /// The same, while compiling [default: 21600]
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..))]
    pub compile_timeout: Option<u64>,

    /// openai: the server's address, with or without /v1
    #[arg(long)]
    #[serde(serialize_with = "serialize_public_url")]
    pub url: Option<String>,

    /// neuron: the library that runs the model [default: the first installed one that has it]
    #[arg(long, value_enum)]
    pub stack: Option<Stack>,

    /// neuron: the tensor-parallel degree [default: the most visible cores that suit the model]
    #[arg(long, value_name = "N")]
    pub tp: Option<usize>,

    /// neuron: check this compiled model as it is, at its own batch size, length and dtype
    #[arg(long, value_name = "DIR")]
    pub compiled: Option<PathBuf>,

    /// neuron: let the device's own sampler pick the tokens of the free pass
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub device_sampler: bool,

    /// neuron: flags for neuronx-cc, after the stack's own
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true)]
    pub compiler_flags: Option<String>,

    /// neuron: passed to the stack's own configuration
    #[arg(skip)]
    pub stack_options: Option<serde_json::Map<String, serde_json::Value>>,

    /// neuron: compile even if disk, memory or cores seem short
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub no_preflight: bool,

    /// neuron: compile afresh, and keep nothing for later runs
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub recompile: bool,

    /// openai: the model's name on the server [default: found from its list]
    #[arg(long, value_name = "NAME")]
    pub served_model: Option<String>,

    /// openai: how many logprobs to ask for at each step [default: 20, or what the server allows]
    #[arg(long, value_name = "K")]
    pub logprobs: Option<usize>,

    /// The sequence length to compile for [default: what the scenario needs]
    #[arg(long, value_name = "N")]
    pub seq_len: Option<usize>,

    /// The lengths that prompts are padded to
    #[arg(skip)]
    pub buckets: Option<Vec<usize>>,

    /// How rows share the batch [default: the backend's own]
    #[arg(long, value_enum)]
    pub batching: Option<Batching>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Batching {
    Static,
    Continuous,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Attention {
    Eager,
    Sdpa,
}

/// Options are stored with each run, so credentials must not be written out.
fn serialize_public_url<S: serde::Serializer>(
    url: &Option<String>,
    to: S,
) -> Result<S::Ok, S::Error> {
    url.as_deref().map(super::openai::without_credentials).serialize(to)
}

impl Options {
    pub const DEFAULT_TIMEOUT: u64 = 300;

    /// With placeholders for secrets, whose values are hidden in all output from then on.
    pub fn without_secrets(&self) -> Self {
        // Only a path that is not UTF-8 fails here, and such options cannot be saved either.
        let Ok(mut table) = serde_json::to_value(self) else { return self.clone() };
        secrets::redact_table("", &mut table);
        serde_json::from_value(table).unwrap_or_default()
    }

    /// With the placeholders of saved options filled from the environment.
    pub fn with_secrets(self) -> crate::error::Result<Self> {
        let saved = serde_json::to_value(&self).unwrap_or_default();
        let mut table = saved.clone();
        secrets::restore_table(&mut table)?;
        let options =
            if table == saved { self } else { serde_json::from_value(table).unwrap_or(self) };
        // The backend may print them, so they must be known before it starts.
        options.without_secrets();
        Ok(options)
    }

    /// These options, with `base` filling in what they leave unset.
    pub fn or(self, base: Self) -> Self {
        Self {
            inject: self.inject.or(base.inject),
            python: self.python.or(base.python),
            device: self.device.or(base.device),
            attention: self.attention.or(base.attention),
            command: self.command.or(base.command),
            worker: self.worker.or(base.worker),
            timeout: self.timeout.or(base.timeout),
            compile_timeout: self.compile_timeout.or(base.compile_timeout),
            url: self.url.or(base.url),
            stack: self.stack.or(base.stack),
            tp: self.tp.or(base.tp),
            compiled: self.compiled.or(base.compiled),
            device_sampler: self.device_sampler || base.device_sampler,
            compiler_flags: self.compiler_flags.or(base.compiler_flags),
            stack_options: self.stack_options.or(base.stack_options),
            no_preflight: self.no_preflight || base.no_preflight,
            recompile: self.recompile || base.recompile,
            served_model: self.served_model.or(base.served_model),
            logprobs: self.logprobs.or(base.logprobs),
            seq_len: self.seq_len.or(base.seq_len),
            buckets: self.buckets.or(base.buckets),
            batching: self.batching.or(base.batching),
        }
    }
}
