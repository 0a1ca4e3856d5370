//! `report.md`: short enough for a comment, and complete enough for a vendor's bug tracker.
//!
//! Prompts, model output, names and logs go in code spans and fences, where nothing is markup,
//! a link or a mention.

use super::contrast::PARTING_MARK;
use super::wording::Wording;
use super::{location, phrases, setup};
use crate::data::{Finding, Report};
use crate::support::{escape::terminal_line, words};

/// GitHub takes a comment of up to 65,536 characters.
pub const COMMENT_BYTES: usize = 60_000;
const LEFT_OUT: &str = "Some details were left out to fit a comment: see report.html.";
const FINDINGS_SHOWN: usize = 5;
const ERRORS_SHOWN: usize = 3;
const LOG_LINES_SHOWN: usize = 12;
const REMARKS_SHOWN: usize = 8;
const CHANGES_SHOWN: usize = 20;
const RUNS_SHOWN: usize = 8;
const SENTENCE_COLUMNS: usize = 400;
const LINE_COLUMNS: usize = 200;
const EXAMPLE_COLUMNS: usize = 40;

/// In at most `room` bytes.
pub fn render(report: &Report, room: usize) -> String {
    let outcome = phrases::outcome(report.verdict, report.passes_as_known());
    let title = format!("## logitdiff {outcome}: {}", text(&report.summary));
    fit([title].into_iter().chain(body(report, "###")).chain(terms(report)), room)
}

/// Joins the blocks that fit in `room` bytes, and says if any were left out.
pub fn fit(blocks: impl IntoIterator<Item = String>, room: usize) -> String {
    let (mut kept, mut is_whole) = (String::new(), true);
    for block in blocks {
        let block = format!("{}\n\n", block.trim_end());
        match kept.len() + block.len() + LEFT_OUT.len() < room {
            true => kept += &block,
            false => is_whole = false,
        }
    }
    kept += if is_whole { "" } else { LEFT_OUT };
    kept.trim_end().to_owned() + "\n"
}

pub fn terms(report: &Report) -> Option<String> {
    let terms = phrases::terms(report);
    (!terms.is_empty()).then(|| format!("<sub>{}</sub>", text(&terms.join(" "))))
}

/// All but the title, with headings that start with `hashes`.
pub fn body(report: &Report, hashes: &str) -> Vec<String> {
    let mut blocks = vec![format!(
        "Model {} in {} on {}, scenario {}, {}",
        code(&report.model.name),
        text(&report.numerics.unwrap_or(report.precision).to_string()),
        text(&phrases::backend(&report.backend.name)),
        code(&report.scenario),
        text(&phrases::moment(&report.started)),
    )];
    let sides = phrases::recordings(report).into_iter();
    let sides = Vec::from_iter(sides.map(|(label, it)| format!("- **{label}:** {}", text(&it))));
    blocks.extend((!sides.is_empty()).then(|| sides.join("\n")));
    blocks.extend(history(report));
    for (index, own) in phrases::by_urgency(report).take(FINDINGS_SHOWN) {
        blocks.push(format!("{hashes} {}", finding(report, index, own).join("\n\n")));
    }
    blocks.extend(more(report.findings.len(), FINDINGS_SHOWN, "finding"));
    blocks.extend(errors(report, hashes));
    blocks.extend(batches(report));
    blocks.extend(remarks(report));
    blocks.push(format!("To repeat it:\n\n{}", fenced("sh", [terminal_line(&report.command)])));
    let versions = setup::versions(report);
    let lines = versions.iter().chain(&report.backend.facts);
    let lines = fenced("text", lines.map(|(name, value)| line(&format!("{name}: {value}"))));
    blocks.push(format!("<details><summary>Versions</summary>\n\n{lines}\n\n</details>"));
    blocks
}

fn history(report: &Report) -> Option<String> {
    let codes = |changes: &[String]| {
        let shown: Vec<String> = changes.iter().take(CHANGES_SHOWN).map(|it| code(it)).collect();
        let rest = more(changes.len(), CHANGES_SHOWN, "change").map(|rest| format!(". {rest}"));
        shown.join(", ") + &rest.unwrap_or_default()
    };
    let (sentence, changes) = phrases::last_pass(report)?;
    let mut lines = vec![format!("{} {}", text(&sentence), codes(&changes)), String::new()];
    let since = report.history.as_ref()?.last_pass.as_ref().map_or(&[][..], |pass| &pass.since);
    if since.len() > 1 {
        lines.extend(since.iter().take(RUNS_SHOWN).map(|run| {
            let changes: Vec<String> = run.changes.iter().map(ToString::to_string).collect();
            let after = (!changes.is_empty()).then(|| format!(", after {}", codes(&changes)));
            let (when, verdict) = (phrases::moment(&run.started), phrases::verdict(run.verdict));
            let summary = text(&run.summary) + &after.unwrap_or_default();
            format!("- {} **{verdict}** {summary}", text(&when))
        }));
        lines.extend(more(since.len(), RUNS_SHOWN, "run").map(|rest| format!("- {rest}")));
    }
    Some(lines.join("\n"))
}

fn more(all: usize, shown: usize, noun: &str) -> Option<String> {
    (all > shown)
        .then(|| format!("report.json has {}.", words::count(all - shown, &format!("more {noun}"))))
}

