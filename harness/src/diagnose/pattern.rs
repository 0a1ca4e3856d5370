//! Kinds that no replay can show, confirmed instead by predicting which rows fail and when.
//!
//! Each rule needs clean rows as its control, and must account for nearly every flagged one.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::replay::Replayer;
use crate::data::timeline::PadRule;
use crate::data::{Flag, Measured, Pass, Sign, Timeline};
use crate::reference::fault::{Kind, kinds};
use crate::support::{Result, median, words};

pub struct Match {
    pub kind: Kind,
    /// In a sentence.
    pub evidence: String,
    pub is_confirmed: bool,
}

impl Match {
    pub fn sure(kind: Kind, evidence: impl Into<String>) -> Self {
        Self { kind, evidence: evidence.into(), is_confirmed: true }
    }

    pub fn guess(kind: Kind, evidence: impl Into<String>) -> Self {
        Self { is_confirmed: false, ..Self::sure(kind, evidence) }
    }

    /// One row makes no pattern.
    pub fn over(rows: usize, kind: Kind, evidence: impl Into<String>) -> Self {
        Self { is_confirmed: rows > 1, ..Self::sure(kind, evidence) }
    }
}

struct Pattern<'a> {
    time: Timeline<'a>,
    flags: &'a [Flag],
    hit: HashSet<usize>,
}

/// Patterns that only one kind makes, whatever its mechanism.
pub fn unmistakable(rows: &[Measured], flags: &[Flag]) -> Option<Match> {
    let pattern = Pattern::new(rows, flags);
    let rules = [Pattern::masked_nan, Pattern::last_logit, Pattern::idle_slots];
    rules.into_iter().find_map(|rule| rule(&pattern))
}

/// For use once replays have ruled out a cached prefix, which also spares a slot's first row.
pub fn of_reuse(rows: &[Measured], flags: &[Flag]) -> Option<Match> {
    Pattern::new(rows, flags).reuse()
}

/// What the pattern points to, for when nothing is confirmed. Other rows must be clean.
pub fn suggestion(rows: &[Measured], flags: &[Flag], window: Option<usize>) -> Option<Match> {
    let pattern = Pattern::new(rows, flags);
    let time = pattern.time;
    let position = |flag: &Flag| rows[flag.row].position(flag.onset);
    let first = flags.iter().map(position).min()?;
    let is_early = pattern.nearly_all(|flag| flag.onset <= 1);
    let reaches = |row: usize| rows[row].position(rows[row].steps.len()) > first;
    let is_at_edge = flags.iter().any(|flag| flag.onset > 1)
        && pattern.nearly_all(|flag| flag.onset <= 1 || position(flag) <= first + 1)
        && (pattern.follows(reaches) || flags.len() == rows.len());
    let slot =
        |flag: &Flag| Some(time.row(flag.row)).filter(|it| !it.is_logged()).map(|it| it.slot);
    let lowest = flags.iter().filter_map(slot).min().unwrap_or(0);
    let (kind, evidence) = if flags.len() < 2 {
        return None;
    } else if window.is_some_and(|keys| first.abs_diff(keys + 1) <= 1)
        && (is_at_edge || pattern.follows(reaches))
    {
        (kinds::window::KIND, "Rows go wrong once they outgrow the sliding window.".into())
    } else if is_at_edge {
        (kinds::tile_edge::KIND, format!("Rows go wrong as they decode past position {first}."))
    } else if is_early && lowest > 0 && pattern.follows(|row| time.row(row).slot >= lowest) {
        (kinds::row_stride::KIND, format!("Only slots from {lowest} on go wrong."))
    } else if is_early && pattern.follows(|row| time.row(row).reused_slot) {
        (kinds::stale_slot::KIND, "Only rows in reused slots go wrong.".into())
    } else if is_early && pattern.follows_padding() {
        (kinds::pad_leak::KIND, "Only padded rows go wrong.".into())
    } else if is_early && first > 8 && pattern.follows(|row| rows[row].position(1) >= first) {
        (kinds::chunked_prefill::KIND, "Only prompts beyond some length go wrong.".into())
    } else if pattern
        .nearly_all(|flag| !time.just_ended(flag.row, flag.onset).is_empty() && flag.onset > 1)
    {
        (kinds::compaction::KIND, "Rows go wrong just after another row ends.".into())
    } else {
        return None;
    };
    Some(Match::guess(kind, evidence))
}

