//! One way of seeing every step, as log-likelihood ratios of rivals against a healthy device.

use std::sync::LazyLock;

use super::null::{Class, Null};
use super::picks;
use crate::data::{ALLOWANCE, Measured, RIVALS};
use crate::support::median;

/// A rival says that one of these shares of the steps errs by more than some threshold.
/// Each has its prior weight beside it.
const SHARES: [(f32, f32); 4] = [(0.9, 0.4), (0.55, 0.3), (0.125, 0.15), (0.03, 0.15)];

/// As multiples of the limit: half an octave apart up to 2^14, with one more just above the limit.
static THRESHOLDS: LazyLock<Vec<f32>> = LazyLock::new(|| {
    [0.0, 0.5]
        .into_iter()
        .chain((1..=28u8).map(f32::from))
        .map(|halves| (halves / 2.0).exp2())
        .collect()
});

#[derive(Clone, Copy)]
pub struct Rival {
    pub threshold: f32,
    pub share: f32,
    /// The logarithm of its prior weight.
    pub prior: f32,
    /// The most evidence that one prompt can give: a healthy prompt may look like this by chance.
    pub most_from_a_prompt: f32,
}

pub struct Channel {
    pub rivals: Vec<Rival>,
    /// Lines of one ratio for each rival. Line 0 is for a step that says nothing.
    table: Vec<f32>,
    /// By row, then step.
    lines: Vec<Vec<u32>>,
    /// By row, then step: the error as a multiple of the limit. Empty for tokens.
    pub heights: Vec<Vec<Option<f32>>>,
}

impl Rival {
    /// Otherwise it describes spikes among healthy steps.
    pub fn is_lasting(&self) -> bool {
        self.share > 0.5
    }

    /// A lone error is one normal draw, and often small under any fault. So for those, a lasting
    /// rival says that its share of the steps is drawn this many times as wide.
    fn widening(&self, class: Class) -> Option<f32> {
        (class.is_lone && self.is_lasting()).then_some(ALLOWANCE * self.threshold)
    }

    /// The log-likelihood ratio of a step, by the number of thresholds that it is above.
    fn log_ratios(&self, null: &Null, class: Class) -> Vec<f32> {
        let reached = || [0.0].into_iter().chain(THRESHOLDS.iter().copied());
        let Some(wider) = self.widening(class) else {
            let sides = log_ratios(self.share, null.step_tail(self.threshold, class));
            let side = |it| sides.unwrap_or_default()[usize::from(it >= self.threshold)];
            return reached().map(side).collect();
        };
        let chances = |wider: f32| {
            let tails = reached().map(|it| null.step_tail(it / wider, class));
            let tails = Vec::from_iter(tails.chain([0.0]));
            Vec::from_iter(tails.windows(2).map(|it| (it[0] - it[1]).max(f64::MIN_POSITIVE)))
        };
        let share = f64::from(self.share);
        let ratio = |(own, healthy): (f64, f64)| (1.0 - share + share * own / healthy).ln() as f32;
        chances(wider).into_iter().zip(chances(1.0)).map(ratio).collect()
    }

    /// How far a whole prompt must be shifted for its steps to favour the rival.
    fn break_even(&self, null: &Null, class: Class) -> Option<f32> {
        if let Some(wider) = self.widening(class) {
            // Where two normal distributions, of variance 1 and this, fit equally well.
            let variance = 1.0 + self.share * (wider * wider - 1.0);
            return Some((variance.ln() / (1.0 - variance.recip())).sqrt());
        }
        let threshold = self.threshold;
        let [below, above] = log_ratios(self.share, null.step_tail(threshold, class))?;
        let (even, mut shift) = (f64::from(below / (below - above)), [0.0, threshold.ln() + 1.0]);
        for _ in 0..10 {
            let middle = f32::midpoint(shift[0], shift[1]);
            shift[usize::from(null.step_tail(threshold / middle.exp(), class) > even)] = middle;
        }
        Some(shift[0].exp())
    }

    /// None if healthy steps of `class` look much the same.
    fn new(null: &Null, class: Class, rank: usize, (share, weight): (f32, f32)) -> Option<Self> {
        // Faint faults need the most help, since large ones soon outweigh any prior.
        let rank_weight = |rank: usize| ((rank + 2) as f32).powf(-1.5);
        let all: f32 = (0..THRESHOLDS.len()).map(rank_weight).sum();
        let prior = (weight * rank_weight(rank) / all).ln();
        let rival = Self { threshold: THRESHOLDS[rank], share, prior, most_from_a_prompt: 0.0 };
        let chance = null.prompt_tail(rival.break_even(null, class)?);
        Some(Self { most_from_a_prompt: -chance.ln() as f32, ..rival })
    }
}

/// For a step below the threshold, and for one above it.
fn log_ratios(share: f32, healthy: f64) -> Option<[f32; 2]> {
    let share = f64::from(share);
    (share > 1.5 * healthy)
        .then(|| [(1.0 - share) / (1.0 - healthy), share / healthy].map(|it| it.ln() as f32))
}

