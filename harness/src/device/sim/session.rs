//! The simulator's slots and scheduler, with the faults that pass between rows.

use super::forward::Call;
use super::{Simulator, picking};
use crate::data::{
    Admission, Batching, Capabilities, Failure, FailureKind, Feed, Outcome, Output, Padding,
    Sampler, Scores, Session, Shape,
};
use crate::reference::fault::{Arrival, Lane, Lanes, Work, kinds};
use crate::support::vectors;

pub struct Slots<'s, 'm> {
    sim: &'s mut Simulator<'m>,
    shape: Shape,
    /// A released row stays until its slot is reused, as its cache would on a device.
    rows: Vec<Option<Occupant<'m>>>,
    past_prompts: Vec<Vec<u32>>,
    /// Where `index-wrap` wraps in its first slot.
    wrap_position: Option<usize>,
    /// Slots that were freed and not refilled since the last step.
    gaps: Vec<usize>,
}

struct Occupant<'m> {
    live: bool,
    forced: bool,
    lane: Lane<'m>,
    prompt_len: usize,
    padding: Padding,
    sampler: Sampler,
    picks: Vec<u32>,
    last_fed: u32,
    /// The prompt, and all that was fed since.
    tokens: Vec<u32>,
    /// The tokens in its cache.
    length: usize,
    /// The second-best token of its last step.
    runner_up: u32,
}

impl<'s, 'm> Slots<'s, 'm> {
    pub fn new(sim: &'s mut Simulator<'m>, shape: Shape) -> Self {
        let rows = (0..shape.batch).map(|_| None).collect();
        Self { sim, shape, rows, past_prompts: Vec::new(), wrap_position: None, gaps: Vec::new() }
    }

    fn live(&self) -> impl DoubleEndedIterator<Item = (usize, &Occupant<'m>)> {
        let rows = self.rows.iter().enumerate();
        rows.filter_map(|(slot, row)| Some((slot, row.as_ref().filter(|row| row.live)?)))
    }

    fn padding(&self, prompt_len: usize, longest: usize) -> Padding {
        let config = &self.sim.model.config;
        let known = config.pad.or(config.eos.first().copied());
        let token = known.filter(|&id| (id as usize) < config.vocabulary).unwrap_or(0);
        match self.sim.batching {
            Batching::Static => {
                Padding { left: self.sim.bucket(longest) - prompt_len, right: 0, token }
            }
            Batching::Continuous => {
                Padding { left: 0, right: self.sim.bucket(prompt_len) - prompt_len, token }
            }
        }
    }

    fn seat(&mut self, row: &Admission, longest: usize) {
        let config = &self.sim.model.config;
        let (prompt_len, width) = (row.prompt.len(), config.kv_heads * config.head_dim);
        let before = self.rows[row.slot].take();
        let leftovers: Vec<_> = (before.iter().flat_map(|before| &before.lane.cache))
            .map(|cells| cells.slice(prompt_len..usize::MAX, width))
            .collect();
        let shared =
            |past: &Vec<u32>| past.iter().zip(&row.prompt).take_while(|(a, b)| a == b).count();
        let arrival = Arrival {
            slot: row.slot,
            prompt_len,
            longest_live_prompt: self.live().map(|(_, r)| r.prompt_len).fold(longest, usize::max),
            cached_prefix: self.past_prompts.iter().map(shared).max().unwrap_or(0),
            has_leftovers: leftovers.first().is_some_and(|cells| cells.count(width) > 0),
            wraps_from: self.wraps_from(row),
            score_limit: self.sim.score_limit,
        };
        let fault =
            self.sim.injection.and_then(|injection| (injection.kind.plant)(injection, &arrival));
        let padding = self.padding(prompt_len, longest);
        let mut lane = Lane::new(config, self.sim.recipe, fault, prompt_len, padding);
        if let Some(stale) =
            self.sim.planted(kinds::stale_slot::KIND).filter(|_| arrival.has_leftovers)
        {
            lane.masked = leftovers;
            if stale.variant == "nan" {
                lane.poison_masked();
            }
        }
        self.gaps.retain(|&gap| gap != row.slot);
        self.rows[row.slot] = Some(Occupant {
            live: true,
            forced: row.forced,
            lane,
            prompt_len,
            padding,
            sampler: picking::sampler(self.sim, row.sampling),
            picks: Vec::new(),
            last_fed: row.prompt[prompt_len - 1],
            tokens: row.prompt.clone(),
            length: prompt_len,
            runner_up: 0,
        });
    }

