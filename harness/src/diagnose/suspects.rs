//! The kinds of fault that the pattern of flagged rows leaves open, each with hypotheses to replay.

use super::fit::Probe;
use crate::data::{Flag, Timeline};
use crate::model::Config;
use crate::reference::fault::{Alternatives, KINDS, Kind, Lineup, Portion, Search};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Round {
    Usual,
    /// Costly searches over an unknown setting, for when the usual suspects are cleared.
    Scans,
}

#[derive(Clone)]
pub struct Suspect<'a> {
    pub kind: Kind,
    /// Sizes to try first, where 0 is no fault. With none, the fault has no size to fit.
    pub sizes: Vec<f32>,
    pub hypotheses: Alternatives<'a>,
    pub portion: Portion,
}

/// `probes` are the rows that every suspect will be tried on.
pub fn line_up<'a>(
    config: &'a Config,
    time: Timeline<'a>,
    flags: &'a [Flag],
    probes: &[Probe],
    round: Round,
) -> Vec<Suspect<'a>> {
    let is_clean_at_first = |probe: &Probe| {
        let ratio = |index: usize| probe.seen[index].power / probe.seen[index].noise;
        let is_long = time.0[probe.row].position(0) > Lineup::LONG_PROMPT;
        is_long && probe.has_sudden_onset()
            || probe.onset > 0
                && (1..probe.seen.len()).any(|index| ratio(index) > 100.0 * ratio(0).max(1.0))
    };
    let maybe_prefill = !probes.iter().all(is_clean_at_first);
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
        suspects.extend(lineup.proposed.drain(..).map(|(sizes, hypotheses)| Suspect {
            kind,
            sizes,
            hypotheses,
            portion: Portion::Whole,
        }));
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
