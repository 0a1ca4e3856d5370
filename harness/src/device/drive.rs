//! Takes a session through a cell's schedule: admit, step and release.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::data::{
    Admission, Call, Cell, Chat, Failure, FailureKind, Feed, Origin, Outcome, Output, Request, Row,
    Sampler, Scores, Session, argmax, trace_file,
};
use crate::support::{Error, Progress, Result, interrupt};

/// Sees each step's output as it arrives, with the index of its row in the cell.
pub type Watcher<'w> = &'w mut dyn FnMut(usize, &Output) -> Result<()>;

/// One session, and what its slots have been through.
pub struct Driver<'s> {
    session: Box<dyn Session + 's>,
    used_slots: Vec<bool>,
    vocabulary: usize,
    /// By row of the next cell: how many of its outputs should carry tensors.
    pub tensor_steps: BTreeMap<usize, usize>,
}

struct Live {
    row: usize,
    sampler: Sampler,
    done: bool,
    /// Where the engine has said that the row ran.
    places: BTreeSet<usize>,
}

/// One cell in progress.
struct Drive<'a, 'p> {
    cell: &'a Cell<'p>,
    sink: Watcher<'a>,
    progress: &'a dyn Progress,
    rows: Vec<Row>,
    live: BTreeMap<usize, Live>,
    decode_calls: usize,
    vocabulary: usize,
}

impl<'s> Driver<'s> {
    pub fn new(session: Box<dyn Session + 's>, batch: usize, vocabulary: usize) -> Self {
        Self { session, used_slots: vec![false; batch], vocabulary, tensor_steps: BTreeMap::new() }
    }

    /// Why the session cannot run `cell`, if it cannot.
    pub fn obstacle(&self, cell: &Cell) -> Option<&'static str> {
        cell.obstacle(&self.session.capabilities())
    }

    /// Whether `cell` has to wait for a session that is opened for forced rows.
    pub fn defers(&self, cell: &Cell) -> bool {
        let can = self.session.capabilities();
        cell.is_forced() && can.forcing_apart && !can.forcing
    }

    /// Streams the cell to a trace. The outer error is our own, and the inner one the backend's.
    pub fn record(
        &mut self,
        cell: &Cell,
        (path, origin): (&Path, Origin),
        watcher: Watcher,
        progress: &dyn Progress,
    ) -> Result<Outcome<()>> {
        let (mut writer, mut own_error) = (trace_file::Writer::create(path)?, None);
        let mut write = |row: usize, output: &Output| {
            own_error = watcher(row, output).and_then(|()| writer.push(row, &output.scores)).err();
            own_error.as_ref().map_or(Ok(()), |_| Err(Error::Interrupted))
        };
        match self.run(cell, &mut write, progress) {
            Ok(rows) => writer.finish(rows, origin).map(Ok),
            Err(failure) => own_error.map_or(Ok(Err(failure)), Err),
        }
    }

    pub fn run(
        &mut self,
        cell: &Cell,
        sink: Watcher,
        progress: &dyn Progress,
    ) -> Outcome<Vec<Row>> {
        let (rows, live, vocabulary) = (Vec::new(), BTreeMap::new(), self.vocabulary);
        let mut drive = Drive { cell, sink, progress, rows, live, decode_calls: 0, vocabulary };
        let staggered = cell.serving.continuous;
        while drive.rows.len() < cell.requests.len() || !drive.live.is_empty() {
            interrupt::check()?;
            if staggered || drive.live.is_empty() {
                self.admit(&mut drive)?;
            }
            // Outside a staggered cell the batch keeps its shape until its last row is done.
            let done: Vec<usize> =
                drive.live.iter().filter(|(_, live)| live.done).map(|(&slot, _)| slot).collect();
            if done.len() == drive.live.len() || (staggered && !done.is_empty()) {
                self.release(&mut drive, &done)?;
            } else {
                self.step(&mut drive)?;
            }
        }
        Ok(drive.rows)
    }

    fn admit(&mut self, drive: &mut Drive) -> Outcome<()> {
        let cell = drive.cell;
        let free: Vec<usize> = (0..cell.width).filter(|s| !drive.live.contains_key(s)).collect();
        let forced = cell.is_forced();
        let (mut admissions, mut chats) = (Vec::new(), Vec::new());
        for (slot, request) in free.into_iter().zip(&cell.requests[drive.rows.len()..]) {
            let Request { ref prompt, follows, steps, sampling } = *request;
            let mut ids = prompt.ids.clone();
            // The plan could know only the forced output.
            if let Some(first) = follows.filter(|_| !forced).map(|row| &drive.rows[row]) {
                let known = first.tokens.iter().take_while(|&&id| (id as usize) < self.vocabulary);
                let output = ids[first.prompt_tokens.len()..].iter_mut();
                output.zip(known).for_each(|(place, &token)| *place = token);
            }
            let forced_tokens = forced.then(|| prompt.forced[..steps].to_vec());
            admissions.push(Admission {
                slot,
                prompt: ids.clone(),
                steps,
                sampling,
                forced,
                forced_tokens: forced_tokens.clone().unwrap_or_default(),
                serving: cell.serving,
                tensor_steps: self.tensor_steps.get(&drive.rows.len()).copied().unwrap_or(0),
            });
            chats.extend(
                cell.chat
                    .clone()
                    .map(|stop| Chat { conversation: prompt.conversation.clone(), stop }),
            );
            let (row, sampler) = (drive.rows.len(), Sampler::new(sampling));
            let live = Live { row, sampler, done: false, places: BTreeSet::new() };
            drive.live.insert(slot, live);
            drive.rows.push(Row {
                workload: cell.id.workload.clone(),
                batch: cell.id.batch,
                pass: cell.id.pass,
                slot,
                slot_known: self.session.capabilities().known_slots,
                prompt: prompt.name.clone(),
                prompt_tokens: ids,
                tokens: Vec::new(),
                forced: forced_tokens,
                sampling,
                padding: None,
                admitted_at: drive.decode_calls,
                reused_slot: std::mem::replace(&mut self.used_slots[slot], true),
                ended_early: false,
                text: None,
                text_only_from: None,
                call: Call::default(),
            });
        }
        if admissions.is_empty() {
            return Ok(());
        }
        let outputs = match cell.chat {
            Some(_) => self.session.converse(&admissions, &chats)?,
            None => self.session.admit(&admissions)?,
        };
        drive.take(admissions.iter().map(|admission| admission.slot).collect(), outputs)
    }

    fn step(&mut self, drive: &mut Drive) -> Outcome<()> {
        let feed = |(&slot, live): (&usize, &Live)| {
            let row = &drive.rows[live.row];
            let chosen = row.forced.as_ref().unwrap_or(&row.tokens);
            Feed { slot, token: row.steps().checked_sub(1).map_or(0, |last| chosen[last]) }
        };
        let feeds: Vec<Feed> = drive.live.iter().map(feed).collect();
        let outputs = self.session.step(&feeds)?;
        drive.decode_calls += 1;
        drive.take(feeds.iter().map(|feed| feed.slot).collect(), outputs)
    }

    fn release(&mut self, drive: &mut Drive, slots: &[usize]) -> Outcome<()> {
        for (&slot, live) in drive.live.iter().filter(|(slot, _)| slots.contains(slot)) {
            self.session.amend(slot, &mut drive.rows[live.row]);
        }
        let mut texts = self.session.release(slots)?.into_iter();
        for live in slots.iter().filter_map(|slot| drive.live.remove(slot)) {
            let row = &mut drive.rows[live.row];
            row.text = texts.next().flatten();
            // A row that the engine moved about has no one slot, and keeps its number.
            if let Some(&place) = live.places.first() {
                row.slot_known = live.places.len() == 1 && place < row.batch;
                row.slot = if row.slot_known { place } else { row.slot };
            }
        }
        Ok(())
    }
}

