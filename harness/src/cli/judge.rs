//! `judge`, and the flags and output that `run` and `merge` share with it.

use std::path::{Path, PathBuf};

use super::console::{self, Console};
use super::exit::Exit;
use super::judging::{self, Judging};
use crate::pipeline::{self, Done, JudgeOptions, Judged, reports};
use crate::report::suite;
use crate::support::{Result, escape, files};

#[derive(clap::Args)]
#[group(id = "judge-flags")]
pub struct Flags {
    #[command(flatten)]
    pub judging: Judging,

    /// Where goldens and baselines are kept; a stale or damaged one exits 4 [default: the cache]
    #[arg(long, value_name = "DIR")]
    goldens: Option<PathBuf>,

    /// Add the run to the history in this folder, and draw its trend page
    #[arg(long, value_name = "DIR")]
    history: Option<PathBuf>,

    /// A TOML list of findings that do not fail the job
    #[arg(long, value_name = "FILE")]
    known_failures: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct Against {
    /// Compare with this recording of the same scenario, in place of a reference
    #[arg(long, value_name = "OLD_RUN")]
    against: Option<PathBuf>,

    /// With --against: the mean KL divergence, in nats a step, up to which a whole batch size may differ
    #[arg(long, value_name = "X", requires = "against", value_parser = max_kl)]
    max_kl: Option<f64>,
}

pub fn max_kl(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().parse().ok().filter(|kl: &f64| kl.is_finite() && *kl >= 0.0);
    number.ok_or("give a number that is not negative, such as 0.002")
}

impl Against {
    pub fn over(&self, options: JudgeOptions) -> JudgeOptions {
        JudgeOptions { against: self.against.clone(), max_kl: self.max_kl, ..options }
    }

    pub fn given(&self) -> Option<&str> {
        self.against.as_ref().map(|_| "--against")
    }
}

#[derive(clap::Args)]
pub struct Args {
    /// The folder that `record` wrote
    run: PathBuf,

    /// Where the recorded model is on this machine
    #[arg(long, value_name = "HUB_ID|DIR")]
    model: Option<String>,

    #[command(flatten)]
    against: Against,

    #[command(flatten)]
    flags: Flags,
}

impl Flags {
    /// Checks the files and folders first, so that a mistake does not surface only after the device
    /// has run.
    pub fn options(&self, model: Option<&String>) -> Result<JudgeOptions> {
        let (goldens, known_failures) = (self.goldens.clone(), self.known_failures.clone());
        let options = JudgeOptions {
            model: model.cloned(),
            goldens,
            known_failures,
            ..self.judging.options()
        };
        options.known()?;
        [&self.goldens, &self.history]
            .into_iter()
            .flatten()
            .try_for_each(|d| files::create_dir(d))?;
        Ok(options)
    }

    /// The given flags that only judging reads, so that `record` can warn about them.
    pub fn given(&self) -> impl Iterator<Item = &str> {
        let flags = [
            ("--goldens", &self.goldens),
            ("--history", &self.history),
            ("--known-failures", &self.known_failures),
        ];
        let reference = (self.judging.reference != Default::default()).then_some("--reference");
        flags.into_iter().filter_map(|(flag, value)| value.as_ref().map(|_| flag)).chain(reference)
    }

    pub fn show(&self, mut done: Done<Judged>, options: &JudgeOptions) -> Result<Exit> {
        // An error in adding to the history is reported after the verdict.
        let unsaved = self.history.as_ref().and_then(|dir| done.add_to_history(dir).err());
        let exit = match (&done.suite, done.finished().next()) {
            (None, Some((run, report))) => judging::show(report, run.path(), self.judging.json)?,
            (suite, _) => self.show_suite(
                suite.as_ref().map_or(Path::new(""), |it| it.path()),
                &done,
                options,
            )?,
        };
        let findings = done.finished().flat_map(|(_, report)| &report.findings);
        for entry in findings.filter_map(|finding| finding.known_failure_entry.as_ref()) {
            if let Some(list) = self.known_failures.as_ref().filter(|_| !self.judging.json) {
                let text =
                    format!("\nTo pass until it is fixed, add to {}:\n\n{entry}", list.display());
                console::print(&(escape::terminal_block(&text) + "\n"));
            }
        }
        done.refusals.extend(unsaved);
        Ok(exit.despite(&done.refusals))
    }

    fn show_suite(&self, dir: &Path, done: &Done<Judged>, options: &JudgeOptions) -> Result<Exit> {
        let summary = done.summary(options)?;
        reports::save_suite(dir, &summary)?;
        let mut json = suite::as_json(&summary);
        done.refusals.first().into_iter().for_each(|it| json["error"] = console::error_json(it));
        files::write_json(&dir.join("report.json"), &json)?;
        if self.judging.json {
            console::print(&files::to_json(&json)?);
        } else {
            let (width, colour) = judging::screen();
            console::print(&suite::as_terminal(&summary, width, colour));
            console::print(&format!("\n{}", judging::page_line(dir)));
        }
        Ok(summary.verdict().into())
    }
}

pub fn run(args: &Args) -> Result<Exit> {
    let options = args.against.over(args.flags.options(args.model.as_ref())?);
    let done = pipeline::judge_saved(&args.run, &options, &Console::default())?;
    args.flags.show(done, &options)
}
