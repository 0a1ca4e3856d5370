//! The kinds of fault that the pattern of flagged rows leaves open, each with plots to replay.

use std::collections::BTreeSet;

use super::fit::Probe;
use super::plot::Plot;
use super::timeline::{self, Timeline};
use crate::fault::{Change, Kind, PadQueries, Rounded, Twist};
use crate::judge::Flag;
use crate::model::{Config, Scaling};
use crate::precision::Quant;
use crate::trace::{Pass, Row};

/// Other rows that are tried as the source of a wrong token or cache.
const SOURCES: usize = 8;
/// With fewer slots, no cache address is large enough to wrap.
const LARGE_BATCH: usize = 8;
/// A fault that spares every prompt below this length depends on the length.
const LONG_PROMPT: usize = 100;

/// The most values of an unknown position that are tried.
const SCANNED: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Round {
    Usual,
    /// Costly searches over an unknown setting, for when the usual suspects are cleared.
    Scans,
}

type Plots<'a> = Box<dyn Fn(&Probe, f32) -> Vec<Plot> + 'a>;

pub struct Suspect<'a> {
    pub kind: Kind,
    /// Sizes to try first, where 0 is no fault. With none, the fault has no size to fit.
    pub sizes: Vec<f32>,
    /// Alternatives for one row, at one size.
    pub plots: Plots<'a>,
}

struct Lineup<'a> {
    config: &'a Config,
    time: Timeline<'a>,
    flags: &'a [Flag],
    /// In some flagged rows the fault may reach back to the prefill.
    maybe_prefill: bool,
    /// Each replay of a prefill is costly, so fewer settings are tried.
    is_long: bool,
    suspects: Vec<Suspect<'a>>,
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
        probe.onset > 0
            && (1..probe.seen.len()).any(|index| ratio(index) > 100.0 * ratio(0).max(1.0))
    };
    let maybe_prefill = !probes.iter().all(is_clean_at_first);
    let is_long = probes.iter().all(|probe| time.row(probe.row).prompt_tokens.len() > LONG_PROMPT);
    let mut lineup = Lineup { config, time, flags, maybe_prefill, is_long, suspects: Vec::new() };
    if round == Round::Scans {
        lineup.hidden_edges();
        lineup.switched_frequencies();
        return lineup.suspects;
    }
    let is_long = |row: &crate::stats::Measured| row.row.prompt_tokens.len() > LONG_PROMPT;
    let spares_short = flags.iter().all(|flag| is_long(&time.0[flag.row]));
    if !spares_short || time.0.iter().all(is_long) {
        lineup.padding();
        lineup.positions();
        lineup.cache_and_weights();
        lineup.other_rows();
    }
    lineup.rotation();
    lineup.edges();
    lineup.resumed_prefill();
    lineup.suspects
}

/// Each suspect's index, with each size to try first.
pub fn first_sizes(suspects: &[Suspect]) -> Vec<(usize, f32)> {
    let sizes = |(index, suspect): (usize, &Suspect)| match &suspect.sizes[..] {
        [] => vec![(index, 1.0)],
        sizes => sizes.iter().map(|&size| (index, size)).collect(),
    };
    suspects.iter().enumerate().flat_map(sizes).collect()
}

impl<'a> Lineup<'a> {
    fn add(&mut self, kind: Kind, sizes: &[f32], plots: impl Fn(&Probe, f32) -> Vec<Plot> + 'a) {
        self.suspects.push(Suspect { kind, sizes: sizes.to_vec(), plots: Box::new(plots) });
    }

    fn twist(&mut self, kind: Kind, sizes: &[f32], twist: impl Fn(f32) -> Twist + 'a) {
        self.add(kind, sizes, move |_, size| vec![Plot::Twisted(twist(size))]);
    }

    /// A change in decode alone, and in the prefill too where that may be hit.
    fn either_way(
        &mut self,
        kind: Kind,
        sizes: &[f32],
        change: impl Fn(f32) -> Change + Copy + 'a,
    ) {
        self.twist(kind, sizes, move |size| change(size).in_decode());
        if self.maybe_prefill {
            self.twist(kind, sizes, move |size| change(size).everywhere());
        }
    }

    /// A change that is switched on in mid-row.
    fn late(&mut self, kind: Kind, sizes: &[f32], change: impl Fn(f32) -> Change + 'a) {
        let time = self.time;
        self.add(kind, sizes, move |probe, size| {
            let from = time.0[probe.row].position(probe.onset) - 1;
            let twist = Twist { from, ..change(size).in_decode() };
            (probe.onset > 1).then_some(Plot::Twisted(twist)).into_iter().collect()
        });
    }

    fn has_rope(&self) -> bool {
        self.config.rope(0).is_some()
    }

