//! The flags that `shrink` and `layers` share.

use std::path::PathBuf;

use crate::device::BackendFlags;
use crate::reference::decoder::memory;
use crate::reference::source::Choice;
use crate::support::Result;
use crate::tools::rerun::Failed;

#[derive(clap::Args)]
#[group(id = "rerun")]
pub struct Args {
    /// The folder of a run that failed. Its backend runs again, with the options saved there
    run: PathBuf,

    /// Which finding of report.json to follow, from 1 [default: the first that is not a known failure]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    finding: Option<u16>,

    /// Where the run's model is on this machine
    #[arg(long, value_name = "HUB_ID|DIR")]
    pub model: Option<String>,

    /// Where the baseline that the run was held to is kept [default: the cache]
    #[arg(long, value_name = "DIR")]
    goldens: Option<PathBuf>,

    /// Keep the reference within this much memory, such as 1500MB or 8GiB
    #[arg(long, value_name = "SIZE", value_parser = memory::parse_size)]
    pub max_memory: Option<u64>,

    /// Print the answer as JSON
    #[arg(long)]
    pub json: bool,

    #[command(flatten)]
    reference: Choice,

    #[command(flatten)]
    options: BackendFlags,
}

impl Args {
    pub fn open(&self) -> Result<Failed> {
        let index = self.finding.map(|number| usize::from(number) - 1);
        Failed::open(&self.run, index, &self.reference, &self.options, self.goldens.clone())
    }
}
