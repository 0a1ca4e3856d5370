//! Generates a sweep's prompts and workloads from the edges of a model and a backend.
//!
//! Every prompt is the start of one of a few passages, so the reference scores little more than
//! those. The seed only moves prompts about, so goldens serve every seed.

use std::collections::BTreeSet;

use crate::data::{Description, Edge, Edges, Prompt, Scenario, Schedule, Special, Workload};
use crate::support::{Error, Result};

/// Where the sweep ends without `--seq-len`, if the context is longer.
const DEFAULT_LIMIT: usize = 4096;
/// An odd number, so that slots which are a power of two apart get different passages.
const PASSAGES: usize = 3;
/// The longest prompt that fills a slot beside the rows that a batch is testing.
const LONGEST_FILLER: usize = 257;
/// Enough to outgrow a cache block, and to lose a row on every other step at batch 32.
const LONG_STEPS: usize = 64;
const REPEATS: usize = 3;
/// Speculation with up to 8 drafts makes decode steps as wide as a prompt of up to this length.
const WIDEST_STEP: usize = 9;
/// For a backend that can be told one. It divides no usual window, block or scan.
const CHUNK: usize = 11;
/// The triggers that do not depend on the slot run at batch sizes up to this.
const SMALL_BATCH: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Prefix {
    length: usize,
    passage: usize,
    special: Option<Special>,
}

impl Prefix {
    fn new(length: usize, passage: usize) -> Self {
        Self { length, passage, special: None }
    }

    fn name(self) -> String {
        let special = match self.special {
            Some(Special::EndOfText) => "-with-end",
            Some(Special::Pad) => "-with-pad",
            None => "",
        };
        format!("passage{}-{}{special}", self.passage, self.length)
    }
}

/// One batch, by slot. None takes a filler.
type Seating = Vec<Option<Prefix>>;

struct Generator {
    /// Just under, at and just over each edge, then one that decodes to the limit.
    targets: Vec<Prefix>,
    limit: usize,
    cache_tokens: Option<usize>,
    steps: usize,
    seed: usize,
    used: BTreeSet<Prefix>,
    workloads: Vec<Workload>,
}

impl Scenario {
    /// The model's edges, with what this scenario and the backend add.
    pub(crate) fn edges(&self, mut edges: Edges, backend: &Description) -> Edges {
        let stated = self.sweep.clone().unwrap_or_default();
        edges.cache_tokens = stated.cache_tokens;
        edges.with("stated edge", stated.edges).with_backend(backend, &self.backend)
    }

    /// The most tokens in a row of the sweep, the last one picked included.
    pub(crate) fn sweep_limit(&self, edges: &Edges) -> Result<usize> {
        let asked = self.backend.get("seq_len").unwrap_or(DEFAULT_LIMIT);
        let limit = asked.min(edges.context).min(edges.cache_tokens.unwrap_or(usize::MAX));
        if limit < 2 * self.steps + 8 {
            return Err(Error::input(
                format!("rows of {limit} tokens are too short for a sweep of {} steps", self.steps),
                "raise --seq-len, or lower --steps",
            ));
        }
        Ok(limit)
    }

    /// Does nothing unless this is a sweep that awaits it.
    pub(crate) fn generate_sweep(&mut self, edges: &Edges) -> Result<()> {
        if !self.awaits_sweep() {
            return Ok(());
        }
        let limit = self.sweep_limit(edges)?;
        let mut generator = Generator {
            targets: targets(edges, limit - self.steps),
            limit,
            cache_tokens: edges.cache_tokens,
            steps: self.steps,
            seed: self.seed as u32 as usize,
            used: BTreeSet::new(),
            workloads: Vec::new(),
        };
        for &batch in &self.batch {
            generator.edges(batch);
            generator.live_counts(batch);
            generator.every_slot_long(batch);
            generator.repeats(batch);
        }
        generator.last_pieces(edges);
        generator.special_tokens();
        generator.prompt_cache();
        let prompt = |prefix: Prefix| Prompt {
            name: prefix.name(),
            passage: Some(prefix.passage as u64),
            length: Some(prefix.length),
            special: prefix.special,
            ..Prompt::default()
        };
        self.prompts = generator.used.into_iter().map(prompt).collect();
        self.workloads = generator.workloads;
        Ok(())
    }
}

