//! Kinds that no replay can show, confirmed instead by predicting which rows fail and when.
//!
//! Each rule needs clean rows as its control, and must account for nearly every flagged one.

use std::collections::{HashMap, HashSet};

use super::replay::Replayer;
use crate::data::{Flag, Measured, Pass, Sampling, Sign, Timeline};
use crate::reference::fault::{Kind, kinds};
use crate::support::{Result, median, words};

/// The kind, and the evidence in a sentence.
pub type Match = (Kind, String);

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

pub fn of_picks(rows: &[Measured], flags: &[Flag]) -> Option<Match> {
    let pattern = Pattern::new(rows, flags);
    let forbidden = |flag: &Flag| rows[flag.row].steps[flag.onset].forbidden;
    let time = pattern.time;
    let has_unlike_mates = |flag: &Flag| {
        let settings = |row: usize| Sampling { seed: 0, ..time.row(row).sampling };
        let beside = (1..=flag.onset).flat_map(|step| time.beside(flag.row, step));
        beside.map(settings).any(|other| other != settings(flag.row))
    };
    let follows_an_end = |flag: &Flag| !time.ended_before(flag.row, flag.onset + 1).is_empty();
    if flags.iter().all(|flag| has_unlike_mates(flag) && follows_an_end(flag)) {
        let evidence = "Picks go wrong only after a row has ended, and only beside rows with \
            other sampling settings.";
        return Some((kinds::sampler_row_state::KIND, evidence.into()));
    }
    let evidence = "The token is one that the device's own logits rule out.";
    pattern.nearly_all(forbidden).then(|| (kinds::sampler_pick::KIND, evidence.into()))
}

pub fn of_text(rows: &[Measured], flags: &[Flag]) -> Option<Match> {
    let is_by_token = |flag: &Flag| rows[flag.row].text_damage.is_some_and(|d| d.token_by_token);
    let evidence = "Decoding each token alone breaks the same characters.";
    flags.iter().any(is_by_token).then(|| (kinds::detokenize::KIND, evidence.into()))
}

/// Whether one limit on the reference's attention scores tells the NaN steps from all others.
pub fn overflow(replayer: &mut Replayer, flags: &[Flag]) -> Result<Option<Match>> {
    const ROWS: usize = 24;
    /// The device's own rounding moves its scores by up to this much.
    const SLACK: f32 = 1.1;
    let rows = replayer.rows;
    if flags.iter().any(|flag| flag.sign != Sign::NonFinite) {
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
        *count += 1;
        for (step, score) in replayer.largest_scores(row, steps)?.into_iter().enumerate() {
            if onset == Some(&step) { &mut nan } else { &mut finite }.push((score, step == 0));
        }
    }
    let lowest_nan = nan.iter().map(|own| own.0).fold(f32::INFINITY, f32::min);
    let highest_finite = finite.iter().map(|own| own.0).fold(0.0, f32::max);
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
        words::count(finite.len(), "step")
    );
    Ok((is_telling && highest_finite < lowest_nan * SLACK)
        .then_some((kinds::fp16_overflow::KIND, evidence)))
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

    fn masked_nan(&self) -> Option<Match> {
        let holds = self.nearly_all(|flag| flag.sign == Sign::NonFinite && flag.onset == 0)
            && self.follows(|row| self.time.row(row).is_padded());
        let evidence = "Padded rows are NaN from the prefill on, and unpadded rows are clean.";
        holds.then(|| (kinds::masked_row_nan::KIND, evidence.into()))
    }

    fn last_logit(&self) -> Option<Match> {
        let recovers = |flag: &Flag| {
            let ratios = self.time.0[flag.row].steps.iter().map(|s| Some(s.errors?.head.ratio()));
            let ratios: Vec<Option<f32>> = ratios.collect();
            let later = median(ratios.iter().skip(1).take(5).flatten().copied());
            flag.onset == 0 && ratios[0] > Some(8.0) && later.is_some_and(|ratio| ratio < 2.0)
        };
        let holds = self.nearly_all(recovers) && self.follows(|row| self.time.row(row).is_padded());
        let evidence = "In padded rows the prefill's logits are far off and the next steps are \
            right; unpadded rows are clean.";
        holds.then(|| (kinds::last_logit_index::KIND, evidence.into()))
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
        holds.then(|| (kinds::idle_row_bleed::KIND, evidence.into()))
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
        holds.then(|| (kinds::stale_slot::KIND, evidence.into()))
    }
}
