//! A finding's pattern over batch sizes, slots and steps in plain words.

use std::collections::{BTreeMap, BTreeSet};

use crate::data::{ALLOWANCE, Finding, Flag, FlaggedRow, Measured, Report, Scope, Sign, level};
use crate::judge::Case;
use crate::support::words;

/// More runs of slots than this are counted, not listed.
const RUNS_LISTED: usize = 4;

/// Gives the case's finding its words. `rows` have the noise that its flags were measured by.
pub fn explain(rows: &[Measured], case: &Case, report: &Report, finding: &mut Finding) {
    let Case { flags, diagnosis, direction } = case;
    let is_accepted = report.acceptance.as_ref().is_some_and(|it| it.reason.is_some());
    finding.unit = match flags[0].scope {
        Scope::Local => Some("the device's own usual error".into()),
        _ => is_accepted.then(|| "the accepted error".into()),
    };
    let unit = &finding.unit().to_owned();
    finding.summary = match (flags[0].scope, flags[0].sign, finding.level) {
        (Scope::Uniform, Sign::Changed, _) => {
            "The backend's numerics are coarser than in the accepted run".into()
        }
        (Scope::Uniform, _, Some(level)) => {
            let limits =
                report.batches.iter().filter_map(|batch| batch.limit).filter(|_| !is_accepted);
            let limit = words::times(limits.reduce(f32::max).unwrap_or(ALLOWANCE));
            format!(
                "Every row errs {}: uniformly {}x {unit}; the limit is {limit}x",
                when(&finding.rows),
                words::times(level)
            )
        }
        _ => summary(rows, flags, &finding.rows),
    };
    let in_vain = (diagnosis.tried > 0).then(|| {
        format!(
            "The reference was run with each of {} known kinds of fault, and none matched.",
            diagnosis.tried
        )
    });
    let direction = direction.as_ref().map(|(fault, share)| {
        let how = match *share > 0.0 {
            true => format!(": it holds {share:.2} times the effect of {fault}"),
            false => ", which rounding does not".into(),
        };
        format!("The error is no larger than rounding can be, but it has a direction{how}.")
    });
    // The terminal shows the last sentence.
    let parts = [
        Vec::from_iter(in_vain),
        evidence(rows, flags, unit),
        Vec::from_iter(diagnosis.reason.clone()),
    ];
    finding.evidence = parts.concat();
    if !diagnosis.untried.is_empty() {
        let kinds = words::list(&diagnosis.untried);
        let cut = format!(
            "Not fully tried: {kinds}. A larger --search-budget or --max-memory goes further."
        );
        let last = finding.evidence.pop();
        finding.evidence.push(last.map_or(cut.clone(), |last| format!("{last} {cut}")));
    }
    let at = if finding.cause.is_some() { 0 } else { finding.evidence.len() };
    finding.evidence.splice(at..at, direction);
}

/// How well the reference with `fault` matched. The error is given before and after its effect is
/// taken off, as multiples of the rounding noise.
pub fn replay(fault: &str, rows: usize, [before, after]: [f32; 2]) -> String {
    let rows = words::count(rows, "row");
    let outcome = if after >= super::fit::MOST * before {
        format!("errs as the device does in {rows}, by more than chance allows")
    } else if after <= ALLOWANCE {
        format!("repeats the error in {rows} tried, to within rounding noise")
    } else {
        let percent = (100.0 * (1.0 - after / before)).min(99.0).floor();
        format!(
            "explains {percent}% of the error in {rows}; the rest is still above rounding noise"
        )
    };
    format!("The reference with {fault} {outcome}.")
}

fn summary(rows: &[Measured], flags: &[Flag], hit: &[FlaggedRow]) -> String {
    let mut slots: BTreeMap<usize, BTreeSet<usize>> = BTreeMap::new();
    hit.iter().for_each(|row| _ = slots.entry(row.batch).or_default().insert(row.slot));
    let all_sizes: BTreeSet<usize> = rows.iter().map(|row| row.row.batch).collect();
    let clean: Vec<usize> =
        all_sizes.into_iter().filter(|batch| !slots.contains_key(batch)).collect();
    let (who, plural, at) = subject(rows, flags, &slots);
    let all = |sign| flags.iter().all(|flag| flag.sign == sign);
    let is_sampled = flags.iter().all(|flag| !rows[flag.row].row.sampling.is_greedy());
    let (verb, rest) = match flags[0].sign {
        Sign::Text => (["has", "have"], " broken characters in the text"),
        Sign::Changed => (["differs", "differ"], " from the earlier run in some bit"),
        Sign::Picks if is_sampled => {
            (["draws", "draw"], " tokens unfairly from the device's own logits")
        }
        _ if is_sampled && all(Sign::Tokens) => {
            (["gives", "give"], " tokens that are no fair draws from the reference")
        }
        Sign::Picks if !flags.iter().all(|flag| rows[flag.row].steps[flag.onset].forbidden) => {
            (["picks", "pick"], " tokens wrongly from the device's own logits")
        }
        Sign::Picks => (["picks", "pick"], " tokens that the device's own logits do not allow"),
        _ if all(Sign::NonFinite) => (["gives", "give"], " NaN or infinite logits"),
        _ if all(Sign::Tokens) => (["gives", "give"], " wrong tokens"),
        _ => (["goes", "go"], " wrong"),
    };
    let tail = match clean.len() {
        0 => String::new(),
        1 => format!("; batch {} is clean", clean[0]),
        _ => format!("; batches {} are clean", words::list(clean)),
    };
    words::capitalised(&format!(
        "{who} {}{rest} {}{at}{tail}",
        verb[usize::from(plural)],
        when(hit)
    ))
}

