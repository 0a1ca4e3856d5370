//! The report on one screen.

use console::{Style, measure_text_width, truncate_str};

use super::{BatchSummary, Example, Report, words};
use crate::escape::terminal_line;
use crate::trace::Pass;
use crate::verdict::{Finding, Verdict};

const FINDINGS_SHOWN: usize = 3;
const LOG_LINES_SHOWN: usize = 6;
const SLOTS_A_LINE: usize = 32;
const ONSET_MARK: &str = ">>";

struct Screen {
    lines: Vec<String>,
    width: usize,
    colour: bool,
}

pub fn render(report: &Report, width: usize, colour: bool) -> String {
    let mut screen = Screen { lines: Vec::new(), width: width.clamp(40, 120), colour };
    screen.header(report);
    screen.grid(&report.batches);
    for (index, finding) in report.findings.iter().enumerate().take(FINDINGS_SHOWN) {
        let example = report.examples.iter().find(|example| example.finding == index);
        screen.finding(finding, example.filter(|_| index == 0));
    }
    if let more @ 1.. = report.findings.len().saturating_sub(FINDINGS_SHOWN) {
        screen.wrapped("", &format!("{} more in report.json", words::count(more, "finding")));
    }
    screen.errors(report);
    screen.footer(report);
    screen.lines.join("\n") + "\n"
}

impl Screen {
    fn paint(&self, verdict: Verdict, text: &str) -> String {
        let style = match verdict {
            Verdict::Pass => Style::new().green(),
            Verdict::Fail => Style::new().red(),
            Verdict::Error | Verdict::Inconclusive => Style::new().yellow(),
        };
        style.bold().force_styling(self.colour).apply_to(text).to_string()
    }

    fn gap(&mut self) {
        self.lines.push(String::new());
    }

    /// Breaks at spaces, with later lines indented under the label.
    fn wrapped(&mut self, label: &str, text: &str) {
        let indent = measure_text_width(label);
        let mut line = label.to_owned();
        for (index, word) in terminal_line(text).split(' ').enumerate() {
            if index > 0 && measure_text_width(&line) + 1 + measure_text_width(word) > self.width {
                self.lines.push(std::mem::replace(&mut line, " ".repeat(indent)));
            } else if index > 0 {
                line.push(' ');
            }
            line.push_str(word);
        }
        self.lines.push(line);
    }

    fn header(&mut self, report: &Report) {
        let verdict = self.paint(report.verdict, &format!("{:?}", report.verdict).to_uppercase());
        self.wrapped(&format!("{verdict}  "), &report.summary);
        let Report { backend, model, precision, scenario, .. } = report;
        let simulated = if backend.name == "sim" { " (a simulator, not a device)" } else { "" };
        let (name, dtype) = (&backend.name, precision.dtype);
        self.wrapped("", &format!("{} in {dtype} on {name}{simulated}, {scenario}", model.name));
    }

    fn grid(&mut self, batches: &[BatchSummary]) {
        if batches.iter().all(|batch| batch.rows == 0) {
            return;
        }
        self.gap();
        let widest =
            batches.iter().map(|batch| batch.slots.len()).max().unwrap_or(0).min(SLOTS_A_LINE);
        let legend = "slots (. clean, x some rows, X all)";
        let column = (widest + widest.saturating_sub(1) / 8).max(legend.len());
        self.lines.push(format!("batch  {legend:column$}  error / rounding noise"));
        for batch in batches {
            for (line, slots) in batch.slots.chunks(SLOTS_A_LINE).enumerate() {
                let mark = |slot: &super::SlotSummary| match slot.flagged {
                    _ if slot.rows == 0 => "-".to_owned(),
                    0 => ".".to_owned(),
                    flagged => {
                        self.paint(Verdict::Fail, if flagged < slot.rows { "x" } else { "X" })
                    }
                };
                let eights: Vec<String> =
                    slots.chunks(8).map(|s| s.iter().map(mark).collect()).collect();
                let marks =
                    console::pad_str(&eights.join(" "), column, console::Alignment::Left, None)
                        .into_owned();
                self.lines.push(match line {
                    0 => format!("{:>5}  {marks}  {}", batch.batch, note(batch)),
                    _ => format!("       {}", marks.trim_end()),
                });
            }
        }
    }

