//! The one test: likelihood ratios, averaged over regions and rivals.
//!
//! Each ratio has a mean of at most 1 on a healthy device, and so has their average, however the
//! regions overlap. It therefore passes `1 / p` with a chance of at most `p` (Ville's inequality).

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use super::channel::Channel;
use super::null::{Class, Null};
use crate::data::{ALLOWANCE, Feature, Measured, Row};
use crate::support::kernels::log_sum_exp;

/// The prior weight of the plainest choice: all rows, all steps or all decode steps, and no pooling.
const PLAINEST: f32 = 0.35;
/// A fault may also hit only this share of a region's prompts. That rival has the same weight.
const SOME_PROMPTS: f32 = 0.25;

/// The steps of a row that a fault might cover.
#[derive(Clone, Copy)]
pub enum Window {
    Prefill,
    FromStep(usize),
    FromPosition(usize),
}

/// The regions that are tested: any stretch of one row, and each set of rows in each window.
pub struct Regions<'r> {
    rows: &'r [Measured],
    /// Rows of one prompt round alike, so together they count once.
    by_prompt: Vec<Vec<usize>>,
    /// Rows that picked the same first tokens too. Sampled rows are otherwise independent.
    by_tokens: Vec<Vec<usize>>,
    sets_of_row: Vec<Vec<usize>>,
    /// The logarithms of their prior weights.
    set_priors: Vec<f32>,
    windows: Vec<(Window, f32)>,
}

/// Evidence is a log-likelihood ratio that has the logarithm of its prior weight added.
pub struct Scan {
    pub evidence: f32,
    /// By row, of its best stretch.
    pub alone: Vec<f32>,
    pub pool: Option<Pool>,
}

/// The set, window and rival with the most evidence.
#[derive(Clone, Copy)]
pub struct Pool {
    pub evidence: f32,
    set: usize,
    window: usize,
    pub rival: usize,
}

impl Window {
    fn steps(self, row: &Measured) -> Range<usize> {
        let all = row.steps.len();
        match self {
            Self::Prefill => 0..all.min(1),
            Self::FromStep(step) => step.min(all)..all,
            Self::FromPosition(at) => at.saturating_sub(row.position(0)).min(all)..all,
        }
    }
}

fn doubling(from: usize, up_to: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(from), |it| Some(it * 2)).take_while(move |&it| it <= up_to)
}

/// The sets that a row is in: a feature, whether the value is a lower bound, and the value.
fn sets(row: &Row, workload: usize) -> impl Iterator<Item = (Feature, bool, usize)> {
    let exactly = [
        (Feature::Batch, row.batch),
        (Feature::Slot, row.slot),
        (Feature::Workload, workload),
        (Feature::Pass, row.pass as usize),
        (Feature::Padding, row.is_padded().into()),
        (Feature::ReusedSlot, row.reused_slot.into()),
    ];
    let slots = doubling(1, row.slot).map(|slot| (Feature::Slot, true, slot));
    let lengths = doubling(32, row.prompt_tokens.len().saturating_sub(1));
    let lengths = lengths.map(|length| (Feature::PromptLength, true, length + 1));
    exactly.into_iter().map(|(feature, value)| (feature, false, value)).chain(slots).chain(lengths)
}

fn grouped<'r, K: Ord>(rows: &'r [Measured], key: impl Fn(&'r Row) -> K) -> Vec<Vec<usize>> {
    let mut groups: BTreeMap<K, Vec<usize>> = BTreeMap::new();
    (0..rows.len()).for_each(|row| groups.entry(key(&rows[row].row)).or_default().push(row));
    groups.into_values().collect()
}

/// The weight of a stretch that starts at `step`.
pub fn start_prior(step: usize, steps: usize) -> f32 {
    if step <= 1 { PLAINEST.ln() } else { ((1.0 - 2.0 * PLAINEST) / steps as f32).ln() }
}

