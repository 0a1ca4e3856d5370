//! Two recordings of one row, step by step, as far as their tokens agree.

use ndarray::Array2;
use rayon::prelude::*;

use crate::data::{
    BatchDifference, Dtype, Errors, FirstDifference, Gauge, Measured, Row, Scores, Step, Trace,
};
use crate::model::Model;
use crate::reference::measure::compare::{Observed, compare, rounding_cost};
use crate::reference::measure::expected::Expected;
use crate::reference::measure::text;
use crate::support::{Quadrature, Result, interrupt, kernels, vectors};

/// This far below the best logit, a token has no probability left in f32.
const NEGLIGIBLE: f32 = 120.0;

pub struct Paired {
    /// Its noise starts as the rounding of the logits alone.
    pub measured: Measured,
    differences: Vec<Difference>,
    /// The twins' noise at each step, in the plain and the peak gauge. Empty without weights.
    pub twin_noise: Vec<Option<[f32; 2]>>,
}

impl Paired {
    pub fn differs(&self) -> bool {
        self.differences.iter().any(|difference| !difference.is_identical)
    }

    /// The old scores hold NaN or infinity somewhere, so the new ones have nothing to be held to.
    pub fn is_old_broken(&self) -> bool {
        self.differences.iter().any(|difference| difference.is_old_broken)
    }

    /// The two differ at a step that has no scores to say by how much.
    pub fn parts_unscored(&self) -> bool {
        let mut steps = self.measured.steps.iter().zip(&self.differences);
        steps.any(|(step, it)| {
            step.errors.is_none() && !step.non_finite && !it.has_same_best && !it.is_old_broken
        })
    }
}

struct Difference {
    is_identical: bool,
    kl: Option<f32>,
    has_same_best: bool,
    is_old_broken: bool,
}

/// `dtype` is the coarser of those that the two devices claim.
pub fn pair(new: &Trace, old: &Trace, model: &Model, dtype: Dtype) -> Result<Vec<Paired>> {
    let of_row = |(index, (row, other)): (usize, (&Row, &Row))| {
        let shared = row.fed().iter().zip(other.fed()).take_while(|(a, b)| a == b).count();
        // From this step on, the tokens are placeholders for text.
        let known = row.text_only_from.into_iter().chain(other.text_only_from).min();
        let length = (shared + 1).min(row.steps()).min(other.steps());
        let length = length.min(known.map_or(usize::MAX, |known| known + 1));
        let (mut steps, mut differences) = (Vec::new(), Vec::new());
        for at in 0..length {
            interrupt::check()?;
            let scores = [new.scores.read(index, at)?, old.scores.read(index, at)?];
            let (mut step, mut difference) = step([row, other], at, scores, model, dtype);
            // Rows of different lengths are not identical.
            difference.is_identical &= at + 1 < length || row.steps() == other.steps();
            if known == Some(at) {
                (difference.is_identical, difference.has_same_best) =
                    [row.text == other.text; 2].into();
            }
            step.differs = !difference.is_identical;
            steps.push(step);
            differences.push(difference);
        }
        if let Some(last) = steps.get_mut(length.wrapping_sub(1)) {
            let tokens_differ = row.tokens[length - 1] != other.tokens[length - 1];
            last.parts = known.is_some() || row.forced.is_none() && tokens_differ;
        }
        let text_damage =
            model.tokenizer.as_ref().and_then(|it| text::damage(row, it, &model.config.eos));
        let text_damage = text_damage.filter(|damage| known.is_none() && damage.step < steps.len());
        let measured = Measured {
            row: row.clone(),
            steps,
            text_damage,
            overrun: None,
            residuals: Array2::default((0, 0)),
        };
        Ok(Paired { measured, differences, twin_noise: Vec::new() })
    };
    new.rows.par_iter().zip(&old.rows).enumerate().map(of_row).collect()
}

