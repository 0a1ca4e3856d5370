//! A suite's folder: its members' reports, and one summary of them in each format.

use std::path::Path;

use serde_json::json;

use super::terminal::Screen;
use super::{HTML, JUNIT, MARKDOWN, Report, junit, markdown, page, phrases, words};
use crate::error::{Error, Result};
use crate::files;
use crate::run::Folder;
use crate::run::suite::{MANIFEST, RUNS};
use crate::verdict::Verdict;

/// Keeps the summary within the size of a comment.
const MEMBERS_LISTED: usize = 40;
const LINES_A_MEMBER: usize = 3;

pub struct Member {
    pub name: String,
    /// None where the member was not judged.
    pub judged: Option<(Folder, Report)>,
}

impl Member {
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

/// By name.
pub fn members(suite: &Path) -> Result<Vec<Member>> {
    let runs = suite.join(RUNS);
    if !runs.exists() {
        return Ok(Vec::new());
    }
    let mut members = Vec::new();
    for entry in std::fs::read_dir(&runs).map_err(|e| Error::file("read", &runs, &e))? {
        let entry = entry.map_err(|e| Error::file("read", &runs, &e))?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.path().is_dir() && !name.starts_with('.') {
            let folder = Folder::open(&entry.path()).ok().filter(|run| run.report().exists());
            let judged = folder.map(|run| super::load(&run).map(|report| (run, report)));
            members.push(Member { name, judged: judged.transpose()? });
        }
    }
    members.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(members)
}

pub fn verdict(members: &[Member]) -> Verdict {
    members.iter().map(Member::verdict).max().unwrap_or(Verdict::Inconclusive)
}

fn headline(members: &[Member]) -> String {
    let passed = members.iter().filter(|member| member.verdict() == Verdict::Pass).count();
    format!("{passed} of {} passed", words::count(members.len(), "run"))
}

fn worst_first(members: &[Member]) -> Vec<&Member> {
    let mut members: Vec<&Member> = members.iter().collect();
    members.sort_by_key(|member| std::cmp::Reverse(member.verdict()));
    members
}

/// Writes the suite's own `report.html`, `report.md` and `junit.xml`.
pub fn save(suite: &Path, members: &[Member]) -> Result<()> {
    let runs: Vec<_> = members.iter().map(|m| (m.name.as_str(), m.report())).collect();
    let runs = if runs.is_empty() { vec![("suite", None)] } else { runs };
    files::write(&suite.join(JUNIT), junit::render(&runs).as_bytes())?;
    files::write(&suite.join(MARKDOWN), as_markdown(members).as_bytes())?;
    files::write(&suite.join(HTML), as_html(members).as_bytes())
}

pub fn as_json(members: &[Member]) -> serde_json::Value {
    let run = |member: &Member| json!({"member": member.name, "report": member.report()});
    let runs: Vec<_> = members.iter().map(run).collect();
    json!({"schema": super::SCHEMA, "verdict": verdict(members), "runs": runs})
}

pub fn as_terminal(members: &[Member], width: usize, colour: bool) -> String {
    let mut screen = Screen::new(width, colour);
    let label = |screen: &Screen, verdict, columns: usize| {
        screen.paint(verdict, &format!("{:columns$}", phrases::verdict(verdict))) + "  "
    };
    screen.wrapped(&label(&screen, verdict(members), 0), &headline(members));
    screen.gap();
    let columns = members.iter().map(|m| phrases::verdict(m.verdict()).len()).max().unwrap_or(0);
    for member in worst_first(members) {
        let line = format!("{}: {}", member.name, member.summary());
        screen.wrapped(&label(&screen, member.verdict(), columns), &line);
        for trouble in member.troubles().iter().take(LINES_A_MEMBER) {
            screen.wrapped(&" ".repeat(columns + 4), trouble);
        }
    }
    screen.text()
}

fn as_markdown(members: &[Member]) -> String {
    let verdict = phrases::verdict(verdict(members));
    let mut lines = vec![format!("## logitdiff {verdict}: {}\n", headline(members))];
    for member in worst_first(members).into_iter().take(MEMBERS_LISTED) {
        let backend = member.report().map(|report| phrases::backend(&report.backend.name));
        lines.push(format!(
            "- **{}** {}{}: {}",
            phrases::verdict(member.verdict()),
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
    lines.join("\n") + "\n"
}

fn as_html(members: &[Member]) -> String {
    let member = |member: &Member| {
        json!({
            "name": member.name,
            "verdict": member.verdict(),
            "summary": member.summary(),
            "troubles": member.troubles(),
            "subject": member.report().map(phrases::subject),
            "link": member.report().map(|_| page::link([RUNS, &member.name, HTML])),
        })
    };
    let listed: Vec<_> = worst_first(members).into_iter().map(member).collect();
    let context =
        json!({"verdict": verdict(members), "headline": headline(members), "members": listed});
    page::render("suite.html", context)
}
