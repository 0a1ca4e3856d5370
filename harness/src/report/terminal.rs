//! The report on one screen.

use console::{Style, measure_text_width};

use super::contrast::{Contrast, PARTING_MARK};
use super::wording::Wording;
use super::{location, phrases};
use crate::data::{Finding, FlaggedRow, Layers, Report, SlotSummary, Verdict};
use crate::support::{escape::terminal_line, words};

const FINDINGS_SHOWN: usize = 3;
const LOG_LINES_SHOWN: usize = 6;
const SLOTS_PER_LINE: usize = 32;

pub(super) struct Screen {
    lines: Vec<String>,
    width: usize,
    colour: bool,
}

pub fn render(report: &Report, width: usize, colour: bool) -> String {
    let mut screen = Screen::new(width, colour);
    screen.header(report);
    for (rank, (index, finding)) in phrases::by_urgency(report).take(FINDINGS_SHOWN).enumerate() {
        let example = phrases::example(report, index);
        let example = example.filter(|_| rank == 0 && finding.known.is_none());
        screen.finding(report, finding, report.layers_of(index));
        example.iter().for_each(|(contrast, row)| screen.example(report, contrast, row));
    }
    if let more @ 1.. = report.findings.len().saturating_sub(FINDINGS_SHOWN) {
        screen.wrapped("", &format!("{} more in report.json", words::count(more, "finding")));
    }
    screen.errors(report);
    screen.grid(report);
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
        for (label, text) in phrases::recordings(report) {
            self.wrapped(&format!("{label:13}"), &text);
        }
    }

    fn grid(&mut self, report: &Report) {
        let (batches, wording) = (&report.batches, Wording::of(report));
        if batches.iter().all(|batch| batch.rows == 0) {
            return;
        }
        let widest =
            batches.iter().map(|batch| batch.slots.len()).max().unwrap_or(0).min(SLOTS_PER_LINE);
        let legend = match report.findings.is_empty() {
            true if report.verdict == Verdict::Pass => format!("slots (. {})", wording.clean),
            true => format!("slots (. {}, ? unsettled, - not run)", wording.clean),
            false => format!("slots (. {}, x partly, X {})", wording.clean, wording.wrong),
        };
        self.gap();
        let column = (widest + widest.saturating_sub(1) / 8).max(legend.len());
        self.lines.push(format!("batch  {legend:column$}  result"));
        for batch in batches {
            for (line, slots) in batch.slots.chunks(SLOTS_PER_LINE).enumerate() {
                let mark = |slot: &SlotSummary| match slot.flagged {
                    _ if slot.rows == 0 => "-".to_owned(),
                    0 if batch.verdict == Verdict::Inconclusive => "?".to_owned(),
                    0 if report.is_unsettled(batch.batch) => "?".to_owned(),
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
                    0 => format!(
                        "{:>5}  {marks}  {}",
                        batch.batch,
                        phrases::batch_note(report, batch)
                    ),
                    _ => format!("       {}", marks.trim_end()),
                });
            }
        }
    }

    fn finding(&mut self, report: &Report, finding: &Finding, layers: Option<&Layers>) {
        self.gap();
        self.wrapped("", &finding.summary);
        if let Some(reason) = &finding.known {
            self.wrapped("  known      ", reason);
        }
        finding.location.iter().for_each(|it| self.wrapped("  where      ", &it.summary));
        phrases::size(report, finding).iter().for_each(|size| self.wrapped("  size       ", size));
        let cause = finding.cause.as_deref().unwrap_or(location::no_cause(finding));
        let why = finding.meaning.iter().chain(finding.evidence.last());
        self.wrapped("  cause      ", &why.fold(format!("{cause}."), |all, it| all + " " + it));
        if let Some(layers) = layers {
            self.wrapped("  layers     ", &layers.summary);
        }
        if let Some(advice) = &finding.advice {
            self.wrapped("  try        ", advice);
        }
    }

    fn example(&mut self, report: &Report, contrast: &Contrast, row: &FlaggedRow) {
        let Some((shared, endings)) = contrast.lines(self.width - "  reference  ".len()) else {
            return;
        };
        let (wording, place) =
            (Wording::of(report), phrases::place(row, format!("{:?}", row.prompt)));
        self.wrapped(
            "  example    ",
            &format!("{place}; the texts part at {PARTING_MARK}{}", contrast.note),
        );
        let colours = match report.comparison {
            Some(_) => [Verdict::Inconclusive; 2],
            None => [Verdict::Fail, Verdict::Pass],
        };
        for ((side, ending), colour) in
            [wording.device, wording.reference].iter().zip(endings).zip(colours)
        {
            self.lines.push(format!("  {side:9}  {shared}{}", self.paint(colour, &ending)));
        }
    }

    fn errors(&mut self, report: &Report) {
        for crash in phrases::errors(report) {
            self.gap();
            let label = crash.batches.as_ref().map_or_else(String::new, |it| format!("{it}: "));
            let message = words::capitalised(&format!("{label}{}", crash.failure.message));
            message.lines().for_each(|line| self.wrapped("", line));
            for log in crash.logs(LOG_LINES_SHOWN) {
                log.path.iter().for_each(|path| self.wrapped("  log        ", path));
                self.lines
                    .extend(log.tail.iter().map(|line| format!("  | {}", terminal_line(line))));
            }
            let remedy = crash.failure.remedy.iter().flat_map(|remedy| remedy.lines());
            remedy.for_each(|line| self.wrapped("  try        ", line));
        }
    }

    /// A plain pass leaves out what is the same every night. Its page has all of it.
    fn footer(&mut self, report: &Report) {
        self.gap();
        let is_plain_pass = report.verdict == Verdict::Pass && report.findings.is_empty();
        if let Some((sentence, changes)) = phrases::last_pass(report) {
            self.wrapped("History      ", format!("{sentence} {}", changes.join("; ")).trim_end());
        }
        let is_quantised = report.numerics.unwrap_or(report.precision).is_quantised();
        if !is_plain_pass || is_quantised || report.quality.is_none() {
            phrases::quality(report).iter().for_each(|it| self.wrapped("Quality      ", it));
        }
        let covered = report.covered.iter().filter(|_| report.verdict != Verdict::Fail);
        covered.for_each(|it| self.wrapped("Covered      ", &it.summary));
        let is_all_broken =
            report.batches.iter().all(|batch| batch.rows == 0) && !report.errors.is_empty();
        let unseen = phrases::could_miss(report);
        for gap in report.not_checked.iter().chain(&unseen).filter(|_| !is_all_broken) {
            self.wrapped("Not checked  ", gap);
        }
        report.notes.iter().for_each(|note| self.wrapped("Note         ", note));
        if is_plain_pass {
            return;
        }
        if let terms @ [_, ..] = &phrases::terms(report)[..] {
            self.wrapped("Terms        ", &terms.join(" "));
        }
        self.lines.push(format!("Repeat       {}", terminal_line(&report.command)));
    }
}
