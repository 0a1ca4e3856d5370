//! Turns a scenario into cells: the requests of one workload, in one pass, at one batch size.

use std::borrow::Cow;
use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::data::{
    Capabilities, Pass, Prompt, Row, Sampling, Scenario, Schedule, Serving, Shape, Tokenised,
    Workload,
};

/// The lengths of staggered rows, in eighths of the steps. Even at batch 4, a low slot empties
/// while higher ones decode.
const EIGHTHS: [usize; 6] = [3, 5, 8, 7, 3, 6];
const SHORTEST_FOR_LIBRARY: usize = 3;

/// A server holds all the logits of the prompt tokens that it scores, and can run out of memory.
const MOST_SCORED_AT_ONCE: usize = 2048;

/// The unit that is recorded, measured, resumed and sharded.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CellId {
    pub batch: usize,
    pub workload: String,
    pub pass: Pass,
}

impl CellId {
    pub fn of(row: &Row) -> Self {
        Self { batch: row.batch, workload: row.workload.clone(), pass: row.pass }
    }

    /// "mixed-length prompts fed a fixed text".
    pub fn in_words(&self) -> String {
        format!("{} {}", workload_in_words(&self.workload), self.pass.in_words())
    }

    pub fn file_stem(&self) -> String {
        format!("batch{}-{}-{}", self.batch, self.workload, self.pass)
    }
}

/// The default workload's name stays in stored runs, but tells a reader nothing.
pub fn workload_in_words(name: &str) -> String {
    match name == Workload::default().name {
        true => "mixed-length prompts".into(),
        false => format!("the \"{name}\" workload"),
    }
}

/// What a cell is to hold once it has run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PlannedCell {
    #[serde(flatten)]
    pub id: CellId,
    pub rows: usize,
    /// The steps of each row in turn; the list repeats.
    steps: Vec<usize>,
}

impl PlannedCell {
    pub fn new(id: CellId, mut steps: Vec<usize>) -> Self {
        let rows = steps.len();
        let repeats = |&period: &usize| (period..rows).all(|row| steps[row] == steps[row - period]);
        steps.truncate((1..=EIGHTHS.len()).find(repeats).unwrap_or(rows));
        Self { id, rows, steps }
    }

    pub fn steps(&self) -> impl Iterator<Item = usize> {
        self.steps.iter().copied().cycle().take(self.rows)
    }
}

pub struct Cell<'p> {
    pub id: CellId,
    pub schedule: Schedule,
    /// The most rows that are live at once.
    pub width: usize,
    /// Whether this cell runs only in place of the forced pass.
    pub is_fallback: bool,
    pub serving: Serving,
    /// For a cell on the chat endpoint: its stop strings.
    pub chat: Option<Vec<String>>,
    /// In order of admission.
    pub requests: Vec<Request<'p>>,
}

#[derive(Clone)]
pub struct Request<'p> {
    pub prompt: Cow<'p, Tokenised>,
    /// In a second turn: the index of the first turn's request, whose output the prompt holds.
    pub follows: Option<usize>,
    pub steps: usize,
    pub sampling: Sampling,
}

impl Request<'_> {
    /// All the tokens that the device sees in the forced pass.
    pub fn forced_context(&self) -> Vec<u32> {
        [&self.prompt.ids[..], &self.prompt.forced[..self.steps - 1]].concat()
    }
}

impl Cell<'_> {
    /// The reason to skip a fallback cell when the forced pass runs. Nothing is then unchecked.
    pub const NEEDLESS: &'static str = "the forced pass runs in its place";

    pub fn is_forced(&self) -> bool {
        self.id.pass == Pass::Forced
    }

    pub fn steps(&self) -> u64 {
        self.requests.iter().map(|request| request.steps as u64).sum()
    }

    /// What the backend lacks for this cell, if anything.
    pub fn obstacle(&self, can: &Capabilities) -> Option<&'static str> {
        let staggered = self.serving.continuous;
        let longest = self.requests.iter().map(|it| it.prompt.ids.len() + it.steps).max();
        let is_scored = can.endpoints.scores_prompts
            && self.width * longest.unwrap_or(0) <= MOST_SCORED_AT_ONCE;
        if self.is_fallback && (can.forcing || can.forcing_apart) {
            Some(Self::NEEDLESS)
        } else if self.serving.library && !can.library_call {
            // The library steps such a backend anyway, or the backend says why it cannot.
            Some(Self::NEEDLESS)
        } else if self.serving.chunk.is_some() && !can.chunks {
            Some("the backend cannot be told to prefill in chunks")
        } else if self.chat.is_some() && !can.endpoints.takes_messages {
            Some("the backend has no chat endpoint")
        } else if self.chat.is_none() && can.endpoints.refuses_ids {
            Some("the server takes only messages")
        } else if self.is_forced() && !can.forcing && !is_scored {
            Some("the backend takes no forced tokens, only its own picks")
        } else if staggered && !can.continuous {
            Some("the backend cannot admit and release rows while others decode")
        } else if (staggered || self.width < self.id.batch) && !can.partial_batch {
            Some("the backend cannot run a partly filled batch")
        } else {
            None
        }
    }
}

