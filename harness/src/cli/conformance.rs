//! `logitdiff conformance`: does a worker speak the protocol and keep its promises?

use std::path::PathBuf;

use serde_json::json;

use super::Exit;
use super::console::{self, Console};
use crate::data::{Dtype, Scenario, Setup};
use crate::device::conformance::{self, Check, Sizes, Status};
use crate::device::{BackendFlags, Kind};
use crate::model::Model;
use crate::support::{Progress, Result, escape, files};

#[derive(clap::Args)]
pub struct Args {
    /// What runs the model
    #[arg(long, value_enum, default_value = "exec")]
    backend: Kind,
    /// The model that the worker runs
    #[arg(long, value_name = "HUB_ID|DIR", default_value = "HuggingFaceTB/SmolLM2-135M")]
    model: String,
    #[arg(long, value_enum, default_value = "f32")]
    dtype: Dtype,
    /// The folder for the worker's logs
    #[arg(long, value_name = "DIR", default_value = "logitdiff-runs/conformance")]
    out: PathBuf,
    /// Print the checks as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    options: BackendFlags,
}

pub fn run(args: Args) -> Result<Exit> {
    let console = Console::default();
    args.backend.ignored(&args.options).iter().for_each(|warning| console.note(warning));
    args.backend.precheck(&args.options.0)?;
    let model = Model::load(&args.model, None, &console)?;
    let scenario = Scenario { dtype: args.dtype, backend: args.options.0, ..Scenario::default() };
    let (config, setup) = (&model.config, model.setup(&scenario, &args.out, None));
    let mut backend = args.backend.connect(setup.clone(), &model)?;
    let hidden_states = config.layers * 2 * config.hidden;
    let sizes = Sizes { vocabulary: config.vocabulary, hidden_states };
    let checks = conformance::run(backend.as_mut(), sizes, &console)?;
    console.end();
    let any = |status| checks.iter().any(|check| check.status == status);
    let (exit, verdict) = match (any(Status::Fail), any(Status::Error)) {
        (true, _) => (Exit::Fail, "fail"),
        (false, true) => (Exit::Error, "error"),
        (false, false) => (Exit::Pass, "pass"),
    };
    if args.json {
        let backend = backend.describe();
        let report = json!({"schema": 1, "verdict": verdict, "backend": backend, "checks": checks});
        console::print(&files::to_json(&report)?);
    } else {
        checks.iter().for_each(|check| console::print(&lines(check, &setup)));
        console::print(match exit {
            Exit::Pass => "\nThe worker conforms. `logitdiff run` checks its accuracy.\n",
            Exit::Fail => "\nThe worker does not conform.\n",
            _ => "\nThe worker broke before the checks were done.\n",
        });
    }
    Ok(exit)
}

fn lines(check: &Check, setup: &Setup) -> String {
    let status = match check.status {
        Status::Pass => "pass",
        Status::Skip => "skip",
        Status::Fail => "FAIL",
        Status::Error => "ERROR",
    };
    let mut text = format!("{status:5} {:14} {}", check.name, check.detail);
    if let Some(failure) = &check.failure {
        if let (Some(log), Some(tail)) = (&failure.log, &failure.log_tail) {
            text += &format!("\nThe end of {}:\n{tail}", setup.run_dir.join(log).display());
        }
        if let (Some(remedy), Status::Error) = (&failure.remedy, check.status) {
            text += &format!("\nhelp: {remedy}");
        }
    }
    escape::terminal_block(&text) + "\n"
}