impl<'r> Regions<'r> {
    pub fn new(rows: &'r [Measured]) -> Self {
        let (mut workloads, mut members) = (HashMap::new(), BTreeMap::<_, Vec<usize>>::new());
        for (index, Measured { row, .. }) in rows.iter().enumerate() {
            let next = workloads.len();
            let workload = *workloads.entry(&row.workload).or_insert(next);
            sets(row, workload).for_each(|set| members.entry(set).or_default().push(index));
        }
        members.retain(|_, members| (2..rows.len()).contains(&members.len()));
        let members = Vec::from_iter(members);
        let kinds = Vec::from_iter(members.chunk_by(|(a, _), (b, _)| (a.0, a.1) == (b.0, b.1)));
        let mut set_priors = vec![if kinds.is_empty() { 0.0 } else { PLAINEST.ln() }];
        let mut sets_of_row = vec![vec![0]; rows.len()];
        for kind in &kinds {
            for (_, members) in *kind {
                members.iter().for_each(|&row| sets_of_row[row].push(set_priors.len()));
                set_priors.push(((1.0 - PLAINEST) / (kinds.len() * kind.len()) as f32).ln());
            }
        }

        let most_steps = rows.iter().map(|row| row.steps.len()).max().unwrap_or(0);
        let furthest = rows.iter().map(|row| row.position(row.steps.len())).max().unwrap_or(0);
        let mut others = vec![Window::Prefill];
        others.extend(doubling(8, most_steps.saturating_sub(1)).map(Window::FromStep));
        others.extend(doubling(32, furthest).map(|edge| Window::FromPosition(edge + 1)));
        let each = ((1.0 - 2.0 * PLAINEST) / others.len() as f32).ln();
        let plainest = [0, 1].map(|step| (Window::FromStep(step), PLAINEST.ln()));
        let first_tokens =
            |row: &'r Row| (&row.prompt_tokens, &row.tokens[..row.steps().min(4)], row.pass);
        Self {
            rows,
            by_prompt: grouped(rows, |row| &row.prompt_tokens),
            by_tokens: grouped(rows, first_tokens),
            sets_of_row,
            set_priors,
            windows: plainest.into_iter().chain(others.into_iter().map(|it| (it, each))).collect(),
        }
    }

    /// The logarithm of the prior weight of one row alone.
    pub fn row_prior(&self) -> f32 {
        (PLAINEST / self.rows.len().max(1) as f32).ln()
    }

    /// Leaves out the rows that are `taken`.
    pub fn scan(&self, channel: &Channel, taken: &[bool]) -> Scan {
        let (rivals, width) = (&channel.rivals, channel.rivals.len());
        let block = self.windows.len() * width;
        let mut alone = vec![f32::NEG_INFINITY; self.rows.len()];
        // By set, window and rival: the sums of one prompt's rows, and the evidence of all prompts.
        let mut sums = vec![0f32; self.set_priors.len() * block];
        let mut totals = [sums.clone(), sums.clone()];
        let (mut counts, mut running, mut own) =
            (vec![0; self.set_priors.len()], Vec::new(), Vec::new());
        let caps =
            Vec::from_iter(rivals.iter().map(|it| it.most_from_a_prompt).cycle().take(block));
        let [hit, spared] = [SOME_PROMPTS, 1.0 - SOME_PROMPTS].map(f32::ln);
        for group in if channel.is_of_tokens() { &self.by_tokens } else { &self.by_prompt } {
            let mut touched = Vec::new();
            for &row in group.iter().filter(|&&row| !taken[row]) {
                alone[row] = self.row_prior() + best_stretch(channel, row, &mut running);
                own.clear();
                for (window, _) in &self.windows {
                    let Range { start, end } = window.steps(&self.rows[row]);
                    let [before, after] =
                        [start, end].map(|step| &running[step * width..][..width]);
                    own.extend(after.iter().zip(before).map(|(after, before)| after - before));
                }
                for &set in &self.sets_of_row[row] {
                    touched.extend((counts[set] == 0).then_some(set));
                    counts[set] += 1;
                    sums[set * block..].iter_mut().zip(&own).for_each(|(sum, own)| *sum += own);
                }
            }
            for set in touched {
                let share = (std::mem::take(&mut counts[set]) as f32).recip();
                let [in_all, in_some] = totals.each_mut().map(|it| &mut it[set * block..][..block]);
                for (((sum, cap), in_all), in_some) in
                    sums[set * block..].iter_mut().zip(&caps).zip(in_all).zip(in_some)
                {
                    let evidence = (std::mem::take(sum) * share).min(*cap);
                    *in_all += evidence;
                    // A lower bound on the logarithm of the mixture, which is quicker than that.
                    *in_some += (evidence + hit).max(spared).max(evidence.min(0.0));
                }
            }
        }
        let pool = |(index, (in_all, in_some)): (usize, (&f32, &f32))| {
            let (set, window, rival) = (index / block, index % block / width, index % width);
            let prior = (1.0 - PLAINEST).ln()
                + self.set_priors[set]
                + self.windows[window].1
                + rivals[rival].prior;
            Pool { evidence: prior + (in_all + spared).max(in_some + hit), set, window, rival }
        };
        let pools: Vec<Pool> = totals[0].iter().zip(&totals[1]).enumerate().map(pool).collect();
        let all: Vec<f32> =
            pools.iter().map(|it| it.evidence).chain(alone.iter().copied()).collect();
        let pool = pools.into_iter().rev().max_by(|a, b| a.evidence.total_cmp(&b.evidence));
        Scan { evidence: total(all), alone, pool }
    }

