//! Groups flagged rows into faults, each with its region.

use std::collections::{BTreeMap, HashSet};
use std::hash::Hash;

use super::describe::{CERTAIN, Marks};
use super::flags::Test;
use crate::data::{
    ALLOWANCE, Feature, Features, Flag, Measured, Region, Row, Scope, Sign, TYPICAL_DRAW, Term,
};
use crate::support::median;

/// An error of this many times its control is gross: any one step shows whether it is there.
pub const GROSS: f32 = 4.0;
/// A row gives up its own onset for the region's unless its steps weigh this much against that.
const INDIFFERENCE: f32 = 4.0;
/// A fault that builds up shows within this many steps of its edge.
const LONGEST_LAG: f32 = 2.0;
/// Rows are two faults if two regions hold this many times fewer clean steps than one does.
const SPLIT_GAIN: usize = 5;
/// A right token says little, since most faults leave most tokens as they were.
const WEIGHT_OF_A_RIGHT_TOKEN: f32 = -0.5;

#[derive(Clone, Default)]
pub struct Fault {
    pub flags: Vec<Flag>,
    pub region: Region,
    /// How many of the region's rows show no sign of it.
    pub clean_rows: usize,
    /// For each feature with a range: the nearest values below and above it that ran, and are clean.
    pub brackets: BTreeMap<Feature, [Option<usize>; 2]>,
}

/// The rows as one control sees them.
pub struct Survey<'a> {
    pub test: &'a Test<'a>,
    pub features: &'a Features<'a>,
    /// The standard deviation of a step's log-ratio.
    pub scatter: f32,
}