/// Whether one limit on the reference's attention scores tells the NaN steps from all others.
pub fn overflow(
    replayer: &mut Replayer,
    flags: &[Flag],
    untried: &mut BTreeSet<&str>,
) -> Result<Option<Match>> {
    const ROWS: usize = 24;
    /// The device's own rounding moves its scores by up to this much.
    const SLACK: f32 = 1.1;
    let rows = replayer.rows;
    if replayer.reference.candle().is_none()
        || flags.iter().any(|flag| flag.sign != Sign::NonFinite)
    {
        return Ok(None);
    }
    let onsets: HashMap<usize, usize> = flags.iter().map(|flag| (flag.row, flag.onset)).collect();
    let steps = |row: usize| onsets.get(&row).map_or(rows[row].steps.len().min(32), |at| at + 1);
    let mut order: Vec<usize> = (0..rows.len()).filter(|&r| replayer.fits(r, steps(r))).collect();
    order.sort_by_key(|&row| rows[row].position(steps(row)) / 64);
    let (mut seen, mut counts) = (HashSet::new(), [0; 2]);
    // Each score with whether it is a prefill's, which is the largest of many.
    let (mut finite, mut nan) = (Vec::new(), Vec::new());
    for row in order {
        let (onset, steps) = (onsets.get(&row), steps(row));
        let count = &mut counts[usize::from(onset.is_some())];
        let context: Vec<u32> =
            rows[row].row.context().into_iter().take(rows[row].position(steps)).collect();
        if *count >= ROWS / 2 || !seen.insert((context, onset)) {
            continue;
        }
        if !replayer.spend(replayer.cost_afresh(row, steps)) {
            untried.insert(kinds::fp16_overflow::KIND.name);
            return Ok(None);
        }
        *count += 1;
        for (step, score) in replayer.largest_scores(row, steps)?.into_iter().enumerate() {
            if onset == Some(&step) { &mut nan } else { &mut finite }.push((score, step == 0));
        }
    }
    let lowest_nan = nan.iter().map(|own| own.0).fold(f32::INFINITY, f32::min);
    // A prefill may overflow in its last layer, at a token that nothing reads.
    let decoded = Vec::from_iter(finite.iter().filter(|own| !own.1).map(|own| own.0));
    let highest_finite = decoded.iter().copied().fold(0.0, f32::max);
    // How unlikely NaN steps that were drawn at random would be to rank this high.
    let surprise = |&(score, is_prefill): &(f32, bool)| {
        let alike = || finite.iter().filter(|other| other.1 || !is_prefill);
        let above = alike().filter(|other| other.0 >= score).count();
        ((alike().count() + 1) as f32 / (above + 1) as f32).ln()
    };
    let is_telling = nan.iter().map(surprise).sum::<f32>() > 3.5 + 0.7 * nan.len() as f32;
    let evidence = format!(
        "On the reference, attention scores reach {lowest_nan:.1} at each step that turns NaN, \
         and at most {highest_finite:.1} in {} that do not.",
        words::count(decoded.len(), "decode step")
    );
    Ok((is_telling && highest_finite < lowest_nan * SLACK)
        .then(|| Match::sure(kinds::fp16_overflow::KIND, evidence)))
}

impl<'a> Pattern<'a> {
    fn new(rows: &'a [Measured], flags: &'a [Flag]) -> Self {
        Self { time: Timeline(rows), flags, hit: flags.iter().map(|flag| flag.row).collect() }
    }

    fn nearly_all(&self, test: impl Fn(&Flag) -> bool) -> bool {
        10 * self.flags.iter().filter(|flag| test(flag)).count() >= 9 * self.flags.len()
    }

    /// Whether the rows that are `exposed` are the flagged ones, while others are there and clean.
    fn follows(&self, exposed: impl Fn(usize) -> bool) -> bool {
        let (exposed, spared): (Vec<usize>, Vec<usize>) =
            (0..self.time.0.len()).partition(|&row| exposed(row));
        let flagged = |rows: &[usize]| rows.iter().filter(|row| self.hit.contains(row)).count();
        !spared.is_empty() && flagged(&spared) == 0 && 4 * flagged(&exposed) >= 3 * exposed.len()
    }

