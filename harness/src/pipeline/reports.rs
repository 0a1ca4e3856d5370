//! Reads and writes the reports of saved runs and suites.

use std::collections::BTreeMap;
use std::path::Path;

use super::folder::{self, Folder};
use super::suite::{self, SuiteManifest};
use crate::data::{History, Manifest, Measured, Pieces, ROUNDING, Report};
use crate::reference::fault::Kind;
use crate::report::diff::{self, Diff, Side};
use crate::report::suite::{Member, Summary};
use crate::report::{self, Loaded, history};
use crate::support::{Error, Result, files, input};

const LARGEST_SCENARIO: u64 = 256 << 20;

pub fn add_meanings(report: &mut Report) {
    for finding in &mut report.findings {
        let kind = finding.cause.as_deref().and_then(|cause| Kind::named(cause).ok());
        let rounding = finding
            .cause
            .as_ref()
            .filter(|it| *it == ROUNDING)
            .map(|_| "The device rounds more coarsely than was declared.");
        finding.meaning =
            kind.map(|kind| kind.what).or(rounding).map(Into::into).or(finding.meaning.take());
    }
}

pub fn read(folder: &Folder) -> Result<Report> {
    if !folder.report().exists() {
        let cause = format!("{} has not been judged", folder.path().display());
        return Err(Error::input(cause, "run `logitdiff judge` on it first"));
    }
    let mut report = Report::read(&folder.report())?;
    add_meanings(&mut report);
    Ok(report)
}

pub fn scenario_text(folder: &Folder) -> Option<String> {
    input::read_text(&folder.scenario(), LARGEST_SCENARIO).ok()
}

fn loaded(folder: &Folder, report: Report, measured: Option<(Vec<Measured>, Pieces)>) -> Loaded {
    let scenario = scenario_text(folder);
    Loaded {
        suite: suite::around(folder.path()),
        ..Loaded::new(report, scenario.as_deref(), measured)
    }
}

fn load(folder: &Folder) -> Result<Loaded> {
    Ok(loaded(folder, read(folder)?, Some(folder.rows(&folder.manifest()?)?)))
}

fn write(dir: &Path, renderings: [(&str, String); 3]) -> Result<()> {
    renderings.iter().try_for_each(|(name, text)| files::write(&dir.join(name), text.as_bytes()))
}

/// Writes `report.json` and every rendering of it.
pub fn save(folder: &Folder, report: Report, measured: (Vec<Measured>, Pieces)) -> Result<Report> {
    files::write_json(&folder.report(), &report)?;
    let loaded = loaded(folder, report, Some(measured));
    write(folder.path(), loaded.renderings()).map(|()| loaded.report)
}

pub fn save_suite(dir: &Path, summary: &Summary) -> Result<()> {
    write(dir, report::suite::renderings(summary))
}

/// Saves the report again, with what the history says of it.
pub fn add_to_history(dir: &Path, folder: &Folder, report: &mut Report) -> Result<()> {
    let mut run = loaded(folder, report.clone(), Some(folder.rows(&folder.manifest()?)?));
    run.report.history = Some(history::add(dir, &run, folder.path())?);
    report.history.clone_from(&run.report.history);
    files::write_json(&folder.report(), report)?;
    write(folder.path(), run.renderings())?;
    // An earlier run that cannot be read keeps its page as it was.
    let _ = relink_displaced(dir, folder.path());
    Ok(())
}

/// The run that this one displaced now lies deeper, so its pages need another link to the history.
fn relink_displaced(history: &Path, run: &Path) -> Result<()> {
    let suite = suite::around(run).map(|_| run.join("../.."));
    let Some(aside) = folder::last_set_aside(suite.as_deref().unwrap_or(run)) else {
        return Ok(());
    };
    let name = run.file_name().unwrap_or_default().to_string_lossy();
    let moved =
        Folder::open(&suite.as_ref().map_or(aside.clone(), |_| suite::member(&aside, &name)))?;
    let (mut earlier, path) = (load(&moved)?, history::route(moved.path(), history));
    let is_stale = |it: &&mut History| it.path != path && it.path == history::route(run, history);
    let stale = earlier.report.history.as_mut().filter(is_stale);
    let Some(stale) = stale.filter(|_| earlier.measured.is_some()) else { return Ok(()) };
    stale.path = path;
    files::write_json(&moved.report(), &earlier.report)?;
    write(moved.path(), earlier.renderings())?;
    suite.map_or(Ok(()), |_| save_suite(&aside, &of_suite(&aside, |_, member| read(member))?))
}

