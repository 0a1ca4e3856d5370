//! Statistics in, faults out.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::sync::OnceLock;

use super::accepted::{self, Held};
use super::control::{self, Control};
use super::faults::{Fault, GROSS, Survey, has_control};
use super::flags::{self, Test};
use super::scan::Regions;
use super::sensitivity;
use crate::data::{
    ALLOWANCE, Accepted, Edge, Feature, Features, Flag, Known, Level, Measured, Scope, Sensitivity,
    Sign, Step, Term, level,
};
use crate::support::{median, words};

/// With fewer tokens than this and no logits, even salad could go unnoticed.
const FEWEST_TOKENS_ALONE: usize = 8;
/// A run is no pass if it could miss an error in every row that is as large as the logits' own
/// spread, and this many times the noise.
const GROSS_ERROR: f32 = 64.0;
/// Nor is it one at twice the limit. No healthy run has been seen above 1.9.
const DOUBTFUL: f32 = 2.0 * ALLOWANCE;

/// Under rounding, the typical row errs less than this many times as much as the best sixth.
const UNEVEN_PROMPTS: f32 = 1.6;

/// What a team has settled beforehand, and what is known of the model.
#[derive(Clone, Default)]
pub struct Policy {
    /// The chance that a whole healthy run fails.
    pub false_alarm_rate: f64,
    /// The level of the last accepted run, which can tighten the limit.
    pub accepted_level: Option<f32>,
    pub accepted: Option<Accepted>,
    /// Any change in the accepted run's forced pass is a finding.
    pub requires_identical: bool,
    /// The rows were measured against a recording, and say where they differ from it.
    pub is_paired: bool,
    pub known: Vec<Known>,
    /// Each of these keeps the run from being a pass.
    pub doubts: Vec<String>,
    /// These two only help to describe a fault.
    pub edges: Vec<Edge>,
    pub special_ids: Vec<u32>,
}

impl Policy {
    pub fn new(false_alarm_rate: f64, accepted_level: Option<f32>) -> Self {
        Self { false_alarm_rate, accepted_level, ..Self::default() }
    }
}

pub struct Judgement<'r> {
    pub(super) rows: &'r [Measured],
    pub(super) policy: &'r Policy,
    regions: Regions<'r>,
    features: OnceLock<Features<'r>>,
    pub(super) held: Option<Held>,
    pub(super) control: Control,
    /// For faults on top of one that most rows have.
    on_top: Option<Control>,
    pub faults: Vec<Fault>,
}

impl<'r> Judgement<'r> {
    pub fn new(rows: &'r [Measured], policy: &'r Policy) -> Self {
        let accepted =
            |row: &Measured| policy.accepted.as_ref()?.baseline.level_at(row.row.batch).copied();
        let levels = rows.iter().map(|row| accepted(row).unwrap_or(Level::TWIN)).collect();
        let mut judgement = Self {
            rows,
            policy,
            regions: Regions::new(rows),
            features: OnceLock::new(),
            held: policy.accepted.as_ref().map(|accepted| accepted::hold(rows, accepted)),
            control: Control::new(rows, levels, policy.accepted_level),
            on_top: None,
            faults: Vec::new(),
        };
        (judgement.faults, judgement.on_top) = judgement.find_faults();
        judgement
    }

    pub fn flags(&self) -> impl Iterator<Item = &Flag> {
        self.faults.iter().flat_map(|fault| &fault.flags)
    }

    /// Whether no row stands out from the others, whatever their level.
    pub fn is_uniform(&self) -> bool {
        let on_top =
            |level| Control::on_top_of(self.rows, level, self.rows.iter().map(|it| &it.steps[..]));
        // An error that is barely above the limit flags only some of its rows.
        let level =
            Level::of(&Vec::from_iter(self.rows), usize::MAX).filter(|it| it.decode[0] < 2.0);
        let is_faint =
            level.is_some_and(|level| self.test(&on_top(level), None).flags().is_empty());
        self.flags()
            .all(|flag| flag.scope == Scope::Uniform || is_faint && flag.sign == Sign::Logits)
    }

