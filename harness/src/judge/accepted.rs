//! Holds rows to an accepted run: to its outputs where the tokens are the same, and else to its level.

use std::collections::HashMap;

use half::bf16;

use crate::data::{Acceptance, Accepted, CellId, Flag, Gauge, Measured, Row, Sign, Step};
use crate::support::{kernels, median, vectors};

/// Two runs' rounding differs by the root of 2 times that of one. The rest is a margin, since a
/// step counts by the worse of two comparisons.
const BETWEEN_RUNS: f32 = 1.25 * std::f32::consts::SQRT_2;
/// A change that is new rounding undoes half its own power of the old error. A fault undoes none.
const UNDONE_BY_ROUNDING: f32 = 0.3;

pub struct Held {
    /// With the accepted error as their noise.
    pub rows: Vec<Measured>,
    /// The rows that have the accepted tokens throughout.
    pub matched: Vec<usize>,
    /// Where forced rows first differ in any bit.
    pub changed: Vec<Flag>,
    /// Every step of every row has the accepted logits, to the bit.
    pub is_unchanged: bool,
    pub acceptance: Acceptance,
}

/// One step's error less the accepted one.
struct Change {
    row: usize,
    step: usize,
    error: Vec<f32>,
    /// Its root mean square over the logits, and the twin's part of that which varies between runs.
    gauge: Gauge,
    /// Its projection on the accepted error, over its own power.
    undone: f32,
}

pub fn hold(rows: &[Measured], accepted: &Accepted) -> Held {
    let mut by_prompt: HashMap<(usize, &[u32]), Vec<&Measured>> = HashMap::new();
    for old in &accepted.rows {
        by_prompt.entry((old.row.batch, &old.row.prompt_tokens)).or_default().push(old);
    }
    let (mut changes, mut matched, mut changed, mut compared) =
        (Vec::new(), Vec::new(), Vec::new(), 0);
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
        let (steps, before) = (shared(old), changes.len());
        changes.extend(
            (0..steps).filter_map(|step| change([new, old], index, step, accepted.varying_share)),
        );
        matched.extend((changes.len() - before == new.steps.len()).then_some(index));
        if new.row.forced.is_some() && steps == new.steps.len() {
            compared += 1;
            let differs = (0..steps).find(|&step| new.steps[step].digest != old.steps[step].digest);
            changed.extend(differs.map(|onset| Flag::new(index, Sign::Changed, onset)));
        }
    }

    // Quantised activations or a quantised cache round quite otherwise after any harmless change.
    let large = || changes.iter().filter(|change| change.gauge.ratio() > 1.0);
    let is_rounding = median(large().map(|it| it.undone)) > Some(UNDONE_BY_ROUNDING);
    let usual = median(large().map(|it| it.gauge.ratio())).filter(|_| is_rounding).unwrap_or(1.0);

    let hold = |row: &Measured| {
        accepted.baseline.level_at(row.row.batch).map_or_else(|| row.clone(), |it| it.as_noise(row))
    };
    let mut held: Vec<Measured> = rows.iter().map(hold).collect();
    for Change { row, step, error, gauge, .. } in changes {
        let (Measured { steps, residuals, .. }, gauge) =
            (&mut held[row], Gauge { noise: usual * gauge.noise, ..gauge });
        let own = &mut steps[step];
        own.errors
            .iter_mut()
            .filter(|it| gauge.ratio() > it.head.ratio())
            .for_each(|it| it.head = gauge);
        // A replay must explain what is new, and not the accepted error.
        if accepted.baseline.reason.is_some() && own.sparse_errors.is_empty() {
            residuals
                .row_mut(step)
                .iter_mut()
                .zip(error)
                .for_each(|(kept, it)| *kept = bf16::from_f32(it));
        }
    }
    let forced = rows.iter().filter(|row| row.row.forced.is_some()).count();
    let acceptance = Acceptance {
        reason: accepted.baseline.reason.clone(),
        started: accepted.baseline.started.clone(),
        rows_held_to_outputs: matched.len(),
        rows_held_to_level: rows.len() - matched.len(),
        bit_identical: (!changed.is_empty() || compared > 0 && compared == forced)
            .then_some(changed.is_empty()),
    };
    let is_same = |(new, old): (&Measured, &Measured)| {
        let is_same = |(new, old): (&Step, &Step)| new.digest.is_some() && new.digest == old.digest;
        new.row == old.row && new.steps.iter().zip(&old.steps).all(is_same)
    };
    let is_unchanged =
        rows.len() == accepted.rows.len() && rows.iter().zip(&accepted.rows).all(is_same);
    Held { rows: held, matched, changed, is_unchanged, acceptance }
}

fn change(
    [new, old]: [&Measured; 2],
    row: usize,
    step: usize,
    varying_share: f32,
) -> Option<Change> {
    let head = new.steps[step].errors?.head;
    old.steps[step].errors?;
    let [own, theirs]: [Vec<f32>; 2] = match [new, old].map(|it| &it.steps[step].sparse_errors[..])
    {
        [[], []]
            if new.residuals.ncols() == old.residuals.ncols()
                && step < new.residuals.nrows().min(old.residuals.nrows()) =>
        {
            [new, old].map(|it| it.residuals.row(step).iter().map(|x| x.to_f32()).collect())
        }
        [own, theirs] => {
            let pairs = own
                .iter()
                .filter_map(|(id, a)| Some((*a, theirs.iter().find(|it| it.0 == *id)?.1)));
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
    let size = head.error * (power / kernels::dot(&own, &own).max(f32::MIN_POSITIVE)).sqrt();
    // Errors are stored in bf16.
    let noise = (BETWEEN_RUNS * varying_share * head.noise).max(head.error / 128.0);
    let undone = -kernels::dot(&error, &theirs) / power.max(f32::MIN_POSITIVE);
    (own.len() > 1).then_some(Change {
        row,
        step,
        error,
        gauge: Gauge { error: size, noise },
        undone,
    })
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
