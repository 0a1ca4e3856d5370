//! `report.md`: short enough for a comment, and complete enough for a vendor's bug tracker.
//!
//! Prompts, model output, names and logs go in code spans and fences, where nothing is markup,
//! a link or a mention.

use super::phrases::{self, ONSET_MARK};
use super::setup;
use crate::data::{Finding, Report};
use crate::support::{escape::terminal_line, words};

const FINDINGS_SHOWN: usize = 5;
const ERRORS_SHOWN: usize = 3;
const LOG_LINES_SHOWN: usize = 12;
const REMARKS_SHOWN: usize = 8;
const SENTENCE_COLUMNS: usize = 400;
const LINE_COLUMNS: usize = 200;
const EXAMPLE_COLUMNS: usize = 40;

pub fn render(report: &Report) -> String {
    let mut blocks = vec![
        format!(
            "## logitdiff {}: {}",
            phrases::outcome(report.verdict, report.passes_as_known()),
            text(&report.summary)
        ),
        format!(
            "Model {} in {} on {}, scenario {}, {}",
            code(&report.model.name),
            report.precision.to_string(),
            text(&phrases::backend(&report.backend.name)),
            code(&report.scenario),
            text(&phrases::moment(&report.started)),
        ),
    ];
    for (index, own) in phrases::by_urgency(report).take(FINDINGS_SHOWN) {
        blocks.extend(finding(report, index, own));
    }
    blocks.extend(more(report.findings.len(), FINDINGS_SHOWN, "finding"));
    blocks.extend(errors(report));
    blocks.extend(batches(report));
    blocks.extend(remarks(report));
    blocks.push("To repeat it:".into());
    blocks.push(fenced("sh", [terminal_line(&report.command)]));
    let versions = setup::versions(report);
    let lines = versions.iter().chain(&report.backend.facts);
    let lines = fenced("text", lines.map(|(name, value)| line(&format!("{name}: {value}"))));
    blocks.push(format!("<details><summary>Versions</summary>\n\n{lines}\n\n</details>"));
    blocks.join("\n\n") + "\n"
}

fn more(all: usize, shown: usize, noun: &str) -> Option<String> {
    (all > shown)
        .then(|| format!("report.json has {}.", words::count(all - shown, &format!("more {noun}"))))
}

fn finding(report: &Report, index: usize, finding: &Finding) -> Vec<String> {
    let known = if finding.known.is_some() { "Known failure: " } else { "" };
    let cause = finding.cause.as_deref().map_or_else(|| "not confirmed".into(), code);
    let meaning = text(finding.meaning.as_deref().unwrap_or_default());
    let mut points = vec![format!("- **Cause:** {cause}. {meaning}").trim_end().to_owned()];
    points.extend(finding.known.iter().map(|why| format!("- **Known:** {}", text(why))));
    if !finding.evidence.is_empty() {
        let sentences: Vec<String> = finding.evidence.iter().take(4).map(|s| text(s)).collect();
        points.push(format!("- **Evidence:** {}", sentences.join(" ")));
    }
    points.extend(report.layers_of(index).map(|it| format!("- **Layers:** {}", text(&it.summary))));
    points.extend(finding.advice.iter().map(|advice| format!("- **Try:** {}", prose(advice))));
    let mut blocks = vec![format!("### {known}{}", text(&finding.summary)), points.join("\n")];
    if let Some((example, row)) = phrases::example(report, index) {
        blocks.push(format!(
            "Batch {}, slot {}, prompt {}; `{ONSET_MARK}` marks step {}, position {}{}:",
            row.batch,
            row.slot,
            code(&row.prompt),
            row.step,
            row.position,
            phrases::example_note(example, row)
        ));
        let before = words::ending(&terminal_line(&example.before), EXAMPLE_COLUMNS);
        let side = |(name, after): (&str, &String)| {
            let after = words::beginning(&terminal_line(after), 2 * EXAMPLE_COLUMNS);
            format!("{name:9}  {before}{ONSET_MARK}{after}")
        };
        let sides = [("device", &example.device), ("reference", &example.reference)];
        blocks.push(fenced("text", sides.map(side)));
    }
    blocks.extend(finding.known_failure_entry.iter().map(|entry| {
        let entry = fenced("toml", entry.lines().map(line));
        format!(
            "<details><summary>To list it as a known failure</summary>\n\n{entry}\n\n</details>"
        )
    }));
    blocks
}

