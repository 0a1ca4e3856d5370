//! Finds the shortest description of where flagged rows are wrong (minimum description length).
//!
//! Each feature offers the tightest terms that hold the wrong steps. A term is kept if the clean
//! rows and steps that it leaves out are worth more than the nats that it takes to state.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::data::{Feature, FeatureValue, Features, Region, Term};

/// The most that one step weighs for or against the fault, in nats. A step at this is certain.
pub const CERTAIN: f32 = 3.0;
/// Healthy steps spike too, so a term may leave out one certain step in this many.
const STRAYS_ONE_IN: usize = 50;
/// More of them reach the height of a faint fault.
const FAINT_STRAYS_ONE_IN: usize = 8;
const MOST_TERMS: usize = 4;
const LONGEST_PERIOD: usize = 1024;
/// What it costs to say that the region holds clean rows at all.
const NATS_FOR_EXCEPTIONS: f32 = 3.0;
/// What a term costs for each feature that is preferred to its own.
const NATS_A_RANK: f32 = 0.15;

/// What each step of each row says of one fault.
pub struct Marks {
    pub is_flagged: Vec<bool>,
    /// By row and step: the log-likelihood ratio of wrong against clean, within `CERTAIN`.
    pub weights: Vec<Vec<f32>>,
    /// Chance decides which rows show the fault, so a term must do more to be believed.
    pub is_faint: bool,
}

struct Candidate {
    feature: Feature,
    term: Term,
    cost: f32,
}

/// What is known at one value of a feature.
#[derive(Clone, Copy, Default)]
struct Tally {
    /// Flagged rows, or their certain steps, that a term must hold.
    needed: usize,
    /// Of the steps of flagged rows.
    weight: f32,
}

impl Marks {
    /// Rows that are neither clean nor flagged say nothing of where the fault ends.
    pub fn is_clean(&self, row: usize) -> bool {
        let weights = &self.weights[row];
        let certain = weights.iter().filter(|&&it| it >= CERTAIN).count();
        !self.is_flagged[row]
            && !weights.is_empty()
            && weights.iter().sum::<f32>() <= -CERTAIN.min(weights.len() as f32)
            && 8 * certain <= weights.len()
    }

    /// How many steps of flagged rows lie in `region`, and are surely clean.
    pub fn misfit(&self, features: &Features, region: &Region) -> usize {
        let of_row = |row: usize| {
            features
                .steps_in(region, row)
                .filter(|&step| self.weights[row].get(step) <= Some(&-CERTAIN))
                .count()
        };
        (0..self.weights.len()).filter(|&row| self.is_flagged[row]).map(of_row).sum()
    }

    pub fn describe(&self, features: &Features) -> Region {
        let mut candidates = Vec::new();
        for (rank, feature) in Feature::ALL.into_iter().enumerate() {
            let is_known = |row: usize| !self.is_flagged[row] || features.rows[row].row.slot_known;
            if feature != Feature::Slot || (0..self.weights.len()).all(is_known) {
                let candidate = |(term, cost)| Candidate {
                    feature,
                    term,
                    cost: (cost + NATS_A_RANK * rank as f32)
                        * if self.is_faint { 2.0 } else { 1.0 },
                };
                let terms = terms(feature, &self.tally(features, feature), self.is_faint);
                candidates.extend(terms.into_iter().map(candidate));
            }
        }
        // A bound on the position that no wrong row crosses is one on the prompt's length.
        let is_crossed = |it: &Candidate| {
            let mut flagged = (0..self.weights.len()).filter(|&row| self.is_flagged[row]);
            let is_outside = |row, step| {
                !it.term.holds(&FeatureValue::Number(features.number(it.feature, row, step)))
            };
            flagged.any(|row| {
                is_outside(row, 0) || is_outside(row, self.weights[row].len().saturating_sub(1))
            })
        };
        candidates.retain(|it| {
            it.feature != Feature::Position || it.term.every.is_some() || is_crossed(it)
        });
        let chosen = self.best_subset(features, &candidates);
        let named = |Candidate { feature, mut term, .. }| {
            for value in term.among.iter_mut().flatten() {
                if let FeatureValue::Number(number) = *value {
                    *value = features.value(feature, number);
                }
            }
            (feature, term)
        };
        candidates
            .into_iter()
            .enumerate()
            .filter(|(bit, _)| chosen >> bit & 1 == 1)
            .map(|it| named(it.1))
            .collect()
    }