impl Survey<'_> {
    /// One fault, or more where the rows fall into patterns of their own.
    pub fn faults(&self, flags: Vec<Flag>) -> Vec<Fault> {
        if flags.is_empty() {
            return Vec::new();
        }
        let misfit = |part: &[Flag]| {
            let marks = self.marks(part, &flags);
            marks.misfit(self.features, &marks.describe(self.features))
        };
        let is_gross = |part: &[Flag]| median(part.iter().filter_map(|it| it.ratio)) > Some(GROSS);
        let seats = |part: &[Flag]| -> HashSet<_> {
            part.iter()
                .map(|it| &self.features.rows[it.row].row)
                .map(|it| (it.batch, it.slot))
                .collect()
        };
        let mut onsets: Vec<usize> = flags.iter().map(|flag| flag.onset).collect();
        onsets.sort_unstable();
        let gap =
            onsets.windows(2).max_by_key(|pair| pair[1] - pair[0]).filter(|it| it[1] > it[0] + 3);
        let parts = gap.map(|gap| flags.iter().partition::<Vec<Flag>, _>(|it| it.onset <= gap[0]));
        match parts.filter(|(early, late)| {
            is_gross(early) && is_gross(late) && seats(early).is_disjoint(&seats(late))
        }) {
            Some((early, late))
                if SPLIT_GAIN * (misfit(&early) + misfit(&late) + 1) <= misfit(&flags) =>
            {
                vec![self.fault(early, &flags), self.fault(late, &flags)]
            }
            _ => vec![self.fault(flags.clone(), &flags)],
        }
    }

    /// `others` are flags that some fault has, this one or not.
    pub fn fault(&self, mut flags: Vec<Flag>, others: &[Flag]) -> Fault {
        if flags.first().is_some_and(|it| it.sign.is_of_request()) {
            return Fault { flags, ..Fault::default() };
        }
        let mut marks = self.marks(&flags, others);
        let mut region = marks.describe(self.features);
        // Where rows go wrong whenever they happen to, the earliest onset is no edge.
        let lag = |flag: &Flag| {
            Some(flag.onset.saturating_sub(self.features.steps_in(&region, flag.row).next()?) as f32)
        };
        let is_placed = flags.iter().any(|it| it.sign == Sign::Logits && it.ratio <= Some(GROSS));
        if !is_placed && median(flags.iter().filter_map(lag)) > Some(LONGEST_LAG) {
            region.retain(|feature, term| {
                !matches!(feature, Feature::Step | Feature::Position)
                    || term.from.is_none_or(|from| from == 1)
            });
        }
        let steps_in = |row| self.features.steps_in(&region, row);
        let taken: HashSet<usize> = flags.iter().chain(others).map(|flag| flag.row).collect();
        if median(flags.iter().filter_map(|it| it.ratio)) > Some(GROSS) {
            // A row with one or two steps in the region is too short to be flagged by itself.
            let weight = |row: usize| {
                steps_in(row).filter_map(|step| marks.weights[row].get(step)).sum::<f32>()
            };
            let more = (0..marks.weights.len())
                .filter(|row| !taken.contains(row) && weight(*row) >= CERTAIN);
            let scope = flags[0].scope;
            flags.extend(more.map(|row| Flag { scope, ..self.test.flag_logits(row, true) }));
            flags.sort_by_key(|flag| flag.row);
        }
        for flag in &mut flags {
            marks.is_flagged[flag.row] = true;
            let first = steps_in(flag.row)
                .next()
                .filter(|_| flag.sign == Sign::Logits)
                .unwrap_or(flag.onset);
            let between = self
                .weights(flag.row, flag.ratio)
                .take(first.max(flag.onset))
                .skip(first.min(flag.onset));
            let against = between.sum::<f32>() * if first < flag.onset { -1.0 } else { 1.0 };
            if against < INDIFFERENCE && flag.ratio <= Some(GROSS) {
                flag.onset = first;
            }
        }
        let is_clean = |row: &usize| marks.is_clean(*row) && steps_in(*row).next().is_some();
        let clean_rows = (0..marks.weights.len()).filter(is_clean).count();
        Fault { brackets: self.brackets(&region), flags, region, clean_rows }
    }

    /// Each step's log-likelihood ratio of an error of `ratio` against a healthy one.
    fn weights(&self, row: usize, ratio: Option<f32>) -> impl Iterator<Item = f32> {
        let gap = ratio.unwrap_or(GROSS).clamp(ALLOWANCE, GROSS).ln();
        // Beside a faint fault, a step is clean only if it is as good as a healthy one.
        let middle =
            if ratio > Some(GROSS) { gap / 2.0 } else { (gap / 2.0).min(0.7 * ALLOWANCE.ln()) };
        let channels = || self.test.channels.iter().map(|it| &it.0).filter(|it| !it.is_of_tokens());
        self.features.rows[row].steps.iter().enumerate().map(move |(index, step)| {
            // The other channels count only where they are plainly wrong, as the highest of three is high.
            let mut heights = channels().map(|channel| channel.heights[row][index]);
            let head = heights.next().flatten();
            let height = head
                .map(|it| heights.flatten().fold(it, |most, other| most.max(other / ALLOWANCE)));
            let weight = |height: f32| match step.is_lone() {
                true => weight_of_lone(height, ratio.unwrap_or(GROSS)),
                false => ((height * ALLOWANCE).ln() - middle) * gap / self.scatter.powi(2),
            };
            // Another expert is no proof of the fault, unless the error is as large as the fault's.
            let is_large = height.zip(ratio).is_some_and(|(height, ratio)| GROSS * height > ratio);
            let is_plain = height.is_some_and(|it| it * ALLOWANCE > GROSS.sqrt());
            let is_certain =
                is_plain && (step.near_tie.is_none() || is_large && ratio > Some(GROSS));
            let most = if is_certain { CERTAIN } else { CERTAIN / 2.0 };
            height.map_or(if step.non_finite { CERTAIN } else { 0.0 }, |it| {
                weight(it).clamp(-CERTAIN, most)
            })
        })
    }

    /// Steps that `others` have flagged say nothing of this fault.
    fn marks(&self, flags: &[Flag], others: &[Flag]) -> Marks {
        let rows = self.features.rows;
        let mut by_row = vec![None; rows.len()];
        flags.iter().for_each(|flag| by_row[flag.row] = Some(flag));
        let usual = median(flags.iter().filter_map(|flag| flag.ratio));
        let is_in_logits = flags.iter().any(|it| it.sign == Sign::Logits);
        let weights = |(row, flag): (usize, &Option<&Flag>)| -> Vec<f32> {
            let steps = 0..rows[row].steps.len();
            match flag {
                // Only its direction shows such a fault, so the size of a step's error says nothing.
                Some(flag) if flag.sign != Sign::Logits || flag.ratio < Some(ALLOWANCE) => {
                    let right = if flag.sign == Sign::NonFinite {
                        -CERTAIN
                    } else {
                        WEIGHT_OF_A_RIGHT_TOKEN
                    };
                    steps.map(|step| if step < flag.onset { right } else { CERTAIN }).collect()
                }
                Some(flag) => {
                    // A gross fault's onset is plain, and a healthy spike before it is no part of it.
                    let before = if flag.ratio > Some(GROSS) { flag.onset } else { 0 };
                    let weights = steps.zip(self.weights(row, flag.ratio));
                    weights
                        .map(
                            |(step, it)| {
                                if step < before { it.min(WEIGHT_OF_A_RIGHT_TOKEN) } else { it }
                            },
                        )
                        .collect()
                }
                None if is_in_logits && usual < Some(ALLOWANCE) => vec![0.0; steps.len()],
                None if is_in_logits => self.weights(row, usual).collect(),
                None if flags[0].sign == Sign::Tokens => vec![WEIGHT_OF_A_RIGHT_TOKEN; steps.len()],
                None => vec![-CERTAIN; steps.len()],
            }
        };
        let mut weights: Vec<Vec<f32>> = by_row.iter().enumerate().map(weights).collect();
        let is_alike = |it: &&Flag| (it.sign, it.scope) == (flags[0].sign, flags[0].scope);
        for other in others.iter().filter(|it| by_row[it.row].is_none()).filter(is_alike) {
            weights[other.row].truncate(other.onset);
        }
        let is_faint = usual.map_or(flags.iter().any(|it| it.pooled), |it| it <= GROSS);
        Marks { is_faint, is_flagged: by_row.iter().map(Option::is_some).collect(), weights }
    }

    fn brackets(&self, region: &Region) -> BTreeMap<Feature, [Option<usize>; 2]> {
        let bracket = |(&feature, term): (&Feature, &Term)| {
            let mut others = region.clone();
            others.remove(&feature);
            let mut nearest = [None; 2];
            for row in 0..self.features.rows.len() {
                for value in self
                    .features
                    .steps_in(&others, row)
                    .map(|step| self.features.number(feature, row, step))
                {
                    if term.from.is_some_and(|from| value < from) {
                        nearest[0] = nearest[0].max(Some(value));
                    } else if term.to.is_some_and(|to| value > to) {
                        nearest[1] = Some(nearest[1].map_or(value, |it: usize| it.min(value)));
                    }
                }
            }
            (feature, nearest)
        };
        region.iter().filter(|(_, term)| term.from.or(term.to).is_some()).map(bracket).collect()
    }
}

