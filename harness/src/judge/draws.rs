//! Tests a sampler's randomness: draws must be uniform, and independent between steps and rows.
//!
//! Each flaw is a rival model of the draws. Its likelihood ratio against a sound sampler has a
//! mean of at most 1, whatever algorithm that sampler uses.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::picks::mixture;
use crate::data::{CellId, Draw, Measured, Mistake, Step};

/// How many equal parts a rival cuts the range of the random number into. The coarser cut
/// tolerates logits that are not quite the sampler's own.
const FINE: &[usize] = &[32, 8];
const HALVES: &[usize] = &[2];
/// The share of draws that a rival leaves to a sound sampler, so that one cannot refute it.
const SLACK: f32 = 0.1;
/// How many times likelier a rival makes an earlier pick, at most.
const MOST_FAVOUR: f32 = 10.0;
/// A row takes part in a flaw with this much evidence of its own.
const OWN_SHARE: f32 = 1.5;
/// The evidence of a token that a mistake allows and the row's settings clearly rule out.
const RULED_OUT: f32 = 1e-3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    /// Every draw uses one random number.
    Stuck,
    /// Every draw of a row uses the same randomness.
    Reseeded,
    /// The rows of a batch use the same randomness at each step.
    Shared,
    /// The random numbers favour half of their range.
    Uneven,
    Settings(Mistake),
}

pub struct Rival {
    pub flaw: Flaw,
    /// The log-likelihood ratio of all draws.
    pub evidence: f32,
    by_row: Vec<(usize, f32)>,
}

impl Rival {
    /// The rows that show the flaw themselves.
    pub fn rows(&self) -> impl Iterator<Item = usize> {
        let most = self.by_row.iter().map(|own| own.1).fold(f32::MIN, f32::max);
        self.by_row.iter().filter(move |own| own.1 >= OWN_SHARE.min(most)).map(|own| own.0)
    }
}

struct Sampled<'a> {
    index: usize,
    row: &'a Measured,
    /// Rows that were given one seed may rightly draw alike, so only the first of them counts.
    counts: bool,
}

impl Sampled<'_> {
    /// Each draw with its step. Tokens that the settings rule out are left to another test.
    fn draws(&self) -> impl Iterator<Item = (usize, &Draw)> {
        let steps = self.row.steps.iter().take(self.row.row.steps()).enumerate();
        steps
            .filter_map(|(at, step)| Some((at, step.draw.as_deref().filter(|it| it.chance > 0.0)?)))
    }
}

/// The likeliest flaw, with the evidence that any of them holds. None where no row samples.
pub fn strongest(rows: &[Measured]) -> Option<Rival> {
    let rivals = rivals(rows, |_| false);
    let evidence = mixture(&Vec::from_iter(rivals.iter().map(|it| it.evidence)));
    rivals.into_iter().next().filter(|it| !it.by_row.is_empty()).map(|it| Rival { evidence, ..it })
}

/// Strongest first, and with the tokens that the settings rule out counted too.
pub fn explanations(rows: &[Measured]) -> Vec<Rival> {
    rivals(rows, |step| {
        step.forbidden || step.pick.as_ref().is_some_and(|it| it.shortfall > it.noise)
    })
}

fn rivals(rows: &[Measured], is_ruled_out: fn(&Step) -> bool) -> Vec<Rival> {
    let mut seeds = HashSet::new();
    let sampled = rows.iter().enumerate().filter(|(_, row)| !row.row.sampling.is_greedy());
    let sampled: Vec<Sampled> = sampled
        .map(|(index, row)| Sampled { index, row, counts: seeds.insert(row.row.sampling.seed) })
        .collect();
    let by_row = |flaw: Flaw, evidence: &dyn Fn(&Sampled) -> f32| {
        let by_row: Vec<_> = sampled.iter().map(|row| (row.index, evidence(row))).collect();
        let counted = sampled.iter().zip(&by_row).filter(|(row, _)| row.counts);
        Rival { flaw, evidence: counted.map(|(_, own)| own.1).sum(), by_row }
    };
    let mut rivals = vec![
        one_number(Flaw::Stuck, &sampled, FINE),
        one_number(Flaw::Uneven, &sampled, HALVES),
        shared(&sampled),
        by_row(Flaw::Reseeded, &|row| mixture(&places(row.draws().map(|it| it.1), FINE))),
        by_row(Flaw::Reseeded, &|row| recurrence(row, |id, _| id as usize)),
        by_row(Flaw::Reseeded, &|row| recurrence(row, |_, rank| rank)),
    ];
    for (index, mistake) in Mistake::ALL.into_iter().enumerate() {
        let of_step = |step: &Step| {
            let draw = step.draw.as_ref()?;
            let likeliest = draw.otherwise.into_iter().fold(f32::MIN_POSITIVE, f32::max);
            let ruled_out = is_ruled_out(step).then_some(RULED_OUT * likeliest);
            let sound = Some(draw.chance).filter(|&chance| chance > 0.0).or(ruled_out)?;
            Some((0.02 + 0.98 * (draw.otherwise[index] / sound).min(1e6)).ln())
        };
        let of_row =
            |it: &Sampled| it.row.steps.iter().take(it.row.row.steps()).filter_map(of_step).sum();
        rivals.push(by_row(Flaw::Settings(mistake), &of_row));
    }
    rivals.sort_by(|a, b| b.evidence.total_cmp(&a.evidence));
    rivals
}