    fn padding(&mut self) {
        let time = self.time;
        let rows = || self.flags.iter().map(|flag| time.row(flag.row));
        if 2 * rows().filter(|row| row.is_padded()).count() <= self.flags.len() {
            return;
        }
        let is_left = rows().any(|row| row.padding.is_some_and(|padding| padding.left > 0));
        use PadQueries::*;
        for &pads in &[Themselves, Counted, Everything, Nothing][..if is_left { 4 } else { 1 }] {
            let leak = move |weight: f32| Change::Strays { weight: weight.max(1e-9), pads };
            self.either_way(Kind::PadLeak, &[1.0, 0.03], leak);
        }
        self.twist(Kind::PadWrite, &[], |_| Change::PadWrite.in_decode());
    }

    fn positions(&mut self) {
        let (time, kind) = (self.time, Kind::DecodePosition);
        let shifts: &[f32] = if self.has_rope() { &[1.0, -1.0, 3.0] } else { &[1.0, -1.0, 2.0] };
        self.twist(kind, shifts, |shift| Change::PositionShift(shift).in_decode());
        self.late(kind, shifts, Change::PositionShift);
        self.late(kind, &[], |_| Change::PositionStuck(0));
        self.add(kind, &[], move |probe, _| {
            let own = time.row(probe.row);
            let length = own.prompt_tokens.len();
            let beside = time.beside(probe.row, 1).into_iter().map(|other| time.row(other));
            let longest = beside.map(|row| row.prompt_tokens.len()).max().unwrap_or(0);
            let padded = own.padding.map_or(0, |padding| padding.left + padding.right);
            let shifts = BTreeSet::from([longest.saturating_sub(length), padded]);
            let shifts = shifts.into_iter().filter(|&shift| shift > 0);
            let stuck = [0, length - 1, length].map(Change::PositionStuck);
            let changes = shifts.map(|shift| Change::PositionShift(shift as f32)).chain(stuck);
            changes.map(|change| Plot::Twisted(change.in_decode())).collect()
        });
        let spares_slot_zero =
            |flag: &Flag| time.row(flag.row).slot > 0 && time.row(flag.row).slot_known;
        let slot = |flag: &Flag| time.row(flag.row).slot;
        let is_last = |flag: &Flag| slot(flag) + 1 == time.row(flag.row).batch;
        let reaches_up = |flag: &Flag| is_last(flag) || slot(flag) != slot(&self.flags[0]);
        if self.flags.iter().all(spares_slot_zero) && self.flags.iter().any(reaches_up) {
            let lose = |share: f32| Change::RotatedScale(1.0 - share);
            self.either_way(Kind::RowStride, &[1.0, 0.6, 0.25], lose);
            self.late(Kind::RowStride, &[1.0], lose);
        }
    }

    fn cache_and_weights(&mut self) {
        let kind = Kind::KvScale;
        let scale =
            |keys: f32, values: f32| Change::CacheScale { keys: keys.exp(), values: values.exp() };
        let sizes = [0.4, -0.4];
        self.either_way(kind, &sizes, move |size| scale(0.0, size));
        self.twist(kind, &sizes, move |size| scale(size, size).in_decode());
        self.either_way(kind, &sizes, move |size| scale(size, 0.0));
        if self.maybe_prefill {
            self.twist(kind, &sizes, move |size| scale(size, size).everywhere());
        }
        for format in [Quant::Fp8, Quant::Int8] {
            for scaled in [false, true] {
                self.either_way(kind, &[], move |_| Change::CacheBits { format, scaled });
            }
        }
        self.either_way(kind, &[], |_| Change::CacheRounded { bits: 2 });
        if self.maybe_prefill {
            self.add(Kind::WeightMapping, &[], |_, _| vec![Plot::NoHead]);
            if ![1, self.config.heads].contains(&self.config.kv_heads) {
                self.twist(Kind::WeightMapping, &[], |_| Change::HeadModulo.everywhere());
            }
        }
    }

    fn rotation(&mut self) {
        let prefill = self.maybe_prefill;
        let widths: &[u32] = if self.is_long { &[7, 6] } else { &[7, 6, 5, 4] };
        for &bits in widths {
            self.twist(Kind::AttnPrecision, &[], move |_| {
                Change::CoarseSums { bits }.in_prefill_if(prefill)
            });
        }
        let Some(rope) = (0..self.config.layers).rev().find_map(|layer| self.config.rope(layer))
        else {
            return;
        };
        self.either_way(Kind::RopeLayout, &[], |_| Change::Interleaved);
        for what in [Rounded::Positions, Rounded::Frequencies, Rounded::Angles] {
            for &bits in widths.iter().chain(&[10]) {
                let rounded = Change::RopeRounded { what, bits }.in_prefill_if(prefill);
                self.twist(Kind::RopePrecision, &[], move |_| rounded);
            }
        }
        if prefill {
            let (kind, theta) = (Kind::RopeConfig, rope.theta);
            let usual = if theta == 1e4 { -2.3 } else { (1e4 / theta).ln() as f32 };
            self.twist(kind, &[usual, usual / 4.0, -usual], move |size| {
                Change::Theta(theta * f64::from(size).exp()).everywhere()
            });
            self.twist(kind, &[0.7, 2.1], |size| Change::RopeStretched(size.exp()).everywhere());
            if rope.scaling != Scaling::None {
                self.twist(kind, &[], |_| Change::RopeUnscaled.everywhere());
            }
        }
    }