/// Whether some prompt is wrong in one row and clean in another.
pub fn has_control(rows: &[Measured], flags: &[Flag]) -> bool {
    has_control_by(rows, flags, |_| ())
}

/// As [`has_control`], among rows that are alike in `key`.
pub fn has_control_by<K: Eq + Hash>(rows: &[Measured], flags: &[Flag], key: fn(&Row) -> K) -> bool {
    let hit = HashSet::<_>::from_iter(flags.iter().map(|flag| flag.row));
    let key = |row: usize| (key(&rows[row].row), &rows[row].row.prompt_tokens);
    let wrong = HashSet::<_>::from_iter(hit.iter().map(|&row| key(row)));
    (0..rows.len()).any(|row| !hit.contains(&row) && wrong.contains(&key(row)))
}

/// A lone error is one normal draw, so even under a gross fault it may be small.
fn weight_of_lone(height: f32, ratio: f32) -> f32 {
    let wider = (ratio / ALLOWANCE).clamp(ALLOWANCE, GROSS);
    let weight = (height * TYPICAL_DRAW).powi(2) / 2.0 * (1.0 - wider.powi(-2)) - wider.ln();
    // A fault's size also varies from step to step.
    weight.max(weight / 2.0)
}

impl Fault {
    /// Every row is wrong, from step 0 or step 1.
    pub fn is_everywhere(&self) -> bool {
        let is_decode = |(&feature, term): (&Feature, &Term)| {
            feature == Feature::Step && *term == Term::range(Some(1), None)
        };
        self.region.iter().all(is_decode) && 10 * self.clean_rows <= self.flags.len()
    }

    pub fn in_scope(mut self, scope: Scope) -> Self {
        self.flags.iter_mut().for_each(|flag| flag.scope = scope);
        self
    }
}