    /// Addresses are `slot * length + position`, and wrap partway through one high slot.
    fn wraps_from(&mut self, row: &Admission) -> Option<usize> {
        let wrap = self.sim.planted(kinds::index_wrap::KIND)?;
        match row.slot.checked_sub(wrap.slot.unwrap_or(31))? {
            0 => {
                let late = wrap.at.unwrap_or(row.prompt.len() + row.steps * 2 / 3);
                Some(*self.wrap_position.get_or_insert(late))
            }
            _ => Some(0),
        }
    }

    /// Lands wrapped writes in the low slots that their addresses fall in.
    fn land_spills(&mut self) {
        let Some(wrap) = self.sim.planted(kinds::index_wrap::KIND) else { return };
        let first = wrap.slot.unwrap_or(31);
        for slot in first..self.rows.len() {
            let Some(spilled) =
                self.rows[slot].as_ref().filter(|r| r.live).map(|r| r.lane.spilled.clone())
            else {
                continue;
            };
            let past_first = slot - first;
            let rest_of_first =
                self.shape.longest_row.saturating_sub(self.wrap_position.unwrap_or(0));
            let (victim, at) =
                if past_first == 0 { (0, 0) } else { (past_first - 1, rest_of_first) };
            if let Some(victim) = &mut self.rows[victim] {
                let width = victim.lane.width();
                victim.lane.cache.iter_mut().zip(&spilled).for_each(|(c, s)| c.write(at, width, s));
            }
        }
    }

    /// Writes a new row's pads over the first cells of the nearest row that is decoding.
    fn write_pads_next_door(&mut self, slot: usize, decoding: &[usize]) {
        let Some(&victim) = decoding.iter().min_by_key(|other| other.abs_diff(slot)) else {
            return;
        };
        if let Ok([Some(new), Some(victim)]) = self.rows.get_disjoint_mut([slot, victim]) {
            let width = victim.lane.width();
            for (cells, pads) in victim.lane.cache.iter_mut().zip(&new.lane.masked) {
                cells.write(0, width, &pads.slice(0..victim.prompt_len, width));
            }
        }
    }

    /// Moves the last row into each gap without its cache.
    fn close_gaps(&mut self) {
        let mut moved = Vec::new();
        for gap in std::mem::take(&mut self.gaps) {
            let above: Vec<usize> =
                self.live().map(|(slot, _)| slot).filter(|&s| s > gap).collect();
            let last = above.iter().copied().rfind(|slot| !moved.contains(slot));
            if let Some(last) = last.filter(|_| self.sim.planted(kinds::compaction::KIND).is_some())
                && let Ok([Some(left), Some(mover)]) = self.rows.get_disjoint_mut([gap, last])
            {
                mover.lane.cache.clone_from(&left.lane.cache);
                moved.push(last);
            }
        }
    }

    /// Rows above a gap move down a place, and their samplers stay where they were.
    fn shift_samplers(&mut self, gap: usize) {
        let above: Vec<usize> = self.live().map(|(slot, _)| slot).filter(|&s| s > gap).collect();
        for slot in above {
            if let Ok([Some(left), Some(row)]) = self.rows.get_disjoint_mut([gap, slot]) {
                std::mem::swap(&mut left.sampler, &mut row.sampler);
            }
        }
    }