fn errors(report: &Report) -> Vec<String> {
    let mut blocks = Vec::new();
    for (batches, failure) in phrases::errors(report).take(ERRORS_SHOWN) {
        blocks.push(match batches {
            Some(batches) => format!("### {batches}: the backend broke"),
            None => "### The backend could not start".into(),
        });
        let message = failure.message.lines().take(LOG_LINES_SHOWN);
        let lines = message.chain(phrases::log_tail(failure, LOG_LINES_SHOWN));
        blocks.push(fenced("text", lines.map(line)));
        blocks.extend(failure.remedy.iter().map(|remedy| format!("**Try:** {}", prose(remedy))));
    }
    blocks.extend(more(phrases::errors(report).count(), ERRORS_SHOWN, "error"));
    blocks
}

fn batches(report: &Report) -> Option<String> {
    let mut table = "| Batch | Verdict | Rows | Wrong slots | Error / rounding noise |\n\
        |--:|---|--:|---|---|"
        .to_owned();
    for batch in &report.batches {
        let verdict = phrases::verdict(batch.verdict).to_lowercase();
        let slots = words::beginning(&phrases::wrong_slots(batch), EXAMPLE_COLUMNS);
        let note = phrases::batch_note(batch);
        table += &format!("\n| {} | {verdict} | {} | {slots} | {note} |", batch.batch, batch.rows);
    }
    (!report.batches.is_empty()).then_some(table)
}

fn remarks(report: &Report) -> Option<String> {
    let unseen = phrases::could_miss(report).map(|unseen| format!("- **Could miss:** {unseen}"));
    let mut points: Vec<String> = unseen.into_iter().collect();
    for (label, all) in [("Note", &report.notes), ("Not checked", &report.not_checked)] {
        let shown = all.iter().take(REMARKS_SHOWN).map(|remark| prose(remark));
        let rest = more(all.len(), REMARKS_SHOWN, "remark");
        points.extend(shown.chain(rest).map(|remark| format!("- **{label}:** {remark}")));
    }
    (!points.is_empty()).then(|| points.join("\n"))
}

fn line(raw: &str) -> String {
    words::beginning(&terminal_line(raw), LINE_COLUMNS)
}

/// A sentence that shows as it is written.
pub fn text(raw: &str) -> String {
    let word = |word: &str| {
        // No backslash stops a mention, an issue number or an address from becoming a link.
        if word.contains(['@', '#']) || word.contains("://") || word.contains("www.") {
            return code(word);
        }
        let is_markup = |c: char| "\\`*_[]<>&|~$".contains(c);
        word.chars().flat_map(|c| is_markup(c).then_some('\\').into_iter().chain([c])).collect()
    };
    let sentence = words::beginning(&terminal_line(raw), SENTENCE_COLUMNS);
    sentence.split(' ').map(word).collect::<Vec<_>>().join(" ")
}

/// As [`text`], but a command between backticks shows as code.
fn prose(raw: &str) -> String {
    let parts: Vec<&str> = raw.split('`').collect();
    let is_plain = |part: &&str| !part.is_empty() && !part.contains(['@', '#']);
    let is_paired = parts.len() % 2 == 1 && parts[..parts.len() - 1].iter().all(is_plain);
    if !is_paired || raw.len() > SENTENCE_COLUMNS {
        return text(raw);
    }
    let part = |(index, part): (usize, &str)| if index % 2 == 1 { code(part) } else { text(part) };
    parts.into_iter().enumerate().map(part).collect()
}

pub fn code(raw: &str) -> String {
    let content = line(raw);
    let ticks = "`".repeat(longest_ticks(&content) + 1);
    let pad = if ticks.len() > 1 || content.is_empty() { " " } else { "" };
    format!("{ticks}{pad}{content}{pad}{ticks}")
}

pub fn fenced(language: &str, lines: impl IntoIterator<Item = String>) -> String {
    let content = lines.into_iter().collect::<Vec<_>>().join("\n");
    let fence = "`".repeat((longest_ticks(&content) + 1).max(3));
    format!("{fence}{language}\n{content}\n{fence}")
}

fn longest_ticks(content: &str) -> usize {
    content.split(|c| c != '`').map(str::len).max().unwrap_or(0)
}
