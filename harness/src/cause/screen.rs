//! Looks for known faults that are smaller than the rounding noise.
//!
//! Such a fault hardly changes the size of the error, but gives it a direction, which a replay
//! supplies. A few rows nominate a fault, and more of them must then bear it out.

use std::collections::{HashMap, HashSet};

use super::fit::Probe;
use super::plot::Plot;
use super::replay::{Effect, Script, Stage};
use crate::decoder::kernels::dot;
use crate::error::Result;
use crate::fault::{Change, Kind, PadQueries};
use crate::judge::aligned::{self, Alignment};
use crate::judge::{Flag, Sign};
use crate::precision::Quant;
use crate::stats::Measured;

const FIRST_ROWS: usize = 3;
const FIRST_STEPS: usize = 12;
/// What a later look may replay.
const MORE_TOKENS: usize = 3000;
const MORE_STEPS: usize = 32;

/// A fault's direction, and the least share of it that rounding cannot account for.
#[derive(Clone, Copy)]
pub struct Lead {
    pub kind: Kind,
    pub plot: Plot,
    least: f32,
}

pub struct Found {
    pub lead: Lead,
    pub flags: Vec<Flag>,
    /// The fault's size, as a multiple of the lead's.
    pub share: f32,
}

fn leads(stage: &Stage) -> Vec<Lead> {
    let (config, recipe) = (&stage.reference.model.config, stage.reference.recipe);
    // A constant may be off by the rounding of a few operations.
    let slip = 2.0 * recipe.dtype.ulp(1.0).max(1e-4);
    let scale = |keys, values| Change::CacheScale { keys, values }.in_decode();
    let pads = Change::Strays { weight: 0.05, pads: PadQueries::default() };
    let mut leads = vec![
        (Kind::DecodePosition, Change::PositionShift(1.0).in_decode(), 0.02),
        (Kind::KvScale, scale(1.05, 1.0), slip / 0.05 / 2.0),
        (Kind::KvScale, scale(1.0, 1.05), slip / 0.05 / 2.0),
        (Kind::PadLeak, pads.in_decode(), 0.002),
    ];
    if let Some(rope) = config.rope(0) {
        leads[0].1 = Change::PositionShift(0.25).in_decode();
        leads.push((Kind::RopeConfig, Change::Theta(rope.theta * 0.9).everywhere(), slip / 0.1));
    }
    if recipe.cache.is_none() {
        let fp8 = Change::CacheBits { format: Quant::Fp8, scaled: false };
        leads.push((Kind::KvScale, fp8.in_decode(), 0.3));
    }
    let lead = |(kind, twist, least)| Lead { kind, plot: Plot::Twisted(twist), least };
    leads.into_iter().map(lead).collect()
}

