//! One summary of a suite's reports, in each format.

use serde_json::json;

use super::page::{self, HTML, JUNIT, MARKDOWN, RUNS};
use super::terminal::Screen;
use super::{html, junit, markdown, phrases};
use crate::data::{Report, Scenario, Verdict};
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

    fn is_family(&self) -> bool {
        self.report().is_some_and(|report| report.scenario.ends_with(Scenario::OF_FAMILY))
    }

    /// The engine gave no row of this family, which is no fault of a suite that tries them all.
    fn is_not_loaded(&self) -> bool {
        let has_no_rows = |it: &Report| it.batches.iter().all(|batch| batch.rows == 0);
        self.is_family()
            && self.verdict() == Verdict::Error
            && self.report().is_some_and(has_no_rows)
    }

    /// A family's outcome, and its first trouble.
    fn as_family(&self) -> (&'static str, String) {
        let word = match self.verdict() {
            _ if self.is_not_loaded() => "not loaded",
            Verdict::Pass if self.outcome() == "KNOWN" => "known",
            Verdict::Pass => return ("right", String::new()),
            Verdict::Fail => "wrong",
            Verdict::Error => "broke",
            Verdict::Inconclusive => return ("unclear", self.summary().to_owned()),
        };
        (word, self.troubles().into_iter().next().unwrap_or_default())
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
            let place = finding.location.as_ref().map(|it| it.summary.trim_end_matches('.'));
            let summary = Vec::from_iter([&*finding.summary].into_iter().chain(place)).join(". ");
            phrases::tagged(&summary, cause, phrases::multiple(finding).as_deref(), known)
        });
        let errors = phrases::errors(report)
            .map(|it| words::capitalised(it.failure.message.lines().next().unwrap_or("")));
        findings.chain(errors).chain(report.notes.iter().cloned()).collect()
    }
}

impl Summary {
    pub fn new(mut members: Vec<Member>, notes: Vec<String>) -> Self {
        members.sort_by(|a, b| a.name.cmp(&b.name));
        Self { members, notes }
    }

    pub fn verdict(&self) -> Verdict {
        let loaded = self.members.iter().filter(|member| !member.is_not_loaded());
        let of_none = if self.members.is_empty() { Verdict::Inconclusive } else { Verdict::Error };
        loaded.map(Member::verdict).max().unwrap_or(of_none)
    }

    fn is_of_families(&self) -> bool {
        self.members.iter().any(Member::is_family)
    }

    fn known(&self) -> usize {
        self.members.iter().filter_map(Member::report).filter(|it| it.passes_as_known()).count()
    }

    fn outcome(&self) -> &'static str {
        phrases::outcome(self.verdict(), self.known() > 0)
    }

    fn headline(&self) -> String {
        if self.is_of_families() {
            let words: Vec<&str> =
                worst_first(&self.members).iter().map(|it| it.as_family().0).collect();
            let counts = words.chunk_by(|a, b| a == b).map(|it| format!("{} {}", it.len(), it[0]));
            return format!("Families: {}", words::list(counts));
        }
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
    members.sort_by_key(|member| (member.is_not_loaded(), std::cmp::Reverse(member.verdict())));
    members
}

/// Each with the name of its file.
pub fn renderings(summary: &Summary) -> [(&'static str, String); 3] {
    let loaded = summary
        .members
        .iter()
        .filter(|m| !m.is_not_loaded() || summary.verdict() == Verdict::Error);
    let runs: Vec<_> = loaded.map(|m| (m.name.as_str(), m.report())).collect();
    let runs = if runs.is_empty() { vec![("suite", None)] } else { runs };
    let comment = as_markdown(summary, markdown::COMMENT_BYTES);
    [(JUNIT, junit::render(&runs)), (MARKDOWN, comment), (HTML, as_html(summary))]
}

pub fn as_json(summary: &Summary) -> serde_json::Value {
    // By way of text, so that an f32 has the digits that it has in the member's own report.
    let run = |member: &Member| {
        let text = serde_json::to_string(&member.report()).unwrap_or_default();
        let mut run =
            json!({"member": member.name, "report": text.parse::<serde_json::Value>().ok()});
        if summary.is_of_families() {
            run["outcome"] = member.as_family().0.into();
        }
        run
    };
    let runs: Vec<_> = summary.members.iter().map(run).collect();
    json!({"schema": Report::SCHEMA, "verdict": summary.verdict(), "notes": summary.notes, "runs": runs})
}

pub fn as_terminal(summary: &Summary, width: usize, colour: bool) -> String {
    let (mut screen, members) = (Screen::new(width, colour), &summary.members);
    let label = screen.paint_outcome(summary.verdict(), summary.outcome()) + "  ";
    screen.wrapped(&label, &summary.headline());
    screen.gap();
    if summary.is_of_families() {
        let columns = members.iter().map(|member| member.name.len()).max().unwrap_or(0);
        for member in worst_first(members) {
            let (word, trouble) = member.as_family();
            let verdict =
                if member.is_not_loaded() { Verdict::Inconclusive } else { member.verdict() };
            let word = screen.paint_outcome(verdict, &format!("{word:10}"));
            screen.wrapped(&format!("{:columns$}  {word}  ", member.name), &trouble);
        }
        return screen.text();
    }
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
    let troubled = || {
        reports()
            .filter(|(_, report)| report.verdict != Verdict::Pass)
            .filter(|(it, _)| !it.is_not_loaded())
    };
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
            if member.is_not_loaded() { "NOT LOADED" } else { member.outcome() },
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
            "summary": if member.is_not_loaded() { "Not loaded by this engine" } else { member.summary() },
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
