//! The user's own worker.

use serde::{Deserialize, Serialize};

use crate::data::{Backend, Setup};
use crate::device::{BuiltIn, Kind};
use crate::model::Model;
use crate::support::{Error, Result};
use crate::worker::{Launch, Worker};

inventory::submit!(Kind::of::<Exec>());

#[derive(Default, Serialize, Deserialize, clap::Args)]
#[serde(default)]
struct Exec {
    /// exec: the worker to run, with any prefix such as `ssh HOST`
    #[arg(long)]
    command: Option<String>,

    /// Passed to the worker as it is.
    #[arg(skip)]
    worker: Option<serde_json::Map<String, serde_json::Value>>,
}

impl BuiltIn for Exec {
    const NAME: &str = "exec";
    const ABOUT: &str = "Any program that speaks the worker protocol";
    const SHARED: &[&str] = &["timeout", "compile_timeout", "seq_len"];

    fn connect<'m>(self, setup: &Setup, _: &'m Model) -> Result<Box<dyn Backend + 'm>> {
        let example = "for example --command 'python3 worker.py'";
        let command = self
            .command
            .ok_or_else(|| Error::input("the exec backend needs --command", example))?;
        let options = self.worker.unwrap_or_default();
        let launch = Launch { options, ..Launch::exec(Self::NAME, &command, "--command")? };
        Ok(Box::new(Worker::start(launch, setup)?))
    }
}