fn targets(edges: &Edges, longest: usize) -> Vec<Prefix> {
    let around = edges.all().into_iter().flat_map(|edge| edge.length - 1..=edge.length + 1);
    let lengths: BTreeSet<usize> =
        around.filter(|length| (3..longest).contains(length)).chain([longest]).collect();
    let prefix = |(index, length)| Prefix::new(length, index % PASSAGES);
    lengths.into_iter().enumerate().map(prefix).collect()
}

impl Generator {
    /// A prefix of the one passage that reaches the limit anyway.
    fn longest(&self, steps: usize) -> Prefix {
        Prefix { length: self.limit - steps, ..self.targets[self.targets.len() - 1] }
    }

    fn in_last_slot(batch: usize, prefix: Prefix) -> Seating {
        (0..batch).map(|slot| (slot + 1 == batch).then_some(prefix)).collect()
    }

    /// Each target passes through the last slot, where it is the batch's longest row, then a
    /// middle slot, then the first. In a small batch it meets every slot.
    fn edges(&mut self, batch: usize) {
        let places = if batch <= 4 { batch } else { 3 };
        let seating = |round: usize| {
            let middle = 1 + (batch / 2 + self.seed + round) % batch.saturating_sub(2).max(1);
            let slots =
                (0..batch).rev().filter(|slot| batch <= 4 || [batch - 1, middle, 0].contains(slot));
            let mut seats = vec![None; batch];
            for (lag, slot) in slots.enumerate() {
                seats[slot] = round.checked_sub(lag).and_then(|at| self.targets.get(at)).copied();
            }
            seats
        };
        let rounds = (0..self.targets.len() + places - 1).map(seating).collect();
        self.add("edges", batch, rounds);
        self.add("end", batch, vec![Self::in_last_slot(batch, self.longest(1))]).steps = Some(1);
    }

    /// Every target with one slot live, with all but one, and with a number that the seed picks.
    fn live_counts(&mut self, batch: usize) {
        let between = (batch > 3).then(|| 2 + (batch / 2 - 1 + self.seed) % (batch - 3));
        let counts: BTreeSet<usize> = [1, batch - 1].into_iter().chain(between).collect();
        for live in counts.into_iter().filter(|live| (1..batch).contains(live)) {
            let mut seats: Seating = self.targets.iter().copied().map(Some).collect();
            seats.resize(seats.len().next_multiple_of(live), None);
            seats.chunks_mut(live).for_each(|round| round.rotate_left(self.seed % live));
            let rounds = seats.chunks(live).map(<[_]>::to_vec).collect();
            self.add(&format!("live{live}"), batch, rounds).live = Some(live);
        }
        if batch > 2 {
            let steps = LONG_STEPS.min(self.limit / 4);
            let mut seats = Self::in_last_slot(batch, self.longest(steps));
            seats.reverse();
            let workload = self.add("draining", batch, vec![seats]);
            (workload.schedule, workload.steps) = (Schedule::Draining, Some(steps));
        }
    }

    /// Rows that fit in the cache at first and outgrow it together, if it is small enough. Else
    /// rows that cross the last power of two. Both run freely too, as preemption can lose picks.
    fn every_slot_long(&mut self, batch: usize) {
        let long = LONG_STEPS.min(self.limit / 4);
        let share = self.cache_tokens.filter(|_| batch > 1).map(|tokens| tokens / batch);
        let (name, length, steps) = match share.filter(|share| share + long / 2 <= self.limit) {
            Some(share) => ("pressure", share.saturating_sub(long.div_ceil(2)).max(3), long),
            None => ("full", (1 << (self.limit - self.steps).ilog2()) - 1, self.steps),
        };
        let seat = |slot| Some(Prefix::new(length, slot % PASSAGES));
        let workload = self.add(name, batch, vec![(0..batch).map(seat).collect()]);
        (workload.steps, workload.free_as_fallback) = (Some(steps), false);
    }

