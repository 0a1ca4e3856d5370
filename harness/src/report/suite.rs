//! One summary of a suite's reports, in each format.

use serde_json::json;

use super::page::{self, HTML, JUNIT, MARKDOWN, RUNS};
use super::terminal::Screen;
use super::{junit, markdown, phrases};
use crate::data::{Report, Verdict};
use crate::support::words;

/// Keeps the summary within the size of a comment.
const MEMBERS_LISTED: usize = 40;
const LINES_A_MEMBER: usize = 3;

pub struct Member {
    pub name: String,
    /// None where the member was not judged.
    pub report: Option<Report>,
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
        self.report.as_ref()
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

/// Each with the name of its file.
pub fn renderings(summary: &Summary) -> [(&'static str, String); 3] {
    let runs: Vec<_> = summary.members.iter().map(|m| (m.name.as_str(), m.report())).collect();
    let runs = if runs.is_empty() { vec![("suite", None)] } else { runs };
    [(JUNIT, junit::render(&runs)), (MARKDOWN, as_markdown(summary)), (HTML, as_html(summary))]
}

pub fn as_json(summary: &Summary) -> serde_json::Value {
    let run = |member: &Member| json!({"member": member.name, "report": member.report()});
    let runs: Vec<_> = summary.members.iter().map(run).collect();
    json!({"schema": Report::SCHEMA, "verdict": summary.verdict(), "notes": summary.notes, "runs": runs})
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
