//! Amends faults by what replays have shown, and makes findings of them.

use std::collections::{BTreeMap, HashSet};

use super::faults::{Fault, GROSS, has_control};
use super::judgement::Judgement;
use super::{aligned, symptom};
use crate::data::{
    ALLOWANCE, Diagnosis, Evidence, Feature, FeatureValue, Finding, Flag, FlaggedRow, Measured,
    Question, Scope, Sign, level,
};
use crate::support::median;

pub struct Case {
    pub fault: Fault,
    pub diagnosis: Diagnosis,
    /// Where only its direction shows the fault: whose effect the error holds, and how much of it.
    pub direction: Option<(String, f32)>,
}

/// Cases, as far as the evidence goes, and the first question that it leaves open.
pub struct Inquiry<'a, 'r> {
    pub rows: &'a [Measured],
    pub judgement: &'a Judgement<'r>,
    pub evidence: &'a Evidence,
    pub open: Option<Question>,
}

impl Inquiry<'_, '_> {
    pub fn cases(&mut self) -> Vec<Case> {
        let mut cases: Vec<Case> = Vec::new();
        // What others lie on top of comes last, and is the first to know.
        for fault in self.judgement.faults.iter().rev() {
            // A fault in one module is larger for some prompts, which takes no second search.
            let is_placed = |it: &Case| {
                it.flags()[0].scope == Scope::Uniform && it.diagnosis.location.is_some()
            };
            let is_mild = || fault.flags.iter().all(is_mildly_on_top);
            let is_of_prompts = || {
                fault.flags.iter().all(is_by_prompt)
                    || is_mild() && !has_control(self.rows, &fault.flags)
            };
            let case = match cases.iter().any(is_placed) && is_of_prompts() {
                true => {
                    Case { fault: fault.clone(), diagnosis: Diagnosis::default(), direction: None }
                }
                false => self.case(fault.clone()),
            };
            match cases.iter_mut().find(|other| other.accounts_for(&case)) {
                Some(other) => self.join(other, case),
                None => cases.insert(0, case),
            }
        }
        cases
    }

    fn join(&self, case: &mut Case, part: Case) {
        if case.diagnosis.cause.is_none()
            && (part.diagnosis.cause.is_some() || case.diagnosis.location.is_none())
        {
            case.diagnosis = part.diagnosis;
        }
        let flags = &mut case.fault.flags;
        let mut by_row: BTreeMap<usize, Flag> = flags.iter().map(|it| (it.row, *it)).collect();
        for flag in part.fault.flags {
            by_row
                .entry(flag.row)
                .and_modify(|it| it.level = flag.level)
                .or_insert(Flag { scope: flags[0].scope, ..flag });
        }
        let has_grown = by_row.len() > flags.len();
        *flags = by_row.into_values().collect();
        if has_grown {
            case.fault = self.judgement.describe(std::mem::take(flags));
        }
    }

    fn case(&mut self, mut fault: Fault) -> Case {
        // The cause is sought in the rows that have no other fault on top, if there are any.
        let on_top = self
            .judgement
            .flags()
            .filter(|it| it.scope == Scope::Local && fault.flags[0].scope != Scope::Local);
        let on_top = Vec::from_iter(on_top);
        let is_most = 2 * on_top.len() > fault.flags.len();
        let on_top = on_top.into_iter().filter(|flag| !(is_most && is_by_prompt(flag)));
        let on_top: HashSet<usize> = on_top.map(|flag| flag.row).collect();
        let mut asked = fault.flags.clone();
        if asked.iter().any(|flag| !on_top.contains(&flag.row)) {
            asked.retain(|flag| !on_top.contains(&flag.row));
        }
        let Some((_, diagnosis)) =
            self.evidence.diagnoses.iter().find(|(flags, _)| *flags == asked)
        else {
            self.open.get_or_insert(Question::Cause(asked));
            return Case { fault, diagnosis: Diagnosis::default(), direction: None };
        };
        let (before, scope) = (fault.flags.clone(), fault.flags[0].scope);
        let known: HashSet<usize> = before.iter().map(|flag| flag.row).collect();
        let carriers = diagnosis
            .alignments
            .iter()
            .filter(|it| it.holds_all_of_it() && !known.contains(&it.row));
        fault
            .flags
            .extend(carriers.map(|it| Flag { scope, ..self.faint(it.row, &diagnosis.onsets) }));
        fault.flags.sort_by_key(|flag| flag.row);
        if fault.flags != before {
            fault = self.judgement.describe(fault.flags);
        }
        for flag in fault.flags.iter_mut().filter(|flag| flag.sign == Sign::Logits) {
            place_onset(&self.rows[flag.row], flag, diagnosis.onsets.get(&flag.row));
        }
        self.judgement.widen(&mut fault);
        let mut diagnosis = diagnosis.clone();
        // No kind of fault waits for a special token, so one that partly fits does so by chance.
        let special = fault.region.get(&Feature::SpecialTokens);
        if special.is_some_and(|term| !term.holds(&FeatureValue::Number(0)))
            && diagnosis.suspected.take().is_some()
        {
            diagnosis.reason = None;
        }
        Case { fault, diagnosis, direction: None }
    }