    fn repeats(&mut self, batch: usize) {
        let target = self.targets.iter().rfind(|target| 4 * target.length <= self.limit + 4);
        let seats = Self::in_last_slot(batch, *target.unwrap_or(&self.targets[0]));
        let workload = self.add("repeats", batch, vec![seats]);
        workload.prompts = vec![workload.prompts.clone(); REPEATS].concat();
    }

    /// Prompts, and last pieces of prompts, of each width that a decode step can have.
    fn last_pieces(&mut self, edges: &Edges) {
        let after = |start: usize| (1..=WIDEST_STEP).map(move |width| start + width);
        let prefixes = |lengths: BTreeSet<usize>| {
            lengths.into_iter().map(|length| Prefix::new(length, length % PASSAGES)).collect()
        };
        let starts = edges.pieces().map(|edge| edge.length).chain([0]);
        let mut short: Vec<Prefix> = prefixes(starts.flat_map(after).collect());
        // A passage may open with one token twice, which hides whatever attention does.
        short.extend((0..PASSAGES).map(|passage| Prefix::new(2, passage)));
        short.sort();
        short.dedup();
        self.add_small("short", Schedule::Same, short);
        if edges.pieces().all(|edge| edge.name != Edge::CHUNK) {
            let long = self.targets.iter().map(|it| it.length).filter(|&it| it <= LONGEST_FILLER);
            let lengths = after(CHUNK).chain([2 * CHUNK]).chain(long.step_by(PASSAGES)).collect();
            let workload = self.add_small("chunks", Schedule::Ordered, prefixes(lengths));
            (workload.chunk, workload.max_batch) = (Some(CHUNK), Some(1));
        }
    }

    /// Each prompt as it is too, which tells the token from the prompt.
    fn special_tokens(&mut self) {
        let kinds = |(passage, length)| {
            [Some(Special::EndOfText), None, Some(Special::Pad)].map(|special| Prefix {
                length,
                passage,
                special,
            })
        };
        let prefixes = [7, 12, 15].into_iter().enumerate().flat_map(kinds).collect();
        self.add_small("special-tokens", Schedule::Ragged, prefixes);
    }

    /// These passages are new to the engine, so each first row has nothing to resume from.
    fn prompt_cache(&mut self) {
        let room = (self.limit - 2 * self.steps) / 2;
        let first =
            |(index, length): (usize, usize)| Prefix::new(length.min(room), PASSAGES + index);
        let prefixes = [5, 19, 45].into_iter().enumerate().map(first).collect();
        self.add_small("turns", Schedule::Turns, prefixes);
        let long = Prefix::new(room.min(70), 2 * PASSAGES);
        let shorter = [2, 3].map(|parts| Prefix { length: long.length / parts, ..long });
        let prefixes = vec![long, shorter[0], long, shorter[1]];
        self.add_small("cached", Schedule::Same, prefixes).prompt_cache = true;
    }

    fn add_small(
        &mut self,
        name: &str,
        schedule: Schedule,
        mut rows: Vec<Prefix>,
    ) -> &mut Workload {
        rows.retain(|prefix| prefix.length + self.steps <= self.limit);
        self.used.extend(&rows);
        self.workloads.push_mut(Workload {
            name: name.into(),
            schedule,
            prompts: rows.into_iter().map(Prefix::name).collect(),
            free_as_fallback: true,
            max_batch: Some(SMALL_BATCH),
            ..Workload::default()
        })
    }

    fn add(&mut self, name: &str, batch: usize, rounds: Vec<Seating>) -> &mut Workload {
        let filled = rounds.into_iter().enumerate().flat_map(|(n, seats)| self.fill(seats, n));
        let rows: Vec<Prefix> = filled.collect();
        self.used.extend(&rows);
        self.workloads.push_mut(Workload {
            name: format!("{name}-at{batch}"),
            schedule: Schedule::Ordered,
            prompts: rows.into_iter().map(Prefix::name).collect(),
            free_as_fallback: true,
            min_batch: Some(batch),
            max_batch: Some(batch),
            ..Workload::default()
        })
    }

