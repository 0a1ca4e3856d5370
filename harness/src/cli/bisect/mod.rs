//! `logitdiff bisect`.

mod args;
mod plan;
mod subject;

pub use args::{Args, EXAMPLES, attach_options};

use super::{Exit, console};
use crate::support::{Result, files};
use crate::tools::bisect::{self, Preview, Status};

pub fn run(args: &Args) -> Result<Exit> {
    let progress = console::Console::default();
    let plan = plan::plan(args, &progress)?;
    if args.dry_run {
        let preview = Preview::new(&plan);
        console::print(&if args.json { files::to_json(&preview)? } else { preview.to_text() });
        return Ok(Exit::Pass);
    }
    if plan.candidates.iter().any(|candidate| candidate.environment.is_some()) {
        bisect::require_uv()?;
    }
    let answer = bisect::run(&plan, args.out.as_deref(), args.resume, &progress)?;
    console::print(&if args.json { files::to_json(&answer)? } else { answer.to_text() });
    Ok(match answer.status {
        Status::Found | Status::Range => Exit::Pass,
        Status::Contradictory | Status::Unconfirmed => Exit::Inconclusive,
    })
}
