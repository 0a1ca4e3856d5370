//! What a search found, as JSON and in words. Add fields; never rename one.

use std::fmt::Write;
use std::path::PathBuf;

use serde::Serialize;

use super::reading::{Hunt, Mark};
use super::swap::{Change, Swap};
use super::{Find, Plan};
use crate::data::Finding;
use crate::support::escape::terminal_line;

#[derive(Debug, Default, Serialize)]
pub struct Answer {
    pub schema: u32,
    pub status: Status,
    pub summary: String,
    pub find: Find,
    pub hunt: Hunt,
    pub last_good: Option<String>,
    pub first_bad: Option<String>,
    /// A search for a fix sets `last_bad` and `first_good`, in place of `last_good` and
    /// `first_bad`.
    pub last_bad: Option<String>,
    pub first_good: Option<String>,
    pub untested_between: Vec<String>,
    /// In a search of options: a smallest set that changes the result.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub options: Vec<String>,
    /// In a search of options: the commands that repeat the found set, and the nearest set with the
    /// other result.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub good_commands: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub bad_commands: Vec<String>,
    /// The finding that was followed.
    pub finding: Option<Finding>,
    /// The package whose swap alone flips the verdict.
    pub package: Option<Change>,
    pub packages_in_doubt: Vec<Change>,
    pub contradictions: Vec<String>,
    pub notes: Vec<String>,
    pub probes: Vec<Probed>,
    pub folder: PathBuf,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Found,
    /// Untestable versions lie between the two that are named.
    Range,
    /// Repeats of a probe disagreed, so the versions named may be the wrong ones.
    Contradictory,
    /// The ends are not one good and one bad.
    #[default]
    Unconfirmed,
}

#[derive(Clone, Debug, Serialize)]
pub struct Probed {
    pub version: String,
    /// The package that was taken from a neighbouring version, and that version.
    pub swapped: Option<String>,
    pub swapped_from: Option<String>,
    pub result: Mark,
    pub reason: String,
    /// The result of each repeat.
    pub attempts: Vec<Mark>,
    /// `log` and `report` are relative to the search's folder.
    pub log: Option<String>,
    pub report: Option<String>,
}

impl Probed {
    pub fn label(&self) -> String {
        match self.swapped.as_ref().zip(self.swapped_from.as_ref()) {
            Some((package, from)) => format!("{} with {from}'s {package}", self.version),
            None => self.version.clone(),
        }
    }

    pub fn line(&self, width: usize) -> String {
        let (label, result) = (terminal_line(&self.label()), self.result.word());
        format!("  {label:width$}  {result:7}  {}", terminal_line(&self.reason))
    }

    pub fn contradiction(&self) -> Option<String> {
        let count = |mark| self.attempts.iter().filter(|&&attempt| attempt == mark).count();
        let (good, bad) = (count(Mark::Good), count(Mark::Bad));
        (good > 0 && bad > 0).then(|| {
            format!(
                "{} was bad in {bad} of {} runs, and is counted as bad.",
                self.label(),
                good + bad
            )
        })
    }
}

impl Mark {
    pub fn word(self) -> &'static str {
        match self {
            Self::Good => "good",
            Self::Bad => "bad",
            Self::Skipped => "skipped",
        }
    }
}

fn describe(change: &Change) -> String {
    let [from, to] = [&change.from, &change.to].map(|it| it.as_deref().unwrap_or("absent"));
    terminal_line(&format!("{} {from} -> {to}", change.name))
}