    fn tally(&self, features: &Features, feature: Feature) -> BTreeMap<usize, Tally> {
        let mut tallies: HashMap<usize, Tally> = HashMap::new();
        for (row, (weights, &is_flagged)) in self.weights.iter().zip(&self.is_flagged).enumerate() {
            if !feature.changes_along_a_row() {
                tallies.entry(features.number(feature, row, 0)).or_default().needed +=
                    usize::from(is_flagged);
                continue;
            }
            for (step, &weight) in weights.iter().enumerate() {
                let tally = tallies.entry(features.number(feature, row, step)).or_default();
                tally.needed += usize::from(is_flagged && weight >= CERTAIN);
                tally.weight += if is_flagged { weight } else { 0.0 };
            }
        }
        tallies.into_iter().collect()
    }

    /// As a mask of the candidates' indices.
    fn best_subset(&self, features: &Features, candidates: &[Candidate]) -> u64 {
        // By the mask of the terms that leave them out: clean rows, and the weight of flagged rows' steps.
        let mut left_out: BTreeMap<u64, (f32, f32)> = BTreeMap::new();
        for (row, weights) in self.weights.iter().enumerate() {
            let mask = |step: usize, along: bool| {
                let own = candidates
                    .iter()
                    .enumerate()
                    .filter(|(_, it)| it.feature.changes_along_a_row() == along);
                let value =
                    |it: &Candidate| FeatureValue::Number(features.number(it.feature, row, step));
                own.filter(|(_, it)| !it.term.holds(&value(it)))
                    .fold(0, |mask, (bit, _)| mask | 1 << bit)
            };
            let steps = (0..weights.len()).map(|step| mask(step, true));
            if self.is_flagged[row] {
                steps
                    .zip(weights)
                    .for_each(|(mask, weight)| left_out.entry(mask).or_default().1 += weight);
            } else if self.is_clean(row) {
                left_out
                    .entry(mask(0, false) | steps.reduce(|a, b| a & b).unwrap_or(0))
                    .or_default()
                    .0 += 1.0;
            }
        }
        let flagged = self.is_flagged.iter().filter(|&&it| it).count() as f32;
        let length = |subset: u64| {
            let (mut clean, mut nats) = (0.0, 0.0);
            for (mask, (rows, weight)) in &left_out {
                if mask & subset == 0 { clean += rows } else { nats += weight }
            }
            // Saying which of the rows inside are the wrong ones takes their entropy.
            let entropy = |count: f32| count * ((flagged + clean) / count.max(1.0)).ln();
            let terms = candidates.iter().enumerate().filter(|(bit, _)| subset >> bit & 1 == 1);
            nats + entropy(flagged)
                + entropy(clean)
                + if clean > 0.0 { NATS_FOR_EXCEPTIONS } else { 0.0 }
                + terms.map(|(_, it)| it.cost).sum::<f32>()
        };
        // Each subset has its terms in the order of their features, so none has a feature twice.
        let (mut best, mut subsets) = ((length(0), 0), vec![(0u64, None)]);
        for _ in 0..MOST_TERMS {
            let longer = |&(subset, last): &(u64, Option<Feature>)| {
                let later =
                    candidates.iter().enumerate().filter(move |(_, it)| Some(it.feature) > last);
                later.map(move |(bit, it)| (subset | 1 << bit, Some(it.feature)))
            };
            subsets = subsets.iter().flat_map(longer).collect();
            let lengths = subsets.iter().map(|&(subset, _)| (length(subset), subset));
            best = lengths.fold(best, |best, other| if other.0 < best.0 { other } else { best });
        }
        best.1
    }
}