impl Channel {
    /// `heights` are errors as multiples of the limit, by row and step.
    pub fn of_errors(
        heights: Vec<Vec<Option<f32>>>,
        class: impl Fn(usize, usize) -> Class,
        null: &Null,
    ) -> Self {
        let (mut classes, mut ranks) = (Vec::<(Class, usize)>::new(), 1);
        let mut lines = Vec::with_capacity(heights.len());
        for (row, heights) in heights.iter().enumerate() {
            let line = |(step, height): (usize, &Option<f32>)| {
                let (Some(height), class) = (*height, class(row, step)) else { return 0 };
                let index = classes.iter().position(|it| it.0 == class).unwrap_or_else(|| {
                    classes.push((class, 0));
                    classes.len() - 1
                });
                let rank = THRESHOLDS.iter().take_while(|&&it| height > it).count();
                (classes[index].1, ranks) = (classes[index].1 + 1, ranks.max(rank));
                (1 + index * (THRESHOLDS.len() + 1) + rank) as u32
            };
            lines.push(heights.iter().enumerate().map(line).collect());
        }
        let usual =
            classes.iter().max_by_key(|(class, count)| (count, class.values, class.is_near_tie));
        let usual = usual.map_or(Class::FULL, |it| it.0);
        // A threshold that no step reaches has no evidence to add.
        let all =
            (0..ranks).flat_map(|rank| SHARES.map(|share| Rival::new(null, usual, rank, share)));
        let rivals: Vec<Rival> = all.flatten().collect();
        let mut table = vec![0.0; rivals.len()];
        for &(class, _) in &classes {
            let ratios = Vec::from_iter(rivals.iter().map(|it| it.log_ratios(null, class)));
            for rank in 0..=THRESHOLDS.len() {
                table.extend(ratios.iter().map(|own| own[rank]));
            }
        }
        Self { rivals, table, lines, heights }
    }

    /// `limit` gives a step's, as a multiple of the twin.
    pub fn of_tokens(rows: &[Measured], limit: impl Fn(usize, usize) -> f32) -> Self {
        let (prior, most_from_a_prompt) = (-(RIVALS as f32).ln(), f32::INFINITY);
        let rivals = vec![Rival { threshold: 0.0, share: 0.0, prior, most_from_a_prompt }; RIVALS];
        let (mut table, mut lines) = (vec![0.0; RIVALS], Vec::new());
        for (row, measured) in rows.iter().enumerate() {
            let line = |(index, step)| match picks::evidence(step, limit(row, index)) {
                evidence if evidence == [0.0; RIVALS] => 0,
                evidence => {
                    table.extend(evidence);
                    (table.len() / RIVALS - 1) as u32
                }
            };
            lines.push(measured.steps.iter().enumerate().map(line).collect());
        }
        Self { rivals, table, lines, heights: Vec::new() }
    }

    pub fn is_of_tokens(&self) -> bool {
        self.heights.is_empty()
    }

    pub fn is_blank(&self) -> bool {
        self.table.len() == self.rivals.len()
    }

    /// For each step of the row, one ratio for each rival.
    pub fn steps(&self, row: usize) -> impl DoubleEndedIterator<Item = &[f32]> + ExactSizeIterator {
        let width = self.rivals.len();
        self.lines[row].iter().map(move |&line| &self.table[line as usize * width..][..width])
    }
}

/// A row's errors as multiples of the twin's. The twin is one draw of the noise, so where it was
/// lucky, the row's usual noise takes its place.
pub fn ratios(row: &Measured, channel: usize) -> impl Iterator<Item = Option<f32>> {
    let gauges = move || row.steps.iter().map(move |step| Some(step.errors?.channels()[channel]));
    let least = 0.8 * median(gauges().flatten().map(|gauge| gauge.noise)).unwrap_or(0.0);
    gauges().map(move |gauge| gauge.map(|it| it.error / it.noise.max(least)))
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;
    use rand_distr::StandardNormal;

    use super::*;
    use crate::data::TYPICAL_DRAW;

    #[test]
    fn lone_errors_at_the_limit_are_no_evidence_and_those_half_as_large_again_are() {
        let class = Class { values: Some(1), is_lone: true, is_near_tie: false };
        let mut rng = ChaCha8Rng::seed_from_u64(1);
        let mut most_evidence = |times: f32| {
            let draw = |_| Some(times * rng.sample::<f32, _>(StandardNormal).abs() / TYPICAL_DRAW);
            let heights = vec![(0..200).map(draw).collect()];
            let channel = Channel::of_errors(heights, |_, _| class, &Null::PLAIN);
            let evidence = |(index, rival): (usize, &Rival)| {
                rival.prior + channel.steps(0).map(|it| it[index]).sum::<f32>()
            };
            channel.rivals.iter().enumerate().map(evidence).fold(f32::MIN, f32::max)
        };
        assert!((0..50).all(|_| most_evidence(1.0) < 3.0));
        assert!((0..50).all(|_| most_evidence(1.5) > 7.0));
    }
}
