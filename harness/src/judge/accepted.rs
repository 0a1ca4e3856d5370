//! Holds rows to an accepted run: to its outputs where the tokens are the same, and else to its level.

use std::collections::HashMap;

use half::bf16;
use ndarray::Array1;

use crate::data::{ALLOWANCE, Acceptance, Accepted, CellId, Flag, Gauge, Measured, Row, Sign};
use crate::support::{kernels, median, vectors};

/// Two runs' independent rounding errors differ by sqrt(2) times one run's. The factor 1.25 is a
/// margin, since each step takes the worse of two comparisons.
const BETWEEN_RUNS: f32 = 1.25 * std::f32::consts::SQRT_2;
/// The `undone` above which a change is taken for fresh rounding. Fresh rounding has 0.5, a fix 1,
/// and a new fault 0.
const UNDONE_BY_ROUNDING: f32 = 0.3;

pub struct Held {
    /// By row and step, where the accepted run had the same tokens.
    changes: Vec<Vec<Option<Change>>>,
    is_excused: bool,
    /// The rows that the direction test may search for a new fault.
    pub open_to_direction: Vec<usize>,
    /// Where forced rows first differ in any bit.
    pub changed: Vec<Flag>,
    pub acceptance: Acceptance,
}

/// One step's error less the accepted one.
struct Change {
    /// In the head's space, or else at `ids`.
    error: Vec<f32>,
    ids: Vec<u32>,
    /// The change's root mean square, and the part of the twin's noise that varies between runs.
    gauge: Gauge,
    /// How much of the change cancels the accepted error: minus their dot product, over the
    /// change's squared length.
    undone: f32,
}

pub fn hold(rows: &[Measured], accepted: &Accepted) -> Held {
    let mut by_prompt: HashMap<(usize, &[u32]), Vec<&Measured>> = HashMap::new();
    for old in &accepted.rows {
        by_prompt.entry((old.row.batch, &old.row.prompt_tokens)).or_default().push(old);
    }
    let blank = |row: &Measured| row.steps.iter().map(|_| None).collect();
    let mut changes: Vec<Vec<Option<Change>>> = rows.iter().map(blank).collect();
    let (mut is_same, mut changed, mut compared) = (vec![false; rows.len()], Vec::new(), 0);
    for (index, new) in rows.iter().enumerate() {
        let shared = |old: &Measured| {
            let same = old.row.fed().iter().zip(new.row.fed()).take_while(|(a, b)| a == b).count();
            (same + 1).min(old.steps.len()).min(new.steps.len())
        };
        let place = |row: &Row| (CellId::of(row), row.slot, row.admitted_at);
        let candidates =
            by_prompt.get(&(new.row.batch, &new.row.prompt_tokens)).into_iter().flatten();
        let Some(old) =
            candidates.max_by_key(|old| (shared(old), place(&old.row) == place(&new.row)))
        else {
            continue;
        };
        let steps = shared(old);
        (0..steps).filter(|_| accepted.has_same_twin).for_each(|step| {
            changes[index][step] = change([new, old], step, accepted.varying_share)
        });
        let differs = (0..steps).find(|&step| new.steps[step].digest != old.steps[step].digest);
        is_same[index] = steps == new.steps.len() && differs.is_none();
        if new.row.forced.is_some() && steps == new.steps.len() {
            compared += 1;
            changed.extend(differs.map(|onset| Flag::new(index, Sign::Changed, onset)));
        }
    }
    // Any harmless change makes quantised activations or a quantised cache round differently.
    let large = || changes.iter().flatten().flatten().filter(|change| change.gauge.ratio() > 1.0);
    let is_rounding = median(large().map(|it| it.undone)) > Some(UNDONE_BY_ROUNDING);
    let usual = median(large().map(|it| it.gauge.ratio())).filter(|_| is_rounding).unwrap_or(1.0);
    for change in changes.iter_mut().flatten().flatten() {
        // A step that has come nearer to the reference is no worse than it was.
        change.gauge.noise *=
            if change.undone > 0.5 { usual.max(change.gauge.ratio()) } else { usual };
    }

    let is_matched = |row: &usize| changes[*row].iter().all(Option::is_some);
    let (matched, is_excused) =
        ((0..rows.len()).filter(is_matched).count(), accepted.baseline.reason.is_some());
    // An accepted error has its own direction, so test only rows that have accepted outputs to
    // subtract.
    let is_open = |row: &usize| !is_same[*row] && (!is_excused || is_matched(row) && !is_rounding);
    let forced = rows.iter().filter(|row| row.row.forced.is_some()).count();
    let acceptance = Acceptance {
        reason: accepted.baseline.reason.clone(),
        started: accepted.baseline.started.clone(),
        rows_held_to_outputs: matched,
        rows_held_to_level: rows.len() - matched,
        bit_identical: (!changed.is_empty() || compared > 0 && compared == forced)
            .then_some(changed.is_empty()),
    };
    let open_to_direction = (0..rows.len()).filter(is_open).collect();
    Held { changes, is_excused, open_to_direction, changed, acceptance }
}

