//! Whether a token is a fair pick: by the device's own scores, or else by the reference's.

use super::expected::Expected;
use crate::data::{Draw, Dtype, Mistake, Pick, RIVALS, Sampling, Scores, Step};
use crate::support::{Result, kernels, kernels::log_sum_exp, vectors};

type Evidence = [f32; RIVALS];

/// Rivals to a sampling device: its temperature is this many times the declared one.
/// The last rival picks any token at all now and then.
const HOTTER: [f32; RIVALS - 1] = [1.4, 3.0, 0.7, 0.1];
/// The most evidence, in nats, that one token can give.
const MAX_TOKEN_EVIDENCE: f32 = 40.0;
/// How much probability a sampler's own rounding can move across the top-p boundary.
const TOP_P_SLACK: f32 = 0.02;

/// How many of a draw's candidates are kept, and down to what probability.
const LIKELIEST: usize = 40;
const LEAST_LISTED: f32 = 1e-3;

/// Fills in whether the device's own scores forbid `token`, and how unlikely it is.
pub fn weigh(
    expected: &Expected,
    scores: &Scores,
    token: u32,
    sampling: Sampling,
    dtype: Dtype,
    step: &mut Step,
) {
    let id = token as usize;
    // The sampler may have seen the logits after one more rounding than we do.
    let tie = dtype.ulp(expected.best_logit().abs().max(1.0));
    if !sampling.is_greedy() && id < expected.logits.len() {
        let logits = if let Scores::Full(own) = scores { own } else { expected.logits };
        step.draw = Some(Box::new(draw(logits, id, sampling)));
    }
    match scores {
        _ if id >= expected.logits.len() => step.forbidden = true,
        Scores::Full(logits) if sampling.is_greedy() => {
            step.forbidden = vectors::top(logits, 1)[0].1 - logits[id] > tie;
        }
        Scores::Full(logits) => match drawn(logits, id, sampling, 0.0) {
            Ok(evidence) => step.evidence = evidence,
            Err(shortfall) => step.forbidden = shortfall > tie,
        },
        Scores::Top(top) if sampling.is_greedy() => {
            let listed = top.iter().find(|&&(listed, _)| listed == token).or(top.last());
            step.forbidden = listed.is_some_and(|&(_, value)| top[0].1 - value > tie);
            by_reference(expected, id, sampling, step);
        }
        _ => by_reference(expected, id, sampling, step),
    }
}

/// A filter that drops the least likely tokens looks like a colder sampler, and can only lower the
/// expected evidence for a wilder one. So the other rivals keep their budget.
pub fn allow_narrowing(step: &mut Step) {
    step.draw = None;
    let colder = step.evidence.iter_mut().zip(HOTTER).filter(|&(_, times)| times < 1.0);
    colder.for_each(|(evidence, _)| *evidence = 0.0);
}

fn draw(logits: &[f32], id: usize, sampling: Sampling) -> Draw {
    let mut sorted = logits.to_vec();
    if sampling.top_p < 1.0 {
        // Sort once for all the cutoffs.
        sorted.sort_unstable_by(|a, b| b.total_cmp(a));
    }
    let best = kernels::largest(logits);
    // The probability of a token with a given logit.
    let distribution = |settings: Sampling| {
        let cutoff = settings.cutoff(&sorted);
        let weight = move |logit: f32| match logit >= cutoff {
            true => kernels::exp((logit - best) / settings.temperature),
            false => 0.0,
        };
        let total = vectors::average(logits, weight) * logits.len() as f32;
        move |logit: f32| weight(logit) / total
    };
    let (chance, own) = (distribution(sampling), logits[id]);
    let sum = |logits: &[f32], counts: &dyn Fn(f32) -> bool| {
        logits.iter().filter(|&&it| counts(it)).map(|&it| f64::from(chance(it))).sum::<f64>() as f32
    };
    let by_rank = sum(logits, &|it| it > own) + sum(&logits[..id], &|it| it == own);
    let likeliest = vectors::top(logits, LIKELIEST).into_iter().map(|(id, it)| (id, chance(it)));
    Draw {
        chance: chance(own),
        starts: [sum(&logits[..id], &|_| true), by_rank],
        otherwise: Mistake::ALL.map(|mistake| distribution(mistake.of(sampling))(own)),
        likeliest: likeliest.filter(|&(_, chance)| chance >= LEAST_LISTED).collect(),
    }
}

