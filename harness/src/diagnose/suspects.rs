//! The kinds of fault that the pattern of flagged rows leaves open, each with hypotheses to replay.

use std::rc::Rc;

use super::edits::Candidate;
use super::explanation::Explanation;
use super::fit::Probe;
use crate::data::{Flag, Timeline};
use crate::model::Config;
use crate::reference::fault::{Hypothesis, KINDS, Kind, Lineup, Portion, Search, Stretch, kinds};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Round {
    Usual,
    /// Costly searches over an unknown setting, for when the usual suspects are cleared.
    Scans,
}

#[derive(Clone)]
pub struct Suspect<'a> {
    /// What a report calls it, if it is left untried.
    pub name: &'static str,
    /// None for an edit, whose kind is its own.
    pub kind: Option<Kind>,
    /// Sizes to try first, where 0 is no fault. With none, the fault has no size to fit.
    pub sizes: Vec<f32>,
    /// The alternatives for one row, at one size.
    pub explanations: Rc<dyn Fn(Stretch, f32) -> Vec<Explanation> + 'a>,
}

impl<'a> Suspect<'a> {
    /// `starts` gives the positions from which the edit may apply in a row.
    pub fn of_edit(
        name: &'static str,
        Candidate { sizes, at }: Candidate<'a>,
        starts: impl Fn(Stretch) -> [Option<usize>; 2] + 'a,
    ) -> Self {
        let explanations = Rc::new(move |stretch, size| {
            starts(stretch)
                .into_iter()
                .flatten()
                .map(|from| Explanation::Edit(at(size), from))
                .collect()
        });
        Self { name, kind: None, sizes, explanations }
    }

    pub fn no_head() -> Self {
        let (kind, explanations) =
            (kinds::weight_mapping::KIND, Rc::new(|_, _| vec![Explanation::NoHead]));
        Self { name: kind.name, kind: Some(kind), sizes: Vec::new(), explanations }
    }

    /// Without its alternatives that spare the prefill.
    pub fn in_prefill(self) -> Self {
        let all = self.explanations.clone();
        let reaches = |it: &Explanation| it.fault().is_none_or(Hypothesis::changes_prefill);
        Self {
            explanations: Rc::new(move |stretch, size| {
                all(stretch, size).into_iter().filter(reaches).collect()
            }),
            ..self
        }
    }

    /// The same fault in a part of the model.
    pub fn within(&self, portion: Portion) -> Self {
        let whole = self.explanations.clone();
        let narrowed = move |it: Explanation| {
            let has_phases =
                |it: &Hypothesis| matches!(it, Hypothesis::Attention(fault) if fault.prefill);
            let fault = it.fault().filter(|it| portion != Portion::PrefillOnly || has_phases(it));
            Some(Explanation::Fault(fault?, portion))
        };
        let explanations = Rc::new(move |stretch, size| {
            whole(stretch, size).into_iter().filter_map(narrowed).collect()
        });
        Self { explanations, ..self.clone() }
    }
}

/// Whether the fault may reach back to the prefill in some of `probes`.
pub fn maybe_prefill(time: Timeline, probes: &[Probe]) -> bool {
    let is_clean_at_first = |probe: &Probe| {
        let ratio = |index: usize| probe.seen[index].power / probe.seen[index].noise;
        let is_long = time.0[probe.row].position(0) > Lineup::LONG_PROMPT;
        is_long && probe.has_sudden_onset()
            || probe.onset > 0
                && (1..probe.seen.len()).any(|index| ratio(index) > 100.0 * ratio(0).max(1.0))
    };
    !probes.iter().all(is_clean_at_first)
}

/// `probes` are the rows that every suspect will be tried on.
pub fn line_up<'a>(
    config: &'a Config,
    time: Timeline<'a>,
    flags: &'a [Flag],
    probes: &[Probe],
    round: Round,
) -> Vec<Suspect<'a>> {
    let maybe_prefill = maybe_prefill(time, probes);
    let is_long = |row: usize| time.row(row).prompt_tokens.len() > Lineup::LONG_PROMPT;
    let follows_length =
        flags.iter().all(|flag| is_long(flag.row)) && !(0..time.0.len()).all(is_long);
    let is_long = probes.iter().all(|probe| is_long(probe.row));
    let mut lineup = Lineup { config, time, flags, maybe_prefill, is_long, proposed: Vec::new() };
    let mut suspects = Vec::new();
    for &kind in KINDS.iter() {
        match (kind.search, round) {
            (Search::AtAnyLength(propose), Round::Usual) if !follows_length => propose(&mut lineup),
            (Search::ByLength(propose, _), Round::Usual)
            | (Search::ByLength(_, propose), Round::Scans) => propose(&mut lineup),
            (Search::ByPattern | Search::AtAnyLength(_), _) => {}
        }
        for (sizes, hypotheses) in lineup.proposed.drain(..) {
            let whole = |hypothesis| Explanation::Fault(hypothesis, Portion::Whole);
            let explanations = Rc::new(move |stretch, size| {
                hypotheses(stretch, size).into_iter().map(whole).collect()
            });
            suspects.push(Suspect { name: kind.name, kind: Some(kind), sizes, explanations });
        }
    }
    suspects
}

/// Each suspect's index, with each size to try first.
pub fn first_sizes(suspects: &[Suspect]) -> Vec<(usize, f32)> {
    let sizes = |(index, suspect): (usize, &Suspect)| match &suspect.sizes[..] {
        [] => vec![(index, 1.0)],
        sizes => sizes.iter().map(|&size| (index, size)).collect(),
    };
    suspects.iter().enumerate().flat_map(sizes).collect()
}
