//! One summary of a suite's reports, in each format.

use serde_json::json;

use super::page::{self, HTML, JUNIT, MARKDOWN, RUNS};
use super::terminal::Screen;
use super::{html, junit, markdown, phrases};
use crate::data::{Report, Verdict};
use crate::support::words;

const MEMBERS_LISTED: usize = 40;
/// Later members' details are folded away.
const MEMBERS_OPEN: usize = 3;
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
            let (cause, known) = (finding.cause.as_deref(), finding.known.as_deref());
            phrases::tagged(&finding.summary, cause, phrases::multiple(finding).as_deref(), known)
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
    let comment = as_markdown(summary, markdown::COMMENT_BYTES);
    [(JUNIT, junit::render(&runs)), (MARKDOWN, comment), (HTML, as_html(summary))]
}

pub fn as_json(summary: &Summary) -> serde_json::Value {
    // By way of text, so that an f32 has the digits that it has in the member's own report.
    let run = |member: &Member| {
        let text = serde_json::to_string(&member.report()).unwrap_or_default();
        json!({"member": member.name, "report": text.parse::<serde_json::Value>().ok()})
    };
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
        let history = member.report().and_then(phrases::last_pass);
        let history =
            history.map(|(sentence, changes)| format!("{sentence} {}", changes.join("; ")));
        for line in member.troubles().iter().take(LINES_A_MEMBER).chain(&history) {
            screen.wrapped(&" ".repeat(columns + 4), line.trim_end());
        }
    }
    summary.notes.iter().for_each(|note| screen.wrapped("Note  ", note));
    screen.text()
}

/// A list of the members, then each that did not pass in full, as far as `room` bytes go.
pub fn as_markdown(summary: &Summary, room: usize) -> String {
    let title = format!("## logitdiff {}: {}", summary.outcome(), summary.headline());
    let members = worst_first(&summary.members);
    let reports = || members.iter().filter_map(|member| Some((member, member.report()?)));
    let troubled = || reports().filter(|(_, report)| report.verdict != Verdict::Pass);
    let details = troubled().enumerate().map(|(rank, (member, report))| {
        let heading = format!("### {} {}", member.outcome(), markdown::code(&member.name));
        let body = markdown::fit(markdown::body(report, "####"), room / 3);
        match rank < MEMBERS_OPEN {
            true => format!("{heading}\n\n{body}"),
            false => {
                format!("{heading}\n\n<details><summary>Details</summary>\n\n{body}\n</details>")
            }
        }
    });
    let terms =
        troubled().filter_map(|(_, report)| markdown::terms(report)).max_by_key(String::len);
    let list = markdown::fit(listed(summary), room / 3);
    markdown::fit([title, list].into_iter().chain(details).chain(terms), room)
}

fn listed(summary: &Summary) -> Vec<String> {
    let item = |member: &Member| {
        let backend = member.report().map(|report| phrases::backend(&report.backend.name));
        let troubles = member.troubles().into_iter().take(LINES_A_MEMBER);
        format!(
            "- **{}** {}{}: {}{}",
            member.outcome(),
            markdown::code(&member.name),
            backend.map_or_else(String::new, |name| format!(" on {}", markdown::text(&name))),
            markdown::text(member.summary()),
            troubles
                .map(|trouble| format!("\n  - {}", markdown::text(&trouble)))
                .collect::<String>()
        )
    };
    let members = worst_first(&summary.members).into_iter().take(MEMBERS_LISTED);
    let mut items: Vec<String> = members.map(item).collect();
    if let more @ 1.. = summary.members.len().saturating_sub(MEMBERS_LISTED) {
        items.push(format!("- {}, none of them worse", words::count(more, "more run")));
    }
    items.extend(summary.notes.iter().map(|note| format!("- **Note:** {}", markdown::text(note))));
    items
}

fn as_html(summary: &Summary) -> String {
    let member = |member: &Member| {
        json!({
            "name": member.name,
            "outcome": member.outcome().to_lowercase(),
            "summary": member.summary(),
            "troubles": member.troubles(),
            "last_pass": member.report().and_then(html::last_pass),
            "subject": member.report().map(phrases::subject),
            "link": member.report().map(|_| page::link([RUNS, &member.name, HTML])),
        })
    };
    let listed: Vec<_> = worst_first(&summary.members).into_iter().map(member).collect();
    let trend = |member: &Member| html::trend_link(member.report()?, &[RUNS, &member.name]);
    let context = json!({
        "parents": Vec::from_iter(summary.members.iter().find_map(trend)),
        "outcome": summary.outcome().to_lowercase(),
        "headline": summary.headline(),
        "notes": summary.notes,
        "members": listed,
    });
    page::render("suite.html", context)
}
