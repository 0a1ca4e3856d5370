//! A diff on the terminal, and in Markdown.

use super::{Diff, Drift, RunDiff, Trouble};
use crate::data::Verdict;
use crate::report::markdown;
use crate::report::phrases;
use crate::report::terminal::Screen;
use crate::support::words;

const BITS: &str = "Logits";
const NOTHING: &str = "Nothing broke, drifted or changed.";

pub fn render(diff: &Diff, width: usize, colour: bool) -> String {
    let mut screen = Screen::new(width, colour);
    let (label, verdicts) = headline(diff);
    let label = screen.paint(if diff.worse { Verdict::Fail } else { Verdict::Pass }, label);
    screen.wrapped(&format!("{label}  "), &verdicts);
    for run in &diff.runs {
        let sections = sections(run);
        if sections.iter().all(|(_, lines)| lines.is_empty()) {
            continue;
        }
        screen.gap();
        run.member.iter().for_each(|name| screen.wrapped("", name));
        let indent = if run.member.is_some() { "  " } else { "" };
        for (label, lines) in sections {
            lines.iter().for_each(|line| screen.wrapped(&format!("{indent}{label:9}"), line));
        }
    }
    if is_uneventful(diff) {
        screen.wrapped("", NOTHING);
    }
    screen.text()
}

/// Leaves most of a comment's room to the report that follows it.
pub fn as_markdown(diff: &Diff) -> String {
    let (label, verdicts) = headline(diff);
    let mut blocks = vec![format!("## logitdiff {label}: {}", markdown::text(&verdicts))];
    let mut runs: Vec<&RunDiff> = diff.runs.iter().collect();
    runs.sort_by_key(|run| run.broke.is_empty() && run.lost_coverage.is_empty());
    for run in runs {
        let items = sections(run).into_iter().flat_map(|(label, lines)| {
            let shown = if label == "Changed" { markdown::code } else { markdown::text };
            lines.into_iter().map(move |line| format!("- **{label}:** {}\n", shown(&line)))
        });
        let items: String = items.collect();
        let name = run.member.as_ref().map(|name| markdown::code(name) + "\n\n");
        blocks.extend((!items.is_empty()).then(|| name.unwrap_or_default() + &items));
    }
    blocks.extend(is_uneventful(diff).then(|| NOTHING.into()));
    markdown::fit(blocks, markdown::COMMENT_BYTES / 3)
}

fn is_uneventful(diff: &Diff) -> bool {
    let mut all = diff.runs.iter().flat_map(sections);
    all.all(|(label, lines)| lines.is_empty() || label == BITS)
}

fn headline(diff: &Diff) -> (&'static str, String) {
    let label = match (diff.worse, diff.runs.iter().any(|run| !run.fixed.is_empty())) {
        (true, _) => "WORSE",
        (false, true) => "BETTER",
        (false, false) => "NO WORSE",
    };
    let outcome = |(verdict, is_known)| phrases::outcome(verdict, is_known).to_lowercase();
    let [old, new] =
        [(diff.old_verdict, diff.known[0]), (diff.new_verdict, diff.known[1])].map(outcome);
    (label, format!("{old} -> {new}"))
}

fn sections(run: &RunDiff) -> [(&'static str, Vec<String>); 7] {
    let bits = run.bit_identical.map(|is_same| {
        format!("The forced pass is {}bit-identical", if is_same { "" } else { "not " })
    });
    [
        ("Broke", run.broke.iter().map(trouble).collect()),
        ("Lost", run.lost_coverage.clone()),
        ("Fixed", run.fixed.iter().map(trouble).collect()),
        ("Still", run.remaining.iter().map(trouble).collect()),
        ("Drifted", run.drifted.iter().map(drift).collect()),
        ("Changed", run.changed.iter().map(ToString::to_string).collect()),
        (BITS, Vec::from_iter(bits)),
    ]
}

fn trouble(trouble: &Trouble) -> String {
    phrases::tagged(&trouble.summary, trouble.cause.as_deref(), None, trouble.known.as_deref())
}

fn drift(&Drift { batch, old, new }: &Drift) -> String {
    let way = if new > old { "rose" } else { "fell" };
    let [old, new] = [old, new].map(words::level);
    format!(
        "Batch {batch} still passes, but its error {way} from {old} to {new} the rounding noise"
    )
}