fn step(
    [row, other]: [&Row; 2],
    at: usize,
    [new, old]: [Scores; 2],
    model: &Model,
    dtype: Dtype,
) -> (Step, Difference) {
    let (token, old_token, config) = (row.tokens[at], other.tokens[at], &model.config);
    let is_identical = token == old_token && new == old;
    let plain = Step {
        ends_text: config.eos.contains(&token),
        reference_top: vec![(old_token, 0.0)],
        non_finite: is_broken(&new),
        ..Step::default()
    };
    let (has_same_best, is_old_broken) = (token == old_token, is_broken(&old));
    let by_token = Difference { is_identical, kl: None, has_same_best, is_old_broken };
    let has_rivals = |scores: &Scores| matches!(scores, Scores::Full(_) | Scores::Top(_));
    if plain.non_finite || is_old_broken || !has_rivals(&new) || !has_rivals(&old) {
        return (plain, by_token);
    }
    let is_whole = matches!(old, Scores::Full(_));
    let (logits, scores) = comparable(old, new, config.vocabulary);
    let (before, after): (Vec<f32>, Vec<f32>) = match &scores {
        Scores::Full(values) => (logits.clone(), values[..logits.len()].to_vec()),
        Scores::Top(top) => top.iter().map(|&(id, value)| (logits[id as usize], value)).unzip(),
        _ => return (plain, by_token),
    };
    let expected = Expected::new(&logits, None, logits.len(), row.prompt_tokens.len() + at);
    let observed = Observed {
        scores,
        token,
        forced: None,
        sampling: row.sampling,
        picks: row.call.picks,
        dtype,
    };
    let mut step = compare(&expected, observed, &mut vec![0.0; logits.len()]);
    // Whether a pick is a near-tie is unknown without a twin, and the logits tell more.
    (step.pick, step.ends_text) = (None, plain.ends_text);
    // Harm is measured against right logits, which neither recording is known to have.
    (step.harm, step.twin_harm) = (None, None);
    if !is_whole {
        (step.spread, step.forbidden, step.evidence) = (1.0, false, plain.evidence);
    }
    // Both sides rounded their logits.
    let rounding = std::f32::consts::SQRT_2 * rounding_cost(&before, dtype);
    step.errors = step.errors.map(|Errors { plain, peak, .. }| {
        let plain = Gauge { noise: plain.noise.in_quadrature(rounding), ..plain };
        let noise = peak.noise.in_quadrature(dtype.ulp(vectors::peak(&before)));
        Errors { plain, head: plain, peak: Gauge { noise, ..peak } }
    });
    let best = |top: &[(u32, f32)]| top.first().map(|&(id, _)| id);
    let has_same_best = best(&step.reference_top) == best(&step.device_top);
    let kl = Some(divergence(&before, &after)).filter(|kl| kl.is_finite());
    (step, Difference { kl, has_same_best, ..by_token })
}

/// Minus infinity is how filters and underflow rule a token out.
fn is_broken(scores: &Scores) -> bool {
    let values: Vec<f32> = match scores {
        Scores::Full(values) => values.clone(),
        Scores::Top(top) => top.iter().map(|&(_, value)| value).collect(),
        Scores::Logprob { value, .. } => vec![*value],
        Scores::Absent => return false,
    };
    values.iter().any(|value| value.is_nan()) || !kernels::largest(&values).is_finite()
}

