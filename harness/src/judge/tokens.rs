//! Flags rows by their tokens: picks that the logits forbid, and runs of unlikely ones.
//!
//! A product of likelihood ratios passes `1 / p` by chance with probability at most `p`,
//! however long it runs (Ville's inequality), which gives these tests their budget.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::draws;
use super::picks::{evidence, mixture};
use crate::data::{ALLOWANCE, Flag, Measured, RIVALS, Sign, Step};

/// The part of the budget that tests the sampler's randomness, where a row samples.
const DRAWS_SHARE: f64 = 0.3;

/// In a pool that is wrong as a whole, the evidence that a row needs of its own.
const OWN_SHARE: f32 = 3.0;

/// The window of a row with the highest log-likelihood ratio.
struct Case {
    evidence: f32,
    onset: usize,
}

pub fn judge(rows: &[Measured], mut budget: f64) -> Vec<Flag> {
    let is_sampled = rows.iter().any(|row| !row.row.sampling.is_greedy());
    let for_draws = if is_sampled { budget * DRAWS_SHARE } else { 0.0 };
    budget -= for_draws;
    let mut flags = unlikely_tokens(rows, budget);
    let flagged: HashSet<usize> = flags.iter().map(|flag| flag.row).collect();
    flags.extend(draws::judge(rows, for_draws).into_iter().filter(|it| !flagged.contains(&it.row)));
    flags
}

fn unlikely_tokens(rows: &[Measured], budget: f64) -> Vec<Flag> {
    let starts: usize = rows.iter().map(|row| row.steps.len()).sum();
    let bar = |tests: usize| ((2 * RIVALS * tests.max(1)) as f64 / budget).ln() as f32;
    let cases: Vec<Case> = rows.iter().map(|row| strongest_case(row, bar(starts))).collect();
    let pool_is_wrong = pooled_evidence(rows) > (2.0 / budget).ln() as f32;
    let strongest = cases.iter().map(|case| case.evidence).fold(0.0, f32::max);
    // Where some rows are wrong alone they explain the pool, and the others are left be.
    let needed = if pool_is_wrong && strongest <= bar(starts) {
        OWN_SHARE.min(strongest)
    } else {
        bar(starts)
    };

    let flag = |(index, (row, case)): (usize, (&Measured, &Case))| {
        let flag = |sign, onset, pooled| Flag { pooled, ..Flag::new(index, sign, onset) };
        if row.row.tokens.is_empty() && row.steps.is_empty() {
            return Some(flag(Sign::Tokens, 0, false));
        }
        let forbidden = row.steps.iter().position(|step| step.forbidden);
        let unlikely = (case.evidence >= needed).then(|| {
            let is_own = row.steps[case.onset].has_all_logits();
            let sign = if is_own { Sign::Picks } else { Sign::Tokens };
            flag(sign, case.onset, case.evidence <= bar(starts))
        });
        forbidden.map(|onset| flag(Sign::Picks, onset, false)).or(unlikely)
    };
    rows.iter().zip(&cases).enumerate().filter_map(flag).collect()
}

/// CUSUM. Stops at the first stretch to pass `bar`, so that the onset is the first fault's.
fn strongest_case(row: &Measured, bar: f32) -> Case {
    let (mut best, mut end) = (Case { evidence: 0.0, onset: 0 }, 0);
    let mut running = [(0f32, 0); RIVALS];
    for (index, step) in row.steps.iter().enumerate() {
        for ((sum, start), evidence) in running.iter_mut().zip(evidence(step, ALLOWANCE)) {
            if *sum <= 0.0 {
                (*sum, *start) = (0.0, index);
            }
            *sum += evidence;
            if *sum > best.evidence {
                (best, end) = (Case { evidence: *sum, onset: *start }, index + 1);
            }
        }
        if best.evidence > bar {
            break;
        }
    }
    // A harmless flip can open the stretch, so the onset is its first token of real weight.
    let weight = |step: &Step| evidence(step, ALLOWANCE).into_iter().fold(0.0, f32::max);
    let heaviest = row.steps[best.onset..end].iter().map(weight).fold(0.0, f32::max);
    let weighty = row.steps[best.onset..end].iter().position(|step| weight(step) >= heaviest / 3.0);
    Case { onset: best.onset + weighty.unwrap_or(0), ..best }
}

/// Each rival holds in every row, or else in about half of them.
///
/// A token after the same prefix counts once: rows that repeat each other are correlated,
/// and an engine may give them one seed.
fn pooled_evidence(rows: &[Measured]) -> f32 {
    let mut seen = HashSet::new();
    let mut totals = [[0f32; 2]; RIVALS];
    for Measured { row, steps, .. } in rows {
        let (mut prefix, mut own) = (DefaultHasher::new(), [0f32; RIVALS]);
        (&row.prompt_tokens, row.sampling.is_greedy(), &row.forced).hash(&mut prefix);
        for (index, step) in steps.iter().enumerate() {
            row.tokens.get(index).hash(&mut prefix);
            if seen.insert(prefix.finish()) {
                own.iter_mut().zip(evidence(step, ALLOWANCE)).for_each(|(sum, more)| *sum += more);
            }
        }
        for ([in_all, in_some], own) in totals.iter_mut().zip(own) {
            (*in_all, *in_some) = (*in_all + own, *in_some + mixture(&[own, 0.0]));
        }
    }
    mixture(totals.as_flattened())
}
