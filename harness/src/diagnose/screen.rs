//! Looks for known faults that are smaller than the rounding noise.
//!
//! Such a fault hardly changes the size of the error, but gives it a direction, which a replay
//! supplies. A few rows nominate a fault, and more of them must then bear it out.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::edits;
use super::explanation::{Explanation, Replay};
use super::fit::{Effect, Probe};
use super::replay::Replayer;
use crate::data::{
    Alignment, Direction, Flag, Measured, Outline, Quant, Step, TYPICAL_DRAW, level,
};
use crate::judge::aligned;
use crate::reference::fault::{Change, Hypothesis, PadQueries, Portion, kinds};
use crate::reference::source::Candle;
use crate::support::{Result, kernels::dot};

const FIRST_ROWS: usize = 3;
const FIRST_STEPS: usize = 12;
/// What a later look may replay.
const MORE_TOKENS: usize = 3000;
const MORE_STEPS: usize = 32;
/// Replaying a longer prompt would cost a healthy run about as much again as its verdict.
const LONGEST_PROMPT: usize = 1024;
/// Where there are prompts shorter than this, only those are replayed.
const SHORT_PROMPT: usize = 256;
/// A level that is within the limit, and may still hold a faint fault.
const SOMEWHAT_HIGH: f32 = 1.1;

/// A fault's direction, and the least share of it that rounding cannot account for.
#[derive(Clone)]
struct Candidate {
    explanation: Explanation,
    least: f32,
}

fn candidates(candle: &Candle, outline: &Outline) -> Vec<Candidate> {
    let (config, recipe) = (&candle.model.config, candle.recipe);
    // A constant may be off by the rounding of a few operations.
    let slip = 2.0 * recipe.dtype.ulp(1.0).max(1e-4);
    let scale = |keys, values| Change::CacheScale { keys, values }.in_decode();
    let pads = Change::MaskLeak { weight: 0.05, pads: PadQueries::default() };
    let mut candidates = vec![
        (Change::PositionShift(1.0).in_decode(), 0.02),
        (scale(1.05, 1.0), slip / 0.05 / 2.0),
        (scale(1.0, 1.05), slip / 0.05 / 2.0),
        (pads.in_decode(), 0.002),
    ];
    if config.rope(0).is_some() {
        candidates[0].0 = Change::PositionShift(0.25).in_decode();
    }
    if recipe.cache.is_none() {
        let fp8 = Change::CacheIn(Quant::FP8.unscaled());
        candidates.push((fp8.in_decode(), 0.3));
    }
    let whole = |fault| Explanation::Fault(Hypothesis::Attention(fault), Portion::Whole);
    let faults =
        candidates.into_iter().map(|(fault, least)| Candidate { explanation: whole(fault), least });
    let edit = |candidate: edits::Candidate| {
        let edited = (candidate.at)(0.9f32.ln());
        let key = edited.place.config.as_deref();
        let least = match key {
            Some(key) if key.ends_with("rope_theta") && !candidate.sizes.is_empty() => slip / 0.1,
            // Wrong weights for the chosen experts can be as small as a healthy flip.
            _ if edited.kind == Some(kinds::router_weights::KIND)
                && key.is_none_or(|it| it.ends_with("topk_prob")) =>
            {
                0.5
            }
            _ => return None,
        };
        Some(Candidate { explanation: Explanation::Edit(edited, 0), least })
    };
    faults.chain(edits::config::candidates(outline).into_iter().filter_map(edit)).collect()
}

/// Quantised matrices have scales, and noise enough to hide a wrong one. Each is suspected once the
/// error is somewhat high, since they are many.
fn wrong_scales(candle: &Candle, outline: &Outline, rows: &[Measured]) -> Vec<Candidate> {
    const GAIN: f32 = 0.7;
    /// Rounding to 4 bits shrinks a product by a few percent.
    const LEAST_CHANGE: f32 = 0.15;
    let is_suspect = candle.recipe.is_quantised() && level(rows) > Some(SOMEWHAT_HIGH);
    let matrices = outline.parts.iter().filter(|it| it.layer.is_some() && !it.is_norm());
    let scaled = |part| Candidate {
        explanation: Explanation::Edit(edits::tensors::gained(outline, &[part], GAIN).into(), 0),
        least: LEAST_CHANGE / (1.0 - GAIN),
    };
    matrices.filter(|_| is_suspect).map(scaled).collect()
}

