//! A beam search over the tokenisations of one row's text. Logits in, tokens out.

use super::spelling::{Cursor, Vocabulary};
use crate::data::{Row, Sampling};
use crate::reference::decoder::Branch;
use crate::support::kernels::log_sum_exp;

pub const WIDTH: usize = 8;
/// A hypothesis is dropped once it costs this much more than one that has spelled as much.
const MARGIN: f32 = 5.0;
/// Added for a token that top-k or top-p would have removed.
const FILTERED_COST: f32 = 10.0;
/// A token that does not show, as after the text's end, is taken if it costs less than this.
const LENGTH_BONUS: f32 = 1.0;

#[derive(Clone)]
struct Hypothesis {
    branch: Branch,
    cursor: Cursor,
    /// The sum of its tokens' negative log-probabilities, or in a greedy row of their distances
    /// from the best logit.
    cost: f32,
}

pub struct Beam<'v> {
    vocabulary: &'v Vocabulary,
    text: Vec<u8>,
    /// The row went on after `text`, in a way that cannot be known.
    is_cut: bool,
    sampling: Sampling,
    /// The most tokens in the row, the prompt included.
    limit: usize,
    /// By offset: the fewest tokens that spell the rest.
    fewest: Vec<usize>,
    /// By offset: the least cost of any hypothesis that has come at least this far.
    cheapest: Vec<f32>,
    live: Vec<Hypothesis>,
    /// The best so far, once there is a token.
    best: Option<Hypothesis>,
}

impl<'v> Beam<'v> {
    pub fn new(row: &Row, vocabulary: &'v Vocabulary) -> Self {
        let whole = row.text.as_deref().unwrap_or_default();
        let mut parts = whole.split(char::REPLACEMENT_CHARACTER);
        // Invalid bytes can be predicted in a greedy row but not in a sampled one, so a sampled row
        // stops at the first.
        let kept = if row.sampling.is_greedy() { usize::MAX } else { 1 };
        let text = parts.by_ref().take(kept).collect::<String>().into_bytes();
        let known = &row.tokens[..row.text_only_from.unwrap_or(0).min(row.steps())];
        let after_known = known
            .iter()
            .try_fold(Cursor::default(), |cursor, &id| vocabulary.advance(&cursor, id, &text));
        let start = Hypothesis {
            branch: Branch::new([&row.prompt_tokens, known].concat()),
            cursor: after_known.clone().unwrap_or_default(),
            cost: 0.0,
        };
        let fewest = vocabulary.fewest_tokens(&text);
        // Some servers make more tokens than they were asked for.
        let steps = if fewest[0] > row.steps() { 2 * fewest[0] } else { row.steps() };
        Self {
            vocabulary,
            is_cut: parts.next().is_some(),
            sampling: row.sampling,
            limit: row.prompt_tokens.len() + steps,
            fewest,
            cheapest: vec![f32::INFINITY; text.len() + 1],
            text,
            best: (!known.is_empty()).then(|| start.clone()),
            live: after_known.map(|_| start).into_iter().collect(),
        }
    }

    pub fn live(&self) -> usize {
        self.live.len()
    }

    pub fn branches(&mut self) -> impl Iterator<Item = &mut Branch> {
        self.live.iter_mut().map(|hypothesis| &mut hypothesis.branch)
    }

    /// Takes one step, given the logits that follow each of [`Self::branches`].
    pub fn extend(&mut self, logits: &[&[f32]]) {
        let parents = std::mem::take(&mut self.live);
        let mut children = Vec::new();
        for (parent, logits) in parents.iter().zip(logits) {
            for (id, cost) in (0..).zip(costs(logits, self.sampling)) {
                let Some(cursor) = self.vocabulary.advance(&parent.cursor, id, &self.text) else {
                    continue;
                };
                let reach = cursor.reach(&self.text);
                if parent.branch.tokens.len() + 1 + self.fewest[reach] <= self.limit {
                    children.push((parent.cost + cost, reach, parent, id, cursor));
                }
            }
        }
        let mut cheapest = self.cheapest.clone();
        children.iter().for_each(|&(cost, reach, ..)| lower(&mut cheapest, reach, cost));
        children.retain(|&(cost, reach, ..)| cost - cheapest[reach] <= MARGIN);
        // The furthest child comes first, so the search always reaches the end of the text.
        children.sort_by(|a, b| {
            (a.0 - cheapest[a.1]).total_cmp(&(b.0 - cheapest[b.1])).then(b.1.cmp(&a.1))
        });
        // Keep the cheapest child too, however little of the text it has spelled.
        let least = (0..children.len()).min_by(|&a, &b| children[a].0.total_cmp(&children[b].0));
        least.into_iter().filter(|&at| at >= WIDTH).for_each(|at| children.swap(at, WIDTH - 1));
        for (cost, reach, parent, id, cursor) in children.into_iter().take(WIDTH) {
            let mut child = Hypothesis { branch: parent.branch.clone(), cursor, cost };
            child.branch.tokens.push(id);
            lower(&mut self.cheapest, reach, cost);
            if self.best.as_ref().is_none_or(|best| child.merit() > best.merit()) {
                self.best = Some(child.clone());
            }
            if child.branch.tokens.len() < self.limit {
                self.live.push(child);
            }
        }
    }

