//! The report on one screen.

use console::{Style, measure_text_width, truncate_str};

use super::phrases::{self, ONSET_MARK};
use crate::data::{
    BatchSummary, Example, Finding, FlaggedRow, Layers, Report, SlotSummary, Verdict,
};
use crate::support::{escape::terminal_line, words};

const FINDINGS_SHOWN: usize = 3;
const LOG_LINES_SHOWN: usize = 6;
const SLOTS_A_LINE: usize = 32;

pub(super) struct Screen {
    lines: Vec<String>,
    width: usize,
    colour: bool,
}

pub fn render(report: &Report, width: usize, colour: bool) -> String {
    let mut screen = Screen::new(width, colour);
    screen.header(report);
    screen.grid(&report.batches);
    for (rank, (index, finding)) in phrases::by_urgency(report).take(FINDINGS_SHOWN).enumerate() {
        let example = phrases::example(report, index);
        let example = example.filter(|_| rank == 0 && finding.known.is_none());
        screen.finding(finding, report.layers_of(index), example);
    }
    if let more @ 1.. = report.findings.len().saturating_sub(FINDINGS_SHOWN) {
        screen.wrapped("", &format!("{} more in report.json", words::count(more, "finding")));
    }
    screen.errors(report);
    screen.footer(report);
    screen.text()
}

impl Screen {
    pub(super) fn new(width: usize, colour: bool) -> Self {
        Self { lines: Vec::new(), width: width.clamp(40, 120), colour }
    }

    pub(super) fn text(self) -> String {
        self.lines.join("\n") + "\n"
    }

    pub(super) fn paint(&self, verdict: Verdict, text: &str) -> String {
        let style = match verdict {
            Verdict::Pass => Style::new().green(),
            Verdict::Fail => Style::new().red(),
            Verdict::Error | Verdict::Inconclusive => Style::new().yellow(),
        };
        style.bold().force_styling(self.colour).apply_to(text).to_string()
    }

    /// A known failure is not green.
    pub(super) fn paint_outcome(&self, verdict: Verdict, outcome: &str) -> String {
        let is_known = outcome.trim_end() != phrases::verdict(verdict);
        self.paint(if is_known { Verdict::Inconclusive } else { verdict }, outcome)
    }

    pub(super) fn gap(&mut self) {
        self.lines.push(String::new());
    }

    /// Breaks at spaces, with later lines indented under the label.
    pub(super) fn wrapped(&mut self, label: &str, text: &str) {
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
        let outcome = phrases::outcome(report.verdict, report.passes_as_known());
        let verdict = self.paint_outcome(report.verdict, outcome);
        self.wrapped(&format!("{verdict}  "), &report.summary);
        self.wrapped("", &phrases::subject(report));
    }

    fn grid(&mut self, batches: &[BatchSummary]) {
        if batches.iter().all(|batch| batch.rows == 0) {
            return;
        }
        let widest =
            batches.iter().map(|batch| batch.slots.len()).max().unwrap_or(0).min(SLOTS_A_LINE);
        let legend = "slots (. clean, x partly, X wrong)";
        let column = (widest + widest.saturating_sub(1) / 8).max(legend.len());
        self.lines.push(format!("batch  {legend:column$}  result"));
        for batch in batches {
            for (line, slots) in batch.slots.chunks(SLOTS_A_LINE).enumerate() {
                let mark = |slot: &SlotSummary| match slot.flagged {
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
                    0 => format!("{:>5}  {marks}  {}", batch.batch, phrases::batch_note(batch)),
                    _ => format!("       {}", marks.trim_end()),
                });
            }
        }
    }

    fn finding(
        &mut self,
        finding: &Finding,
        layers: Option<&Layers>,
        example: Option<(&Example, &FlaggedRow)>,
    ) {
        self.gap();
        self.wrapped("", &finding.summary);
        if let Some(reason) = &finding.known {
            self.wrapped("  known      ", reason);
        }
        phrases::size(finding).iter().for_each(|size| self.wrapped("  size       ", size));
        let cause = finding.cause.as_deref().unwrap_or("not confirmed");
        let evidence = finding.evidence.last().map_or("", String::as_str);
        self.wrapped("  cause      ", format!("{cause}. {evidence}").trim_end());
        if let Some(layers) = layers {
            self.wrapped("  layers     ", &layers.summary);
        }
        if let Some(advice) = &finding.advice {
            self.wrapped("  try        ", advice);
        }
        let Some((example, row)) = example else { return };
        let place = format!("batch {}, slot {}, prompt {:?}", row.batch, row.slot, row.prompt);
        let mark =
            format!("{ONSET_MARK} marks step {}{}", row.step, phrases::example_note(example, row));
        self.wrapped("  example    ", &format!("{place}; {mark}"));
        let room = self.width - "  reference  ".len() - ONSET_MARK.len();
        let before = words::ending(&terminal_line(&example.before), room / 3);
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
        for (batches, failure) in phrases::errors(report) {
            self.gap();
            let label = batches.map_or_else(String::new, |batches| format!("{batches}: "));
            let message = words::capitalised(&format!("{label}{}", failure.message));
            message.lines().for_each(|line| self.wrapped("", line));
            for line in phrases::log_tail(failure, LOG_LINES_SHOWN) {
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
        if let Some((sentence, changes)) = phrases::last_pass(report) {
            self.wrapped("History      ", format!("{sentence} {}", changes.join("; ")).trim_end());
        }
        // A mean over sound and broken rows says little, and a failure needs the room.
        if report.findings.iter().all(|finding| finding.uniform) {
            phrases::quality(report).iter().for_each(|it| self.wrapped("Quality      ", it));
        }
        report.covered.iter().for_each(|it| self.wrapped("Covered      ", &it.summary));
        let is_all_broken =
            report.batches.iter().all(|batch| batch.rows == 0) && !report.errors.is_empty();
        let unseen = phrases::could_miss(report);
        for gap in report.not_checked.iter().chain(&unseen).filter(|_| !is_all_broken) {
            self.wrapped("Not checked  ", gap);
        }
        for note in report.notes.iter().chain(&phrases::near_ties(report)) {
            self.wrapped("Note         ", note);
        }
        if let terms @ [_, ..] = &phrases::terms(report)[..] {
            self.wrapped("Terms        ", &terms.join(" "));
        }
        self.lines.push(format!("Repeat       {}", terminal_line(&report.command)));
    }
}