    fn follows_padding(&self) -> bool {
        if self.time.0.iter().any(|it| it.row.padding.is_some()) {
            return self.follows(|row| self.time.row(row).is_padded());
        }
        PadRule::usual().any(|rule| self.follows(|row| self.time.likely_pads(row, rule) > 0))
    }

    fn masked_nan(&self) -> Option<Match> {
        let holds = self.nearly_all(|flag| flag.sign == Sign::NonFinite && flag.onset == 0)
            && self.follows_padding();
        let evidence = "Padded rows are NaN from the prefill on, and unpadded rows are clean.";
        holds.then(|| Match::over(self.flags.len(), kinds::masked_row_nan::KIND, evidence))
    }

    fn last_logit(&self) -> Option<Match> {
        let recovers = |flag: &Flag| {
            let ratios = self.time.0[flag.row].steps.iter().map(|s| Some(s.errors?.head.ratio()));
            let ratios: Vec<Option<f32>> = ratios.collect();
            let later = median(ratios.iter().skip(1).take(5).flatten().copied());
            flag.onset == 0 && ratios[0] > Some(8.0) && later.is_some_and(|ratio| ratio < 2.0)
        };
        let holds = self.nearly_all(recovers) && self.follows_padding();
        let evidence = "In padded rows the prefill's logits are far off and the next steps are \
            right; unpadded rows are clean.";
        holds.then(|| Match::over(self.flags.len(), kinds::last_logit_index::KIND, evidence))
    }

    fn idle_slots(&self) -> Option<Match> {
        let first_idle = self.time.first_idle_steps();
        let is_timely = |flag: &Flag| {
            first_idle[flag.row].is_some_and(|step| flag.pooled || step.abs_diff(flag.onset) <= 1)
        };
        // Rows that meet an idle slot only in their last steps have too little to show.
        let is_exposed = |row: usize| {
            first_idle[row].is_some_and(|step| {
                self.hit.contains(&row) || step + 4 < self.time.row(row).steps()
            })
        };
        let holds = self.flags.len() >= 3 && self.nearly_all(is_timely) && self.follows(is_exposed);
        let evidence = "Rows go wrong on their first step beside an idle slot, and full batches \
            are clean.";
        holds.then(|| Match::over(self.flags.len(), kinds::idle_row_bleed::KIND, evidence))
    }

    fn reuse(&self) -> Option<Match> {
        let time = self.time;
        let firsts = time.0.iter().map(|it| &it.row).filter(|row| !row.reused_slot);
        let firsts: HashSet<_> = firsts.map(|row| (row.batch, &row.prompt_tokens)).collect();
        let is_clean_when_first = |flag: &Flag| {
            firsts.contains(&(time.row(flag.row).batch, &time.row(flag.row).prompt_tokens))
        };
        let is_forced = |row: &Measured| row.row.pass == Pass::Forced && row.row.reused_slot;
        let slots: HashSet<usize> = self.flags.iter().map(|flag| time.row(flag.row).slot).collect();
        let cells: HashSet<&str> =
            self.flags.iter().map(|flag| &*time.row(flag.row).workload).collect();
        let reused = time.0.iter().filter(|row| row.row.reused_slot).count();
        let holds = self.flags.iter().all(|flag| time.row(flag.row).reused_slot)
            && self.nearly_all(|flag| flag.onset <= 1)
            && self.flags.iter().filter(|flag| is_clean_when_first(flag)).count() >= 3
            && self.flags.iter().any(|flag| is_forced(&time.0[flag.row]))
            && slots.contains(&0)
            && (cells.len() > 2 || 2 * self.flags.len() > reused)
            && self.nearly_all(|flag| flag.sign == Sign::NonFinite || flag.onset == 1);
        let evidence = "Prompts that are clean as a slot's first row go wrong in a reused slot.";
        holds.then(|| Match::over(self.flags.len(), kinds::stale_slot::KIND, evidence))
    }
}