    /// The evidence that [`Self::scan`] would at least find, were the channel's few rows in this run.
    /// They are one row, or one row for each prompt. `is_late` if they start in the middle of a row.
    pub fn planted(&self, channel: &Channel, is_late: bool) -> f32 {
        let (count, longest) =
            (channel.heights.len(), self.rows.iter().map(|it| it.steps.len()).max());
        let prior = match count {
            1 => {
                self.row_prior()
                    + start_prior(
                        if is_late { longest.unwrap_or(1) - 1 } else { 0 },
                        longest.unwrap_or(1),
                    )
            }
            _ => {
                (1.0 - PLAINEST).ln()
                    + self.set_priors[0]
                    + self.windows[0].1
                    + (1.0 - SOME_PROMPTS).ln()
            }
        };
        prior + of_all_steps(channel).fold(f32::NEG_INFINITY, f32::max)
    }

    /// The pool's rows, each with its own evidence for the pool's rival.
    pub fn members(&self, channel: &Channel, pool: Pool) -> impl Iterator<Item = (usize, f32)> {
        let rows =
            (0..self.rows.len()).filter(move |&row| self.sets_of_row[row].contains(&pool.set));
        rows.map(move |row| {
            let Range { start, end } = self.windows[pool.window].0.steps(&self.rows[row]);
            (row, channel.steps(row).take(end).skip(start).map(|ratios| ratios[pool.rival]).sum())
        })
    }
}

/// The test for anything that is wrong in all of its steps or in none. `ratios` are errors as
/// multiples of the twin's, by prompt.
pub fn is_above_limit(ratios: &[Vec<f32>], false_alarm_rate: f32) -> bool {
    let heights = ratios.iter().map(|own| own.iter().map(|it| Some(it / ALLOWANCE)).collect());
    let channel = Channel::of_errors(heights.collect(), |_, _| Class::FULL, &Null::PLAIN);
    total(of_all_steps(&channel)) >= -false_alarm_rate.ln()
}

/// For each rival, where each of the channel's rows is a prompt of its own.
fn of_all_steps(channel: &Channel) -> impl Iterator<Item = f32> {
    channel.rivals.iter().enumerate().map(|(index, rival)| {
        let of_row =
            |row| channel.steps(row).map(|it| it[index]).sum::<f32>().min(rival.most_from_a_prompt);
        rival.prior + (0..channel.heights.len()).map(of_row).sum::<f32>()
    })
}

/// The logarithm of a sum of weighted likelihood ratios.
pub fn total(parts: impl IntoIterator<Item = f32>) -> f32 {
    let parts: Vec<f32> = parts.into_iter().filter(|it| *it > -60.0).collect();
    if parts.is_empty() { f32::NEG_INFINITY } else { log_sum_exp(&parts) }
}

/// CUSUM for every rival at once. `running` receives the sums before each step, and after the last.
fn best_stretch(channel: &Channel, row: usize, running: &mut Vec<f32>) -> f32 {
    let (width, steps) = (channel.rivals.len(), channel.steps(row).len());
    running.clear();
    running.resize((steps + 1) * width, 0.0);
    let (mut open, mut best) = (vec![f32::MIN; width], vec![f32::MIN; width]);
    let priors = [0, 2].map(|step| start_prior(step, steps));
    for (step, ratios) in channel.steps(row).enumerate() {
        let ((before, after), prior) =
            (running[step * width..].split_at_mut(width), priors[usize::from(step > 1)]);
        for ((((ratio, before), after), open), best) in
            ratios.iter().zip(&*before).zip(after).zip(&mut open).zip(&mut best)
        {
            *after = before + ratio;
            *open = open.max(prior) + ratio;
            *best = best.max(*open);
        }
    }
    let weighed = channel.rivals.iter().zip(best);
    weighed
        .map(|(it, best)| it.prior + best.min(it.most_from_a_prompt))
        .fold(f32::NEG_INFINITY, f32::max)
}
