//! From the test to the rows that are wrong, each with its onset and its level.

use rayon::prelude::*;

use super::accepted::Held;
use super::channel::{Channel, Rival};
use super::control::{Control, WEIGHT_OF_DRAWS};
use super::draws;
use super::scan::{self, Regions, Scan};
use crate::data::{Flag, Measured, Sign, Step};
use crate::support::median;

/// The evidence that a row needs of its own to share in spikes or wrong tokens that are shown by others.
const OWN_EVIDENCE: f32 = 3.0;
/// As a multiple of the limit.
const PLAINLY_WRONG: f32 = 1.6;
/// A step this many times better than the next is a healthy spike before a cliff.
const STEEPEST_RISE: f32 = 16.0;
/// Each round takes the best region, and the next looks at what is left.
const MOST_ROUNDS: usize = 6;

pub struct Test<'a> {
    pub rows: &'a [Measured],
    pub regions: &'a Regions<'a>,
    /// With the logarithms of their prior weights.
    pub channels: Vec<(Channel, f32)>,
    /// The evidence at which a run fails.
    pub bar: f32,
}

impl<'a> Test<'a> {
    pub fn new(
        rows: &'a [Measured],
        regions: &'a Regions,
        control: &Control,
        held: Option<&Held>,
        rate: f64,
    ) -> Self {
        Self { rows, regions, channels: control.channels(rows, held), bar: -rate.ln() as f32 }
    }

    /// At most one flag for a row's logits, and one for its tokens.
    pub fn flags(&self) -> Vec<Flag> {
        // By row: for the logits and for the tokens, whether it was flagged only with others.
        let mut found: Vec<[Option<bool>; 2]> = vec![[None; 2]; self.rows.len()];
        let mut draws = draws::strongest(self.rows);
        for _ in 0..MOST_ROUNDS {
            let scan = |(channel, weight): &(Channel, f32)| {
                let is_taken =
                    |(row, [logits, tokens]): (&Measured, &[Option<bool>; 2])| match channel
                        .is_of_tokens()
                    {
                        // Wrong logits give wrong tokens, which are then no news.
                        true => {
                            tokens.is_some() || logits.is_some() && token_sign(row) == Sign::Tokens
                        }
                        false => logits.is_some(),
                    };
                let taken: Vec<bool> = self.rows.iter().zip(&found).map(is_taken).collect();
                (!channel.is_blank()).then(|| (self.regions.scan(channel, &taken), *weight, taken))
            };
            let scans: Vec<_> = self.channels.par_iter().map(scan).collect();
            let of_draws = draws.as_ref().map_or(f32::MIN, |it| it.evidence + WEIGHT_OF_DRAWS.ln());
            let parts = scans.iter().flatten().map(|(scan, weight, _)| scan.evidence + weight);
            if scan::total(parts.chain([of_draws])) < self.bar {
                break;
            }
            // No one region may reach the bar, and then the best stands for their sum.
            let best = |(scan, weight, _): &(Scan, f32, _)| {
                weight
                    + scan
                        .alone
                        .iter()
                        .copied()
                        .chain(scan.pool.map(|it| it.evidence))
                        .fold(f32::MIN, f32::max)
            };
            let bar =
                scans.iter().flatten().map(best).fold(of_draws, f32::max).min(self.bar) - 1e-3;
            let (mut alone, mut pools) = (Vec::new(), Vec::new());
            for ((channel, _), scanned) in self.channels.iter().zip(&scans) {
                let Some((scan, weight, taken)) = scanned else { continue };
                let side = usize::from(channel.is_of_tokens());
                alone.extend(
                    (0..taken.len())
                        .filter(|&row| scan.alone[row] + weight >= bar)
                        .map(|row| (row, side)),
                );
                for pool in scan.pool.into_iter().filter(|it| it.evidence + weight >= bar) {
                    let mut members = Vec::from_iter(
                        self.regions.members(channel, pool).filter(|it| !taken[it.0]),
                    );
                    let most = members.iter().map(|it| it.1).fold(0.0, f32::max);
                    let needed = if channel.rivals[pool.rival].is_lasting() {
                        1e-3
                    } else {
                        OWN_EVIDENCE.min(most)
                    };
                    members.retain(|it| it.1 >= needed);
                    pools.extend(members.into_iter().map(|(row, _)| (row, side)));
                }
            }
            pools.extend(
                draws
                    .take_if(|_| of_draws >= bar)
                    .iter()
                    .flat_map(|it| it.rows())
                    .map(|row| (row, 1)),
            );
            for (rows, is_pooled) in [(alone, false), (pools, true)] {
                rows.into_iter()
                    .for_each(|(row, side)| _ = found[row][side].get_or_insert(is_pooled));
            }
        }
        let of_row = |(row, &[logits, tokens]): (usize, &[Option<bool>; 2])| {
            let tokens =
                tokens.filter(|_| logits.is_none() || token_sign(&self.rows[row]) == Sign::Picks);
            [logits.map(|it| self.flag_logits(row, it)), tokens.map(|it| self.flag_tokens(row, it))]
        };
        found.iter().enumerate().flat_map(of_row).flatten().collect()
    }