/// The tightest range, set and period, each with its cost. None of them holds every value.
fn terms(feature: Feature, tallies: &BTreeMap<usize, Tally>, is_faint: bool) -> Vec<(Term, f32)> {
    let values: Vec<(usize, Tally)> =
        tallies.iter().map(|(&value, &tally)| (value, tally)).collect();
    let needed: usize = values.iter().map(|it| it.1.needed).sum();
    let one_in = if is_faint { FAINT_STRAYS_ONE_IN } else { STRAYS_ONE_IN };
    let strays = if feature.changes_along_a_row() { needed / one_in } else { 0 };
    let each = (values.len() as f32).ln();
    // How many values to leave out at one end: as many as are clean on the whole.
    let trimmed = |end: &mut dyn Iterator<Item = &(usize, Tally)>| {
        let (mut lost, mut weight, mut best) = (0, 0.0, (0, 0.0));
        for (count, (_, tally)) in (1..values.len()).zip(end) {
            (lost, weight) = (lost + tally.needed, weight + tally.weight);
            if lost > strays {
                break;
            } else if weight <= best.1 {
                best = (count, weight);
            }
        }
        best.0
    };
    let first = trimmed(&mut values.iter());
    let last = (values.len().saturating_sub(trimmed(&mut values.iter().rev()) + 1)).max(first);
    let (Some(&(low, _)), Some(&(high, _))) = (values.get(first), values.get(last)) else {
        return Vec::new();
    };
    // The line between the least value and the others, as between prefill and decode, is a natural one.
    // Other amounts of padding mostly follow from the prompt's length.
    let each = each + if feature == Feature::Padding { NATS_FOR_EXCEPTIONS / 2.0 } else { 0.0 };
    let cost = |index: usize| {
        if index == 1 && (feature != Feature::Padding || values[0].0 == 0) {
            std::f32::consts::LN_2
        } else {
            each
        }
    };
    let is_flag = matches!(feature, Feature::Padding | Feature::SpecialTokens)
        && first == 1
        && values[0].0 == 0;
    let from = (first > 0).then_some(if is_flag { 1 } else { low });
    let to = (last + 1 < values.len()).then_some(high);

    let mut terms = Vec::new();
    if !matches!(feature, Feature::Batch | Feature::Pass | Feature::Workload) {
        terms.extend(from.map(|_| (Term::range(from, None), cost(first))));
        terms.extend(to.map(|_| (Term::range(None, to), cost(last + 1))));
        terms.extend(
            from.and(to)
                .filter(|_| low < high)
                .map(|_| (Term::range(from, to), cost(first) + each)),
        );
    }
    let is_wrong =
        |(_, tally): &(usize, Tally)| tally.needed > strays / values.len() && tally.weight >= 0.0;
    let wrong: BTreeSet<usize> = values.iter().filter(|it| is_wrong(it)).map(|it| it.0).collect();
    let held: usize = values.iter().filter(|it| is_wrong(it)).map(|it| it.1.needed).sum();
    if (1..values.len()).contains(&wrong.len()) && held + strays >= needed {
        let runs =
            values.chunk_by(|a, b| is_wrong(a) == is_wrong(b)).filter(|run| is_wrong(&run[0]));
        let bounds: usize = runs.map(|run| run.len().min(2)).sum();
        // A long list of lengths would only name the prompts, and say nothing of them.
        let is_listed = match feature {
            Feature::Batch | Feature::Slot | Feature::Live | Feature::Workload => true,
            Feature::PromptLength => wrong.len() <= 3,
            _ => wrong.len() == 1,
        };
        let cost = bounds as f32 * each - if wrong.len() == 1 { 0.01 } else { -0.01 };
        terms.extend(is_listed.then(|| (Term::among(wrong.iter().copied()), cost)));
    }
    let likeliest = values.iter().max_by_key(|it| it.1.needed).map_or(0, |it| it.0);
    let has_period = |every: &usize| {
        let off = values.iter().filter(|it| it.0 % every != likeliest % every);
        let on = values.iter().filter(|it| it.0 % every == likeliest % every && it.1.needed > 0);
        off.map(|it| it.1.needed).sum::<usize>() <= strays && on.count() > 1
    };
    let is_periodic = matches!(
        feature,
        Feature::Slot | Feature::Step | Feature::Position | Feature::PromptLength
    );
    let period =
        (2..=(high - low).min(LONGEST_PERIOD)).rev().filter(|_| is_periodic).find(has_period);
    terms.extend(period.map(|every| {
        (
            Term { every: Some(every), offset: Some(likeliest % every), ..Term::default() },
            2.0 * (every as f32).ln() + 1.0,
        )
    }));
    terms
}