/// Rows that can be replayed at little cost.
fn usable(replayer: &Replayer, among: impl IntoIterator<Item = usize>) -> Vec<usize> {
    let is_usable = |&index: &usize| {
        let Measured { row, steps, .. } = &replayer.rows[index];
        let has_logits = steps.iter().filter(|step| step.errors.is_some()).count() > 2;
        has_logits && row.prompt_tokens.len() <= LONGEST_PROMPT && replayer.fits(index, MORE_STEPS)
    };
    let usable: Vec<usize> = among.into_iter().filter(is_usable).collect();
    let is_short = |row: &usize| replayer.rows[*row].position(0) < SHORT_PROMPT;
    let short: Vec<usize> = usable.iter().copied().filter(is_short).collect();
    if short.len() < FIRST_ROWS { usable } else { short }
}

/// As many of `order` as take about `tokens` to replay.
fn within(rows: &[Measured], order: &[usize], mut tokens: usize) -> Vec<usize> {
    let mut known = HashSet::new();
    let is_affordable = |&row: &usize| {
        let key = replay_key(&rows[row], MORE_STEPS);
        known.contains(&key) || {
            tokens = tokens.saturating_sub(key.0.len());
            tokens > 0 && known.insert(key)
        }
    };
    order.iter().copied().filter(is_affordable).collect()
}

/// By row: the first step that `explanation` changes, where its mechanism tells.
pub fn onsets(rows: &[Measured], explanation: &Explanation) -> BTreeMap<usize, usize> {
    rows.iter()
        .enumerate()
        .filter_map(|(index, row)| Some((index, explanation.onset(&row.row)?)))
        .collect()
}

/// How unflagged rows line up with a confirmed fault, which may be too faint there to show by its size.
pub fn fainter_rows(
    replayer: &mut Replayer,
    flags: &[Flag],
    explanation: &Explanation,
) -> Result<Vec<Alignment>> {
    let rows = replayer.rows;
    let is_faint = |flag: &Flag| flag.ratio.is_some_and(|ratio| ratio < 3.0);
    if !flags.iter().any(is_faint) || !replayer.spend(MORE_TOKENS as u64) {
        return Ok(Vec::new());
    }
    let hit: HashSet<usize> = flags.iter().map(|flag| flag.row).collect();
    let is_open = |&row: &usize| {
        let reached =
            explanation.onset(&rows[row].row).is_some_and(|at| at + 2 < rows[row].steps.len());
        !hit.contains(&row) && reached && level([&rows[row]]) > Some(SOMEWHAT_HIGH)
    };
    let open = within(rows, &usable(replayer, (0..rows.len()).filter(is_open)), MORE_TOKENS);
    Ok(align(
        replayer,
        &[Candidate { explanation: explanation.clone(), least: 0.0 }],
        &open,
        MORE_STEPS,
    )?
    .remove(0))
}

/// `false_alarm_rate` only spares replays that the judge would have no use for.
pub fn direction(
    replayer: &mut Replayer,
    among: Vec<usize>,
    false_alarm_rate: f64,
) -> Result<Direction> {
    let rows = replayer.rows;
    let Some(candle) = replayer.reference.candle() else { return Ok(Direction::default()) };
    // Padded rows in later slots are open to the most kinds, and short ones cost least.
    let has_logits = among.iter().any(|&row| rows[row].ratio(0).is_some());
    let mut order = usable(replayer, among);
    let Some(shortest) = order.iter().map(|&row| rows[row].position(MORE_STEPS)).min() else {
        return Ok(Direction { is_untested: has_logits, ..Direction::default() });
    };
    // Long prompts get as many rows as short ones.
    let more_tokens = MORE_TOKENS.max(24 * shortest);
    order.sort_by_key(|&index| {
        let row = &rows[index].row;
        let length = row.prompt_tokens.len();
        (row.slot == 0, !row.is_padded(), length == 1, length / 16, std::cmp::Reverse(row.slot))
    });
    let mut prompts = HashSet::new();
    let distinct =
        order.iter().copied().filter(|&row| prompts.insert(&rows[row].row.prompt_tokens));
    // One log-probability a step says less than logits do, so the first look is longer.
    let effort = if rows[order[0]].steps.iter().any(Step::is_lone) { 2 } else { 1 };
    let first: Vec<usize> = distinct.take(effort * FIRST_ROWS).collect();

    let outline = replayer.reference.outline()?;
    let candidates = [candidates(candle, outline), wrong_scales(candle, outline, rows)].concat();
    let nominees = align(replayer, &candidates, &first, effort * FIRST_STEPS)?;
    let nominees = candidates.iter().zip(&nominees);
    let scored = nominees.filter_map(|(candidate, rows)| {
        Some((candidate, aligned::nomination(rows, candidate.least)?))
    });
    let Some((candidate, _)) = scored.max_by(|a, b| a.1.total_cmp(&b.1)) else {
        return Ok(Direction::default());
    };

    let mut second = Vec::new();
    for tokens in (1..=4).map(|look| look * more_tokens / 12) {
        let mut more = within(rows, &order, tokens);
        more.retain(|&row| second.iter().all(|seen: &Alignment| seen.row != row));
        second
            .extend(align(replayer, std::slice::from_ref(candidate), &more, MORE_STEPS)?.remove(0));
        // Chance nominates a fault in many healthy runs, and a few more rows then refute it.
        if second.len() > FIRST_ROWS
            && aligned::nomination(&second, candidate.least / 2.0).is_none()
        {
            return Ok(Direction::default());
        }
    }
    let mut direction = Direction {
        fault: candidate.explanation.noun(),
        candidates: candidates.len(),
        least_share: candidate.least,
        sample: second,
        onsets: onsets(rows, &candidate.explanation),
        ..Direction::default()
    };
    if aligned::shown(rows, &direction, false_alarm_rate).is_some() {
        order.sort_unstable();
        let carriers = within(rows, &order, 4 * more_tokens);
        direction.all =
            align(replayer, std::slice::from_ref(candidate), &carriers, MORE_STEPS)?.remove(0);
    }
    Ok(direction)
}