impl Held {
    /// By row and step: the change as a multiple of its limit.
    pub fn heights(&self) -> Vec<Vec<Option<f32>>> {
        let height = |change: &Option<Change>| Some(change.as_ref()?.gauge.ratio() / ALLOWANCE);
        self.changes.iter().map(|row| row.iter().map(height).collect()).collect()
    }

    /// Subtracts the accepted error, so that replays only have to explain what is new.
    pub fn take_off(&self, rows: &mut [Measured]) {
        for (Measured { steps, residuals, .. }, changes) in rows.iter_mut().zip(&self.changes) {
            for (index, (step, change)) in steps.iter_mut().zip(changes).enumerate() {
                let Some((Change { error, ids, gauge, .. }, errors)) =
                    change.as_ref().zip(step.errors.as_mut())
                else {
                    continue;
                };
                if gauge.ratio() > errors.head.ratio() {
                    errors.head = *gauge;
                }
                if self.is_excused && ids.is_empty() {
                    residuals
                        .row_mut(index)
                        .assign(&error.iter().copied().map(bf16::from_f32).collect::<Array1<_>>());
                } else if self.is_excused {
                    step.sparse_errors = ids.iter().copied().zip(error.iter().copied()).collect();
                }
            }
        }
    }
}

fn change([new, old]: [&Measured; 2], step: usize, varying_share: f32) -> Option<Change> {
    let head = new.steps[step].errors?.head;
    old.steps[step].errors?;
    let mut ids = Vec::new();
    let [own, theirs]: [Vec<f32>; 2] = match [new, old].map(|it| &it.steps[step].sparse_errors[..])
    {
        [[], []]
            if new.residuals.ncols() == old.residuals.ncols()
                && step < new.residuals.nrows().min(old.residuals.nrows()) =>
        {
            [new, old].map(|it| it.residuals.row(step).iter().map(|x| x.to_f32()).collect())
        }
        [own, theirs] => {
            let pairs = own.iter().filter_map(|(id, error)| {
                let other = theirs.iter().find(|it| it.0 == *id)?;
                ids.push(*id);
                Some((*error, other.1))
            });
            let mut both: [Vec<f32>; 2] = pairs.unzip::<_, _, _, _>().into();
            for errors in &mut both {
                let mean = vectors::mean(errors);
                errors.iter_mut().for_each(|error| *error -= mean);
            }
            both
        }
    };
    let error: Vec<f32> = own.iter().zip(&theirs).map(|(a, b)| a - b).collect();
    let power = kernels::dot(&error, &error);
    let of_norm = |row: &Measured, values: &[f32]| {
        let power = kernels::dot(values, values);
        Some(row.steps[step].errors?.head.error / power.sqrt()).filter(|_| power > 0.0)
    };
    let size = power.sqrt() * of_norm(new, &own).or(of_norm(old, &theirs)).unwrap_or(0.0);
    // Errors are stored in bf16.
    let noise = (BETWEEN_RUNS * varying_share * head.noise).max(head.error / 128.0);
    let undone = -kernels::dot(&error, &theirs) / power.max(f32::MIN_POSITIVE);
    (own.len() > 1).then_some(Change { error, ids, gauge: Gauge { error: size, noise }, undone })
}

/// None without a forced pass that gave logits.
pub fn forced_digest(rows: &[Measured]) -> Option<String> {
    let (mut asked, mut given) = (blake3::Hasher::new(), blake3::Hasher::new());
    for Measured { row, steps, .. } in rows.iter().filter(|row| row.row.forced.is_some()) {
        asked.update(&row.batch.to_le_bytes()).update(bytemuck::cast_slice(&row.context()));
        steps
            .iter()
            .filter_map(|step| step.digest)
            .for_each(|it| _ = given.update(&it.to_le_bytes()));
    }
    (given.count() > 0)
        .then(|| format!("{:.16}-{:.32}", asked.finalize().to_hex(), given.finalize().to_hex()))
}