    /// The token that really reaches `feeds[index]`'s row.
    fn token_fed(&self, feeds: &[Feed], index: usize) -> u32 {
        let Feed { slot, token } = feeds[index];
        let (Some(fault), Some(row)) =
            (self.sim.planted(kinds::token_feedback::KIND), &self.rows[slot])
        else {
            return token;
        };
        if row.forced || slot != fault.slot.unwrap_or(1) || row.picks.len() != fault.at.unwrap_or(5)
        {
            return token;
        }
        match fault.variant {
            "repeat" => row.last_fed,
            _ => feeds[(index + 1) % feeds.len()].token,
        }
    }

    /// Leaves a token too many or too few in one row's cache.
    fn splice(&mut self) -> Outcome<()> {
        let planted = [kinds::preemption::KIND, kinds::draft_rollback::KIND];
        let Some(fault) = self.sim.injection.filter(|it| planted.contains(&it.kind)) else {
            return Ok(());
        };
        let row = self.rows.get_mut(fault.slot.unwrap_or(1)).and_then(Option::as_mut);
        let Some(row) = row.filter(|row| row.live && row.picks.len() == fault.at.unwrap_or(5))
        else {
            return Ok(());
        };
        if fault.variant == "lost" {
            row.length = (row.length - 1).max(row.prompt_len);
            return Ok(());
        }
        let stray = if fault.variant == "repeated" { row.last_fed } else { row.runner_up };
        let work = Work { prefill: false, decode: row.length..row.length + 1 };
        row.length += 1;
        let mut lanes = Lanes(vec![(&mut row.lane, work)]);
        self.sim.decoder.forward(&[stray], &lanes.whole_positions(), &mut lanes)?;
        Ok(())
    }

    /// A row that now crosses a switch of RoPE is prefilled again, with the new frequencies.
    fn feed(&mut self, slot: usize, token: u32) -> Outcome<()> {
        let Some(row) = &mut self.rows[slot] else { return Ok(()) };
        row.last_fed = token;
        row.tokens.push(token);
        let (config, length) = (&self.sim.model.config, row.tokens.len());
        if config
            .any_rope()
            .is_some_and(|it| it.has_switched(length) && !it.has_switched(length - 1))
        {
            let unpadded = Padding { left: 0, right: 0, ..row.padding };
            let mut anew = Lane::new(config, self.sim.recipe, None, length, unpadded);
            let mut lanes = Lanes(vec![(&mut anew, Work { prefill: true, decode: 0..0 })]);
            self.sim.decoder.forward(&row.tokens, &lanes.whole_positions(), &mut lanes)?;
            row.lane.cache = anew.cache;
        }
        Ok(())
    }

    /// Runs one call over `slots`, reading each row's logits from its column in `columns`.
    fn run(&mut self, slots: &[usize], tokens: &[u32], columns: &[usize]) -> Outcome<Vec<Output>> {
        let idle_slots = self.live().count() < self.shape.batch;
        let rows = self.rows.iter_mut().enumerate().filter(|(slot, _)| slots.contains(slot));
        let mut rows: Vec<&mut Occupant> = rows.filter_map(|(_, row)| row.as_mut()).collect();
        let decoding = rows.iter().all(|row| !row.picks.is_empty());
        let lanes = rows.iter_mut().map(|row| {
            row.length += usize::from(decoding);
            let end = row.length;
            (&mut row.lane, Work { prefill: !decoding, decode: end - usize::from(decoding)..end })
        });
        let call = Call {
            lanes: Lanes(lanes.collect()),
            bleed: self.sim.planted(kinds::idle_row_bleed::KIND).filter(|_| decoding && idle_slots),
            columns,
            states: self.shape.hidden_states.then(|| vec![Vec::new(); columns.len()]),
        };
        let (logits, states) = call.run(self.sim, tokens)?;
        let mut states = states.into_iter().flatten();
        let output = |(row, logits): (&mut &mut Occupant, Vec<f32>)| {
            let token = picking::pick(self.sim, &mut row.sampler, &logits);
            row.picks.push(token);
            row.runner_up = vectors::top(&logits, 2).last().map_or(0, |second| second.0);
            Output {
                scores: Scores::Full(logits),
                token: Some(token),
                padding: Some(row.padding),
                hidden_states: states.next(),
                ..Output::default()
            }
        };
        let outputs = rows.iter_mut().zip(logits).map(output).collect();
        self.land_spills();
        Ok(outputs)
    }
}

