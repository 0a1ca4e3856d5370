//! Judges a run against an earlier recording of the same scenario, in place of a reference.

use std::collections::BTreeSet;
use std::path::Path;

use super::judging::{JudgeOptions, examine};
use super::{Folder, Run, examples, reports, suite};
use crate::data::{
    CellId, Comparison, Description, Errors, Manifest, Report, Row, Statistics, Trace, Verdict,
    stats_file,
};
use crate::judge::Policy;
use crate::model::Model;
use crate::reference::measure::paired::{self, Paired, Settled};
use crate::reference::measure::{Reference, text};
use crate::support::{Error, Progress, Quadrature, Result, Silent, words};

struct Recording {
    folder: Folder,
    manifest: Manifest,
}

impl Recording {
    /// None for a cell that did not run.
    fn trace(&self, cell: &CellId) -> Result<Option<Trace>> {
        match self.folder.own_trace(&self.manifest, cell)? {
            None if self.folder.has(cell) => Err(Error::input(
                format!("the logits of {} were not kept", self.folder.path().display()),
                "make both runs with `record`, or with --keep-traces",
            )),
            trace => Ok(trace),
        }
    }
}

impl Run {
    pub(super) fn judge_against(
        &self,
        old: &Path,
        options: &JudgeOptions,
        mut policy: Policy,
        progress: &dyn Progress,
    ) -> Result<Report> {
        let member = self.folder.path().file_name().unwrap_or_default().to_string_lossy();
        let folder = Folder::open(
            &suite::folder(old).map_or(old.to_owned(), |it| suite::member(it, &member)),
        )?;
        let old = Recording { manifest: folder.manifest()?, folder };
        let new = Recording { folder: self.folder.clone(), manifest: self.manifest.clone() };
        let model = Model::recorded(&new.manifest.model, options.model.as_deref(), progress)?;
        let mut cells = pair(&new, &old, &model, options, progress)?;

        policy.is_paired = true;
        let is_itself = is_same_folder(old.folder.path(), new.folder.path());
        policy.doubts.extend(is_itself.then(|| "Anything: --against names this very run".into()));
        let broken = cells.iter().flat_map(|(_, rows)| rows).filter(|row| row.is_old_broken());
        policy.doubts.extend(Some(broken.count()).filter(|&rows| rows > 0).map(|rows| {
            let (rows, old) = (words::count(rows, "row"), old.folder.path().display());
            format!("The steps of {rows} at which {old} has NaN or infinite logits")
        }));
        let lacking = lacking(&new, &old);
        policy.doubts.extend(lacking.clone().filter(|_| options.bit_identical));
        let (mut batches, mut unsettled) = (Vec::new(), Vec::new());
        for batch in cells.iter().map(|(cell, _)| cell.batch).collect::<BTreeSet<_>>() {
            let own = cells.iter_mut().filter(|(cell, _)| cell.batch == batch);
            let mut rows: Vec<&mut Paired> = own.flat_map(|(_, rows)| rows).collect();
            let difference = paired::summarise(batch, &rows);
            let within = options.max_kl.zip(difference.kl).map(|(most, kl)| f64::from(kl) <= most);
            unsettled.extend((paired::settle(&mut rows, within) == Settled::No).then_some(batch));
            batches.push(difference);
        }
        policy.doubts.extend((!unsettled.is_empty()).then(|| {
            format!(
                "Whether the difference at batch {} is harmless: no row there can serve as a control. \
                 The model's weights or --max-kl settle it, where both sides gave scores",
                words::list(&unsettled)
            )
        }));

        let measured_by = Description { name: "recording".into(), ..old.manifest.backend.clone() };
        let Recording { folder, manifest } = &new;
        // Statistics of another reference must not stand in for a cell that OLD lacks.
        manifest.cells.iter().for_each(|cell| _ = std::fs::remove_file(folder.stats(cell)));
        for (cell, rows) in cells {
            let rows: Vec<_> = rows.into_iter().map(|row| row.measured).collect();
            let pieces = text::pieces(&rows, model.tokenizer.as_ref());
            let statistics = Statistics::new(rows, manifest.origin(), measured_by.clone(), pieces);
            stats_file::write(&folder.stats(&cell), &statistics)?;
        }
        let (rows, pieces) = folder.rows(manifest)?;
        let mut report = examine(None, manifest, &rows, &policy, Default::default(), progress)?;
        report.examples = examples::choose(&model, None, &rows, &report.findings)?;
        report.reference = measured_by;
        if !manifest.model.has_weights_of(&old.manifest.model) {
            report.notes.push("The two runs do not name the same weights and config".into());
        }
        report.not_checked.extend(lacking.clone().filter(|_| !options.bit_identical));
        let is_whole = report.verdict != Verdict::Inconclusive && lacking.is_none();
        let identical =
            is_whole && !batches.is_empty() && batches.iter().all(|batch| batch.first.is_none());
        let against = old.folder.path().display().to_string();
        explain(&mut report, Comparison { against, identical, batches }, &unsettled);
        progress.end();
        reports::save(folder, report, (rows, pieces))
    }
}

pub(super) fn is_same_folder(one: &Path, other: &Path) -> bool {
    one.canonicalize().is_ok_and(|one| other.canonicalize().is_ok_and(|other| one == other))
}

