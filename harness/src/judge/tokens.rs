//! Flags rows by their tokens: picks that the logits forbid, and runs of unlikely ones.
//!
//! A product of likelihood ratios passes `1 / p` by chance with probability at most `p`,
//! however long it runs (Ville's inequality), which gives these tests their budget.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::picks::evidence;
use crate::data::{ALLOWANCE, Flag, Measured, RIVALS, Sign, Step};

/// In a pool that is wrong as a whole, the evidence that a row needs of its own.
const OWN_SHARE: f32 = 3.0;

/// The window of a row with the highest log-likelihood ratio.
struct Case {
    evidence: f32,
    onset: usize,
}

pub fn judge(rows: &[Measured], budget: f64) -> Vec<Flag> {
    let starts: usize = rows.iter().map(|row| row.steps.len()).sum();
    let bar = |tests: usize| ((2 * RIVALS * tests.max(1)) as f64 / budget).ln() as f32;
    let cases: Vec<Case> = rows.iter().map(|row| strongest_case(row, bar(starts))).collect();
    let pool_is_wrong = pooled_evidence(rows) > bar(1);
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
        let has_own_logits = |step: usize| {
            row.steps[step].errors.is_some() && row.steps[step].sparse_errors.is_empty()
        };
        let forbidden = row.steps.iter().position(|step| step.forbidden);
        let unlikely = (case.evidence >= needed).then(|| {
            let sign = if has_own_logits(case.onset) { Sign::Picks } else { Sign::Tokens };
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

/// A token after the same prefix counts once: rows that repeat each other are correlated,
/// and an engine may give them one seed.
fn pooled_evidence(rows: &[Measured]) -> f32 {
    let mut seen = HashSet::new();
    let mut totals = [0f64; RIVALS];
    for Measured { row, steps, .. } in rows {
        let mut prefix = DefaultHasher::new();
        (&row.prompt_tokens, row.sampling.is_greedy(), &row.forced).hash(&mut prefix);
        for (index, step) in steps.iter().enumerate() {
            row.tokens.get(index).hash(&mut prefix);
            if seen.insert(prefix.finish()) {
                totals
                    .iter_mut()
                    .zip(evidence(step, ALLOWANCE))
                    .for_each(|(total, e)| *total += f64::from(e));
            }
        }
    }
    totals.into_iter().fold(0.0, f64::max) as f32
}