    fn finding(&mut self, finding: &Finding, example: Option<&Example>) {
        self.gap();
        self.wrapped("", &finding.summary);
        let cause = finding.cause.as_deref().unwrap_or("not confirmed");
        let evidence = finding.evidence.last().map_or("", String::as_str);
        self.wrapped("  cause      ", format!("{cause}. {evidence}").trim_end());
        if let Some(advice) = &finding.advice {
            self.wrapped("  try        ", advice);
        }
        let Some(example) = example else { return };
        let Some(row) = finding.rows.iter().find(|row| row.row == Some(example.row)) else {
            return;
        };
        let forced = if row.pass == Some(Pass::Forced) { " (picks on forced text)" } else { "" };
        let place = format!("batch {}, slot {}, prompt {:?}", row.batch, row.slot, row.prompt);
        self.wrapped(
            "  example    ",
            &format!("{place}; {ONSET_MARK} marks step {}{forced}", row.step),
        );
        let room = self.width - "  reference  ".len() - ONSET_MARK.len();
        let before = ending(&terminal_line(&example.before), room / 3);
        let room = room - measure_text_width(&before);
        for (side, text, verdict) in [
            ("device   ", &example.device, Verdict::Fail),
            ("reference", &example.reference, Verdict::Pass),
        ] {
            let after = format!("{ONSET_MARK}{}", truncate_str(&terminal_line(text), room, "..."));
            self.lines.push(format!("  {side}  {before}{}", self.paint(verdict, &after)));
        }
    }

    fn errors(&mut self, report: &Report) {
        for same in report.errors.chunk_by(|a, b| a.failure.message == b.failure.message) {
            self.gap();
            let failure = &same[0].failure;
            let label = match words::list(same.iter().filter_map(|error| error.batch)) {
                batches if batches.is_empty() => String::new(),
                batches => format!("Batch {batches}: "),
            };
            let message = words::capitalised(&format!("{label}{}", failure.message));
            message.lines().for_each(|line| self.wrapped("", line));
            let tail: Vec<&str> = failure.log_tail.iter().flat_map(|tail| tail.lines()).collect();
            for line in &tail[tail.len().saturating_sub(LOG_LINES_SHOWN)..] {
                self.lines.push(format!("  | {}", terminal_line(line)));
            }
            for (label, text) in
                [("  log        ", &failure.log), ("  try        ", &failure.remedy)]
            {
                text.iter()
                    .flat_map(|text| text.lines())
                    .for_each(|line| self.wrapped(label, line));
            }
        }
    }

    fn footer(&mut self, report: &Report) {
        self.gap();
        if let Some(unseen) = report.sensitivity {
            let [all, row, step] =
                [unseen.in_every_row, unseen.in_one_row, unseen.in_one_step].map(words::times);
            let limits =
                format!("{all}x the noise in every row, {row}x in one row, or {step}x in one step");
            self.wrapped("Could miss   ", &format!("an error under {limits}"));
        }
        let is_all_broken =
            report.batches.iter().all(|batch| batch.rows == 0) && !report.errors.is_empty();
        for gap in report.not_checked.iter().filter(|_| !is_all_broken) {
            self.wrapped("Not checked  ", gap);
        }
        self.lines.push(format!("Repeat       {}", terminal_line(&report.command)));
    }
}

fn note(batch: &BatchSummary) -> String {
    let level = batch.level.map_or_else(|| "no logits".into(), |level| words::times(level) + "x");
    match (batch.verdict, batch.harmless_flips) {
        (Verdict::Error, _) => "the backend broke".into(),
        (Verdict::Inconclusive, _) => "not finished".into(),
        (Verdict::Pass, flips @ 1..) => {
            format!("{level}, {}", words::count(flips, "harmless flip"))
        }
        _ => level,
    }
}

/// As much of the end of `text` as fits in `width` columns.
fn ending(text: &str, width: usize) -> String {
    let reversed = |text: &str| text.chars().rev().collect::<String>();
    reversed(&truncate_str(&reversed(text), width, "..."))
}