/// Writes the renderings of a saved report. Only a `history` changes `report.json`.
pub fn render_again(folder: &Folder, history: Option<&Path>) -> Result<Report> {
    let mut run = load(folder)?;
    if run.measured.is_none() {
        return Err(Error::input(
            format!("the statistics in {} are not those of its report", folder.path().display()),
            "copy the whole folder again, or run `logitdiff judge` on it",
        ));
    }
    match history {
        Some(dir) => add_to_history(dir, folder, &mut run.report)?,
        None => write(folder.path(), run.renderings())?,
    }
    Ok(run.report)
}

/// The summary of a saved suite. `report` reads the report of a member that was judged.
pub fn of_suite(
    dir: &Path,
    mut report: impl FnMut(&str, &Folder) -> Result<Report>,
) -> Result<Summary> {
    let manifest = SuiteManifest::read(dir)?;
    let member = |name: &String| {
        let folder = manifest.open(dir, name)?.filter(|run| run.report().exists());
        Ok(Member { name: name.clone(), report: folder.map(|run| report(name, &run)).transpose()? })
    };
    let members = manifest.own_members.iter().map(member).collect::<Result<_>>()?;
    let saved = std::fs::read(dir.join("report.json")).unwrap_or_default();
    let saved: serde_json::Value = serde_json::from_slice(&saved).unwrap_or_default();
    Ok(Summary::new(members, serde_json::from_value(saved["notes"].clone()).unwrap_or_default()))
}

pub fn diff(old: &Path, new: &Path) -> Result<Diff> {
    match (suite::folder(old), suite::folder(new)) {
        (Some(old), Some(new)) => {
            let mut members: BTreeMap<String, [Option<Side>; 2]> = BTreeMap::new();
            let mut verdict = |index: usize, dir: &Path| {
                let summary = of_suite(dir, |name, run| {
                    let side =
                        members.entry(name.into()).or_default()[index].insert(load(run)?.into());
                    Ok(side.report.clone())
                });
                summary.map(|summary| summary.verdict())
            };
            Ok(diff::between_suites([verdict(0, old)?, verdict(1, new)?], members))
        }
        (None, None) => Ok(diff::between_runs(&side(old)?, &side(new)?)),
        (suite, _) => {
            let (suite, other) = if suite.is_some() { (old, new) } else { (new, old) };
            side(other)?;
            Err(Error::input(
                format!("{} is a suite, but {} is one run", suite.display(), other.display()),
                "give two suites, or one of the folders under the suite's runs/",
            ))
        }
    }
}

/// The comment on a run or a suite, in at most `room` bytes.
pub fn comment(path: &Path, room: usize) -> Result<String> {
    Ok(match suite::folder(path) {
        Some(dir) => report::suite::as_markdown(&of_suite(dir, |_, run| read(run))?, room),
        None => report::markdown::render(&side(path)?.report, room),
    })
}

/// Takes a run's folder, or a `report.json` that was kept by itself under any name.
fn side(path: &Path) -> Result<Side> {
    let file = if path.is_dir() { path.join("report.json") } else { path.to_owned() };
    // A copy under another name is read by itself, even if it lies in some run's folder.
    let is_copy = file.extension().is_some_and(|it| it == "json")
        && !file.ends_with("report.json")
        && !file.ends_with(Manifest::FILE);
    match Folder::open(path) {
        folder if file.is_file() && (is_copy || folder.is_err()) => {
            Ok(Loaded::new(Report::read(&file)?, None, None).into())
        }
        folder => load(&folder?).map(Side::from),
    }
}
