//! One pass over all the logits, to detect sampler settings that the capture does not state.

use std::collections::HashSet;

use rayon::prelude::*;

use super::logits::is_masked;
use super::mistakes::{penalise, processed};
use super::probe::largest;
use super::{Draft, Reading};
use crate::data::Row;
use crate::support::{Error, Result};

/// A penalty is inferred only from at least this many picks that are not the best logit. Fewer
/// could fit by chance.
const ENOUGH_OVERRULED: usize = 3;
const STEPS_TOGETHER: usize = 64;

/// Returns the rows and steps at which end-of-text was ruled out, as `min_new_tokens` does.
pub fn survey(draft: &Draft, reading: &mut Reading) -> Result<HashSet<(usize, usize)>> {
    let Some(logits) = &draft.logits else { return Ok(HashSet::new()) };
    let end_of_text = &reading.vocabulary.end_of_text;
    let ends_at = |row: &Row| row.tokens.iter().position(|token| end_of_text.contains(token));
    let first_end = draft.rows.iter().filter_map(ends_at).min().unwrap_or(usize::MAX);
    let (mut bans, mut penalty) = (Bans::default(), Penalty::new());
    let (mut masked_ends, mut overruled_ends) = (HashSet::new(), HashSet::new());
    for (index, row) in draft.rows.iter().enumerate() {
        let context = row.context();
        let before = |step: usize| &context[..context.len().min(row.prompt_tokens.len() + step)];
        let summarise = |step: usize| {
            Ok(Step::new(logits.read(index, step)?, before(step), end_of_text, row.tokens[step]))
        };
        for first in (0..row.steps()).step_by(STEPS_TOGETHER) {
            let steps = first..row.steps().min(first + STEPS_TOGETHER);
            let summaries: Vec<Step> =
                steps.clone().into_par_iter().map(summarise).collect::<Result<_>>()?;
            for (step, summary) in steps.zip(summaries) {
                let (Step { seen, unseen, end, picked, .. }, token) = (&summary, row.tokens[step]);
                if summary.masks_end && summary.masked.len() < reading.vocabulary.size / 8 {
                    masked_ends.insert((index, step));
                } else if step < first_end && end > picked && *picked == seen.max(*unseen) {
                    overruled_ends.insert((index, step));
                }
                bans.add(&summary.masked, before(step));
                if !end_of_text.contains(&token) {
                    penalty.add(index, &summary, before(step).contains(&token));
                }
            }
        }
    }
    if let Some(how) = bans.explanation(logits.name == "scores") {
        return Err(processed(logits, how));
    }
    if reading.options.sampling.is_greedy() {
        penalty.check(draft.rows.len())?;
    }
    if !(0..draft.rows.len()).all(|row| masked_ends.contains(&(row, 0))) {
        masked_ends.clear();
    }
    masked_ends.extend(overruled_ends);
    if !masked_ends.is_empty() {
        reading.note("end-of-text was ruled out at some steps, as by min_new_tokens, and is not compared there");
    }
    Ok(masked_ends)
}

/// The best logit of each kind of token, at one step.
struct Step {
    seen: f32,
    unseen: f32,
    end: f32,
    picked: f32,
    masks_end: bool,
    /// Other than end-of-text.
    masked: Vec<u32>,
}

impl Step {
    fn new(mut logits: Vec<f32>, before: &[u32], end_of_text: &[u32], token: u32) -> Self {
        let picked = logits.get(token as usize).copied().unwrap_or(f32::NAN);
        let ends = take(&mut logits, end_of_text.iter().copied());
        let mut masked = Vec::new();
        if logits.iter().fold(false, |any, &logit| any | is_masked(logit)) {
            masked.extend((0..logits.len() as u32).filter(|&id| is_masked(logits[id as usize])));
            take(&mut logits, masked.iter().copied());
        }
        let seen = largest(&take(&mut logits, before.iter().copied()));
        let masks_end = ends.iter().copied().any(is_masked);
        Self { seen, unseen: largest(&logits), end: largest(&ends), picked, masks_end, masked }
    }
}

/// Returns the logits of `ids`, and replaces them with NaN, which [`largest`] skips.
fn take(logits: &mut [f32], ids: impl Iterator<Item = u32>) -> Vec<f32> {
    ids.filter_map(|id| Some(std::mem::replace(logits.get_mut(id as usize)?, f32::NAN))).collect()
}

/// Tokens set to -inf by a rule.
#[derive(Default)]
struct Bans {
    first: Option<Vec<u32>>,
    any: bool,
    varies: bool,
    beyond_repeats: bool,
}

impl Bans {
    fn add(&mut self, masked: &[u32], before: &[u32]) {
        self.any |= !masked.is_empty();
        self.varies |= self.first.get_or_insert_with(|| masked.to_vec()) != masked;
        let repeats =
            |&id: &u32| before.windows(2).any(|pair| pair == [before[before.len() - 1], id]);
        self.beyond_repeats = self.beyond_repeats || !masked.iter().all(repeats);
    }

    /// A fixed set of masked ids could be a shard that the device lost, so it counts as a ban only
    /// if the file calls the values scores.
    fn explanation(&self, are_scores: bool) -> Option<&'static str> {
        if self.any && !self.beyond_repeats {
            Some("tokens that would repeat a phrase are -inf, as with no_repeat_ngram_size")
        } else if self.any && !self.varies && are_scores {
            Some("the same tokens are -inf at every step, as with suppress_tokens")
        } else {
            None
        }
    }
}

/// The repetition penalties that would explain every greedy pick so far.
struct Penalty {
    possible: Vec<f32>,
    overruled: usize,
    rows: HashSet<usize>,
}

impl Penalty {
    fn new() -> Self {
        let possible = (101..=200u8).map(|percent| f32::from(percent) / 100.0).collect();
        Self { possible, overruled: 0, rows: HashSet::new() }
    }

    fn add(&mut self, row: usize, step: &Step, picked_seen: bool) {
        self.possible.retain(|&penalty| {
            let lowered = penalise(step.seen, penalty);
            let slack = 1e-4 * step.picked.abs();
            match picked_seen {
                true => step.picked == step.seen && lowered >= step.unseen - slack,
                false => step.picked == step.unseen && lowered <= step.unseen + slack,
            }
        });
        if step.picked < step.seen {
            self.overruled += 1;
            self.rows.insert(row);
        }
    }

    fn check(&self, batch: usize) -> Result<()> {
        let is_widespread = self.overruled >= ENOUGH_OVERRULED && self.rows.len() >= batch.min(2);
        match self.possible.first() {
            Some(penalty) if is_widespread => Err(Error::input(
                format!(
                    "the tokens were picked from processed scores: a repetition penalty of \
                     {penalty:.2} or a little more explains every one"
                ),
                "capture again with repetition_penalty=1.0; the model's generation_config.json \
                 may set another",
            )),
            _ => Ok(()),
        }
    }
}
