//! A bug report in Markdown, short enough to paste into an issue.

use super::answer::Size;
use super::confirm::Confirmed;
use crate::data::{Report, Verdict};
use crate::report::markdown::{code, fenced, prose, text};
use crate::report::{Contrast, location, phrases};
use crate::support::{Result, escape::terminal_line, words};
use crate::tools::rerun::Failed;

const ROWS_SHOWN: usize = 8;
/// How many characters are shown of a prompt's end.
const PROMPT_CHARS_SHOWN: usize = 200;

pub fn render(failed: &Failed, confirmed: &Confirmed, size: &Size) -> Result<String> {
    let Confirmed { scenario, report, .. } = confirmed;
    let finding = &report.findings[confirmed.finding];
    let backend = &report.backend.name;
    let mut parts = vec![
        format!("# {}", text(&finding.summary)),
        format!(
            "{} in {} on {} disagrees with an f32 reference on the CPU by more than rounding \
             explains. The smallest case found has {size}.",
            code(&report.model.name),
            report.precision.to_string(),
            text(&phrases::backend(backend)),
        ),
    ];
    // The smallest case may have too few steps to locate the fault again.
    let place = finding.location.as_ref().or(failed.finding().location.as_ref());
    let mut points = Vec::from_iter(place.map(|it| it.summary.clone()));
    points.push(format!(
        "Cause: {}.",
        finding.cause.as_deref().unwrap_or(location::no_cause(finding))
    ));
    points.extend(phrases::size(report, finding));
    points.extend(finding.evidence.iter().cloned());
    let clean = failed.report.batches.iter().filter(|batch| batch.verdict == Verdict::Pass);
    let clean = words::list(clean.map(|batch| batch.batch));
    points.extend((!clean.is_empty()).then(|| format!("A longer run passed at batch {clean}.")));
    points.extend(failed.report.layers_of(failed.index).map(|layers| layers.summary.clone()));
    // Advice without a cause only says to run `shrink` or `layers`, which is of no use to a vendor.
    points.extend(finding.advice.clone().filter(|_| finding.cause.is_some()));
    let points: Vec<_> = points.iter().map(|point| format!("- {}", prose(point))).collect();
    parts.extend([
        points.join("\n"),
        "## What goes wrong".into(),
        fenced("text", rows(confirmed)),
        "## To reproduce".into(),
        format!("Save this as `case.toml`, and run `logitdiff run case.toml --backend {backend}`."),
        fenced("toml", scenario.to_toml()?.lines().map(terminal_line)),
        "## Environment".into(),
        fenced("text", environment(report)),
    ]);
    Ok(parts.join("\n\n") + "\n")
}

fn rows(Confirmed { report, finding, .. }: &Confirmed) -> Vec<String> {
    let rows = &report.findings[*finding].rows;
    let mut lines = Vec::new();
    for row in rows.iter().take(ROWS_SHOWN) {
        let ratio = row.ratio.map(|ratio| format!(", {}x rounding noise", words::times(ratio)));
        lines.push(format!(
            "batch {}, slot {}, prompt {:?}: from step {} (position {}){}",
            row.batch,
            row.slot,
            row.prompt,
            row.step,
            row.position,
            ratio.unwrap_or_default()
        ));
        let Some(example) = report.examples.iter().find(|it| Some(it.row) == row.row) else {
            continue;
        };
        let skipped = example.before.chars().count().saturating_sub(PROMPT_CHARS_SHOWN);
        let before: String = example.before.chars().skip(skipped).collect();
        let note = Contrast::new(example, row).note;
        lines.extend([
            format!("  after      {}{before:?}", if skipped > 0 { "..." } else { "" }),
            format!("  device     {:?}{note}", example.device),
            format!("  reference  {:?}", example.reference),
        ]);
    }
    if let more @ 1.. = rows.len().saturating_sub(ROWS_SHOWN) {
        lines.push(format!("and {} more", words::count(more, "row")));
    }
    lines.push("Step 0 is the prefill.".into());
    lines
}

fn environment(report: &Report) -> Vec<String> {
    let Report { backend, model, logitdiff, .. } = report;
    let own = [("logitdiff", Some(logitdiff)), ("model revision", model.revision.as_ref())];
    let own = own.into_iter().filter_map(|(name, value)| Some((name, value?)));
    let theirs = backend.versions.iter().chain(&backend.facts).map(|(name, it)| (&**name, it));
    let line = |(name, value)| terminal_line(&format!("{name}: {value}"));
    theirs.chain(own).map(line).collect()
}