/// Rows that agree in this get the same effect from any candidate.
fn replay_key(
    row: &Measured,
    steps: usize,
) -> (Vec<u32>, usize, Option<[usize; 2]>, Option<usize>) {
    let tokens = row.row.context().into_iter().take(row.position(steps)).collect();
    let padding = row.row.padding.map(|padding| [padding.left, padding.right]);
    let is_sparse = row.steps.iter().any(|step| !step.sparse_errors.is_empty());
    (tokens, row.position(0), padding, is_sparse.then_some(std::ptr::from_ref(row).addr()))
}

/// For each candidate, how each row's error lines up with it.
fn align(
    replayer: &mut Replayer,
    candidates: &[Candidate],
    rows: &[usize],
    steps: usize,
) -> Result<Vec<Vec<Alignment>>> {
    let (all, vocabulary) = (replayer.rows, replayer.reference.model.config.vocabulary);
    let (mut replays, mut known, mut wanted) = (Vec::new(), HashMap::new(), Vec::new());
    for (index, candidate) in candidates.iter().enumerate() {
        for &row in rows {
            let steps = steps.min(all[row].steps.len());
            if candidate.explanation.is(Hypothesis::needs_padding) && !all[row].row.is_padded() {
                continue;
            }
            let replay =
                *known.entry((index, steps, replay_key(&all[row], steps))).or_insert_with(|| {
                    replays.push(Replay::new(row, steps, candidate.explanation.clone()));
                    replays.len() - 1
                });
            wanted.push((index, row, steps, replay));
        }
    }
    let effects = replayer.effects(&replays)?;
    let mut alignments = vec![Vec::new(); candidates.len()];
    for (candidate, row, steps, replay) in wanted {
        let probe = Probe::new(all, row, 0, steps, vocabulary);
        alignments[candidate]
            .extend(effects[replay].iter().map(|effect| alignment(&all[row], &probe, effect)));
    }
    Ok(alignments)
}

fn alignment(row: &Measured, probe: &Probe, effect: &Effect) -> Alignment {
    let mut alignment = Alignment { row: probe.row, cosines: Vec::new(), shares: Vec::new() };
    let mut add = |error: &[f32], effect: &[f32], noise: f32, weight: f32| {
        let (power, along) = (dot(effect, effect), dot(effect, error));
        if power > 1e-4 * noise && power.is_finite() {
            // An error far below the twin's is harmless, wherever it points.
            let cosine = along / (power * dot(error, error).max(0.25 * noise)).sqrt();
            alignment.cosines.push(weight * cosine);
            alignment.shares.push(along / power);
        }
    };
    probe.seen.iter().for_each(|seen| add(&seen.error, &effect[seen.step], seen.noise, 1.0));
    // A lone error has no direction, but those of a row's steps together have one.
    let lone = |(step, effect): (&Step, &Vec<f32>)| {
        let size = step.errors.filter(|_| step.is_lone())?.head.ratio() * TYPICAL_DRAW;
        Some((size.copysign(step.sparse_errors.first()?.1), effect[0]))
    };
    let (errors, effects): (Vec<f32>, Vec<f32>) =
        row.steps.iter().zip(effect).filter_map(lone).unzip();
    // The cosine of n values scatters by 1 / sqrt(n), which must not exceed that of one step's logits.
    let count = errors.len() as f32;
    add(&errors, &effects, count, (aligned::STEP_SCATTER * count.sqrt()).min(1.0));
    alignment
}
