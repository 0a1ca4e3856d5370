//! `check`: judges logits or tokens that were captured elsewhere.

use std::path::PathBuf;

use super::console::Console;
use super::exit::Exit;
use super::judge;
use super::judging::{self, Precision, SamplingFlags};
use crate::data::Sampling;
use crate::pipeline::capture::Axes;
use crate::pipeline::{CheckOptions, Done, Run};
use crate::support::{Result, escape};

#[derive(clap::Args)]
pub struct Args {
    /// A safetensors, npz or torch.save file, another tool's saved logits, or API replies as JSON Lines
    capture: PathBuf,

    /// The model that the device ran: a Hub id or a folder
    #[arg(long, value_name = "HUB_ID|DIR")]
    model: String,

    /// The model's branch, tag or commit on the Hub
    #[arg(long)]
    revision: Option<String>,

    #[command(flatten)]
    precision: Precision,

    #[command(flatten)]
    sampling: SamplingFlags,

    /// The order of the logits' axes, where their sizes do not tell
    #[arg(long, value_enum)]
    axes: Option<Axes>,

    /// The name of the logits, in a file that has several
    #[arg(long, value_name = "NAME")]
    logits: Option<String>,

    /// The prompts, for a file of logits alone
    #[arg(long, value_name = "FILE")]
    prompts: Option<PathBuf>,

    /// Where the prompts end, in a file of whole sequences alone
    #[arg(long, value_name = "N")]
    prompt_length: Option<usize>,

    /// Ids that end a row, besides the model's end-of-text
    #[arg(long, value_delimiter = ',', value_name = "IDS")]
    stop_tokens: Vec<u32>,

    /// The tokens were fed to the device (teacher forcing), whatever it would have picked
    #[arg(long)]
    forced: bool,

    /// Where to save the run [default: a new folder under logitdiff-runs]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,

    #[command(flatten)]
    flags: judge::Flags,
}

pub fn run(args: Args) -> Result<Exit> {
    let Args {
        revision, stop_tokens, out, axes, logits, prompts, prompt_length, precision, ..
    } = args;
    let judging = args.flags.options(None)?;
    let options = CheckOptions {
        revision,
        dtype: None,
        sampling: args.sampling.over(Sampling::GREEDY),
        states_sampling: args.sampling.temperature.is_some(),
        stop_tokens,
        forced: args.forced,
        out,
        numerics: precision.declared()?,
        axes,
        logits,
        prompts,
        prompt_length,
        max_memory: judging.max_memory,
        reference: judging.reference.clone(),
        command: judging::calling_command()
            .unwrap_or_else(|| escape::shell_command(&judging::repeat_words("check"))),
    };
    let progress = Console::default();
    let mut run = Run::check(&args.capture, &args.model, &options, &progress)?;
    let report = run.judge(&judging, &progress)?;
    args.flags.show(Done::alone((run, report)), &judging)
}
