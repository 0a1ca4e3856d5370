//! Groups flagged rows into faults, and amends them by what replays have shown.

use std::collections::{BTreeMap, HashSet};

use super::flags::Policy;
use super::{aligned, symptom};
use crate::data::{
    ALLOWANCE, Diagnosis, Evidence, Finding, Flag, FlaggedRow, Measured, Question, Scope, Sign,
    level,
};
use crate::support::median;

/// The part of the false-alarm budget that goes to the test of direction.
const DIRECTION_SHARE: f64 = 0.1;

/// An error of this many times the noise has a sharp onset.
const GROSS: f32 = 4.0;

/// The rows of one fault.
pub struct Case {
    pub flags: Vec<Flag>,
    pub diagnosis: Diagnosis,
    /// Where only its direction shows the fault: whose effect the error holds, and how much of it.
    pub direction: Option<(String, f32)>,
}

/// Cases, as far as the evidence goes, and the first question that it leaves open.
pub struct Inquiry<'a> {
    pub rows: &'a [Measured],
    pub evidence: &'a Evidence,
    pub open: Option<Question>,
}

impl Inquiry<'_> {
    pub fn cases(&mut self, flags: &[Flag]) -> Vec<Case> {
        let of = |signs: &[Sign], is_uniform: bool| -> Vec<Flag> {
            let is_one = |flag: &Flag| {
                signs.contains(&flag.sign) && (flag.scope == Scope::Uniform) == is_uniform
            };
            flags.iter().copied().filter(is_one).collect()
        };
        let wrong = of(&[Sign::NonFinite, Sign::Logits, Sign::Tokens], false);
        let mut uniform = self.uniform(of(&[Sign::Logits], true), &wrong);
        let mut cases = self.apart(wrong);
        // A fault that every row carries from its start is the uniform error too.
        if let Some(uniform) = uniform.as_mut().filter(|it| it.diagnosis.declare.is_empty()) {
            let is_everywhere = |case: &&Case| {
                let early = case.flags.iter().filter(|flag| flag.onset <= 1).count();
                case.diagnosis.cause.is_some() && early >= uniform.flags.len()
            };
            if let Some(case) = cases.iter().find(is_everywhere) {
                uniform.diagnosis = case.diagnosis.clone();
            }
        }
        // A fault in every row is larger in some.
        if let Some(cause) = uniform
            .as_ref()
            .and_then(|it| it.diagnosis.cause)
            .filter(|_| uniform.iter().all(|it| it.diagnosis.declare.is_empty()))
        {
            let is_mild = |case: &Case| {
                case.flags.iter().all(|flag| flag.level.is_some_and(|it| it < 2.0 * GROSS))
            };
            cases.retain(|case| case.diagnosis.cause.map_or(!is_mild(case), |own| own != cause));
        }
        cases.extend(uniform);
        cases.extend(
            [Sign::Picks, Sign::Text, Sign::Changed]
                .into_iter()
                .filter_map(|sign| self.case(of(&[sign], false))),
        );
        cases
    }

    /// Its cause is sought in the rows that have no other fault, if there are any.
    fn uniform(&mut self, flags: Vec<Flag>, others: &[Flag]) -> Option<Case> {
        let others: HashSet<usize> = others.iter().map(|flag| flag.row).collect();
        let (mut rest, mut spared): (Vec<Flag>, Vec<Flag>) =
            flags.into_iter().partition(|it| others.contains(&it.row));
        if spared.is_empty() {
            spared.append(&mut rest);
        }
        let mut case = self.case(spared)?;
        let known: HashSet<usize> = case.flags.iter().map(|flag| flag.row).collect();
        case.flags.extend(rest.into_iter().filter(|flag| !known.contains(&flag.row)));
        case.flags.sort_by_key(|flag| flag.row);
        Some(case)
    }

    /// Two cases where the rows fall into two patterns, unless one cause covers both.
    fn apart(&mut self, flags: Vec<Flag>) -> Vec<Case> {
        let (nan, finite): (Vec<Flag>, Vec<Flag>) =
            flags.iter().partition(|it| it.sign == Sign::NonFinite);
        let is_by_nan = !nan.is_empty() && !finite.is_empty();
        let parts =
            if is_by_nan { Some([nan, finite]) } else { by_slot_and_onset(self.rows, &flags) };
        if let Some([first, second]) = parts
            && let Some(first) =
                self.case(first).filter(|it| !is_by_nan || it.diagnosis.cause.is_some())
            && let Some(second) = self.case(second)
            && (first.diagnosis.cause.is_none() || first.diagnosis.cause != second.diagnosis.cause)
        {
            return vec![first, second];
        }
        Vec::from_iter(self.case(flags))
    }

    fn case(&mut self, mut flags: Vec<Flag>) -> Option<Case> {
        flags.first()?;
        let answer = self.evidence.diagnoses.iter().find(|(asked, _)| *asked == flags);
        let Some((_, diagnosis)) = answer else {
            self.open.get_or_insert_with(|| Question::Cause(flags.clone()));
            return Some(Case { flags, diagnosis: Diagnosis::default(), direction: None });
        };
        let carriers = diagnosis.alignments.iter().filter(|it| it.holds_all_of_it());
        let scope = flags[0].scope;
        flags.extend(carriers.map(|it| Flag { scope, ..self.faint(it.row, &diagnosis.onsets) }));
        flags.sort_by_key(|flag| flag.row);
        for flag in flags.iter_mut().filter(|flag| flag.sign == Sign::Logits) {
            place_onset(&self.rows[flag.row], flag, diagnosis.onsets.get(&flag.row));
        }
        Some(Case { flags, diagnosis: diagnosis.clone(), direction: None })
    }

    /// A fault below the noise, among `rows`.
    pub fn by_direction(&mut self, rows: Vec<usize>, policy: &Policy) -> Option<Case> {
        let budget = policy.false_alarm_rate * DIRECTION_SHARE;
        let Some(direction) = &self.evidence.direction else {
            self.open.get_or_insert(Question::Direction { rows, budget });
            return None;
        };
        let cosine = aligned::shown(self.rows, direction, budget)?;
        let (carriers, share) = aligned::carriers(&direction.all, cosine);
        let flags = carriers.into_iter().map(|row| self.faint(row, &direction.onsets)).collect();
        Some(Case { direction: Some((direction.fault.clone(), share)), ..self.case(flags)? })
    }

    fn faint(&self, row: usize, onsets: &BTreeMap<usize, usize>) -> Flag {
        let (onset, level) = (onsets.get(&row).copied().unwrap_or(0), level([&self.rows[row]]));
        Flag { ratio: level, level, pooled: true, ..Flag::new(row, Sign::Logits, onset) }
    }
}