    /// Seats short targets in the empty slots, each from another passage than its neighbours.
    fn fill(&self, mut seats: Seating, round: usize) -> Vec<Prefix> {
        let longest = seats.iter().flatten().map(|prefix| prefix.length).max().unwrap_or(0);
        let most = longest.min(LONGEST_FILLER).min(self.limit / 2);
        let short = self.targets.partition_point(|target| target.length <= most).max(PASSAGES);
        for slot in 0..seats.len() {
            let beside =
                [slot.wrapping_sub(1), slot + 1].map(|at| seats.get(at).copied().flatten());
            let differs =
                |it: &&Prefix| beside.iter().flatten().all(|other| other.passage != it.passage);
            let turn = (slot + round + self.seed) % short;
            let filler = self.targets[..short].iter().cycle().skip(turn).find(differs);
            seats[slot] = seats[slot].or(filler.copied());
        }
        seats.into_iter().flatten().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sweep(edges: &Edges, seed: u64, batch: &[usize]) -> Scenario {
        let mut scenario =
            Scenario { seed, batch: batch.to_vec(), ..Scenario::load("sweep").unwrap() };
        scenario.generate_sweep(edges).unwrap();
        scenario.validate().unwrap();
        scenario
    }

    /// The batches of the workloads with this name, as (passage, length) by slot.
    fn rounds(scenario: &Scenario, name: &str) -> Vec<Vec<(u64, usize)>> {
        let seat = |name: &String| {
            let prompt = scenario.prompts.iter().find(|prompt| prompt.name == *name).unwrap();
            (prompt.passage.unwrap(), prompt.length.unwrap())
        };
        let own = scenario.workloads.iter().filter(|workload| workload.name.starts_with(name));
        own.flat_map(|it| it.prompts.chunks(it.live.or(it.max_batch).unwrap()))
            .map(|round| round.iter().map(seat).collect())
            .collect()
    }

    #[test]
    fn every_seed_meets_every_edge_in_the_first_a_middle_and_the_last_slot() {
        let edges = Edges::of_model(8192, Some(1000), None);
        for (seed, batch) in [(0, 32), (1, 4), (77, 32), (5, 3)] {
            let scenario = sweep(&edges, seed, &[batch]);
            for length in [3, 255, 256, 257, 999, 1000, 1001, 2001, 2049, 4088] {
                let is_in = |name: &str, slots: std::ops::Range<usize>| {
                    let rounds = rounds(&scenario, name);
                    rounds.iter().any(|round| round[slots.clone()].iter().any(|it| it.1 == length))
                };
                assert!(
                    [0..1, 1..batch - 1, batch - 1..batch].map(|s| is_in("edges", s)) == [true; 3]
                );
                assert!(
                    is_in("live1-", 0..1) && is_in(&format!("live{}-", batch - 1), 0..batch - 1)
                );
            }
        }
    }

    #[test]
    fn neighbours_differ_and_the_seed_changes_no_prompt() {
        let edges = Edges::of_model(8192, None, None);
        let [one, other] = [0, 9].map(|seed| sweep(&edges, seed, &[1, 2, 4, 32]));
        assert_eq!(one.prompts, other.prompts);
        assert_ne!(one.workloads, other.workloads);
        for round in ["edges", "live", "draining", "full"].map(|it| rounds(&one, it)).concat() {
            assert!(round.windows(2).all(|pair| pair[0].0 != pair[1].0), "{round:?}");
        }
    }

    #[test]
    fn rows_stay_within_any_context_and_outgrow_a_known_cache() {
        for (context, cache) in (24..300).flat_map(|n| [(n, None), (n, Some(4 * n - 70))]) {
            let mut edges = Edges::of_model(context, Some(24), Some(64));
            edges.cache_tokens = cache;
            let scenario = sweep(&edges, context as u64, &[1, 4]);
            for workload in &scenario.workloads {
                let (steps, rows) =
                    (workload.steps.unwrap_or(8), rounds(&scenario, &workload.name));
                assert!(rows.concat().iter().all(|row| row.1 + steps <= context), "{workload:?}");
            }
        }
        let mut edges = Edges::of_model(2048, None, None);
        edges.cache_tokens = Some(3000);
        let at_first: usize =
            rounds(&sweep(&edges, 0, &[4]), "pressure")[0].iter().map(|it| it.1).sum();
        assert!((3000 - 4 * (LONG_STEPS - 1)..3000).contains(&at_first));
    }
}