impl Session for Slots<'_, '_> {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            forcing: true,
            continuous: self.sim.batching == Batching::Continuous,
            partial_batch: true,
            known_slots: true,
            sampler: true,
            hidden_states: true,
            ..Capabilities::default()
        }
    }

    fn admit(&mut self, rows: &[Admission]) -> Outcome<Vec<Output>> {
        let decoding: Vec<usize> = self.live().map(|(slot, _)| slot).collect();
        let longest = rows.iter().map(|row| row.prompt.len()).max().unwrap_or(0);
        let (mut tokens, mut columns) = (Vec::new(), Vec::new());
        for row in rows {
            if row.slot >= self.rows.len() || decoding.contains(&row.slot) || row.prompt.is_empty()
            {
                return Err(Failure::new(
                    FailureKind::Protocol,
                    "a row needs a free slot and a prompt",
                ));
            }
            self.sim.set_score_limit(&row.prompt)?;
            self.seat(row, longest);
            let Some(seated) = &self.rows[row.slot] else { continue };
            let Padding { left, right, .. } = seated.padding;
            // The wrong column is the one that the other padding side would need.
            let pads = if self.sim.planted(kinds::last_logit_index::KIND).is_some() {
                right
            } else {
                left
            };
            columns.push(tokens.len() + pads + row.prompt.len() - 1);
            tokens.extend(seated.lane.padded(&row.prompt));
        }
        if self.sim.planted(kinds::prefix_resume::KIND).is_some() {
            self.past_prompts.extend(rows.iter().map(|row| row.prompt.clone()));
        }
        let slots: Vec<usize> = rows.iter().map(|row| row.slot).collect();
        let outputs = self.run(&slots, &tokens, &columns)?;
        if self
            .sim
            .planted(kinds::pad_write::KIND)
            .is_some_and(|fault| fault.variant == "neighbour")
        {
            slots.iter().for_each(|&slot| self.write_pads_next_door(slot, &decoding));
        }
        Ok(outputs)
    }

    fn step(&mut self, feeds: &[Feed]) -> Outcome<Vec<Output>> {
        let slots: Vec<usize> = feeds.iter().map(|feed| feed.slot).collect();
        if !self.live().map(|(slot, _)| slot).eq(slots.iter().copied()) {
            return Err(Failure::new(FailureKind::Protocol, "a step must feed every live slot"));
        }
        self.close_gaps();
        self.splice()?;
        // A gather on a device clamps an id past the table rather than failing.
        let last_id = self.sim.model.config.vocabulary as u32 - 1;
        let tokens: Vec<u32> =
            (0..feeds.len()).map(|i| self.token_fed(feeds, i).min(last_id)).collect();
        for (&slot, &token) in slots.iter().zip(&tokens) {
            self.feed(slot, token)?;
        }
        self.run(&slots, &tokens, &(0..feeds.len()).collect::<Vec<_>>())
    }

    fn release(&mut self, slots: &[usize]) -> Outcome<Vec<Option<String>>> {
        self.gaps.extend(slots);
        let texts = slots.iter().map(|&slot| {
            let row = self.rows.get_mut(slot)?.as_mut()?;
            row.live = false;
            picking::text(self.sim, &row.picks)
        });
        let texts = texts.collect();
        if self.sim.planted(kinds::sampler_row_state::KIND).is_some() {
            slots.iter().for_each(|&gap| self.shift_samplers(gap));
        }
        if self.live().next().is_none() {
            self.gaps.clear();
        }
        Ok(texts)
    }
}
