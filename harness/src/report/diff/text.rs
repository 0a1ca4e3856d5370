//! A diff on the terminal.

use super::{Diff, Drift, RunDiff, Trouble};
use crate::data::Verdict;
use crate::report::phrases;
use crate::report::terminal::Screen;
use crate::support::words;

pub fn render(diff: &Diff, width: usize, colour: bool) -> String {
    let mut screen = Screen::new(width, colour);
    let label = match (diff.worse, diff.runs.iter().any(|run| !run.fixed.is_empty())) {
        (true, _) => screen.paint(Verdict::Fail, "WORSE"),
        (false, true) => screen.paint(Verdict::Pass, "BETTER"),
        (false, false) => screen.paint(Verdict::Pass, "NO WORSE"),
    };
    let [old, new] =
        [diff.old_verdict, diff.new_verdict].map(|v| phrases::verdict(v).to_lowercase());
    screen.wrapped(&format!("{label}  "), &format!("{old} -> {new}"));
    let mut is_empty = true;
    for run in &diff.runs {
        let sections = sections(run);
        if sections.iter().all(|(_, lines)| lines.is_empty()) {
            continue;
        }
        is_empty = false;
        screen.gap();
        run.member.iter().for_each(|name| screen.wrapped("", name));
        let indent = if run.member.is_some() { "  " } else { "" };
        for (label, lines) in sections {
            lines.iter().for_each(|line| screen.wrapped(&format!("{indent}{label:9}"), line));
        }
    }
    if is_empty {
        screen.wrapped("", "Nothing broke, drifted or changed.");
    }
    screen.text()
}

fn sections(run: &RunDiff) -> [(&'static str, Vec<String>); 6] {
    [
        ("Broke", run.broke.iter().map(trouble).collect()),
        ("Lost", run.lost_coverage.clone()),
        ("Fixed", run.fixed.iter().map(trouble).collect()),
        ("Still", run.remaining.iter().map(trouble).collect()),
        ("Drifted", run.drifted.iter().map(drift).collect()),
        ("Changed", run.changed.iter().map(ToString::to_string).collect()),
    ]
}

fn trouble(trouble: &Trouble) -> String {
    phrases::tagged(&trouble.summary, trouble.cause.as_deref(), trouble.known.as_deref())
}

fn drift(&Drift { batch, old, new }: &Drift) -> String {
    let way = if new > old { "rose" } else { "fell" };
    let [old, new] = [old, new].map(words::level);
    format!("Batch {batch} still passes, but its error {way} from {old} to {new} the noise")
}