fn by_reference(expected: &Expected, id: usize, sampling: Sampling, step: &mut Step) {
    let noise = std::f32::consts::SQRT_2 * expected.top_noise.max(expected.plain_noise);
    if sampling.is_greedy() {
        let others = expected.top.iter().filter(|&&(other, _)| other as usize != id).take(4);
        let others = others.map(|&(_, logit)| expected.best_logit() - logit).collect();
        step.pick = Some(Pick { shortfall: step.regret, others, noise });
        return;
    }
    match drawn(expected.logits, id, sampling, noise) {
        Ok(evidence) => step.evidence = evidence,
        // Rounding often moves tokens across the cutoff, so a small shortfall is no evidence.
        Err(shortfall) => {
            let shortfall = (shortfall - 2.0 * noise).max(0.0);
            step.pick = Some(Pick { shortfall, others: vec![0.0], noise });
        }
    }
}

/// The evidence of a token that the filters keep, or how far below them it falls.
fn drawn(logits: &[f32], id: usize, sampling: Sampling, noise: f32) -> Result<Evidence, f32> {
    let cutoff = sampling.cutoff(logits);
    if logits[id] < cutoff {
        let left_out = (1.0 - sampling.top_p) * (-3.9 * noise / sampling.temperature).exp();
        let loose = Sampling { top_p: 1.0 - left_out + TOP_P_SLACK, ..sampling }.cutoff(logits);
        return if logits[id] < loose { Err(loose - logits[id]) } else { Ok(Evidence::default()) };
    }
    let kept: Vec<f32> = logits.iter().copied().filter(|&logit| logit >= cutoff).collect();
    let log_chance = |temperature: f32| {
        let scaled: Vec<f32> =
            kept.iter().map(|logit| (logit - logits[id]) / temperature).collect();
        -log_sum_exp(&scaled)
    };
    let healthy = log_chance(sampling.temperature);
    // Each rival acts on only a share of steps, so that one ordinary token cannot refute it.
    let rival = |log_chance: f32, share: f32| {
        (1.0 - share + share * (log_chance - healthy).min(MAX_TOKEN_EVIDENCE).exp()).ln()
    };
    let mut evidence = [rival(-(kept.len() as f32).ln(), 0.05); RIVALS];
    for (evidence, times) in evidence.iter_mut().zip(HOTTER) {
        *evidence = rival(log_chance(sampling.temperature * times), 0.9);
    }
    Ok(evidence.map(|value| if value.is_finite() { value } else { MAX_TOKEN_EVIDENCE }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_rival_gains_on_average_from_fair_draws() {
        let logits: Vec<f32> = (0..100).map(|id| (id as f32 * 1.3).sin() * 3.0).collect();
        let sampling = Sampling { temperature: 0.8, top_k: 30, top_p: 0.9, seed: 0 };
        let cutoff = sampling.cutoff(&logits);
        let kept: Vec<usize> = (0..100).filter(|&id| logits[id] >= cutoff).collect();
        let weight = |id: usize| (logits[id] / 0.8).exp();
        let total: f32 = kept.iter().map(|&id| weight(id)).sum();
        for rival in 0..RIVALS {
            let ratio = |id| drawn(&logits, id, sampling, 0.0).unwrap()[rival].exp();
            let mean: f32 = kept.iter().map(|&id| weight(id) / total * ratio(id)).sum();
            approx::assert_relative_eq!(mean, 1.0, max_relative = 1e-3);
        }
    }
}