impl Drive<'_, '_> {
    fn take(&mut self, slots: Vec<usize>, outputs: Vec<Output>) -> Outcome<()> {
        if outputs.len() != slots.len() {
            let message = format!("{} outputs came back for {} rows", outputs.len(), slots.len());
            return Err(Failure::new(FailureKind::Protocol, message));
        }
        for (slot, mut output) in slots.iter().zip(outputs) {
            let Some(live) = self.live.get_mut(slot).filter(|live| !live.done) else { continue };
            let (row, wanted) = (&mut self.rows[live.row], self.cell.requests[live.row].steps);
            if output.ended {
                (row.ended_early, live.done) = (true, true);
                self.progress.advance((wanted - row.steps()) as u64);
                continue;
            }
            // Columns that pad the vocabulary are no tokens, and must not be picked.
            match &mut output.scores {
                Scores::Full(logits) => logits.truncate(self.vocabulary),
                Scores::Top(top) => top.retain(|&(id, _)| (id as usize) < self.vocabulary),
                Scores::Logprob { .. } | Scores::Absent => {}
            }
            row.padding = row.padding.or(output.padding);
            row.text_only_from = row.text_only_from.or(output.text_only.then(|| row.steps()));
            row.sampling = output.sampling.unwrap_or(row.sampling);
            live.places.extend(output.slot);
            row.tokens.push(pick(&output, &mut live.sampler)?);
            live.done = row.steps() == wanted;
            (self.sink)(live.row, &output)?;
            self.progress.advance(1);
        }
        Ok(())
    }
}

fn pick(output: &Output, sampler: &mut Sampler) -> Outcome<u32> {
    match (output.token, &output.scores) {
        (Some(token), _) => Ok(token),
        (None, Scores::Full(logits)) => Ok(sampler.pick(logits)),
        (None, Scores::Top(top)) if !top.is_empty() && sampler.settings().is_greedy() => {
            let values: Vec<f32> = top.iter().map(|&(_, value)| value).collect();
            Ok(top[argmax(&values) as usize].0)
        }
        _ => Err(Failure::new(
            FailureKind::Protocol,
            "a step came back with no token, and without the logits to pick one from",
        )),
    }
}
