//! A suite's folder: its members' reports, and one summary of them in each format.

use std::path::Path;

use serde_json::json;

use super::terminal::Screen;
use super::{HTML, JUNIT, MARKDOWN, Report, junit, markdown, page, phrases, words};
use crate::error::Result;
use crate::files;
use crate::run::Folder;
use crate::run::suite::{MANIFEST, RUNS, SuiteManifest};
use crate::verdict::Verdict;

/// Keeps the summary within the size of a comment.
const MEMBERS_LISTED: usize = 40;
const LINES_A_MEMBER: usize = 3;

pub struct Member {
    pub name: String,
    /// None where the member was not judged.
    pub judged: Option<(Folder, Report)>,
}

/// What became of every member that a suite's job was to run.
pub struct Summary {
    /// By name.
    pub members: Vec<Member>,
    pub notes: Vec<String>,
}

impl Member {
    fn outcome(&self) -> &'static str {
        phrases::outcome(self.verdict(), self.report().is_some_and(Report::passes_as_known))
    }

    fn report(&self) -> Option<&Report> {
        self.judged.as_ref().map(|(_, report)| report)
    }

    pub fn verdict(&self) -> Verdict {
        self.report().map_or(Verdict::Inconclusive, |report| report.verdict)
    }

    fn summary(&self) -> &str {
        self.report().map_or("Not judged", |report| &report.summary)
    }

    /// Its findings, errors and notes, in a sentence each.
    fn troubles(&self) -> Vec<String> {
        let Some(report) = self.report() else { return Vec::new() };
        let findings = phrases::by_urgency(report).map(|(_, finding)| {
            phrases::tagged(&finding.summary, finding.cause.as_deref(), finding.known.as_deref())
        });
        let errors = phrases::errors(report)
            .map(|(_, failure)| words::capitalised(failure.message.lines().next().unwrap_or("")));
        findings.chain(errors).chain(report.notes.iter().cloned()).collect()
    }
}

/// The folder, if `path` is a suite's folder or a file in it.
pub fn folder(path: &Path) -> Option<&Path> {
    let folder = if path.is_file() { path.parent()? } else { path };
    folder.join(MANIFEST).is_file().then_some(folder)
}

/// From the reports that were saved.
pub fn load(suite: &Path) -> Result<Summary> {
    let manifest = SuiteManifest::read(suite)?;
    let member = |name: &String| {
        let folder = manifest.open(suite, name)?.filter(|run| run.report().exists());
        let judged = folder.map(|run| super::load(&run).map(|report| (run, report)));
        Ok(Member { name: name.clone(), judged: judged.transpose()? })
    };
    Ok(Summary::new(manifest.own_members.iter().map(member).collect::<Result<_>>()?, Vec::new()))
}

impl Summary {
    pub fn new(mut members: Vec<Member>, notes: Vec<String>) -> Self {
        members.sort_by(|a, b| a.name.cmp(&b.name));
        Self { members, notes }
    }

    pub fn verdict(&self) -> Verdict {
        self.members.iter().map(Member::verdict).max().unwrap_or(Verdict::Inconclusive)
    }

    fn known(&self) -> usize {
        self.members.iter().filter_map(Member::report).filter(|it| it.passes_as_known()).count()
    }

    fn outcome(&self) -> &'static str {
        phrases::outcome(self.verdict(), self.known() > 0)
    }

    fn headline(&self) -> String {
        let passed = self.members.iter().filter(|member| member.verdict() == Verdict::Pass).count();
        let all = words::count(self.members.len(), "run");
        match self.known() {
            0 => format!("{passed} of {all} passed"),
            known => format!("{passed} of {all} passed, {known} of them with known failures"),
        }
    }
}

fn worst_first(members: &[Member]) -> Vec<&Member> {
    let mut members: Vec<&Member> = members.iter().collect();
    members.sort_by_key(|member| std::cmp::Reverse(member.verdict()));
    members
}

/// Writes the suite's own `report.html`, `report.md` and `junit.xml`.
pub fn save(suite: &Path, summary: &Summary) -> Result<()> {
    let members = &summary.members;
    let runs: Vec<_> = members.iter().map(|m| (m.name.as_str(), m.report())).collect();
    let runs = if runs.is_empty() { vec![("suite", None)] } else { runs };
    files::write(&suite.join(JUNIT), junit::render(&runs).as_bytes())?;
    files::write(&suite.join(MARKDOWN), as_markdown(summary).as_bytes())?;
    files::write(&suite.join(HTML), as_html(summary).as_bytes())
}

pub fn as_json(summary: &Summary) -> serde_json::Value {
    let run = |member: &Member| json!({"member": member.name, "report": member.report()});
    let runs: Vec<_> = summary.members.iter().map(run).collect();
    json!({"schema": super::SCHEMA, "verdict": summary.verdict(), "notes": summary.notes, "runs": runs})
}

pub fn as_terminal(summary: &Summary, width: usize, colour: bool) -> String {
    let (mut screen, members) = (Screen::new(width, colour), &summary.members);
    let label = screen.paint_outcome(summary.verdict(), summary.outcome()) + "  ";
    screen.wrapped(&label, &summary.headline());
    screen.gap();
    let columns = members.iter().map(|member| member.outcome().len()).max().unwrap_or(0);
    for member in worst_first(members) {
        let label =
            screen.paint_outcome(member.verdict(), &format!("{:columns$}", member.outcome()));
        screen.wrapped(&(label + "  "), &format!("{}: {}", member.name, member.summary()));
        for trouble in member.troubles().iter().take(LINES_A_MEMBER) {
            screen.wrapped(&" ".repeat(columns + 4), trouble);
        }
    }
    summary.notes.iter().for_each(|note| screen.wrapped("Note  ", note));
    screen.text()
}

fn as_markdown(summary: &Summary) -> String {
    let members = &summary.members;
    let mut lines = vec![format!("## logitdiff {}: {}\n", summary.outcome(), summary.headline())];
    for member in worst_first(members).into_iter().take(MEMBERS_LISTED) {
        let backend = member.report().map(|report| phrases::backend(&report.backend.name));
        lines.push(format!(
            "- **{}** {}{}: {}",
            member.outcome(),
            markdown::code(&member.name),
            backend.map_or_else(String::new, |name| format!(" on {}", markdown::text(&name))),
            markdown::text(member.summary())
        ));
        let troubles = member.troubles().into_iter().take(LINES_A_MEMBER);
        lines.extend(troubles.map(|trouble| format!("  - {}", markdown::text(&trouble))));
    }
    if let more @ 1.. = members.len().saturating_sub(MEMBERS_LISTED) {
        lines.push(format!("- {} more, none of them worse", words::count(more, "run")));
    }
    let notes = summary.notes.iter().take(MEMBERS_LISTED);
    lines.extend(notes.map(|note| format!("- **Note:** {}", markdown::text(note))));
    lines.join("\n") + "\n"
}

fn as_html(summary: &Summary) -> String {
    let member = |member: &Member| {
        json!({
            "name": member.name,
            "outcome": member.outcome().to_lowercase(),
            "summary": member.summary(),
            "troubles": member.troubles(),
            "subject": member.report().map(phrases::subject),
            "link": member.report().map(|_| page::link([RUNS, &member.name, HTML])),
        })
    };
    let listed: Vec<_> = worst_first(&summary.members).into_iter().map(member).collect();
    let context = json!({
        "outcome": summary.outcome().to_lowercase(),
        "headline": summary.headline(),
        "notes": summary.notes,
        "members": listed,
    });
    page::render("suite.html", context)
}