impl Answer {
    pub fn to_text(&self) -> String {
        let mut text = format!("{}\n", terminal_line(&self.summary));
        if let Some(finding) = &self.finding {
            let _ = writeln!(text, "Finding: {}", terminal_line(&finding.summary));
        }
        for (heading, commands) in [("Good:", &self.good_commands), ("Bad:", &self.bad_commands)] {
            for (heading, command) in [heading, ""].iter().zip(commands) {
                let _ = writeln!(text, "{heading:5} {}", terminal_line(command));
            }
        }
        if let Some(package) = &self.package {
            let what = if package.swap == Swap::FlipsBack { "Undoing that" } else { "That" };
            let change = describe(package);
            let _ = writeln!(text, "Package: {change}. {what} change alone flips the verdict.");
        }
        if !self.packages_in_doubt.is_empty() {
            text += "No one package is shown to flip the verdict. Still in doubt:\n";
        }
        for change in &self.packages_in_doubt {
            let why = match change.swap {
                Swap::NotAlone => "not enough alone",
                Swap::Untestable => "cannot be tested alone",
                Swap::System => "part of the system, so not swapped",
                Swap::Flips | Swap::FlipsBack | Swap::NotTried => "not swapped",
            };
            let _ = writeln!(text, "  {} ({why})", describe(change));
        }
        for line in self.contradictions.iter().chain(&self.notes) {
            let _ = writeln!(text, "{}", terminal_line(line));
        }
        text += "\nProbes, in the order made:\n";
        let width = self.probes.iter().map(|probe| probe.label().chars().count()).max();
        for probe in &self.probes {
            let _ = writeln!(text, "{}", probe.line(width.unwrap_or(0).min(60)));
        }
        let folder = terminal_line(&self.folder.to_string_lossy());
        text + &format!("Their logs and reports are in {folder}\n")
    }
}

/// What `--dry-run` prints.
#[derive(Serialize)]
pub struct Preview<'a> {
    schema: u32,
    versions: &'a [super::Candidate],
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    options: &'a [String],
    most_probes: usize,
    indexes: Vec<String>,
    notes: Vec<String>,
}

impl<'a> Preview<'a> {
    pub fn new(plan: &'a Plan) -> Self {
        let options = plan.settings.as_ref().map_or(&[][..], |settings| &settings.options);
        let count = plan.candidates.len().max(options.len() + 1);
        let most_probes = match super::search::next(&vec![None; count]) {
            // One more probe confirms the option that is found, on its own.
            super::search::Step::Probe { left, .. } => left + usize::from(options.len() > 1),
            _ => 0,
        };
        let indexes = &plan.indexes;
        let indexes = indexes.extra.iter().chain(&indexes.default).chain(&indexes.find_links);
        let indexes = indexes.map(|url| without_login(url)).collect();
        Self {
            schema: 1,
            versions: &plan.candidates,
            options,
            most_probes,
            indexes,
            notes: plan.notes(),
        }
    }

    pub fn to_text(&self) -> String {
        if !self.options.is_empty() {
            let (count, most) = (self.options.len(), self.most_probes);
            let listed: String = self.options.iter().map(|it| terminal_line(it) + "\n").collect();
            return format!("{count} options. One takes at most {most} probes to find.\n{listed}");
        }
        let mut lines = vec![format!(
            "{} versions. At most {} are probed, unless some cannot be tested.",
            self.versions.len(),
            self.most_probes
        )];
        for candidate in self.versions {
            lines.push(candidate.version.clone());
            lines.extend(candidate.untestable.iter().map(|why| format!("  skipped: {why}")));
            if let Some(spec) = &candidate.environment {
                lines.push(format!("  python:  {}", spec.python));
                lines.push(format!("  install: {}", spec.requirements.join(" ")));
            }
            if !candidate.system.is_empty() {
                let system =
                    candidate.system.iter().map(|(name, version)| format!("{name} {version}"));
                lines.push(format!("  system:  {}", system.collect::<Vec<_>>().join(", ")));
            }
        }
        lines.extend(self.indexes.iter().map(|url| format!("Index: {url}")));
        lines.iter().chain(&self.notes).map(|line| terminal_line(line) + "\n").collect()
    }
}

fn without_login(url: &str) -> String {
    let Some((scheme, rest)) = url.split_once("://") else { return url.to_owned() };
    let authority = rest.split('/').next().unwrap_or_default();
    format!("{scheme}://{}", &rest[authority.rfind('@').map_or(0, |at| at + 1)..])
}