    pub fn flag_logits(&self, row: usize, pooled: bool) -> Flag {
        let channels = self.channels.iter().map(|it| &it.0).filter(|it| !it.is_of_tokens());
        let stretches: Vec<_> = channels
            .map(|it| Stretch::find(it, row, self.bar - self.regions.row_prior()))
            .collect();
        let most = stretches.iter().map(|it| it.evidence).fold(0.0, f32::max);
        // The head's space is the sharpest, and the one that reports show.
        let channel = stretches.iter().position(|it| it.evidence >= 0.7 * most).unwrap_or(0);
        let (Stretch { onset, rival, .. }, heights) =
            (stretches[channel], &self.channels[channel].0.heights[row]);
        // A fault that builds up begins with the plainly wrong steps that lead to its stretch.
        let leads_up = |&step: &usize| {
            let least =
                heights[step + 1].map_or(0.0, |next| next / STEEPEST_RISE).max(PLAINLY_WRONG);
            heights[step] > Some(least) && !self.rows[row].steps[step].is_fragile()
        };
        let onset = (0..onset).rev().take_while(leads_up).last().unwrap_or(onset);
        let steps = || (onset..heights.len()).filter(|&step| heights[step].is_some());
        let lasting = median(steps().filter_map(|step| heights[step])).unwrap_or(0.0);
        // Where most steps are right, the level is that of the others.
        let least = rival.map(|it| it.threshold).filter(|&it| lasting < 1.5 && it >= 2.0);
        let wrong = || steps().filter(|&step| heights[step] > least);
        let of_twin =
            |step: usize| Some(self.rows[row].steps[step].errors?.channels()[channel % 3].ratio());
        let ratio =
            median(wrong().filter_map(|step| heights[step])).map(|it| it * crate::data::ALLOWANCE);
        Flag {
            ratio,
            level: median(wrong().filter_map(of_twin)),
            pooled,
            ..Flag::new(row, Sign::Logits, onset)
        }
    }

    fn flag_tokens(&self, row: usize, pooled: bool) -> Flag {
        let channel = &self.channels[self.channels.len() - 1].0;
        let Stretch { onset, end, evidence, .. } =
            Stretch::find(channel, row, self.bar - self.regions.row_prior());
        // A harmless flip can open the stretch, so the onset is its first token of real weight.
        let weight = |ratios: &[f32]| ratios.iter().copied().fold(0.0, f32::max);
        let weights = || channel.steps(row).take(end).skip(onset).map(weight);
        let heaviest = weights().fold(0.0, f32::max);
        let onset = onset + weights().position(|it| it >= heaviest / 3.0).unwrap_or(0);
        // Unfair draws have no one token that is to blame.
        let is_placed = evidence > 0.0 && (!pooled || self.rows[row].row.sampling.is_greedy());
        Flag {
            pooled,
            ..Flag::new(row, token_sign(&self.rows[row]), if is_placed { onset } else { 0 })
        }
    }
}

fn token_sign(row: &Measured) -> Sign {
    if row.steps.iter().any(Step::has_all_logits) { Sign::Picks } else { Sign::Tokens }
}

/// Where a row's evidence lies.
#[derive(Clone, Copy, Default)]
struct Stretch {
    /// Of the first stretch to reach the bar, or else of the best, so that it is the first fault's.
    onset: usize,
    end: usize,
    /// Of the best stretch.
    evidence: f32,
    rival: Option<Rival>,
}

impl Stretch {
    fn find(channel: &Channel, row: usize, bar: f32) -> Self {
        let (mut best, steps) =
            (Self { evidence: f32::MIN, ..Self::default() }, channel.steps(row).len());
        let mut open = vec![(f32::MIN, 0); channel.rivals.len()];
        for (step, ratios) in channel.steps(row).enumerate() {
            let (prior, is_placed) = (scan::start_prior(step, steps), best.evidence >= bar);
            for (((sum, start), ratio), rival) in open.iter_mut().zip(ratios).zip(&channel.rivals) {
                // A stretch starts with a step that speaks for it.
                if *sum <= prior || *ratio > 0.0 && *start == usize::MAX {
                    (*sum, *start) = (sum.max(prior), if *ratio > 0.0 { step } else { usize::MAX });
                }
                *sum += ratio;
                if *sum + rival.prior > best.evidence && *start != usize::MAX {
                    (best.evidence, best.rival) = (*sum + rival.prior, Some(*rival));
                    if !is_placed {
                        (best.onset, best.end) = (*start, step + 1);
                    }
                }
            }
        }
        best
    }
}

/// What is wrong whatever the noise.
pub fn outright(rows: &[Measured], requires_identical: bool) -> Vec<Flag> {
    let of_row = |(index, row): (usize, &Measured)| {
        let first = |test: fn(&Step) -> bool| row.steps.iter().position(test);
        let in_tokenizer = row.row.call.prompt_difference().map(|it| it.in_tokenizer);
        let onsets = [
            (Sign::NonFinite, first(|step| step.non_finite)),
            (Sign::Tokens, (row.row.tokens.is_empty() && row.steps.is_empty()).then_some(0)),
            (Sign::Picks, first(|step| step.forbidden)),
            (Sign::Text, row.text_damage.map(|damage| damage.step)),
            (Sign::Stop, row.overrun),
            (Sign::Template, (in_tokenizer == Some(false)).then_some(0)),
            (Sign::Tokenizer, (in_tokenizer == Some(true)).then_some(0)),
            (Sign::Changed, first(|step| step.differs).filter(|_| requires_identical)),
        ];
        onsets.into_iter().filter_map(move |(sign, onset)| Some(Flag::new(index, sign, onset?)))
    };
    rows.iter().enumerate().flat_map(of_row).collect()
}
