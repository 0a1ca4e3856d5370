//! Groups flagged rows into faults, and amends them by what replays have shown.

use std::collections::{BTreeMap, HashSet};

use super::flags::Policy;
use super::{aligned, symptom};
use crate::data::{
    ALLOWANCE, Diagnosis, Evidence, Finding, Flag, FlaggedRow, Measured, Question, Sign, level,
};
use crate::support::median;

/// The part of the false-alarm budget that goes to the test of direction.
const DIRECTION_SHARE: f64 = 0.1;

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
        let of = |signs: &[Sign]| -> Vec<Flag> {
            flags.iter().copied().filter(|flag| signs.contains(&flag.sign)).collect()
        };
        let mut cases = self.nan_apart(of(&[Sign::NonFinite]), of(&[Sign::Logits, Sign::Tokens]));
        if cases.is_empty() {
            cases.extend(self.case(of(&[Sign::NonFinite, Sign::Logits, Sign::Tokens])));
        }
        cases.extend(
            [Sign::Picks, Sign::Text].into_iter().filter_map(|sign| self.case(of(&[sign]))),
        );
        cases
    }

    /// NaN rows are a case of their own where they have a cause of their own.
    fn nan_apart(&mut self, nan: Vec<Flag>, finite: Vec<Flag>) -> Vec<Case> {
        let apart = if finite.is_empty() { None } else { self.case(nan) };
        let Some(apart) = apart.filter(|it| it.diagnosis.cause.is_some()) else {
            return Vec::new();
        };
        let rest = self.case(finite).filter(|rest| rest.diagnosis.cause != apart.diagnosis.cause);
        rest.map_or(Vec::new(), |rest| vec![apart, rest])
    }

    fn case(&mut self, mut flags: Vec<Flag>) -> Option<Case> {
        flags.first()?;
        let answer = self.evidence.diagnoses.iter().find(|(asked, _)| *asked == flags);
        let Some((_, diagnosis)) = answer else {
            self.open.get_or_insert_with(|| Question::Cause(flags.clone()));
            return Some(Case { flags, diagnosis: Diagnosis::default(), direction: None });
        };
        let carriers = diagnosis.alignments.iter().filter(|it| it.holds_all_of_it());
        flags.extend(carriers.map(|it| self.faint(it.row, &diagnosis.onsets)));
        flags.sort_by_key(|flag| flag.row);
        for flag in flags.iter_mut().filter(|flag| flag.sign == Sign::Logits) {
            place_onset(&self.rows[flag.row], flag, diagnosis.onsets.get(&flag.row));
        }
        Some(Case { flags, diagnosis: diagnosis.clone(), direction: None })
    }

    /// A fault below the noise, in the rows that are not `flagged`.
    pub fn by_direction(&mut self, flagged: &HashSet<usize>, policy: &Policy) -> Option<Case> {
        let budget = policy.false_alarm_rate * DIRECTION_SHARE;
        let Some(direction) = &self.evidence.direction else {
            let rows = (0..self.rows.len()).filter(|row| !flagged.contains(row)).collect();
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
        Flag { row, sign: Sign::Logits, onset, ratio: level, level, pooled: true }
    }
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
    /// Otherwise it is about the sampler or the text.
    pub fn is_in_forward_pass(&self) -> bool {
        !matches!(self.flags[0].sign, Sign::Picks | Sign::Text)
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
            level: median(self.flags.iter().filter_map(|flag| flag.level)),
            rows: self.flags.iter().map(flagged).collect(),
            ..Finding::default()
        }
    }
}