    /// A fault below the noise, among `rows`.
    pub fn by_direction(&mut self, rows: Vec<usize>, false_alarm_rate: f64) -> Option<Case> {
        let Some(direction) = &self.evidence.direction else {
            self.open.get_or_insert(Question::Direction { rows, false_alarm_rate });
            return None;
        };
        let cosine = aligned::shown(self.rows, direction, false_alarm_rate)?;
        let (carriers, share) = aligned::carriers(&direction.all, cosine);
        let flags: Vec<Flag> =
            carriers.into_iter().map(|row| self.faint(row, &direction.onsets)).collect();
        flags.first()?;
        let fault = Fault { flags: flags.clone(), ..self.judgement.describe(flags) };
        Some(Case { direction: Some((direction.fault.clone(), share)), ..self.case(fault) })
    }

    fn faint(&self, row: usize, onsets: &BTreeMap<usize, usize>) -> Flag {
        let (onset, level) = (onsets.get(&row).copied().unwrap_or(0), level([&self.rows[row]]));
        Flag {
            ratio: level.map(|it| it.min(1.0)),
            level,
            pooled: true,
            ..Flag::new(row, Sign::Logits, onset)
        }
    }
}

/// Whether a row on top of a uniform error may only have a prompt that shows more of that error.
fn is_by_prompt(flag: &Flag) -> bool {
    flag.onset == 0 && is_mildly_on_top(flag)
}

fn is_mildly_on_top(flag: &Flag) -> bool {
    flag.scope == Scope::Local && flag.ratio.is_some_and(|it| it < 2.0 * GROSS)
}

/// A faint fault takes some steps to show, but its mechanism says where it began.
fn place_onset(row: &Measured, flag: &mut Flag, predicted: Option<&usize>) {
    let Some(&onset) = predicted.filter(|&&onset| onset < row.steps.len()) else { return };
    let typical = |steps: std::ops::Range<usize>| {
        median(steps.filter_map(|step| row.ratio(step))).unwrap_or(1.0)
    };
    // A sudden jump after clean steps is the onset. A spike among faint ones is not.
    let unit = flag.level.zip(flag.ratio).map_or(1.0, |(level, ratio)| level / ratio);
    let is_jump = typical(flag.onset..flag.onset + 5) > 2.0 * GROSS * unit
        && typical(onset..flag.onset) < ALLOWANCE * unit;
    if !is_jump {
        flag.onset = onset;
    }
}

impl Case {
    pub fn flags(&self) -> &[Flag] {
        &self.fault.flags
    }

    /// Otherwise it is about the sampler, the request, the text, or a change that may be harmless.
    pub fn is_in_forward_pass(&self) -> bool {
        self.flags()[0].sign <= Sign::Tokens
    }

    /// Whether `part` is no fault of its own, by what the replays found.
    fn accounts_for(&self, part: &Self) -> bool {
        let [own, theirs] =
            [self, part].map(|it| it.diagnosis.cause.filter(|_| it.diagnosis.declare.is_empty()));
        let is_on_top = part.flags()[0].scope == Scope::Local && self.diagnosis.declare.is_empty();
        // A fault in every row is larger in some.
        let is_mild = part.flags().iter().all(|flag| flag.ratio.is_some_and(|it| it < 2.0 * GROSS));
        let is_everywhere =
            part.flags().iter().filter(|it| it.onset <= 1).count() >= self.flags().len();
        // NaN is where some faults end, in the rows that they hit hardest.
        let is_nan =
            |it: &Self| it.flags()[0].sign == Sign::NonFinite && it.diagnosis.cause.is_none();
        let [here, there] = [self, part]
            .map(|it| it.diagnosis.location.as_ref().map(|it| (&it.module, &it.config)));
        let is_same_place = here.is_some() && here == there;
        match (own, theirs) {
            _ if !self.is_in_forward_pass() || !part.is_in_forward_pass() => false,
            (Some(own), Some(theirs)) => own == theirs,
            (_, None) if is_same_place => true,
            (None, None) if self.diagnosis.location.is_some() => {
                is_on_top && is_mild && part.diagnosis.location.is_none()
            }
            (Some(_), None) => is_on_top && is_mild || is_nan(part),
            (None, Some(_)) => is_on_top && is_everywhere || is_nan(self),
            (None, None) => false,
        }
    }

    /// Without its words.
    pub(super) fn finding(&self, rows: &[Measured], judgement: &Judgement) -> Finding {
        let flagged = |flag: &Flag| {
            use Feature::*;
            let measured = &rows[flag.row];
            let row = &measured.row;
            let number =
                |feature| (feature, judgement.features().number(feature, flag.row, flag.onset));
            let features =
                [Padding, SpecialTokens, Live, Sampled, ReusedSlot, Turn, SharedPrefix].map(number);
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
                line: row.call.line,
                request_id: row.call.id.clone(),
                ratio: flag.level,
                features: features.into_iter().filter(|it| it.1 > 0).collect(),
            }
        };
        Finding {
            region: self.fault.region.clone(),
            cause: self.diagnosis.cause.map(Into::into),
            location: self.diagnosis.location.clone(),
            suspected: self.diagnosis.suspected.map(Into::into),
            level: median(self.flags().iter().filter_map(|flag| flag.level)),
            uniform: self.flags()[0].scope == Scope::Uniform,
            declare: self.diagnosis.declare.clone(),
            rows: self.flags().iter().map(flagged).collect(),
            ..Finding::default()
        }
    }
}