    /// The earliest position of any onset, and the usual one among late onsets.
    fn onset_positions(&self) -> [usize; 2] {
        let place = |flag: &Flag| self.time.0[flag.row].position(flag.onset);
        let first = self.flags.iter().map(place).min().unwrap_or(1);
        let late = self.flags.iter().filter(|flag| flag.onset > 1).map(|flag| place(flag) as f32);
        [first, crate::judge::median(late).map_or(first, |position| position as usize)]
    }

    /// Tiles are counted from the row's first token, or from its left padding.
    fn tiles(&mut self, keys: usize, from_padding: bool) {
        let time = self.time;
        for unscaled in [true, false] {
            self.add(Kind::TileEdge, &[], move |probe, _| {
                let skipped = if from_padding { left_padding(time.row(probe.row)) } else { 0 };
                vec![Plot::Twisted(Change::Tiles { keys, skipped, unscaled }.in_decode())]
            });
        }
    }

    /// Faults that begin at one position, which the onsets point to.
    fn edges(&mut self) {
        let ([first, usual], prefill) = (self.onset_positions(), self.maybe_prefill);
        let mut edges = BTreeSet::from([1 << (usual.max(2) - 1).ilog2()]);
        for position in [first, usual] {
            edges.extend((1..=3).filter_map(|back| position.checked_sub(back)));
        }
        for at in edges.into_iter().filter(|&at| at > 1) {
            self.tiles(at, false);
            self.twist(Kind::Window, &[], move |_| Change::WindowOf(at).in_prefill_if(prefill));
        }
        if (0..self.config.layers).any(|layer| self.config.window(layer).is_some()) {
            for keys in [-1, 1, 2, 3, 4, 6, 8, i32::MAX] {
                self.either_way(Kind::Window, &[], move |_| Change::WindowWider(keys));
            }
        }
    }

    /// An edge that every flagged row had passed by its onset may lie anywhere before that.
    fn hidden_edges(&mut self) {
        let (time, flags) = (self.time, self.flags);
        let is_padded = flags.iter().any(|flag| left_padding(time.row(flag.row)) > 0);
        for from_padding in [false, true].into_iter().filter(|&from| is_padded || !from) {
            let column = |row: usize, step: usize| {
                time.0[row].position(step) + usize::from(from_padding) * left_padding(time.row(row))
            };
            let first = flags.iter().map(|flag| column(flag.row, flag.onset)).min().unwrap_or(0);
            let reach =
                (0..time.0.len()).map(|row| column(row, time.row(row).steps().saturating_sub(4)));
            let passed = reach.filter(|&reach| reach < first).max().unwrap_or(0).max(2);
            let is_late =
                flags.iter().any(|flag| flag.onset > 1 && column(flag.row, flag.onset) == first);
            let from = if is_late { first.saturating_sub(3).max(2) } else { passed };
            let stride = (first.saturating_sub(from) / SCANNED).max(1).next_power_of_two();
            (from..first)
                .filter(|keys| keys % stride == 0)
                .for_each(|keys| self.tiles(keys, from_padding));
        }
    }

    /// The fastest pair turns a radian for each position, so far into a row the effect changes
    /// quickly with the factor, and many factors must be tried.
    fn switched_frequencies(&mut self) {
        let at = self.onset_positions()[1].saturating_sub(1);
        if self.has_rope() && self.flags.iter().any(|flag| flag.onset > 1) {
            let count = at.clamp(8, 2 * SCANNED);
            let losses: Vec<f32> = (1..=count).map(|n| 0.8 * n as f32 / count as f32).collect();
            self.twist(
                Kind::RopeSwitch,
                &[&losses[..], &[0.002, 0.75, 0.5]].concat(),
                move |loss| {
                    Change::RopeSwitch { at, factor: (1.0 - loss.min(0.99)).recip() }.in_decode()
                },
            );
        }
    }