/// Two sets of slots, each of which goes grossly wrong at a step and a position of its own.
fn by_slot_and_onset(rows: &[Measured], flags: &[Flag]) -> Option<[Vec<Flag>; 2]> {
    let earliest = flags.iter().map(|flag| flag.onset).min()?;
    let (early, late): (Vec<Flag>, Vec<Flag>) =
        flags.iter().partition(|it| it.onset <= earliest + 1);
    let (first, last) =
        (late.iter().map(|it| it.onset).min()?, late.iter().map(|it| it.onset).max()?);
    let slot = |flag: &Flag| (rows[flag.row].row.batch, rows[flag.row].row.slot);
    let slots: HashSet<_> = early.iter().map(slot).collect();
    // Rows of different lengths reach one bad position at different steps, or are past it at once.
    let edge = rows[late[0].row].position(late[0].onset);
    let follows_edge =
        |it: &Flag| it.onset.abs_diff(edge.saturating_sub(rows[it.row].position(0)).max(1)) <= 1;
    let is_distinct = last <= first + 1
        && first > earliest + 3
        && late.iter().all(|flag| !slots.contains(&slot(flag)) && flag.ratio > Some(GROSS))
        && !flags.iter().all(follows_edge);
    is_distinct.then_some([early, late])
}

/// A faint fault takes some steps to show, but its mechanism says where it began.
fn place_onset(row: &Measured, flag: &mut Flag, predicted: Option<&usize>) {
    let Some(&onset) = predicted.filter(|&&onset| onset < row.steps.len()) else { return };
    let typical = |steps: std::ops::Range<usize>| {
        median(steps.filter_map(|step| row.ratio(step))).unwrap_or(1.0)
    };
    // A sudden jump after clean steps is the onset. A spike among faint ones is not.
    let is_jump =
        typical(flag.onset..flag.onset + 5) > 8.0 && typical(onset..flag.onset) < ALLOWANCE;
    if !is_jump {
        flag.onset = onset;
    }
}

impl Case {
    /// Otherwise it is about the sampler, the text, or a change that may be harmless.
    pub fn is_in_forward_pass(&self) -> bool {
        !matches!(self.flags[0].sign, Sign::Picks | Sign::Text | Sign::Changed)
    }

    /// Without its words.
    pub(super) fn finding(&self, rows: &[Measured]) -> Finding {
        let flagged = |flag: &Flag| {
            let measured = &rows[flag.row];
            let row = &measured.row;
            FlaggedRow {
                batch: row.batch,
                slot: row.slot,
                prompt: row.prompt.clone(),
                step: flag.onset,
                position: measured.position(flag.onset),
                symptom: symptom::of(measured, flag),
                workload: Some(row.workload.clone()),
                pass: Some(row.pass),
                row: Some(flag.row),
                ratio: flag.level,
            }
        };
        Finding {
            cause: self.diagnosis.cause.map(Into::into),
            suspected: self.diagnosis.suspected.map(Into::into),
            level: median(self.flags.iter().filter_map(|flag| flag.level)),
            uniform: self.flags[0].scope == Scope::Uniform,
            declare: self.diagnosis.declare.clone(),
            rows: self.flags.iter().map(flagged).collect(),
            ..Finding::default()
        }
    }
}