/// Ordered by batch size, as the scenario lists them.
fn layout(scenario: &Scenario) -> Vec<(CellId, Workload)> {
    let workloads = scenario.workloads();
    let mut cells = Vec::new();
    for &batch in &scenario.batch {
        for workload in workloads.iter().filter(|w| w.batches(&scenario.batch).contains(&batch)) {
            for &pass in &workload.passes {
                cells.push((
                    CellId { batch, workload: workload.name.clone(), pass },
                    workload.clone(),
                ));
            }
        }
    }
    cells
}

/// Needs no model, since rows and steps do not depend on what the prompts say.
pub fn outline(scenario: &Scenario) -> Vec<PlannedCell> {
    let blank = |prompt: &Prompt| Tokenised { name: prompt.name.clone(), ..Tokenised::default() };
    let prompts: Vec<Tokenised> = scenario.prompts.iter().map(blank).collect();
    let planned = |cell: Cell| {
        PlannedCell::new(cell.id, cell.requests.iter().map(|request| request.steps).collect())
    };
    cells(scenario, &prompts).into_iter().map(planned).collect()
}

pub fn cells<'p>(scenario: &Scenario, prompts: &'p [Tokenised]) -> Vec<Cell<'p>> {
    let cells = layout(scenario).into_iter();
    cells.map(|(id, workload)| cell(id, scenario, &workload, prompts)).collect()
}

/// The lengths are the largest over all batch sizes, so that sessions differ only in batch size.
pub fn shape(batch: usize, cells: &[Cell]) -> Shape {
    let requests = || cells.iter().flat_map(|cell| &cell.requests);
    Shape {
        batch,
        longest_prompt: requests().map(|r| r.prompt.ids.len()).max().unwrap_or(1),
        longest_row: requests().map(|r| r.prompt.ids.len() + r.steps).max().unwrap_or(1),
        hidden_states: false,
        forced: false,
        serving: cells.iter().map(|cell| cell.serving).fold(Serving::PLAIN, Serving::or),
    }
}

/// What the reference scores for the forced pass: the tokens of its rows, each prefix once.
pub fn distinct_tokens(cells: &[Cell]) -> usize {
    let forced = cells.iter().filter(|cell| cell.is_forced()).flat_map(|cell| &cell.requests);
    let rows: BTreeSet<Vec<u32>> = forced.map(Request::forced_context).collect();
    let mut last: &[u32] = &[];
    let new_in = |row| {
        let shared = std::mem::replace(&mut last, row).iter().zip(row).take_while(|(a, b)| a == b);
        row.len() - shared.count()
    };
    rows.iter().map(Vec::as_slice).map(new_in).sum()
}

fn cell<'p>(
    id: CellId,
    scenario: &Scenario,
    workload: &Workload,
    all: &'p [Tokenised],
) -> Cell<'p> {
    let prompts: Vec<&Tokenised> = match &workload.prompts[..] {
        [] => all.iter().collect(),
        names => names.iter().filter_map(|name| all.iter().find(|p| &p.name == name)).collect(),
    };
    let (batch, count) = (id.batch, prompts.len());
    let steps = workload.steps.unwrap_or(scenario.steps);
    let width = match workload.schedule {
        _ if let Some(live) = workload.live => live.min(batch),
        Schedule::Partial => (batch / 2 + 1).min(batch - 1).max(1),
        _ => batch,
    };
    let rows = match workload.schedule {
        Schedule::Same => count * width,
        Schedule::Staggered => count.max(batch + batch.div_ceil(2)),
        Schedule::Turns => 2 * count.next_multiple_of(width),
        _ => count.next_multiple_of(width),
    };
    let turn = (scenario.seed % 1024) as usize + batch / 2 + usize::from(id.pass == Pass::Free);
    let request = |row: usize| {
        let is_second = workload.schedule == Schedule::Turns && row / width % 2 == 1;
        let index = match workload.schedule {
            Schedule::Turns => row / (2 * width) * width + row % width,
            Schedule::Same => row / width,
            Schedule::Ordered | Schedule::Draining => row,
            _ if batch == 1 => row,
            // Each lap starts one prompt later, so a prompt's neighbours change too.
            _ if count > 2 => row + row / count + turn,
            _ => row + turn,
        };
        let steps = match workload.schedule {
            Schedule::Staggered => (steps * EIGHTHS[row % EIGHTHS.len()]).div_ceil(8),
            Schedule::Draining => (steps * (width - row % width)).div_ceil(width),
            _ => steps,
        };
        let settings = match (id.pass, &workload.sampling[..]) {
            (Pass::Forced, _) => Sampling::GREEDY,
            (Pass::Free, []) => scenario.sampling,
            (Pass::Free, turns) => turns[row % turns.len()],
        };
        let seed = row_seed(&id, row, scenario.seed, settings.seed);
        let (prompt, sampling) = (prompts[index % count], Sampling { seed, ..settings });
        if !is_second {
            return Request { prompt: Cow::Borrowed(prompt), follows: None, steps, sampling };
        }
        let prompt = Cow::Owned(prompt.then(steps, prompts[(index + 1) % count]));
        Request { prompt, follows: Some(row - width), steps, sampling }
    };
    let mut requests: Vec<Request> = (0..rows).map(request).collect();
    if workload.library {
        requests = few_for_library(requests, width);
    }
    let serving = Serving {
        continuous: matches!(workload.schedule, Schedule::Staggered | Schedule::Draining),
        prompt_cache: workload.prompt_cache || workload.schedule == Schedule::Turns,
        chunk: workload.chunk,
        library: workload.library,
    };
    let is_fallback =
        workload.free_as_fallback && id.pass == Pass::Free && workload.passes.len() > 1;
    let chat = (!workload.endpoint.is_completions()).then(|| workload.stop.clone());
    Cell { id, schedule: workload.schedule, width, is_fallback, serving, chat, requests }
}

