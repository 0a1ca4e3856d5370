//! `report`, `diff` and `schema`: the commands that need only saved runs.

use std::path::{Path, PathBuf};

use super::{Exit, console, judging};
use crate::data::Report;
use crate::pipeline::{self, Folder, reports};
use crate::report::{self, diff, history, suite};
use crate::support::{Error, Result, escape, files};

#[derive(clap::Args)]
pub struct Args {
    /// The folder of a judged run, a suite or a history
    run: PathBuf,

    /// Also add the run to this history, and write its trend page
    #[arg(long, value_name = "DIR")]
    history: Option<PathBuf>,

    /// Print report.json and nothing else
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
#[command(
    after_help = "Exits 1 only when NEW is worse: a new finding, a new error, or lost coverage"
)]
pub struct DiffArgs {
    /// The earlier run or suite, or its report.json
    old: PathBuf,

    /// The later one
    new: PathBuf,

    /// Print JSON
    #[arg(long)]
    json: bool,

    /// Print a comment for a pull request: the comparison, then NEW's report
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
}

#[derive(clap::Args)]
pub struct SchemaArgs {
    #[arg(value_enum, default_value = "report")]
    of: Document,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Document {
    Report,
    Diff,
}

/// Exits 0 once the files are written, whatever the run's verdict.
pub fn report(args: &Args) -> Result<Exit> {
    let render = |folder: &Folder| reports::render_again(folder, args.history.as_deref());
    if let Some(dir) = pipeline::suite::folder(&args.run) {
        let summary = reports::of_suite(dir, |_, folder| render(folder))?;
        reports::save_suite(dir, &summary)?;
        if args.json {
            console::print(&files::to_json(&suite::as_json(&summary))?);
        } else {
            let (width, colour) = judging::screen();
            console::print(&suite::as_terminal(&summary, width, colour));
            print_saved(&dir.join(report::HTML));
        }
    } else if history::is_history(&args.run) && Folder::open(&args.run).is_err() {
        if args.json || args.history.is_some() {
            return Err(Error::input(
                format!("{} is a history, not a run", args.run.display()),
                "leave out --json and --history to write its trend page",
            ));
        }
        print_saved(&history::write_page(&args.run)?);
    } else {
        let folder = Folder::open(&args.run)?;
        judging::show(&render(&folder)?, folder.path(), args.json)?;
    }
    Ok(Exit::Pass)
}

pub fn diff(args: &DiffArgs) -> Result<Exit> {
    let diff = reports::diff(&args.old, &args.new)?;
    let (width, colour) = judging::screen();
    console::print(&match args.json {
        true => files::to_json(&diff)?,
        false if args.markdown => {
            let comparison = diff::as_markdown(&diff) + "\n";
            let room = report::markdown::COMMENT_BYTES - comparison.len();
            comparison + &reports::comment(&args.new, room)?
        }
        false => diff::render(&diff, width, colour),
    });
    Ok(if diff.worse { Exit::Fail } else { Exit::Pass })
}

pub fn schema(args: &SchemaArgs) -> Result<Exit> {
    console::print(&files::to_json(&match args.of {
        Document::Report => schemars::schema_for!(Report),
        Document::Diff => schemars::schema_for!(diff::Diff),
    })?);
    Ok(Exit::Pass)
}

fn print_saved(page: &Path) {
    console::print(&format!("Wrote {}\n", escape::terminal_line(&page.to_string_lossy())));
}