/// Rows that can be replayed at little cost.
fn usable(stage: &Stage) -> Vec<usize> {
    let is_usable = |&index: &usize| {
        let Measured { row, steps, .. } = &stage.rows[index];
        let has_logits = steps.iter().filter(|step| step.errors.is_some()).count() > 2;
        has_logits && row.prompt_tokens.len() < 256 && stage.fits(index, MORE_STEPS)
    };
    (0..stage.rows.len()).filter(is_usable).collect()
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

fn flag(rows: &[Measured], row: usize, plot: Plot) -> Flag {
    let onset = plot.onset(&rows[row].row).unwrap_or(0);
    let level = crate::judge::level([&rows[row]]);
    Flag { row, sign: Sign::Logits, onset, ratio: level, level, pooled: true }
}

/// Flags the rows in which a confirmed fault was too faint to show by its size.
pub fn add_fainter_rows(
    stage: &mut Stage,
    flags: &mut Vec<Flag>,
    kind: Kind,
    plot: Plot,
) -> Result<()> {
    let rows = stage.rows;
    let is_faint = |flag: &Flag| flag.ratio.is_some_and(|ratio| ratio < 3.0);
    if !flags.iter().any(is_faint) {
        return Ok(());
    }
    let hit: HashSet<usize> = flags.iter().map(|flag| flag.row).collect();
    let is_open = |&row: &usize| {
        let reached = plot.onset(&rows[row].row).is_some_and(|at| at + 2 < rows[row].steps.len());
        !hit.contains(&row) && reached && crate::judge::level([&rows[row]]) > Some(1.1)
    };
    let open: Vec<usize> = usable(stage).into_iter().filter(is_open).collect();
    let lead = Lead { kind, plot, least: 0.0 };
    let alignments =
        align(stage, &[lead], &within(rows, &open, MORE_TOKENS), MORE_STEPS)?.remove(0);
    let carriers = alignments.iter().filter(|alignment| alignment.holds_all_of_it());
    flags.extend(carriers.map(|alignment| flag(rows, alignment.row, plot)));
    flags.sort_by_key(|flag| flag.row);
    Ok(())
}

pub fn screen(stage: &mut Stage, budget: f64) -> Result<Option<Found>> {
    let rows = stage.rows;
    // Padded rows in later slots are open to the most kinds, and short ones cost least.
    let mut order = usable(stage);
    order.sort_by_key(|&index| {
        let row = &rows[index].row;
        let length = row.prompt_tokens.len();
        (row.slot == 0, !row.is_padded(), length == 1, length / 16, std::cmp::Reverse(row.slot))
    });
    let mut prompts = HashSet::new();
    let distinct =
        order.iter().copied().filter(|&row| prompts.insert(&rows[row].row.prompt_tokens));
    let first: Vec<usize> = distinct.take(FIRST_ROWS).collect();

    let leads = leads(stage);
    let nominees = align(stage, &leads, &first, FIRST_STEPS)?;
    let nominees = leads.iter().zip(&nominees);
    let scored =
        nominees.filter_map(|(lead, rows)| Some((lead, aligned::nomination(rows, lead.least)?)));
    let Some((&lead, _)) = scored.max_by(|a, b| a.1.total_cmp(&b.1)) else { return Ok(None) };

    let budget = budget / leads.len() as f64;
    let mut second = Vec::new();
    for tokens in (1..=4).map(|look| look * MORE_TOKENS / 12) {
        let mut more = within(rows, &order, tokens);
        more.retain(|&row| second.iter().all(|seen: &Alignment| seen.row != row));
        second.extend(align(stage, &[lead], &more, MORE_STEPS)?.remove(0));
        // Chance nominates a fault in many healthy runs, and a few more rows then refute it.
        if second.len() > FIRST_ROWS && aligned::nomination(&second, lead.least / 2.0).is_none() {
            return Ok(None);
        }
    }
    let Some(cosine) = aligned::shown(rows, &second, lead.least, budget) else { return Ok(None) };

    order.sort_unstable();
    let all = align(stage, &[lead], &within(rows, &order, 4 * MORE_TOKENS), MORE_STEPS)?.remove(0);
    let (members, share) = aligned::carriers(&all, cosine);
    let flags: Vec<Flag> = members.into_iter().map(|row| flag(rows, row, lead.plot)).collect();
    Ok((!flags.is_empty()).then_some(Found { lead, flags, share }))
}

/// Rows that agree in this get the same effect from any lead.
fn replay_key(
    row: &Measured,
    steps: usize,
) -> (Vec<u32>, usize, Option<[usize; 2]>, Option<usize>) {
    let tokens = row.row.context().into_iter().take(row.position(steps)).collect();
    let padding = row.row.padding.map(|padding| [padding.left, padding.right]);
    let is_sparse = row.steps.iter().any(|step| !step.sparse_errors.is_empty());
    (tokens, row.position(0), padding, is_sparse.then_some(std::ptr::from_ref(row).addr()))
}

/// For each lead, how each row's error lines up with it.
fn align(
    stage: &mut Stage,
    leads: &[Lead],
    rows: &[usize],
    steps: usize,
) -> Result<Vec<Vec<Alignment>>> {
    let (all, vocabulary) = (stage.rows, stage.reference.model.config.vocabulary);
    let (mut scripts, mut known, mut wanted) = (Vec::new(), HashMap::new(), Vec::new());
    for &row in rows {
        let steps = steps.min(all[row].steps.len());
        for (index, lead) in leads.iter().enumerate() {
            if lead.kind == Kind::PadLeak && !all[row].row.is_padded() {
                continue;
            }
            let script =
                *known.entry((index, steps, replay_key(&all[row], steps))).or_insert_with(|| {
                    scripts.push(Script { row, steps, plot: lead.plot });
                    scripts.len() - 1
                });
            wanted.push((index, row, steps, script));
        }
    }
    let effects = stage.effects(&scripts)?;
    let mut alignments = vec![Vec::new(); leads.len()];
    for (lead, row, steps, script) in wanted {
        let probe = Probe::new(all, row, 0, steps, vocabulary);
        alignments[lead].push(alignment(&probe, &effects[script]));
    }
    Ok(alignments)
}

fn alignment(probe: &Probe, effect: &Effect) -> Alignment {
    let mut alignment = Alignment { row: probe.row, cosines: Vec::new(), shares: Vec::new() };
    for seen in &probe.seen {
        let effect = &effect[seen.step];
        let (power, along) = (dot(effect, effect), dot(effect, &seen.error));
        if power > 1e-4 * seen.noise && power.is_finite() {
            // An error far below the twin's is harmless, wherever it points.
            alignment.cosines.push(along / (power * seen.power.max(0.25 * seen.noise)).sqrt());
            alignment.shares.push(along / power);
        }
    }
    alignment
}