/// Expands the old scores to finite logits over the whole vocabulary, and keeps the new scores that
/// can be compared with them.
fn comparable(old: Scores, new: Scores, vocabulary: usize) -> (Vec<f32>, Scores) {
    let listed = |top: Vec<(u32, f32)>| -> Vec<_> {
        top.into_iter()
            .filter(|&(id, value)| (id as usize) < vocabulary && value.is_finite())
            .collect()
    };
    match (old, new) {
        (Scores::Full(mut logits), new) => {
            logits.truncate(vocabulary);
            let least = kernels::largest(&logits) - NEGLIGIBLE;
            logits.iter_mut().filter(|it| it.is_infinite()).for_each(|it| *it = least);
            (logits, if let Scores::Top(top) = new { Scores::Top(listed(top)) } else { new })
        }
        (Scores::Top(old), new) => {
            let old = listed(old);
            let mut new = match new {
                Scores::Top(top) => listed(top),
                Scores::Full(logits) => {
                    let (logits, count) = (&logits[..vocabulary], old.len());
                    let total = kernels::log_sum_exp(logits);
                    vectors::top(logits, count)
                        .into_iter()
                        .map(|(id, it)| (id, it - total))
                        .collect()
                }
                _ => Vec::new(),
            };
            // An id that the old list lacks was at most its last, which bounds the difference.
            let last = old.iter().map(|&(_, value)| value).fold(0.0, f32::min);
            let mut logits = vec![last - NEGLIGIBLE; vocabulary];
            new.iter().filter(|it| it.1 > last).for_each(|&(id, _)| logits[id as usize] = last);
            old.iter().for_each(|&(id, value)| logits[id as usize] = value);
            new.retain(|&(id, _)| logits[id as usize] >= last);
            (logits, if new.len() > 1 { Scores::Top(new) } else { Scores::Absent })
        }
        (_, _) => (Vec::new(), Scores::Absent),
    }
}

/// KL(p || q) of two lists of logits.
fn divergence(p: &[f32], q: &[f32]) -> f32 {
    let total = |logits: &[f32]| {
        let best = f64::from(kernels::largest(logits));
        best + logits.iter().map(|&logit| (f64::from(logit) - best).exp()).sum::<f64>().ln()
    };
    let (total_p, total_q) = (total(p), total(q));
    let term = |(&p, &q): (&f32, &f32)| {
        let (p, q) = (f64::from(p) - total_p, f64::from(q) - total_q);
        p.exp() * (p - q.max(-f64::from(NEGLIGIBLE)))
    };
    p.iter().zip(q).map(term).sum::<f64>().max(0.0) as f32
}

/// `rows` are all those of one batch size.
pub fn summarise(batch: usize, rows: &[&mut Paired]) -> BatchDifference {
    let all = || rows.iter().flat_map(|row| &row.differences);
    let first = |it: &&mut Paired| {
        let Row { workload, pass, slot, .. } = it.measured.row.clone();
        let step = it.differences.iter().position(|difference| !difference.is_identical)?;
        Some(FirstDifference { workload, pass, slot, step })
    };
    let kls: Vec<f32> = all().filter_map(|difference| difference.kl).collect();
    let has_parted = |row: &&&mut Paired| {
        let last = row.measured.steps.last().zip(row.differences.last());
        last.is_some_and(|(step, difference)| step.parts && !difference.is_identical)
    };
    BatchDifference {
        batch,
        first: rows.iter().filter_map(first).min_by_key(|first| first.step),
        kl: (!kls.is_empty()).then(|| vectors::mean(&kls)),
        top1_agreement: all().filter(|it| it.has_same_best).count() as f32
            / all().count().max(1) as f32,
        parted_rows: rows.iter().filter(has_parted).count(),
        unsettled: false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_divergence_ignores_a_constant_and_matches_the_definition() {
        let logs = |chances: [f32; 2]| chances.map(f32::ln);
        let expected = 0.5 * (0.5f32 / 0.9).ln() + 0.5 * (0.5f32 / 0.1).ln();
        let found = divergence(&logs([0.5, 0.5]), &logs([0.9, 0.1]).map(|it| it + 7.0));
        approx::assert_relative_eq!(found, expected, max_relative = 1e-5);
    }

    #[test]
    fn a_token_that_the_old_list_lacks_counts_only_if_it_would_have_been_listed() {
        let old = Scores::Top(vec![(0, -0.5), (1, -2.0)]);
        let new = Scores::Top(vec![(2, -0.1), (0, -3.0), (3, -4.0)]);
        let (logits, kept) = comparable(old, new, 4);
        assert_eq!(
            (&logits[..3], kept),
            (&[-0.5, -2.0, -2.0][..], Scores::Top(vec![(2, -0.1), (0, -3.0)]))
        );
    }
}
