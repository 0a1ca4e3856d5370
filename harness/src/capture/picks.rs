//! One pass over all the logits, for settings of the sampler that the capture does not state.

use std::collections::HashSet;

use super::logits::is_masked;
use super::mistakes::{penalise, processed};
use super::{Draft, Reading};
use crate::error::{Error, Result};
use crate::trace::Row;

/// Fewer overruled picks than this could fit some penalty by chance.
const ENOUGH_OVERRULED: usize = 3;

/// Returns the rows and steps at which end-of-text was ruled out, as `min_new_tokens` does.
pub fn survey(draft: &Draft, reading: &mut Reading) -> Result<HashSet<(usize, usize)>> {
    let Some(logits) = &draft.logits else { return Ok(HashSet::new()) };
    let end_of_text = &reading.vocabulary.end_of_text;
    let ends_at = |row: &Row| row.tokens.iter().position(|token| end_of_text.contains(token));
    let first_end = draft.rows.iter().filter_map(ends_at).min().unwrap_or(usize::MAX);
    let (mut bans, mut penalty) = (Bans::default(), Penalty::new());
    let (mut masked_ends, mut overruled_ends) = (HashSet::new(), HashSet::new());
    for (index, row) in draft.rows.iter().enumerate() {
        let mut before = row.prompt_tokens.clone();
        let mut is_seen = vec![false; reading.vocabulary.size];
        before.iter().for_each(|&id| is_seen[id as usize] = true);
        for (step, &token) in row.tokens.iter().enumerate() {
            let step_summary = Step::new(&logits.read(index, step)?, &is_seen, end_of_text, token);
            let Step { seen, unseen, end, picked, .. } = step_summary;
            if step_summary.masks_end && step_summary.masked.len() < reading.vocabulary.size / 8 {
                masked_ends.insert((index, step));
            } else if step < first_end && end > picked && picked == seen.max(unseen) {
                overruled_ends.insert((index, step));
            }
            bans.add(&step_summary.masked, &before);
            if !end_of_text.contains(&token) {
                penalty.add(index, &step_summary, is_seen.get(token as usize) == Some(&true));
            }
            if let Some(&fed) = row.fed().get(step) {
                before.push(fed);
                is_seen[fed as usize] = true;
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
    fn new(logits: &[f32], is_seen: &[bool], end_of_text: &[u32], token: u32) -> Self {
        let [mut seen, mut unseen, mut end] = [f32::NEG_INFINITY; 3];
        let (mut masks_end, mut masked) = (false, Vec::new());
        for ((id, &logit), &is_seen) in (0..).zip(logits).zip(is_seen) {
            if end_of_text.contains(&id) {
                end = end.max(logit);
                masks_end |= is_masked(logit);
            } else if is_masked(logit) {
                masked.push(id);
            } else if is_seen {
                seen = seen.max(logit);
            } else {
                unseen = unseen.max(logit);
            }
        }
        let picked = logits.get(token as usize).copied().unwrap_or(f32::NAN);
        Self { seen, unseen, end, picked, masks_end, masked }
    }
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

    /// A fixed set of masked ids could be a device's lost shard, unless the file calls them scores.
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