/// Who is hit, whether that is plural, and at which batch sizes if that is not said yet.
fn subject(
    rows: &[Measured],
    flags: &[Flag],
    slots: &BTreeMap<usize, BTreeSet<usize>>,
) -> (String, bool, String) {
    let at = format!(" at batch {}", words::list(slots.keys()));
    let there = || rows.iter().filter(|row| slots.contains_key(&row.row.batch));
    let every_hit = |test: fn(&Measured) -> bool| {
        flags.iter().all(|flag| test(&rows[flag.row]))
            && there().any(|row| !test(row))
            && flags.len() >= 4.max(there().filter(|row| test(row)).count() * 4 / 5)
    };
    let named = |slots: &BTreeSet<usize>| match slots.len() {
        1 => format!("slot {}", words::list(slots)),
        _ => format!("slots {}", words::list(words::runs(slots))),
    };
    // Where the fault is faint, it is chance which of its rows stand out.
    let most_runs = if flags.iter().all(|flag| flag.pooled) { 1 } else { RUNS_LISTED };
    let follows_slots = flags.iter().all(|flag| rows[flag.row].row.slot_known)
        && slots
            .iter()
            .all(|(&batch, own)| own.len() < batch && words::runs(own).len() <= most_runs);
    if flags.len() == there().count() && flags.len() > 1 {
        ("all rows".into(), true, at)
    } else if follows_slots && slots.len() == 1 {
        let own = slots.values().flatten().copied().collect();
        (named(&own), own.len() > 1, at)
    } else if follows_slots {
        let each = slots.iter().map(|(batch, own)| format!("{} at batch {batch}", named(own)));
        (words::list(each), true, String::new())
    } else if every_hit(|row| row.row.is_padded()) {
        ("padded rows".into(), true, at)
    } else if every_hit(|row| row.row.reused_slot) {
        ("rows in reused slots".into(), true, at)
    } else {
        (
            format!("{} of {}", flags.len(), words::count(there().count(), "row")),
            flags.len() > 1,
            at,
        )
    }
}

fn when(hit: &[FlaggedRow]) -> String {
    let usual = |value: fn(&FlaggedRow) -> Option<usize>| {
        let mut counts: BTreeMap<usize, usize> = BTreeMap::new();
        hit.iter().filter_map(value).for_each(|value| *counts.entry(value).or_default() += 1);
        let total: usize = counts.values().sum();
        counts.into_iter().find(|&(_, count)| count * 5 >= total * 4)
    };
    // Prompts that are already past a bad position show the fault at step 1.
    let position = usual(|row| (row.step > 1).then_some(row.position));
    let steps = || hit.iter().map(|row| row.step);
    match (usual(|row| Some(row.step)), position) {
        (Some((0, _)), _) => "from the prefill".into(),
        (Some((1, _)), _) => "from the first decode step".into(),
        (Some((step, _)), _) => format!("from step {step}"),
        (None, Some((position, 2..))) => format!("from position {position}"),
        _ => format!(
            "starting between steps {} and {}",
            steps().min().unwrap_or(0),
            steps().max().unwrap_or(0)
        ),
    }
}

fn evidence(rows: &[Measured], flags: &[Flag], unit: &str) -> Vec<String> {
    if flags.iter().all(|flag| flag.level.is_none()) {
        let is_by_depth =
            |flag: &&Flag| flag.sign == Sign::Tokens && rows[flag.row].row.sampling.is_greedy();
        let steps = flags
            .iter()
            .filter(is_by_depth)
            .flat_map(|it| rows[it.row].steps.iter().skip(it.onset));
        let deepest =
            steps.map(|step| step.regret).filter(|it| it.is_finite() && *it > 0.0).reduce(f32::max);
        return Vec::from_iter(deepest.map(|depth| {
            format!("The reference puts these tokens up to {depth:.2} logits below its own picks, more than rounding explains.")
        }));
    }
    let hit: BTreeSet<usize> = flags.iter().map(|flag| flag.row).collect();
    let others =
        rows.iter().enumerate().filter(|(index, _)| !hit.contains(index)).map(|(_, row)| row);
    let mut lines = Vec::new();
    if let pooled @ 1.. = flags.iter().filter(|flag| flag.pooled).count() {
        lines.push(format!(
            "In {} the fault is faint, and shows only when the rows are taken together.",
            words::count(pooled, "row")
        ));
    }
    lines.extend(
        level(others)
            .map(|level| format!("The other rows are at {}x {unit}.", words::times(level))),
    );
    lines
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_replay_repeats_the_error_only_if_it_leaves_rounding_noise() {
        assert!(super::replay("x", 2, [60.0, 1.1]).contains("repeats the error"));
        assert!(super::replay("x", 2, [4000.0, 495.0]).contains("explains 87% of the error"));
    }
}
