//! `logitdiff layers`.

use std::path::PathBuf;

use super::console::{self, Console};
use super::{Exit, rerun};
use crate::pipeline;
use crate::support::{Progress, Result, escape, files};
use crate::tools::layers;

pub const EXIT_CODES: &str = "Exit codes: 0 the fault is placed, 2 bad usage or input, \
    3 the backend is missing or broke, 4 the fault is gone or in no one place";

#[derive(clap::Args)]
#[group(id = "layers")]
pub struct Args {
    /// Read the tensors that vllm-neuron, NxD Inference or SGLang wrote here, and run no backend
    #[arg(long, value_name = "DIR")]
    dump: Option<PathBuf>,

    #[command(flatten)]
    rerun: rerun::Args,
}

pub fn run(Args { dump, rerun: args }: &Args) -> Result<Exit> {
    let progress = Console::default();
    let failed = args.open()?;
    let found = match layers::precheck(&failed, dump.as_deref())? {
        Some(stored) => stored,
        None => {
            let model = failed.model(args.model.as_deref(), &progress)?;
            match dump {
                Some(dump) => {
                    layers::find_in_dump(&failed, &model, args.max_memory, dump, &progress)?
                }
                None => layers::find(&failed, &model, args.max_memory, &progress)?,
            }
        }
    };
    progress.end();

    let saved = escape::terminal_line(&failed.folder.path().to_string_lossy());
    console::print(&if args.json { files::to_json(&found)? } else { found.to_text() });
    pipeline::add_layers(&failed.folder, failed.report.clone(), found.clone())?;
    progress.note(&format!("Added to the reports in {saved}"));
    Ok(if found.outcome.is_placed() { Exit::Pass } else { Exit::Inconclusive })
}
