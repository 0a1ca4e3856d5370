//! A scan's report on one screen.

use std::fmt::Write;

use console::{style, truncate_str};

use super::read::Form;
use super::report::{File, Finding, Report};
use crate::data::Verdict;
use crate::support::{escape::terminal_line, words};

const ROWS_SHOWN: usize = 4;
const WIDTH: usize = 100;

pub fn render(report: &Report) -> String {
    let verdict = match report.verdict {
        Verdict::Pass => style("PASS").green().bold(),
        Verdict::Inconclusive => style("INCONCLUSIVE").yellow().bold(),
        _ => style("FAIL").red().bold(),
    };
    let mut screen = format!("{verdict}  {}\n", report.summary);
    for finding in &report.findings {
        screen += &rows(finding);
    }
    screen.push('\n');
    for file in &report.files {
        let _ = writeln!(screen, "Read         {}", terminal_line(&reading(file)));
    }
    for gap in &report.not_checked {
        let _ = writeln!(screen, "Not checked  {}", terminal_line(gap));
    }
    screen
}

fn rows(finding: &Finding) -> String {
    let mut text = format!("\n{}\n", terminal_line(&finding.summary));
    for row in finding.rows.iter().take(ROWS_SHOWN) {
        let place = format!("slot {}, line {}, character {}", row.slot, row.line, row.onset_char);
        let _ = writeln!(text, "  {place}: {}", terminal_line(&row.detail));
        if !row.after.is_empty() {
            let onwards = style(format!(">>{}", terminal_line(&row.after))).red();
            let excerpt = format!("    {}{onwards}", terminal_line(&row.before));
            let _ = writeln!(text, "{}", truncate_str(&excerpt, WIDTH, "..."));
        }
    }
    if let more @ 1.. = finding.rows.len().saturating_sub(ROWS_SHOWN) {
        let _ = writeln!(text, "  and {more} more; --json lists them all");
    }
    text + "  try: " + finding.advice + "\n"
}

fn reading(file: &File) -> String {
    let how = match file.read_as {
        Form::Values => "from JSON or printed values",
        Form::Csv => "from a column",
        Form::Labelled => "by label",
        Form::Log => "one for each message, since no label marks the outputs",
        Form::Lines => "one a line (--split says otherwise)",
        Form::Blocks => "one a block (--split says otherwise)",
        Form::Whole => "the whole text (--split says otherwise)",
    };
    let cleared = match file.natural_loops {
        0 => String::new(),
        loops => format!("; cleared {} that the model makes too", words::count(loops, "loop")),
    };
    format!("{}: {}, {how}{cleared}", file.name, words::count(file.outputs, "output"))
}