    pub fn write_to(&self, row: &mut Row) {
        let made = self.best.as_ref().map(|best| &best.branch.tokens[row.prompt_tokens.len()..]);
        row.tokens = made.unwrap_or_default().iter().copied().take(row.steps()).collect();
        let offset = self.best.as_ref().map(|best| best.cursor.offset);
        row.ended_early &= !self.is_cut && offset == Some(self.text.len());
        (row.text, row.text_only_from) = (None, None);
    }
}

impl Hypothesis {
    fn merit(&self) -> (usize, f32) {
        (self.cursor.offset, LENGTH_BONUS * self.branch.tokens.len() as f32 - self.cost)
    }
}

/// Records `cost` for every offset up to `reach`. Costs never fall as the offset grows.
fn lower(cheapest: &mut [f32], reach: usize, cost: f32) {
    let dearer = cheapest[..=reach].iter_mut().rev().take_while(|least| **least > cost);
    dearer.for_each(|least| *least = cost);
}

fn costs(logits: &[f32], sampling: Sampling) -> Vec<f32> {
    if sampling.is_greedy() {
        let best = logits.iter().copied().fold(f32::MIN, f32::max);
        return logits.iter().map(|logit| best - logit).collect();
    }
    let scaled: Vec<f32> = logits.iter().map(|logit| logit / sampling.temperature).collect();
    let (total, cutoff) = (log_sum_exp(&scaled), sampling.cutoff(logits));
    let penalty = |logit: f32| if logit < cutoff { FILTERED_COST } else { 0.0 };
    logits.iter().zip(scaled).map(|(&logit, scaled)| total - scaled + penalty(logit)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOKENS: [&[u8]; 11] =
        [b"</s>", b"a", b"b", b"ab", b" a", b" .", b".", b"\xf0\x9f", b"\x98\x80", b"!", b"!!"];
    const SAMPLED: Sampling = Sampling { temperature: 1.0, ..Sampling::GREEDY };

    /// The tokens found for `text`, by a model that is sure of `script` for as long as a row
    /// follows it, and mildly favours "a" after that.
    fn found(script: &[u32], text: &str, change: impl Fn(&mut Row)) -> Row {
        let vocabulary = Vocabulary::from_bytes(TOKENS.map(Vec::from).into(), vec![0]);
        let mut row = Row::example(0, script.len());
        (row.text, row.text_only_from) = (Some(text.into()), Some(0));
        change(&mut row);
        let mut beam = Beam::new(&row, &vocabulary);
        while beam.live() > 0 {
            let logits = |branch: &mut Branch| {
                let mut logits = [0.0; TOKENS.len()];
                logits[1] = 1.0;
                let rest = script.strip_prefix(&branch.tokens[row.prompt_tokens.len()..]);
                rest.and_then(<[u32]>::first).inspect(|&&next| logits[next as usize] = 9.0);
                logits
            };
            let all: Vec<_> = beam.branches().map(logits).collect();
            beam.extend(&all.iter().map(|logits| &logits[..]).collect::<Vec<_>>());
        }
        beam.write_to(&mut row);
        row
    }

    #[test]
    fn a_healthy_row_is_recovered_however_its_text_was_decoded() {
        let cases: [(&[u32], &str); 8] = [
            (&[1, 2, 3], "abab"),
            (&[7, 8, 7, 8, 7], "😀😀\u{fffd}"),
            (&[7, 8, 7], "😀"),
            (&[8, 1, 7, 7, 2], "\u{fffd}a\u{fffd}\u{fffd}b"),
            (&[1, 0, 0, 2, 0], "ab"),
            (&[1, 0, 2], "a</s>b"),
            (&[4, 5, 4], "a. a"),
            (&[0, 0], ""),
        ];
        for (script, text) in cases {
            assert_eq!(found(script, text, |_| {}).tokens, script, "{text}");
        }
        assert_eq!(found(&[1, 2, 3], "abab", |row| row.sampling = SAMPLED).tokens, [1, 2, 3]);
    }

    #[test]
    fn wrong_text_is_never_left_out() {
        for script in [[1, 2, 1, 1], [1, 2, 0, 0]] {
            assert_eq!(found(&script, "ab!!!!", |_| {}).tokens, [1, 2, 10, 10]);
        }
    }

    #[test]
    fn tokens_that_the_server_named_are_kept() {
        let named = |row: &mut Row| (row.tokens[0], row.text_only_from) = (3, Some(1));
        assert_eq!(found(&[1, 2], "aba", named).tokens, [3, 1]);
        assert_eq!(found(&[1, 2], "ba", named).tokens, [3]);
    }

    #[test]
    fn a_sampled_row_is_read_up_to_its_first_invalid_byte() {
        let stopped = |row: &mut Row| (row.sampling, row.ended_early) = (SAMPLED, true);
        let row = found(&[1, 2, 2, 2], "a\u{fffd}b", stopped);
        assert_eq!((row.tokens, row.ended_early), (vec![1], false));
    }
}
