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
use crate::report::setup::{self, Setup};
use crate::support::{Error, Progress, Quadrature, Result, Silent, escape, words};

/// A cell's rows, and the old recording's tokens for each of them.
type PairedCell = (CellId, Vec<Paired>, Vec<Vec<u32>>);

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

    fn name(&self) -> String {
        self.folder.path().display().to_string()
    }

    fn setup(&self) -> Setup {
        setup::of_recording(&self.manifest, reports::scenario_text(&self.folder).as_deref())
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
        let broken = cells.iter().flat_map(|cell| &cell.1).filter(|row| row.is_old_broken());
        policy.doubts.extend(Some(broken.count()).filter(|&rows| rows > 0).map(|rows| {
            let (rows, old) = (words::count(rows, "row"), old.folder.path().display());
            format!("The steps of {rows} at which {old} has NaN or infinite logits")
        }));
        let lacking = lacking(&new, &old);
        policy.doubts.extend(lacking.clone().filter(|_| options.bit_identical));
        let (mut batches, mut unsettled) = (Vec::new(), Vec::new());
        for batch in cells.iter().map(|cell| cell.0.batch).collect::<BTreeSet<_>>() {
            let own = cells.iter_mut().filter(|cell| cell.0.batch == batch);
            let mut rows: Vec<&mut Paired> = own.flat_map(|cell| &mut cell.1).collect();
            let difference = paired::summarise(batch, &rows);
            let within = options.max_kl.zip(difference.kl).map(|(most, kl)| f64::from(kl) <= most);
            unsettled.extend((paired::settle(&mut rows, within) == Settled::No).then_some(batch));
            batches.push(difference);
        }
        policy.doubts.extend((!unsettled.is_empty()).then(|| {
            format!(
                "Whether the difference at batch {} is only rounding: there is nothing to measure it against. \
                 If both sides gave scores, give --model with the weights, or set a limit with --max-kl",
                words::list(&unsettled)
            )
        }));

        let measured_by = Description { name: "recording".into(), ..old.manifest.backend.clone() };
        let Recording { folder, manifest } = &new;
        // Statistics from an earlier judgement must not remain for a cell that OLD lacks.
        manifest.cells.iter().for_each(|cell| _ = std::fs::remove_file(folder.stats(cell)));
        let mut old_tokens = Vec::new();
        for (cell, rows, tokens) in cells {
            old_tokens.extend(tokens);
            let rows: Vec<_> = rows.into_iter().map(|row| row.measured).collect();
            let pieces = text::pieces(&rows, model.tokenizer.as_ref());
            let statistics = Statistics::new(rows, manifest.origin(), measured_by.clone(), pieces);
            stats_file::write(&folder.stats(&cell), &statistics)?;
        }
        let (rows, pieces) = folder.rows(manifest)?;
        let mut report = examine(None, manifest, &rows, &policy, Default::default(), progress)?;
        report.examples = examples::of_recordings(&model, &rows, &old_tokens, &report.findings)?;
        report.reference = measured_by;
        if !manifest.model.has_weights_of(&old.manifest.model) {
            report.notes.push("The two runs do not name the same weights and config".into());
        }
        report.not_checked.extend(lacking.clone().filter(|_| !options.bit_identical));
        let is_whole = report.verdict != Verdict::Inconclusive && lacking.is_none();
        let identical =
            is_whole && !batches.is_empty() && batches.iter().all(|batch| batch.first.is_none());
        let changes = setup::changes(&old.setup(), &new.setup());
        let comparison =
            Comparison { run: new.name(), against: old.name(), changes, identical, batches };
        // A run that was recorded just now has --against in its own command.
        if self.model.is_none() {
            report.command = judge_command(&comparison, options);
        }
        explain(&mut report, comparison, &unsettled);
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
) -> Result<Vec<PairedCell>> {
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
            cells.push((
                cell.clone(),
                rows,
                theirs.rows.into_iter().map(|row| row.tokens).collect(),
            ));
        }
        progress.advance(1);
    }
    Ok(cells)
}

/// The noise of a difference is that of both devices' twins. Devices with equal numerics share a twin.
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

fn judge_command(Comparison { run, against, .. }: &Comparison, options: &JudgeOptions) -> String {
    let mut words = ["logitdiff", "judge", run, "--against", against].map(String::from).to_vec();
    let flags = [
        ("--model", options.model.clone()),
        ("--max-kl", options.max_kl.map(|it| it.to_string())),
        ("--false-alarm-rate", options.false_alarm_rate.map(|it| it.to_string())),
        ("--known-failures", options.known_failures.as_ref().map(|it| it.display().to_string())),
    ];
    words.extend(
        flags.into_iter().filter_map(|(flag, value)| Some([flag.into(), value?])).flatten(),
    );
    words.extend(options.bit_identical.then(|| "--bit-identical".into()));
    words.extend(options.reference.flags());
    escape::shell_command(&words)
}

fn explain(report: &mut Report, mut comparison: Comparison, unsettled: &[usize]) {
    for batch in report.batches.iter_mut().filter(|it| unsettled.contains(&it.batch)) {
        batch.verdict = batch.verdict.max(Verdict::Inconclusive);
        // The noise there was taken from the difference itself, so no multiple of it means anything.
        if batch.verdict == Verdict::Inconclusive {
            (batch.level, batch.limit, batch.harmless_flips) = (None, None, 0);
        }
    }
    comparison.batches.iter_mut().for_each(|it| it.unsettled = unsettled.contains(&it.batch));
    let Comparison { run, against, identical, batches, .. } = &comparison;
    let differs = batches.iter().any(|it| it.first.is_some());
    let unchecked = "neither was checked against a reference";
    report.summary = match report.verdict {
        Verdict::Pass if !report.findings.is_empty() => report.summary.clone(),
        Verdict::Pass if *identical => format!("Bit-identical to {against}; {unchecked}"),
        Verdict::Pass => {
            let sizes = words::list(batches.iter().map(|it| it.batch));
            format!("The same as {against} within noise at batch {sizes}; {unchecked}")
        }
        Verdict::Fail => report.summary.replacen("Wrong", "The two recordings differ", 1),
        Verdict::Inconclusive if !unsettled.is_empty() => {
            format!("The two recordings differ throughout batch {}", words::list(unsettled))
        }
        _ => format!("{}, against {against}", report.summary),
    };
    for sentence in report.findings.iter_mut().flat_map(|finding| &mut finding.evidence) {
        *sentence = sentence.replace("go wrong", "differ");
    }
    // Only the reference can say which side to narrow down.
    for finding in report.findings.iter_mut().filter(|it| it.cause.is_none()) {
        let [new, old] =
            [run, against].map(|it| escape::shell_command(&["logitdiff", "judge", it]));
        finding.advice = Some(format!(
            "To learn which side is wrong, judge each against the reference, with the model's weights: `{new}` and `{old}`."
        ));
    }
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
