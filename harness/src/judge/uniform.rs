//! Tells an error that every row has alike from one that some have, and finds the device's own level.

use std::collections::{BTreeMap, HashSet};

use super::band::{Band, CHANNELS};
use crate::data::{ALLOWANCE, Flag, Level, Measured, Scope, Sign};
use crate::support::median;

/// The decode steps that a fault which begins later leaves alone.
const EARLY_STEPS: usize = 8;
/// The best of many groups is lucky, so each counts this many standard deviations higher.
const LUCK: f32 = 2.5;

/// The level of the device's best group, if `flags` show that even this one is above the limit.
pub fn own_level(rows: &[Measured], flags: &[Flag]) -> Option<Level> {
    let flagged = || flags.iter().filter(|flag| flag.sign == Sign::Logits);
    let compared =
        rows.iter().filter(|row| row.steps.iter().any(|step| step.errors.is_some())).count();
    if 2 * flagged().filter(|flag| flag.onset <= 1).count() < compared.max(1) {
        return None;
    }
    // Most rows may have a fault of their own, so no median of them all will do.
    let mut groups: BTreeMap<(usize, Option<usize>), Vec<usize>> = BTreeMap::new();
    for (index, Measured { row, .. }) in rows.iter().enumerate() {
        let keys = [
            Some((row.batch, None)),
            Some((row.batch, Some(row.slot))),
            (!row.is_padded()).then_some((0, None)),
        ];
        keys.into_iter().flatten().for_each(|key| groups.entry(key).or_default().push(index));
    }
    let band = Band::new(rows, CHANNELS[0], None);
    let bound = |members: &[usize], steps: usize| {
        let decoded =
            |row: &usize| band.signals[*row].iter().take(steps).skip(1).flatten().copied();
        let typical = median(members.iter().flat_map(decoded))?;
        let prompts: HashSet<&[u32]> =
            members.iter().map(|&row| &rows[row].row.prompt_tokens[..]).collect();
        let steps = members.iter().map(|row| decoded(row).count()).max()?;
        Some((typical, LUCK * band.deviation(steps) / (prompts.len() as f32).sqrt()))
    };
    let windows =
        groups.values().flat_map(|members| [(members, EARLY_STEPS + 1), (members, usize::MAX)]);
    let bounds =
        windows.filter_map(|(members, steps)| Some((members, steps, bound(members, steps)?)));
    let (members, steps, (typical, margin)) =
        bounds.min_by(|a, b| (a.2.0 + a.2.1).total_cmp(&(b.2.0 + b.2.1)))?;
    let mut level = Level::of(&members.iter().map(|&row| &rows[row]).collect::<Vec<_>>(), steps)?;
    level.decode = level.decode.map(|it| it * margin.exp());
    // A row has only one prefill, which is too few to hold others to.
    level.prefill =
        std::array::from_fn(|channel| level.prefill[channel].max(level.decode[channel]));
    ((typical + margin).exp() > ALLOWANCE).then_some(level)
}

/// Makes the flags of a uniform error tell of that alone, in rows that have a `local` fault too.
pub fn set_apart(rows: &[Measured], mut flags: Vec<Flag>, local: &[Flag]) -> Vec<Flag> {
    flags.retain(|flag| flag.sign == Sign::Logits);
    let onsets: BTreeMap<usize, usize> = local.iter().map(|flag| (flag.row, flag.onset)).collect();
    let usual = usize::from(2 * flags.iter().filter(|flag| flag.onset == 0).count() < flags.len());
    let spared =
        median(flags.iter().filter(|it| !onsets.contains_key(&it.row)).filter_map(|it| it.level));
    for flag in &mut flags {
        flag.scope = Scope::Uniform;
        if let Some(&end) = onsets.get(&flag.row) {
            flag.onset = flag.onset.min(usual);
            flag.level = spared
                .or(median((usual..end).filter_map(|step| rows[flag.row].ratio(step))))
                .or(flag.level);
            flag.ratio = flag.level;
        }
    }
    flags
}
