//! A finding's pattern over batch sizes, slots and steps in plain words.

use std::collections::{BTreeMap, BTreeSet};

use super::region::{self, Phrases};
use crate::data::{
    ALLOWANCE, Feature, Finding, Flag, FlaggedRow, Measured, Report, Scope, Sign, UnfairDraws,
    level,
};
use crate::judge::{Case, Fault, Policy};
use crate::support::words;

/// Gives the case's finding its words.
pub fn explain(
    rows: &[Measured],
    case: &Case,
    policy: &Policy,
    report: &Report,
    finding: &mut Finding,
) {
    let Case { fault, diagnosis, direction } = case;
    let flags = &fault.flags;
    finding.summary = match (flags[0].scope, flags[0].sign, finding.level) {
        (Scope::Uniform, Sign::Changed, _) => {
            "The backend's numerics are coarser than in the accepted run".into()
        }
        (Scope::Uniform, _, Some(level)) => {
            let limit = report.batches.iter().filter_map(|batch| batch.limit).reduce(f32::max);
            let limit = limit.unwrap_or(ALLOWANCE);
            let against = match level > limit {
                true => format!("the limit is {}x", words::times(limit)),
                false => "its logits have moved from the accepted run's".into(),
            };
            let when =
                if fault.region.is_empty() { "the prefill" } else { "the first decode step" };
            let (verb, rest) =
                if policy.is_paired { ("differ", " between the two,") } else { ("err", "") };
            let who = match flags.len() == rows.len() {
                true => format!("Every row {verb}s"),
                false if flags.len() == 1 => format!("1 of {} rows {verb}s", rows.len()),
                false => format!("{} of {} rows {verb}", flags.len(), rows.len()),
            };
            format!(
                "{who}{rest} from {when}: uniformly {}x the rounding noise; {against}",
                words::times(level)
            )
        }
        (_, sign, _) if sign.is_of_request() => of_requests(rows, flags),
        _ => summary(rows, fault, policy, &finding.rows),
    };
    let in_vain = (diagnosis.tried > 0).then(|| {
        format!(
            "The reference was run with each of {} kinds of fault and of edit, and none matched.",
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
    let parts =
        [Vec::from_iter(in_vain), evidence(rows, flags), Vec::from_iter(diagnosis.reason.clone())];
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

/// How well a replay matched. The error is given before and after its effect is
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
    format!("The reference {fault} {outcome}.")
}

fn of_requests(rows: &[Measured], flags: &[Flag]) -> String {
    let (count, sign) = (flags.len(), flags[0].sign);
    let chats =
        words::count(rows.iter().filter(|it| it.row.call.chat.is_some()).count(), "chat request");
    match sign {
        Sign::Template => {
            format!("In {count} of {chats} the server's prompt is not the model's own")
        }
        Sign::Tokenizer => {
            format!("In {count} of {chats} the server's prompt has the wrong tokens")
        }
        _ => format!(
            "In {count} of {} the reply goes on past its stop",
            words::count(rows.len(), "row")
        ),
    }
}

fn summary(rows: &[Measured], fault: &Fault, policy: &Policy, hit: &[FlaggedRow]) -> String {
    let flags = &fault.flags;
    let last_slot = hit.iter().map(|row| row.slot).max().unwrap_or(0);
    let Phrases { who, is_plural, when: bounds, mut clean } =
        region::phrases(fault, &policy.edges, last_slot);
    let wrong: BTreeSet<usize> = hit.iter().map(|row| row.batch).collect();
    let of_its_sizes = rows.iter().filter(|it| wrong.contains(&it.row.batch)).count();
    let there = flags.len() + fault.clean_rows;
    // A region that is far from pure is only where the fault lies, and not all of it is wrong.
    let (who, plural) = match who {
        Some(who) if 10 * fault.clean_rows <= flags.len() => (who, is_plural),
        None if of_its_sizes == 1 => ("the row".into(), false),
        None if fault.clean_rows == 0 && hit.len() == of_its_sizes => ("all rows".into(), true),
        None if fault.clean_rows == 0 && bounds.is_some() => ("rows".into(), true),
        None if fault.clean_rows == 0 => {
            (format!("{} of {}", hit.len(), words::count(of_its_sizes, "row")), hit.len() > 1)
        }
        who => {
            let among =
                who.map_or(String::new(), |who| format!(" ({})", who.trim_end_matches(',')));
            (format!("{} of {}{among}", flags.len(), words::count(there, "row")), flags.len() > 1)
        }
    };
    let all = |sign| flags.iter().all(|flag| flag.sign == sign);
    let is_sampled = flags.iter().all(|flag| !rows[flag.row].row.sampling.is_greedy());
    let (verb, rest) = match flags[0].sign {
        _ if policy.is_paired && all(Sign::NonFinite) => {
            (["gives", "give"], " NaN or infinite logits in the new run")
        }
        _ if policy.is_paired => (["differs", "differ"], " between the two,"),
        Sign::Text => (["has", "have"], " wrong text"),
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
    let spared = &rows.iter().map(|row| row.row.batch).collect::<BTreeSet<_>>() - &wrong;
    clean.extend(match spared.len() {
        0 => None,
        1 => Some(format!("batch {} is clean", words::list(spared))),
        _ => Some(format!("batches {} are clean", words::list(spared))),
    });
    let is_bounded = fault.region.keys().any(|it| matches!(it, Feature::Step | Feature::Position));
    let is_scattered =
        fault.region.get(&Feature::Step).is_some_and(|it| it.to.is_none() && it.from.is_some())
            && fault.region.keys().filter(|it| it.changes_along_a_row()).count() == 1;
    let when = match bounds {
        // Tokens go wrong some time after their logits do, and rows may each have their own onset.
        Some(bounds) if is_bounded && !is_scattered && !all(Sign::Tokens) => bounds,
        Some(live) if !is_bounded => live,
        _ => when(hit),
    };
    let clause = |clause: &String| match clause.strip_suffix("clean") {
        Some(subject) if policy.is_paired => format!("; {subject}alike"),
        _ => format!("; {clause}"),
    };
    let tail: String = clean.iter().map(clause).collect();
    let lines = BTreeSet::from_iter(hit.iter().filter_map(|row| row.line));
    let place = match lines.first() {
        Some(only) if lines.len() == 1 => format!(", at line {only}"),
        Some(first) => format!(", first at line {first}"),
        None => format!(" at batch {}", words::list(wrong)),
    };
    words::capitalised(&format!("{who} {}{rest} {when}{place}{tail}", verb[usize::from(plural)]))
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

fn evidence(rows: &[Measured], flags: &[Flag]) -> Vec<String> {
    if flags.iter().all(|flag| flag.level.is_none()) {
        let is_by_depth =
            |flag: &&Flag| flag.sign == Sign::Tokens && rows[flag.row].row.sampling.is_greedy();
        let steps = flags
            .iter()
            .filter(is_by_depth)
            .flat_map(|it| rows[it.row].steps.iter().skip(it.onset));
        let deepest =
            steps.map(|step| step.regret).filter(|it| it.is_finite() && *it > 0.0).reduce(f32::max);
        let by_depth = deepest.map(|depth| {
            format!("The reference puts these tokens up to {depth:.2} logits below its own picks, more than rounding explains.")
        });
        return by_depth.into_iter().chain(unfair_draws(rows, flags)).collect();
    }
    let hit: BTreeSet<usize> = flags.iter().map(|flag| flag.row).collect();
    let others =
        rows.iter().enumerate().filter(|(index, _)| !hit.contains(index)).map(|(_, row)| row);
    let mut lines = Vec::new();
    if let pooled @ 1.. = flags.iter().filter(|flag| flag.pooled).count() {
        lines.push(format!(
            "This finding includes {} that would not fail without the rest of it.",
            words::count(pooled, "row")
        ));
    }
    lines.extend(level(others).map(|level| {
        format!("Rows outside this finding are at {}x the rounding noise.", words::times(level))
    }));
    lines
}

/// The sampled row with the most tokens that speak against its sampler.
fn unfair_draws(rows: &[Measured], flags: &[Flag]) -> Option<String> {
    let of_tokens = flags.iter().filter(|flag| matches!(flag.sign, Sign::Picks | Sign::Tokens));
    let all = of_tokens.filter_map(|it| Some((&rows[it.row].row, UnfairDraws::of(&rows[it.row])?)));
    let (row, unfair) = all.min_by_key(|(_, unfair)| std::cmp::Reverse(unfair.steps.len()))?;
    Some(format!("In slot {} at batch {}, {}.", row.slot, row.batch, unfair.reason))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_replay_repeats_the_error_only_if_it_leaves_rounding_noise() {
        assert!(super::replay("x", 2, [60.0, 1.1]).contains("repeats the error"));
        assert!(super::replay("x", 2, [4000.0, 495.0]).contains("explains 87% of the error"));
    }
}
