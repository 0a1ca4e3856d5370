//! `report`, `diff` and `schema`: the commands that need only saved runs.

use std::path::{Path, PathBuf};

use super::{Exit, console, judging};
use crate::error::{Error, Result};
use crate::report::{self, Report, diff, history, suite};
use crate::run::Folder;
use crate::{escape, files};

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
    if let Some(dir) = suite::folder(&args.run) {
        args.suite(dir)?;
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
        let report = report::load(&folder)?;
        args.render(&report, &folder)?;
        judging::show(&report, &folder, args.json)?;
    }
    Ok(Exit::Pass)
}

impl Args {
    fn render(&self, report: &Report, folder: &Folder) -> Result<()> {
        report::render_again(report, folder)?;
        self.history.iter().try_for_each(|dir| history::add(dir, report, folder))
    }

    fn suite(&self, dir: &Path) -> Result<()> {
        let members = suite::load(dir)?;
        for (folder, report) in members.members.iter().filter_map(|member| member.judged.as_ref()) {
            self.render(report, folder)?;
        }
        suite::save(dir, &members)?;
        if self.json {
            console::print(&files::to_json(&suite::as_json(&members))?);
        } else {
            let (width, colour) = judging::screen();
            console::print(&suite::as_terminal(&members, width, colour));
            print_saved(&dir.join(report::HTML));
        }
        Ok(())
    }
}

pub fn diff(args: &DiffArgs) -> Result<Exit> {
    let diff = diff::between(&args.old, &args.new)?;
    let (width, colour) = judging::screen();
    console::print(&match args.json {
        true => files::to_json(&diff)?,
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
