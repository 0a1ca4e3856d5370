//! What batches that ran more than once say: of the device, and of each fault.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::data::{CellId, Finding, Measured, Repeatability, Report};

/// The level above which a repeat cannot miss a fault by chance.
const UNMISSABLE_LEVEL: f32 = 4.0;

/// Adds notes and evidence. The verdict stays as it is.
pub fn add(report: &mut Report, rows: &[Measured]) {
    let repeats = repeats(rows);
    for finding in &mut report.findings {
        report.notes.extend(mark(finding, &repeats));
    }
    let flagged = report.findings.iter().flat_map(|finding| &finding.rows);
    let flagged: HashSet<usize> = flagged.filter_map(|row| row.row).collect();
    let deterministic = agree(rows, repeats.iter(), &flagged);
    let mut by_tokens: HashMap<_, Vec<usize>> = HashMap::new();
    for (index, Measured { row, .. }) in rows.iter().enumerate().filter(|it| is_fixed(it.1)) {
        by_tokens.entry((&row.prompt_tokens, &row.forced)).or_default().push(index);
    }
    let spans_sizes =
        |same: &&Vec<usize>| same.iter().any(|&row| rows[row].row.batch != rows[same[0]].row.batch);
    let batch_invariant = agree(rows, by_tokens.values().filter(spans_sizes), &flagged);
    // The sound rows may agree, while a fault hits a prompt in one slot and spares it in another.
    let is_mixed = |same: &Vec<usize>| {
        same.iter().any(|row| flagged.contains(row) != flagged.contains(&same[0]))
    };
    let batch_invariant = match flagged.is_empty() {
        _ if deterministic == Some(false) => None,
        true => batch_invariant,
        false if by_tokens.values().any(is_mixed) => Some(false),
        false => batch_invariant.filter(|&is_invariant| !is_invariant),
    };
    let Some(is_deterministic) = deterministic else { return };
    report.repeatability = Some(Repeatability { deterministic, batch_invariant });
    report.notes.push(
        match (is_deterministic, batch_invariant) {
            (false, _) => "The device is not deterministic: repeats of one batch differ. That alone is no fault",
            (true, None) => "The device is deterministic",
            (true, Some(true)) => "The device is deterministic and batch-invariant",
            (true, Some(false)) if !flagged.is_empty() => "The device is deterministic",
            (true, Some(false)) => "The device is deterministic, but not batch-invariant. That alone is no fault",
        }
        .into(),
    );
}

fn is_fixed(row: &Measured) -> bool {
    row.row.sampling.is_greedy()
}

/// Sets of rows that had the same prompt, slot and neighbours.
fn repeats(rows: &[Measured]) -> Vec<Vec<usize>> {
    let mut cells: BTreeMap<CellId, Vec<usize>> = BTreeMap::new();
    (0..rows.len()).for_each(|row| cells.entry(CellId::of(&rows[row].row)).or_default().push(row));
    let mut repeats = Vec::new();
    for cell in cells.values() {
        // Where rows come and go, those that were admitted together are not the whole batch.
        let steps = rows[cell[0]].row.steps();
        if !cell.iter().all(|&row| is_fixed(&rows[row]) && rows[row].row.steps() == steps) {
            continue;
        }
        let mut alike: BTreeMap<Vec<_>, Vec<&[usize]>> = BTreeMap::new();
        for batch in cell.chunk_by(|&a, &b| rows[a].row.admitted_at == rows[b].row.admitted_at) {
            let seats = batch.iter().map(|&row| (rows[row].row.slot, &rows[row].row.prompt));
            alike.entry(seats.collect()).or_default().push(batch);
        }
        for (seats, batches) in alike.iter().filter(|(_, batches)| batches.len() > 1) {
            repeats.extend((0..seats.len()).map(|at| batches.iter().map(|it| it[at]).collect()));
        }
    }
    repeats
}

/// Whether the sound rows of each set gave the same. Equal tokens alone prove nothing.
fn agree<'a>(
    rows: &[Measured],
    sets: impl Iterator<Item = &'a Vec<usize>>,
    flagged: &HashSet<usize>,
) -> Option<bool> {
    let mut has_logits = false;
    for set in sets {
        let sound: Vec<&Measured> =
            set.iter().filter(|row| !flagged.contains(row)).map(|&row| &rows[row]).collect();
        for pair in sound.windows(2) {
            let mut tokens = pair[0].row.tokens.iter().zip(&pair[1].row.tokens);
            let mut steps = pair[0].steps.iter().zip(&pair[1].steps);
            if tokens.any(|(a, b)| a != b) || steps.any(|(a, b)| a.digest != b.digest) {
                return Some(false);
            }
            has_logits |= pair[0].steps.iter().any(|step| step.digest.is_some());
        }
    }
    has_logits.then_some(true)
}

/// Gives a note where the fault is flaky.
fn mark(finding: &mut Finding, repeats: &[Vec<usize>]) -> Option<String> {
    let is_plain = finding.has_nan() || finding.level.is_none_or(|level| level >= UNMISSABLE_LEVEL);
    let hit: HashSet<usize> = finding.rows.iter().filter_map(|row| row.row).collect();
    let shown = |set: &Vec<usize>| [set.iter().filter(|row| hit.contains(row)).count(), set.len()];
    let shown = repeats.iter().map(shown).filter(|[hits, _]| *hits > 0);
    let [hits, all] = shown.reduce(|a, b| [a[0] + b[0], a[1] + b[1]])?;
    let is_flaky = hits < all;
    if is_flaky && !is_plain {
        return None;
    }
    finding.flaky = Some(is_flaky);
    let sentence = match is_flaky {
        true => format!("The fault is flaky: it hit {hits} of {all} repeats of the same rows."),
        false => format!("The fault is steady: it hit all {all} repeats of the same rows."),
    };
    finding.evidence.insert(0, sentence.clone());
    is_flaky.then_some(sentence)
}