fn finding(report: &Report, index: usize, finding: &Finding) -> Vec<String> {
    let known = if finding.known.is_some() { "Known failure: " } else { "" };
    let cause = finding.cause.as_deref().map_or_else(|| location::no_cause(finding).into(), code);
    let meaning = text(finding.meaning.as_deref().unwrap_or_default());
    let place = finding.location.iter().map(|it| format!("- **Where:** {}", prose(&it.summary)));
    let size = phrases::size(report, finding).map(|it| format!("- **Size:** {it}"));
    let mut points = Vec::from_iter(place.chain(size));
    points.push(format!("- **Cause:** {cause}. {meaning}").trim_end().to_owned());
    points.extend(finding.known.iter().map(|why| format!("- **Known:** {}", text(why))));
    if !finding.evidence.is_empty() {
        // A location's evidence names modules between backticks. Other evidence may quote any text.
        let escape = if finding.location.is_some() { prose } else { text };
        let sentences: Vec<String> = finding.evidence.iter().take(4).map(|s| escape(s)).collect();
        points.push(format!("- **Evidence:** {}", sentences.join(" ")));
    }
    points.extend(report.layers_of(index).map(|it| format!("- **Layers:** {}", text(&it.summary))));
    points.extend(finding.advice.iter().map(|advice| format!("- **Try:** {}", prose(advice))));
    let mut blocks = vec![format!("{known}{}", text(&finding.summary)), points.join("\n")];
    if let Some((contrast, row)) = phrases::example(report, index)
        && let Some((shared, endings)) = contrast.lines(3 * EXAMPLE_COLUMNS)
    {
        let (wording, place) = (Wording::of(report), phrases::place(row, code(&row.prompt)));
        let place = words::capitalised(&place);
        blocks.push(format!("{place}; the texts part at `{PARTING_MARK}`{}:", contrast.note));
        let sides = [wording.device, wording.reference].into_iter().zip(endings);
        blocks.push(fenced("text", sides.map(|(side, own)| format!("{side:9}  {shared}{own}"))));
    }
    blocks.extend(finding.known_failure_entry.iter().map(|entry| {
        let entry = fenced("toml", entry.lines().map(line));
        format!(
            "<details><summary>To list it as a known failure</summary>\n\n{entry}\n\n</details>"
        )
    }));
    blocks
}

fn errors(report: &Report, hashes: &str) -> Vec<String> {
    let mut blocks = Vec::new();
    for crash in phrases::errors(report).take(ERRORS_SHOWN) {
        let failure = crash.failure;
        blocks.push(match &crash.batches {
            Some(batches) => format!("{hashes} {batches}: the backend broke"),
            None => format!("{hashes} The backend could not start"),
        });
        let mut lines = Vec::from_iter(failure.message.lines().take(LOG_LINES_SHOWN).map(line));
        for log in crash.logs(LOG_LINES_SHOWN).iter().take(ERRORS_SHOWN) {
            lines.push(line(&format!("--- {}: {}", log.label, log.path.unwrap_or("its end"))));
            lines.extend(log.tail.iter().map(|it| line(it)));
        }
        blocks.push(fenced("text", lines));
        blocks.extend(failure.remedy.iter().map(|remedy| format!("**Try:** {}", prose(remedy))));
    }
    blocks.extend(more(phrases::errors(report).count(), ERRORS_SHOWN, "error"));
    blocks
}

fn batches(report: &Report) -> Option<String> {
    let wrong = words::capitalised(Wording::of(report).wrong);
    let mut table =
        format!("| Batch | Verdict | Rows | {wrong} slots | Result |\n|--:|---|--:|---|---|");
    for batch in &report.batches {
        let verdict = phrases::outcome(batch.verdict, batch.flagged() > 0).to_lowercase();
        let slots = words::beginning(&phrases::wrong_slots(batch), EXAMPLE_COLUMNS);
        let note = phrases::batch_note(report, batch);
        table += &format!("\n| {} | {verdict} | {} | {slots} | {note} |", batch.batch, batch.rows);
    }
    (!report.batches.is_empty()).then_some(table)
}

fn remarks(report: &Report) -> Option<String> {
    let notes = [report.notes.clone(), Vec::from_iter(phrases::near_ties(report))].concat();
    let gaps = [report.not_checked.clone(), Vec::from_iter(phrases::could_miss(report))].concat();
    let covered = report.covered.iter().map(|it| format!("- **Covered:** {}", prose(&it.summary)));
    let quality = phrases::quality(report).map(|it| format!("- **Quality:** {}", text(&it)));
    let mut points: Vec<String> = quality.into_iter().chain(covered).collect();
    for (label, all) in [("Note", notes), ("Not checked", gaps)] {
        let shown = all.iter().take(REMARKS_SHOWN).map(|remark| prose(remark));
        let rest = more(all.len(), REMARKS_SHOWN, "remark");
        points.extend(shown.chain(rest).map(|remark| format!("- **{label}:** {remark}")));
    }
    (!points.is_empty()).then(|| points.join("\n"))
}

fn line(raw: &str) -> String {
    words::beginning(&terminal_line(raw), LINE_COLUMNS)
}

/// Escapes a sentence, so that none of it is read as markup.
pub fn text(raw: &str) -> String {
    let word = |word: &str| {
        // GitHub links mentions, issue numbers and addresses even when they are escaped.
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
pub fn prose(raw: &str) -> String {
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
