//! Whether findings in two runs are the same fault. A faint one flags other rows each night.

use std::collections::BTreeSet;

use crate::data::{Finding, FlaggedRow};
use crate::report::phrases;
use crate::support::words;

/// Without causes to go by, errors that differ by more than this factor are different faults.
const SAME_SIZE: f32 = 4.0;
/// A finding has spread within its batch sizes once it hits twice the slots, and this many more.
const MORE_SLOTS: usize = 3;

/// Other prompts and seeds move a fault's typical row by less than this factor, and its worst by less than twice that.
const WORSENED: f32 = 2.5;

type Places = BTreeSet<(usize, usize)>;

fn places<'a>(findings: impl IntoIterator<Item = &'a Finding>) -> Places {
    findings.into_iter().flat_map(|f| &f.rows).map(|row| (row.batch, row.slot)).collect()
}

fn typical(finding: &Finding, value: fn(&FlaggedRow) -> Option<f32>) -> Option<f32> {
    let mut values: Vec<f32> = finding.rows.iter().filter_map(value).collect();
    values.sort_by(f32::total_cmp);
    values.get(values.len() / 2).copied()
}

pub fn is_same(old: &Finding, new: &Finding) -> bool {
    if let (Some(old), Some(new)) = (&old.cause, &new.cause) {
        return old == new;
    }
    let agree = |value, near: fn(f32, f32) -> bool| match (typical(old, value), typical(new, value))
    {
        (Some(a), Some(b)) => near(a.min(b), a.max(b)),
        (a, b) => a == b,
    };
    let near = |early: f32, late: f32| late - early <= (late / 4.0).max(2.0);
    let (before, after) = (places([old]), places([new]));
    2 * before.intersection(&after).count() >= before.len().min(after.len())
        && (agree(|row| Some(row.step as f32), near) || agree(|r| Some(r.position as f32), near))
        && agree(|row| row.ratio, |small, large| large <= SAME_SIZE * small)
}

/// Where `new` reaches beyond the `earlier` findings of the same fault, in words.
pub fn spread(earlier: &[&Finding], new: &Finding) -> Option<String> {
    let (before, after) = (places(earlier.iter().copied()), places([new]));
    let sizes = |places: &Places| places.iter().map(|&(batch, _)| batch).collect::<BTreeSet<_>>();
    let reached = &sizes(&after) - &sizes(&before);
    if !reached.is_empty() {
        return Some(format!("to {}", phrases::batches(&reached)));
    }
    (after.len() >= (2 * before.len()).max(before.len() + MORE_SLOTS))
        .then(|| format!("from {} to {} slots", before.len(), after.len()))
}

/// How `new` is worse than every finding of `old` in the same slots, in words.
pub fn worsening(old: &[Finding], new: &Finding) -> Option<String> {
    let after = places([new]);
    let there: Vec<&Finding> = old.iter().filter(|it| !places([*it]).is_disjoint(&after)).collect();
    if there.is_empty() || there.iter().all(|it| it.has_nan() && it.worst_ratio().is_none()) {
        return None;
    }
    if new.has_nan() && !there.iter().any(|it| it.has_nan()) {
        return Some("to NaN".into());
    }
    let grown = |size: fn(&Finding) -> Option<f32>, factor: f32| {
        let (before, now) = (there.iter().filter_map(|it| size(it)).reduce(f32::max)?, size(new)?);
        let [from, to] = [before, now].map(words::times);
        (now > factor * before).then(|| format!("from {from}x to {to}x the rounding noise"))
    };
    grown(|finding| typical(finding, |row| row.ratio), WORSENED)
        .or_else(|| grown(Finding::worst_ratio, 2.0 * WORSENED))
}

/// Every slot that `old` hit is still wrong by then, under other findings.
pub fn is_hidden(old: &Finding, new: &[Finding]) -> bool {
    let wrong: Vec<&FlaggedRow> = new.iter().flat_map(|finding| &finding.rows).collect();
    old.rows.iter().all(|row| {
        wrong
            .iter()
            .any(|now| (now.batch, now.slot) == (row.batch, row.slot) && now.step <= row.step)
    })
}
