//! From flagged rows to findings: the pattern in words, and the cause where one is confirmed.
//!
//! Nothing here knows which backend ran, or whether a fault was injected.

mod by_tokens;
mod describe;
mod fit;
mod pattern;
mod plot;
mod replay;
mod screen;
mod search;
mod suspects;
mod timeline;

use crate::error::Result;
use crate::judge::{self, Flag, Settings, Sign};
use crate::measure::Reference;
use crate::progress::Progress;
use crate::report::words;
use crate::stats::Measured;
use crate::verdict::Finding;
use pattern::Match;
use plot::Plot;
use replay::Stage;

pub const NARROW_IT_DOWN: &str = "Run `logitdiff layers` on this run to find the first bad layer, and \
    `logitdiff shrink` for the smallest case.";

pub fn findings(
    reference: &Reference,
    rows: &[Measured],
    flags: Vec<Flag>,
    settings: &Settings,
    progress: &dyn Progress,
) -> Result<Vec<Finding>> {
    let of = |signs: &[Sign]| -> Vec<Flag> {
        flags.iter().copied().filter(|flag| signs.contains(&flag.sign)).collect()
    };
    let mut stage = Stage::new(reference, rows, progress);
    let mut findings = Vec::new();
    match of(&[Sign::Logits, Sign::NonFinite, Sign::Tokens]) {
        wrong if wrong.is_empty() => {
            progress.begin("Looking for faults below the noise", 0);
            findings.extend(faint(&mut stage, settings)?);
        }
        wrong => {
            progress.begin("Replaying suspects on the reference", 0);
            findings.extend(diagnose_apart(&mut stage, wrong)?);
        }
    }
    type Rule = fn(&[Measured], &[Flag]) -> Option<Match>;
    for (sign, rule) in [(Sign::Picks, pattern::of_picks as Rule), (Sign::Text, pattern::of_text)] {
        let flags = of(&[sign]);
        if !flags.is_empty() {
            findings.push(finding(rows, &flags, rule(rows, &flags)));
        }
    }
    Ok(findings)
}

fn finding(rows: &[Measured], flags: &[Flag], cause: Option<Match>) -> Finding {
    let mut finding = describe::finding(rows, flags);
    if let Some((kind, evidence)) = cause {
        finding.cause = Some(kind.to_string());
        finding.evidence.push(evidence);
        finding.advice = Some(kind.about().advice.clone());
    }
    finding
}

/// NaN rows are a finding of their own where they have a cause of their own.
fn diagnose_apart(stage: &mut Stage, flags: Vec<Flag>) -> Result<Vec<Finding>> {
    let (nan, finite): (Vec<Flag>, Vec<Flag>) =
        flags.iter().partition(|flag| flag.sign == Sign::NonFinite);
    if !nan.is_empty() && !finite.is_empty() {
        let apart = diagnose(stage, nan)?;
        if apart.cause.is_some() {
            let rest = diagnose(stage, finite)?;
            if rest.cause != apart.cause {
                return Ok(vec![apart, rest]);
            }
        }
    }
    Ok(vec![diagnose(stage, flags)?])
}

fn diagnose(stage: &mut Stage, mut flags: Vec<Flag>) -> Result<Finding> {
    let rows = stage.rows;
    if let found @ Some(_) = pattern::unmistakable(rows, &flags) {
        return Ok(finding(rows, &flags, found));
    }
    let outcome = search::search(stage, &flags)?;
    if let Some(search::Confirmed { kind, plot, rows: count, ratios }) = outcome.confirmed {
        screen::add_fainter_rows(stage, &mut flags, kind, plot)?;
        place_faint_onsets(rows, &mut flags, plot);
        let [before, after] = ratios.map(words::times);
        let (what, count) = (plot.words(), words::count(count, "replayed row"));
        let evidence = match ratios[1] < 0.7 * ratios[0] {
            true => format!(
                "The reference with {what} repeats the error: in {count} it falls from {before} \
                 to {after} times rounding."
            ),
            false => format!(
                "The reference with {what} errs as the device does in {count}, by more than \
                 chance allows."
            ),
        };
        return Ok(finding(rows, &flags, Some((kind, evidence))));
    }
    let mut cause = pattern::of_reuse(rows, &flags);
    if cause.is_none() {
        cause = pattern::overflow(stage, &flags)?;
    }
    if cause.is_none() && outcome.tried == 0 {
        cause = by_tokens::search(stage, &flags)?;
    }
    let mut finding = finding(rows, &flags, cause);
    if let Some(format) = outcome.weights {
        finding.evidence.push(format!("The reference with {format} weights repeats the error."));
        finding.advice = Some(format!("If that is intended, declare it with --weights {format}."));
    } else if finding.cause.is_none() {
        if outcome.tried > 0 {
            let tried = outcome.tried;
            finding.evidence.insert(0, format!("No replay of {tried} known kinds matched it."));
        }
        finding.advice = Some(NARROW_IT_DOWN.into());
    }
    Ok(finding)
}

/// A faint fault takes some steps to show, but its mechanism says where it began.
fn place_faint_onsets(rows: &[Measured], flags: &mut [Flag], plot: Plot) {
    for flag in flags.iter_mut().filter(|flag| flag.sign == Sign::Logits) {
        let row = &rows[flag.row];
        let Some(onset) = plot.onset(&row.row).filter(|&onset| onset < row.steps.len()) else {
            continue;
        };
        let typical = |steps: std::ops::Range<usize>| {
            let errors =
                row.steps.iter().take(steps.end).skip(steps.start).filter_map(|s| s.errors);
            judge::median(errors.map(|errors| errors.head.ratio())).unwrap_or(1.0)
        };
        // A cliff after clean steps speaks for itself. A spike among faint ones does not.
        let is_cliff =
            typical(flag.onset..flag.onset + 5) > 8.0 && typical(onset..flag.onset) < 1.3;
        if !is_cliff {
            flag.onset = onset;
        }
    }
}

fn faint(stage: &mut Stage, settings: &Settings) -> Result<Option<Finding>> {
    let budget = settings.false_alarm_rate * judge::DIRECTION_SHARE;
    let Some(screen::Found { lead, flags, share }) = screen::screen(stage, budget)? else {
        return Ok(None);
    };
    let mut finding = diagnose(stage, flags)?;
    let evidence = format!(
        "The error is no larger than rounding can be, but it has a direction: it holds {share:.2} \
         times the effect of {}.",
        lead.plot.words()
    );
    finding
        .evidence
        .insert(if finding.cause.is_some() { 0 } else { finding.evidence.len() }, evidence);
    Ok(Some(finding))
}