    fn resumed_prefill(&mut self) {
        let (time, flags) = (self.time, self.flags);
        if !self.maybe_prefill {
            return;
        }
        let length = move |row: usize| time.row(row).prompt_tokens.len();
        let shortest_hit = flags.iter().map(|flag| length(flag.row)).min().unwrap_or(0);
        let lengths = (0..time.0.len()).map(length);
        let longest_spared = lengths.filter(|&length| length < shortest_hit).max().unwrap_or(1);
        let stride = (shortest_hit.saturating_sub(longest_spared) / 16).max(1).next_power_of_two();
        self.add(Kind::PrefixResume, &[], move |probe, _| {
            let prompt = &time.row(probe.row).prompt_tokens;
            if !probe.seen.first().is_some_and(|first| first.power > 9.0 * first.noise) {
                return Vec::new();
            }
            let shared = |other: usize| {
                let pairs = time.row(other).prompt_tokens.iter().zip(prompt);
                pairs.take_while(|(a, b)| a == b).count().min(prompt.len() - 1)
            };
            let cached = time.earlier(probe.row).map(shared).max().unwrap_or(0);
            let mut starts: BTreeSet<usize> =
                (1..=32).map(|block| cached / block * block).filter(|at| 2 * at > cached).collect();
            starts.extend((longest_spared..shortest_hit).filter(|at| at % stride == 0));
            starts.retain(|&at| at > 0 && (prompt.len() <= LONG_PROMPT || at % 16 == 0));
            let restart = |at, repeats| Plot::Twisted(Change::Restart { at, repeats }.everywhere());
            let again = starts.iter().filter(|&&at| at % 4 == 0 && 2 * at < prompt.len());
            let again = again.map(|&at| restart(at, true));
            starts.iter().map(|&at| restart(at, false)).chain(again).collect()
        });
    }

    fn other_rows(&mut self) {
        let time = self.time;
        let vocabulary = self.config.vocabulary as u32;
        self.add(Kind::StaleSlot, &[], move |probe, _| {
            time.predecessor(probe.row).map(|from| Plot::Leftovers { from }).into_iter().collect()
        });
        self.add(Kind::Compaction, &[], move |&Probe { row, onset: step, .. }, _| {
            let ended = time.just_ended(row, step).into_iter().filter(|_| step > 0);
            ended.take(SOURCES).map(|from| Plot::Moved { from, step }).collect()
        });
        self.add(Kind::PadWrite, &[], move |&Probe { row, onset: step, .. }, _| {
            let new = time.just_admitted(row, step).into_iter();
            let padded = new.filter(|&other| step > 0 && time.row(other).is_padded());
            padded.take(SOURCES).map(|from| Plot::Pads { from, step }).collect()
        });
        self.add(Kind::TokenFeedback, &[], move |&Probe { row, onset: step, .. }, _| {
            let own = time.row(row);
            if step == 0 {
                return Vec::new();
            }
            let fed_beside = time.beside(row, step).into_iter().filter_map(|other| {
                let other = time.row(other);
                other.fed().get(timeline::call(own, step) - other.admitted_at - 1).copied()
            });
            let before = own.context().get(own.prompt_tokens.len() + step - 2).copied();
            let picked = own.tokens.get(step - 1).copied().filter(|_| own.pass == Pass::Forced);
            let tokens: BTreeSet<u32> =
                fed_beside.take(4 * SOURCES).chain(before).chain(picked).collect();
            let known = tokens.into_iter().filter(|&token| token < vocabulary);
            known.map(|token| Plot::Fed { step, token }).collect()
        });
        if self.flags.iter().all(|flag| time.row(flag.row).batch >= LARGE_BATCH) {
            self.add(Kind::IndexWrap, &[], move |probe, _| wrapped_addresses(time, probe));
        }
    }
}

fn left_padding(row: &Row) -> usize {
    row.padding.map_or(0, |padding| padding.left)
}

/// A high slot loses its writes, or lands them in a low one.
fn wrapped_addresses(time: Timeline, &Probe { row, onset, .. }: &Probe) -> Vec<Plot> {
    let own = time.row(row);
    let left = |row: usize| left_padding(time.row(row)) as isize;
    let mut plots = Vec::new();
    if 2 * own.slot >= own.batch && onset > 0 {
        // Writes that were lost in the prefill show only at step 1.
        let last = time.0[row].position(onset) - 1;
        let starts = (if onset == 1 { last.saturating_sub(SCANNED) } else { last })..=last;
        plots.extend(starts.map(|from| Plot::Twisted(Change::Spill { from }.in_decode())));
    }
    for from in time.beside(row, onset) {
        let other = time.row(from);
        let distance = other.slot.abs_diff(own.slot);
        if distance.is_power_of_two() && 4 * distance >= own.batch {
            let offsets = BTreeSet::from([0, left(row) - left(from)]);
            plots.extend(offsets.into_iter().map(|offset| Plot::Aliased { from, offset }));
        }
        if other.slot + 1 == own.batch && onset > 1 {
            let calls = timeline::call(own, onset).saturating_sub(other.admitted_at);
            let offset = (other.prompt_tokens.len() + calls) as isize - 2;
            plots.push(Plot::Aliased { from, offset });
        }
    }
    plots
}