/// What the old recording ran and the new one never planned, as an entry of "Not checked".
fn lacking(new: &Recording, old: &Recording) -> Option<String> {
    let cells = old.manifest.cells.iter().filter(|cell| new.manifest.planned(cell).is_none());
    let sizes: BTreeSet<usize> = cells.map(|cell| cell.batch).collect();
    (!sizes.is_empty()).then(|| {
        format!(
            "Rows at batch {}: only {} has them",
            words::list(sizes),
            old.folder.path().display()
        )
    })
}

fn pair(
    new: &Recording,
    old: &Recording,
    model: &Model,
    options: &JudgeOptions,
    progress: &dyn Progress,
) -> Result<Vec<(CellId, Vec<Paired>)>> {
    let unlike = |how: String| {
        let [new, old] = [new, old].map(|it| it.folder.path().display());
        Error::input(
            format!("{new} and {old} are recordings of different scenarios: {how}"),
            format!("record again with the same flags, or with the scenario.toml in {old}"),
        )
    };
    let is_unmatched = |cell: &&CellId| old.manifest.planned(cell) != new.manifest.planned(cell);
    if let Some(cell) = new.manifest.cells.iter().find(is_unmatched) {
        return Err(unlike(format!(
            "{} has other rows or steps, or is in only one",
            cell.file_stem()
        )));
    }
    let mut recipes = vec![new.manifest.numerics(), old.manifest.numerics()];
    let [ours, theirs] = [recipes[0].dtype, recipes[1].dtype];
    let dtype = if ours.ulp(1.0) > theirs.ulp(1.0) { ours } else { theirs };
    recipes.dedup();
    let has_twin =
        options.reference.asked().is_some() || model.has_weights() && model.architecture().is_ok();
    recipes.retain(|_| has_twin);
    let twin = |recipe| Reference::new(model, recipe, &options.reference, options.max_memory);
    let twins = recipes.into_iter().map(twin).collect::<Result<Vec<_>>>()?;

    progress.begin("Comparing the recordings", new.manifest.cells.len() as u64);
    let mut cells = Vec::new();
    for cell in &new.manifest.cells {
        if let Some((ours, theirs)) = new.trace(cell)?.zip(old.trace(cell)?) {
            let input = |row: &Row| (row.prompt_tokens.clone(), row.forced.clone());
            if let Some((row, _)) =
                ours.rows.iter().zip(&theirs.rows).find(|(a, b)| input(a) != input(b))
            {
                return Err(unlike(format!("the prompt {:?} has other tokens", row.prompt)));
            }
            if ours.rows.iter().zip(&theirs.rows).any(|(a, b)| a.sampling != b.sampling) {
                return Err(unlike(format!("{} has other sampling settings", cell.file_stem())));
            }
            let mut rows = paired::pair(&ours, &theirs, model, dtype)?;
            if rows.iter().any(Paired::differs) {
                add_twin_noise(&mut rows, &[ours], &twins)?;
            }
            cells.push((cell.clone(), rows));
        }
        progress.advance(1);
    }
    Ok(cells)
}

/// Each device errs by its own twin's noise. One twin serves for both where they claim the same.
fn add_twin_noise(rows: &mut [Paired], trace: &[Trace], twins: &[Reference]) -> Result<()> {
    let measure = |twin: &Reference| Ok(twin.measure(trace, &Silent)?.concat());
    let measured = twins.iter().map(measure).collect::<Result<Vec<_>>>()?;
    let Some((first, last)) = measured.first().zip(measured.last()) else { return Ok(()) };
    for (row, (first, last)) in rows.iter_mut().zip(first.iter().zip(last)) {
        let steps = first.steps.iter().zip(&last.steps).map(|(a, b)| a.errors.zip(b.errors));
        let both = |(a, b): (Errors, Errors)| {
            [a.plain.noise.in_quadrature(b.plain.noise), a.peak.noise.in_quadrature(b.peak.noise)]
        };
        row.twin_noise = steps.map(|errors| errors.map(both)).collect();
    }
    Ok(())
}

fn explain(report: &mut Report, comparison: Comparison, unsettled: &[usize]) {
    let Comparison { against, identical, batches } = &comparison;
    for batch in report.batches.iter_mut().filter(|it| unsettled.contains(&it.batch)) {
        batch.verdict = batch.verdict.max(Verdict::Inconclusive);
    }
    let differs = batches.iter().any(|it| it.first.is_some());
    let unchecked = "neither was checked against a reference";
    report.summary = match report.verdict {
        Verdict::Pass if !report.findings.is_empty() => report.summary.clone(),
        Verdict::Pass if *identical => format!("Bit-identical to {against}; {unchecked}"),
        Verdict::Pass => {
            let sizes = words::list(batches.iter().map(|it| it.batch));
            format!("The same as {against} within noise at batch {sizes}; {unchecked}")
        }
        Verdict::Inconclusive if !unsettled.is_empty() => {
            format!("Differs from {against} throughout batch {}", words::list(unsettled))
        }
        _ => format!("{}, against {against}", report.summary),
    };
    report.notes.extend(batches.iter().filter(|_| differs).map(ToString::to_string));
    let parted: usize = batches.iter().map(|batch| batch.parted_rows).sum();
    report.not_checked.extend((parted > 0).then(|| {
        format!(
            "The later steps of {}: the two picked different tokens",
            words::count(parted, "row")
        )
    }));
    report.not_checked.push("Which of the two is right, and faults that both have".into());
    report.comparison = Some(comparison);
}