/// The first batch, and of the others the one with the longest prompt.
fn few_for_library(mut first: Vec<Request>, width: usize) -> Vec<Request> {
    let longest = |batch: &[Request]| batch.iter().map(|it| it.prompt.ids.len()).max();
    let others = first.split_off(width.min(first.len()));
    first.extend_from_slice(others.chunks(width).max_by_key(|it| longest(it)).unwrap_or_default());
    // Libraries take a shorter prompt for a decode step, or lose it in their padding.
    let is_plain = |it: &Request| it.prompt.ids.len() >= SHORTEST_FOR_LIBRARY;
    let Some(plain) = first.iter().find(|it| is_plain(it)).cloned() else { return first };
    first.into_iter().map(|it| if is_plain(&it) { it } else { plain.clone() }).collect()
}

/// Rows must draw independently, or the judge would count one unlucky draw many times.
/// 31 bits suit every server.
fn row_seed(id: &CellId, row: usize, scenario_seed: u64, sampling_seed: u64) -> u64 {
    let key = format!("{} {row} {scenario_seed} {sampling_seed}", id.file_stem());
    let [a, b, c, d, ..] = *blake3::hash(key.as_bytes()).as_bytes();
    u64::from(u32::from_le_bytes([a, b, c, d]) >> 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prompts(count: u32) -> Vec<Tokenised> {
        let prompt = |id: u32| Tokenised {
            name: id.to_string(),
            ids: vec![id],
            forced: vec![0; 32],
            ..Tokenised::default()
        };
        (0..count).map(prompt).collect()
    }

    #[test]
    fn every_prompt_runs_in_full_batches_at_every_size() {
        for count in [1, 3, 8, 40] {
            let prompts = prompts(count);
            for cell in cells(&Scenario::default(), &prompts) {
                let seen: BTreeSet<_> = cell.requests.iter().map(|r| &r.prompt.name).collect();
                assert_eq!(seen.len(), count as usize);
                assert_eq!(cell.requests.len() % cell.id.batch, 0);
            }
        }
    }

    #[test]
    fn a_second_turn_goes_on_from_the_row_that_last_had_its_slot() {
        let workload =
            Workload { schedule: Schedule::Turns, steps: Some(2), ..Workload::default() };
        let scenario =
            Scenario { batch: vec![2], workloads: vec![workload], ..Scenario::default() };
        let prompts = prompts(3);
        let rows = &cells(&scenario, &prompts)[0].requests;
        let seen: Vec<_> = rows.iter().map(|row| (&row.prompt.ids[..], row.follows)).collect();
        let second = [(&[0, 0, 0, 1][..], Some(0)), (&[1, 0, 0, 2][..], Some(1))];
        assert_eq!(seen[..5], [(&[0][..], None), (&[1], None), second[0], second[1], (&[2], None)]);
    }

    #[test]
    fn a_prompt_changes_slot_between_the_passes() {
        let prompts = prompts(8);
        let cells = cells(&Scenario { batch: vec![4], ..Scenario::default() }, &prompts);
        assert_ne!(cells[0].requests[0].prompt.name, cells[1].requests[0].prompt.name);
    }
}