/// For each order of the tokens and each part of the range: the evidence that the random numbers
/// of all these draws lay there.
fn places<'d>(draws: impl Iterator<Item = &'d Draw>, cuts: &[usize]) -> Vec<f32> {
    let mut sums = vec![0.0; 2 * cuts.iter().sum::<usize>()];
    for draw in draws {
        let parts =
            cuts.iter().flat_map(|&cut| (0..cut).map(move |part| (cut as f64, part as f64)));
        let all =
            draw.starts.into_iter().flat_map(|start| parts.clone().map(move |it| (start, it)));
        for (sum, (start, (cut, part))) in sums.iter_mut().zip(all) {
            let (start, chance) = (f64::from(start), f64::from(draw.chance).max(1e-9));
            let overlap = (start + chance).min((part + 1.0) / cut) - start.max(part / cut);
            *sum += (SLACK + (1.0 - SLACK) * (overlap.max(0.0) * cut / chance) as f32).ln();
        }
    }
    sums
}

fn one_number(flaw: Flaw, sampled: &[Sampled], cuts: &[usize]) -> Rival {
    let counted = sampled.iter().filter(|row| row.counts).flat_map(Sampled::draws);
    let all = places(counted.map(|it| it.1), cuts);
    let best = (0..all.len()).max_by(|&a, &b| all[a].total_cmp(&all[b])).unwrap_or(0);
    let own = |row: &Sampled| (row.index, places(row.draws().map(|it| it.1), cuts)[best]);
    Rival { flaw, evidence: mixture(&all), by_row: sampled.iter().map(own).collect() }
}

fn shared(sampled: &[Sampled]) -> Rival {
    let mut steps: BTreeMap<_, Vec<(usize, &Draw)>> = BTreeMap::new();
    for own in sampled.iter().filter(|row| row.counts) {
        for (step, draw) in own.draws() {
            let key = (CellId::of(&own.row.row), own.row.row.admitted_at, step);
            steps.entry(key).or_default().push((own.index, draw));
        }
    }
    let (mut evidence, mut by_row) = (0.0, BTreeMap::new());
    for together in steps.values() {
        let own = mixture(&places(together.iter().map(|it| it.1), FINE));
        evidence += own;
        together.iter().for_each(|(row, _)| *by_row.entry(*row).or_default() += own);
    }
    Rival { flaw: Flaw::Shared, evidence, by_row: by_row.into_iter().collect() }
}

/// The evidence that a row's sampler is reseeded. A sampler that adds noise to every logit, as
/// torch's does, then adds the same noise again, so unlikely winners recur. `place` is a
/// candidate's index in that noise.
fn recurrence(own: &Sampled, place: fn(u32, usize) -> usize) -> f32 {
    let (mut favour, mut evidence) = (HashMap::new(), 0.0);
    for (step, draw) in own.draws() {
        let (mut total, mut picked) = (1.0, None);
        for (rank, &(id, chance)) in draw.likeliest.iter().enumerate() {
            let times: f32 = favour.get(&place(id, rank)).copied().unwrap_or(1.0);
            total += (times - 1.0) * chance;
            picked =
                picked.or((id == own.row.row.tokens[step]).then_some((place(id, rank), times)));
        }
        evidence += (picked.map_or(1.0, |it| it.1) / total).ln();
        if let Some((place, times)) = picked {
            favour.insert(place, times.max((0.5 / draw.chance).min(MOST_FAVOUR)));
        }
    }
    evidence
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;
    use crate::data::{Row, Sampling};

    /// Four rows that draw from ten equally likely tokens, with `uniform(row, step)`.
    fn strongest(uniform: impl Fn(u64, u64) -> f32) -> Option<Flaw> {
        let row = |slot: usize| {
            let tokens: Vec<u32> =
                (0..24).map(|at| (uniform(slot as u64, at) * 10.0) as u32).collect();
            let step = |&token: &u32| {
                let (starts, likeliest) =
                    ([token as f32 / 10.0; 2], (0..10).map(|id| (id, 0.1)).collect());
                let draw = Draw { chance: 0.1, starts, otherwise: [0.1; 6], likeliest };
                Step { draw: Some(Box::new(draw)), ..Step::default() }
            };
            let sampling = Sampling { temperature: 1.0, seed: slot as u64, ..Sampling::GREEDY };
            let steps = tokens.iter().map(step).collect();
            Measured::example(Row { tokens, sampling, ..Row::example(slot, 24) }, steps)
        };
        let rows: Vec<Measured> = (0..4).map(row).collect();
        super::strongest(&rows).filter(|it| it.evidence > 1000f32.ln()).map(|it| it.flaw)
    }

    fn random(seed: u64) -> f32 {
        ChaCha8Rng::seed_from_u64(seed).random()
    }

    #[test]
    fn each_flaw_is_told_from_the_others_and_from_sound_draws() {
        assert_eq!(strongest(|_, _| 0.55), Some(Flaw::Stuck));
        assert_eq!(strongest(|row, _| random(row)), Some(Flaw::Reseeded));
        assert_eq!(strongest(|_, step| random(step)), Some(Flaw::Shared));
        assert_eq!(strongest(|row, step| random(100 * row + step) / 2.0), Some(Flaw::Uneven));
        for run in 0..100 {
            assert_eq!(strongest(|row, step| random(1000 * run + 100 * row + step)), None);
        }
    }
}
