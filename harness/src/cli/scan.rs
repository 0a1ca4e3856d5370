//! `scan`: finds degeneration in pasted outputs and logs.

use std::path::PathBuf;

use super::Exit;
use super::console::{self, Console};
use crate::data::Sampling;
use crate::model::Model;
use crate::reference::decoder::memory;
use crate::support::{Result, files};
use crate::tools::scan::{self, Scanned, Split};

#[derive(clap::Args)]
pub struct Args {
    /// Outputs as lines, blocks, a printed list, JSON or a log; - is standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,

    /// Read the files as plain text, divided like this [default: detected]
    #[arg(long, value_enum)]
    split: Option<Split>,

    /// The model that wrote the outputs, to score them: a Hub id or a folder
    #[arg(long, value_name = "HUB_ID|DIR")]
    model: Option<String>,

    /// The model's branch, tag or commit on the Hub
    #[arg(long, requires = "model")]
    revision: Option<String>,

    /// The temperature at which the outputs were sampled; 0 is greedy [default: inferred]
    #[arg(long, requires = "model")]
    temperature: Option<f32>,

    /// Keep the reference within this much memory, such as 1500MB or 8GiB
    #[arg(long, value_name = "SIZE", value_parser = memory::parse_size)]
    max_memory: Option<u64>,

    /// Print the report as JSON and nothing else
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<Exit> {
    Sampling { temperature: args.temperature.unwrap_or(0.0), ..Sampling::GREEDY }.validate()?;
    let scanned = args.files.iter().map(|path| Scanned::read(path, args.split));
    let mut scanned = scanned.collect::<Result<Vec<_>>>()?;
    if let Some(name) = &args.model {
        let progress = Console::default();
        let model = Model::load(name, args.revision.as_deref(), &progress)?;
        let scorer = scan::Scorer::new(&model, args.temperature, args.max_memory)?;
        scanned.iter_mut().try_for_each(|file| file.consult(&scorer, &progress))?;
    }
    let report = scan::Report::new(&scanned, args.model.as_deref());
    console::print(&if args.json { files::to_json(&report)? } else { scan::render(&report) });
    Ok(report.verdict.into())
}