    pub(super) fn features(&self) -> &Features<'r> {
        self.features.get_or_init(|| Features::new(self.rows, &self.policy.special_ids))
    }

    fn test(&self, control: &Control, held: Option<&Held>) -> Test<'_> {
        Test::new(self.rows, &self.regions, control, held, self.policy.false_alarm_rate)
    }

    fn survey<'a>(&'a self, test: &'a Test, control: &Control) -> Survey<'a> {
        Survey { test, features: self.features(), scatter: control.null.scatter }
    }

    /// The fault that these rows have, where replays have changed which they are.
    pub(super) fn describe(&self, flags: Vec<Flag>) -> Fault {
        let on_top = self.on_top.as_ref().filter(|_| flags[0].scope == Scope::Local);
        let control = on_top.unwrap_or(&self.control);
        let test = self.test(control, self.held.as_ref().filter(|_| on_top.is_none()));
        let others: Vec<Flag> = self.flags().copied().collect();
        self.survey(&test, control).fault(flags, &others)
    }

    /// Makes the region hold every onset, where a replay has placed one before it.
    pub(super) fn widen(&self, fault: &mut Fault) {
        for (&feature, term) in fault.region.iter_mut().filter(|it| it.0.changes_along_a_row()) {
            let onsets =
                fault.flags.iter().map(|it| self.features().number(feature, it.row, it.onset));
            if let Some(first) = onsets.min().filter(|&first| Some(first) < term.from) {
                term.from = Some(first);
                fault.brackets.remove(&feature);
            }
        }
        fault.region.retain(|_, term| *term != Term::range(Some(0), None));
    }

    fn find_faults(&self) -> (Vec<Fault>, Option<Control>) {
        let test = self.test(&self.control, self.held.as_ref());
        let mut outright = flags::outright(self.rows, self.policy.requires_identical);
        outright.extend(
            self.held.iter().filter(|_| self.policy.requires_identical).flat_map(|it| &it.changed),
        );
        let mut by_sign = first_signs(test.flags(), outright);
        if by_sign.is_empty() {
            return (Vec::new(), None);
        }
        let survey = self.survey(&test, &self.control);
        let mut logits = by_sign.remove(&Sign::Logits).unwrap_or_default();
        // Where the backend hides the logits of some rows, their tokens show the same fault.
        logits.extend(by_sign.remove(&Sign::Tokens).into_iter().flatten());
        logits.sort_by_key(|flag| flag.row);
        let (mut faults, on_top) = self.layered(&survey, logits);
        faults.extend(by_sign.into_values().flat_map(|flags| survey.faults(flags)));
        faults.sort_by_key(|it| {
            (it.flags[0].sign > Sign::Tokens, it.flags[0].scope == Scope::Uniform)
        });
        (faults, on_top)
    }

    /// Looks for a second fault inside the first, with the rest of the run as the control.
    fn layered(&self, survey: &Survey, flags: Vec<Flag>) -> (Vec<Fault>, Option<Control>) {
        let wrong =
            flags.iter().map(|it| self.rows[it.row].steps.get(it.onset..).unwrap_or_default());
        let Some(typical) = median(flags.iter().filter_map(|flag| flag.level)) else {
            return (survey.faults(flags), None);
        };
        let whole = survey.fault(flags.clone(), &[]);
        let is_early = 2 * flags.iter().filter(|it| it.onset <= 1).count() >= flags.len();
        let is_uniform = whole.is_everywhere() && is_early;
        let best = is_uniform.then(|| control::best_level(self.rows, &self.control.null)).flatten();
        // A fault in some rows varies too widely to have a best group.
        let level =
            best.unwrap_or(Level { prefill: [GROSS * typical; 3], decode: [GROSS * typical; 3] });
        let control = Control::on_top_of(self.rows, level, wrong);
        let test = self.test(&control, None);
        let mut second = test.flags();
        // A log's tokens are often guessed from its text, and the first fault misleads the guess.
        let has_tokens = |it: &Flag| best.is_some() && !self.rows[it.row].row.is_logged();
        second.retain(|it| it.sign == Sign::Logits || it.sign == Sign::Tokens && has_tokens(it));
        // Lone log-probabilities gauge a large fault too roughly to show another on top of it.
        second.retain(|it| !self.rows[it.row].steps.iter().any(Step::is_lone));
        // Nor is it two faults because it is largest where it begins.
        let first_onsets: HashMap<usize, usize> =
            flags.iter().map(|it| (it.row, it.onset)).collect();
        let is_peak =
            |it: &&Flag| first_onsets.get(&it.row).is_some_and(|first| it.onset <= first + 1);
        if best.is_none()
            && (second.is_empty() || 2 * second.iter().filter(is_peak).count() > flags.len())
        {
            return (survey.faults(flags), None);
        }
        second.iter_mut().for_each(|flag| flag.scope = Scope::Local);
        let mut faults = self.survey(&test, &control).faults(second);
        // A fault that varies much with the prompt is no two faults for being larger in some prompts.
        let mut levels = Vec::from_iter(flags.iter().filter_map(|flag| flag.level));
        levels.sort_by(f32::total_cmp);
        if levels[levels.len() / 2] > UNEVEN_PROMPTS * levels[levels.len() / 6] {
            faults.retain(|it| {
                it.region.keys().any(|it| !matches!(it, Feature::PromptLength | Feature::Position))
            });
        }
        // Where each slot had a prompt of its own, slots that are a little worse show only their prompts.
        faults.retain(|it| {
            let is_mild = median(it.flags.iter().filter_map(|flag| flag.ratio)) < Some(2.0 * GROSS);
            let is_scattered = it.flags.len() > 1
                && (it.region.is_empty() || it.region.contains_key(&Feature::Slot));
            !(typical > GROSS && is_mild && is_scattered) || has_control(self.rows, &it.flags)
        });
        let onsets: HashMap<usize, usize> =
            faults.iter().flat_map(|it| &it.flags).map(|it| (it.row, it.onset)).collect();
        let is_spared = |flag: &&Flag| !onsets.contains_key(&flag.row);
        let usual = median(whole.flags.iter().filter(is_spared).filter_map(|flag| flag.level));
        // The first fault's size is unknown under the second, so it is taken from the other rows.
        let under = |flag: &Flag| match onsets.get(&flag.row) {
            None => Some(*flag),
            Some(&onset) => (best.is_some() || flag.onset < onset).then(|| {
                let level = usual.or(best.map(|it| it.decode[0]));
                Flag { ratio: level, level, ..*flag }
            }),
        };
        let first: Vec<Flag> = whole.flags.iter().filter_map(under).collect();
        match best {
            Some(_) => faults.push(Fault { flags: first, ..whole }.in_scope(Scope::Uniform)),
            None => faults.extend(survey.faults(first)),
        }
        (faults, Some(control))
    }

    /// The rows as replays should see them for flags of `scope`: with the control's error as their noise.
    pub fn view(&self, scope: Scope) -> Cow<'r, [Measured]> {
        let on_top = self.on_top.as_ref().filter(|_| scope == Scope::Local);
        if on_top.is_none() && self.held.is_none() {
            return Cow::Borrowed(self.rows);
        }
        let levels = &on_top.unwrap_or(&self.control).levels;
        let mut rows: Vec<Measured> =
            levels.iter().zip(self.rows).map(|(level, row)| level.as_noise(row)).collect();
        self.held.iter().filter(|_| on_top.is_none()).for_each(|held| held.take_off(&mut rows));
        Cow::Owned(rows)
    }

    /// None without logits.
    pub fn sensitivity(&self) -> Option<Sensitivity> {
        sensitivity::of(self.rows, &self.regions, &self.control, self.policy.false_alarm_rate)
    }

    /// Why the lack of faults means nothing, if it does not.
    pub fn weakness(&self, sensitivity: Option<Sensitivity>) -> Option<String> {
        let steps: usize = self.rows.iter().map(|row| row.steps.len()).sum();
        let usual = median(self.control.levels.iter().map(|it| it.decode[0])).unwrap_or(1.0);
        let spread =
            median(self.rows.iter().flat_map(|row| &row.steps).map(|it| it.spread)).unwrap_or(0.0);
        // In few prompts, other experts could explain even this, so it is no finding either.
        let is_high = |it: &f32| self.faults.is_empty() && *it > DOUBTFUL * usual;
        if let Some(level) = level(self.rows).filter(is_high) {
            return Some(format!(
                "Whether an error of {}x the rounding noise is chance: run more prompts",
                words::times(level)
            ));
        }
        match sensitivity {
            Some(it) => (it.in_every_row > (GROSS_ERROR * usual).max(spread / it.noise)).then(|| {
                let times = words::times(it.in_every_row);
                format!("Errors below {times}x the rounding noise: run more prompts or more steps")
            }),
            None => (steps < FEWEST_TOKENS_ALONE).then(|| {
                format!("Most faults: without logits, a verdict needs at least {FEWEST_TOKENS_ALONE} steps")
            }),
        }
    }
}

/// A row's logits are wrong in one way, the earlier. What is wrong outright needs no test.
fn first_signs(tested: Vec<Flag>, outright: Vec<Flag>) -> BTreeMap<Sign, Vec<Flag>> {
    let mut flags: BTreeMap<(Sign, usize), Flag> =
        tested.into_iter().chain(outright).map(|flag| ((flag.sign, flag.row), flag)).collect();
    for nan in Vec::from_iter(flags.values().copied().filter(|it| it.sign == Sign::NonFinite)) {
        if flags.get(&(Sign::Logits, nan.row)).is_some_and(|it| it.onset < nan.onset) {
            flags.remove(&(Sign::NonFinite, nan.row));
            continue;
        }
        flags.remove(&(Sign::Logits, nan.row));
        for sign in [Sign::Tokens, Sign::Picks] {
            if flags.get(&(sign, nan.row)).is_some_and(|it| nan.onset <= it.onset + 1) {
                flags.remove(&(sign, nan.row));
            }
        }
    }
    let mut by_sign: BTreeMap<Sign, Vec<Flag>> = BTreeMap::new();
    flags.into_values().for_each(|flag| by_sign.entry(flag.sign).or_default().push(flag));
    by_sign
}
