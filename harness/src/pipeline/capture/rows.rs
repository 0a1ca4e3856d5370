//! Takes the padding off prompts, and off rows that stopped early.

use std::collections::{HashMap, HashSet};

use super::fields::Grid;
use super::logits::Logits;
use super::probe::distance;
use super::{Reading, Vocabulary, another_vocabulary, media};
use crate::data::{Call, Padding, Pass, Row, argmax, regret};
use crate::support::{Error, Result};

/// How many tokens decide whether a prompt without a mask was padded.
const DECIDING_STEPS: usize = 8;

pub struct Prompt {
    pub tokens: Vec<u32>,
    pub padding: Option<Padding>,
}

impl Prompt {
    pub fn plain(ids: &[i64], row: usize, vocabulary: &Vocabulary) -> Result<Self> {
        if ids.is_empty() {
            let cause = format!("the prompt of row {row} is empty, or all padding");
            return Err(Error::input(cause, "leave idle rows out of the capture"));
        }
        let known = |&id: &i64| match u32::try_from(id) {
            Ok(id) if vocabulary.media_placeholders.contains(&id) => {
                Err(media::refusal(format_args!("its placeholder, id {id}")))
            }
            Ok(id) if (id as usize) < vocabulary.size => Ok(id),
            _ if id < 0 => Err(negative_id(id, row)),
            _ => {
                Err(another_vocabulary(format!("the prompt of row {row} has id {id}"), vocabulary))
            }
        };
        Ok(Self { tokens: ids.iter().map(known).collect::<Result<_>>()?, padding: None })
    }

    fn padded(self, ids: &[i64], left: usize, right: usize) -> Self {
        let filler = if left > 0 { ids[0] } else { ids[ids.len() - 1] };
        let padding = Padding { left, right, token: filler.try_into().unwrap_or(0) };
        Self { padding: (left + right > 0).then_some(padding), ..self }
    }

    pub fn into_row(self, slot: usize, batch: usize, tokens: Vec<u32>, reading: &Reading) -> Row {
        Row {
            workload: "capture".to_owned(),
            batch,
            pass: Pass::Free,
            slot,
            slot_known: true,
            prompt: format!("row-{slot}"),
            prompt_tokens: self.tokens,
            tokens,
            forced: None,
            sampling: reading.options.sampling,
            padding: self.padding,
            admitted_at: 0,
            reused_slot: false,
            ended_early: false,
            text_only_from: None,
            text: None,
            call: Call::default(),
        }
    }
}

fn negative_id(id: i64, row: usize) -> Error {
    Error::input(
        format!("row {row} has the negative id {id} among its tokens"),
        "use negative ids only as padding, before a prompt or after a row has ended",
    )
}

/// A mask that has grown with the output is cut back to the prompt.
pub fn masked_prompts(input_ids: &Grid, mask: &Grid, reading: &Reading) -> Result<Vec<Prompt>> {
    let remedy = "save a mask with the shape of input_ids: 1 for a token, 0 for padding";
    let pairs = || input_ids.iter().zip(mask);
    if mask.len() != input_ids.len() || pairs().any(|(ids, mask)| mask.len() < ids.len()) {
        let [mask, ids] = [mask, input_ids].map(|grid| [grid.len(), grid[0].len()]);
        let cause = format!("`attention_mask` has shape {mask:?}, and the prompts {ids:?}");
        return Err(Error::input(cause, remedy));
    }
    if let Some(value) = mask.iter().flatten().find(|value| !matches!(value, 0 | 1)) {
        return Err(Error::input(format!("`attention_mask` holds {value}"), remedy));
    }
    let prompt = |(row, (ids, mask)): (usize, (&Vec<i64>, &Vec<i64>))| {
        let mask = &mask[..ids.len()];
        let kept: Vec<_> = ids.iter().zip(mask).filter(|x| *x.1 == 1).map(|x| *x.0).collect();
        let (left, right) = margins(mask, |&bit| bit == 0);
        Ok(Prompt::plain(&kept, row, reading.vocabulary)?.padded(ids, left, right))
    };
    pairs().enumerate().map(prompt).collect()
}

/// How many values at each end are padding. If all are, they count as on the left.
fn margins(values: &[i64], is_padding: impl Fn(&i64) -> bool) -> (usize, usize) {
    let left = values.iter().take_while(|value| is_padding(value)).count();
    (left, values[left..].iter().rev().take_while(|value| is_padding(value)).count())
}

/// Without a mask, padding is told by its id. Where that id could be a token that the device
/// attended to, `outputs` decide: it stays only if that predicts them much better.
pub fn unmasked_prompts(
    input_ids: &Grid,
    outputs: Option<(&Grid, Option<&Logits>)>,
    reading: &mut Reading,
) -> Result<Vec<Prompt>> {
    let vocabulary = reading.vocabulary;
    let strip = |row: usize, fillers: &[u32]| {
        let ids = &input_ids[row];
        let is_filler = |&id: &i64| id < 0 || fillers.iter().any(|&filler| id == i64::from(filler));
        let (mut left, right) = margins(ids, is_filler);
        let is_start = |id: i64| vocabulary.start_of_text.map(i64::from) == Some(id);
        if left > 0 && (left == ids.len() || is_start(ids[left - 1])) {
            left -= 1;
        }
        let prompt = Prompt::plain(&ids[left..ids.len() - right], row, vocabulary)?;
        Ok(prompt.padded(ids, left, right))
    };
    let strip_all = |fillers: &[u32]| -> Result<Vec<Prompt>> {
        (0..input_ids.len()).map(|row| strip(row, fillers)).collect()
    };
    let fillers = [&vocabulary.end_of_text[..], vocabulary.padding.as_slice(), &[0]].concat();
    let (whole, stripped) = (strip_all(&[])?, strip_all(&fillers[..fillers.len() - 1])?);
    // Id 0 is a common filler too, but only a run of it is evidence.
    let has_zeros = input_ids.iter().any(|ids| ids.starts_with(&[0, 0]) || ids.ends_with(&[0, 0]));
    let stripped = if has_zeros { strip_all(&fillers)? } else { stripped };
    let removed = |&row: &usize| whole[row].tokens.len() - stripped[row].tokens.len();
    let Some(row) = (0..whole.len()).max_by_key(removed).filter(|row| removed(row) > 0) else {
        return Ok(whole);
    };
    let is_padded = match outputs {
        Some((tokens, logits)) => {
            let misfit = |prompt: &Prompt| misfit(prompt, &tokens[row], logits, row, reading);
            misfit(&stripped[row])? <= 2.0 * misfit(&whole[row])?
        }
        None => removed(&row) > 1 || (0..whole.len()).any(|row| removed(&row) == 0),
    };
    if !is_padded {
        return Ok(whole);
    }
    reading.note("the capture has no attention_mask, so padding is told by its token id");
    Ok(stripped)
}

fn misfit(
    prompt: &Prompt,
    tokens: &[i64],
    logits: Option<&Logits>,
    row: usize,
    reading: &Reading,
) -> Result<f32> {
    if let Some(logits) = logits {
        return Ok(distance(&logits.read(row, 0)?, &reading.expected(&prompt.tokens, 1)?[0]));
    }
    let known =
        |&id: &i64| u32::try_from(id).ok().filter(|&id| (id as usize) < reading.vocabulary.size);
    let tokens: Vec<u32> = tokens.iter().take(DECIDING_STEPS).map_while(known).collect();
    let context = [&prompt.tokens[..], &tokens].concat();
    let expected = reading.expected(&context, tokens.len() + 1)?;
    Ok(expected.iter().zip(tokens).map(|(logits, token)| regret(logits, token)).sum())
}

pub fn free_rows(
    prompts: Vec<Prompt>,
    mut tokens: Grid,
    logits: Option<&Logits>,
    reading: &mut Reading,
) -> Result<Vec<Row>> {
    let room = |(row, ids): (usize, &Vec<i64>)| {
        logits.map_or(ids.len(), |it| it.steps(row).min(ids.len()))
    };
    reading.planned_steps = tokens.iter().enumerate().map(room).collect();
    let longest = tokens.iter().map(Vec::len).max().unwrap_or(0);
    for row in &mut tokens {
        row.truncate(row.iter().rposition(|&id| id >= 0).map_or(0, |last| last + 1));
    }
    let vocabulary = reading.vocabulary;
    let mut stops = [&vocabulary.end_of_text[..], &reading.options.stop_tokens].concat();
    if let Some(stop) = undeclared_stop(&tokens, logits, &stops, vocabulary)? {
        reading.note(format!("rows are padded after token {stop}, which is taken to end them"));
        stops.push(stop);
    }
    let batch = prompts.len();
    let row = |(slot, (prompt, ids)): (usize, (Prompt, Vec<i64>))| {
        if ids.is_empty() {
            let cause = format!("row {slot} has no tokens");
            return Err(Error::input(cause, "leave idle rows out of the capture"));
        }
        // Past an id that the model lacks, what the device was fed is unknown.
        let is_unknown = |&id: &i64| id < 0 || id >= vocabulary.size as i64;
        let known = ids.iter().position(is_unknown).map_or(ids.len(), |unknown| unknown + 1);
        let kept = &ids[..length(&ids, &stops).min(known)];
        let tokens: Vec<u32> = kept.iter().map(|&id| id.try_into().unwrap_or(u32::MAX)).collect();
        let ended_early =
            tokens.len() < longest && vocabulary.end_of_text.contains(&tokens[tokens.len() - 1]);
        Ok(Row { ended_early, ..prompt.into_row(slot, batch, tokens, reading) })
    };
    let rows: Vec<Row> =
        prompts.into_iter().zip(tokens).enumerate().map(row).collect::<Result<_>>()?;
    // The judge knows only the model's own stop tokens.
    stops.retain(|stop| !vocabulary.end_of_text.contains(stop));
    for (row, planned) in rows.iter().zip(&mut reading.planned_steps) {
        if row.tokens.last().is_some_and(|last| stops.contains(last)) {
            *planned = row.steps();
        }
    }
    Ok(rows)
}

/// Where the run of equal ids that ends a row begins.
fn tail_start(ids: &[i64]) -> usize {
    ids.iter().rposition(|id| Some(id) != ids.last()).map_or(0, |other| other + 1)
}

/// A row ends at a stop token after which there is only filler. One that goes on past a stop
/// token was told to, and is judged whole.
fn length(ids: &[i64], stops: &[u32]) -> usize {
    let is_stop = |&at: &usize| stops.iter().any(|&stop| ids[at] == i64::from(stop));
    let tail = tail_start(ids);
    (tail.saturating_sub(1)..=tail).find(is_stop).map_or(ids.len(), |stop| stop + 1)
}

/// A token that only padding ever follows. A sampler stuck on the padding id looks much the same,
/// so the token must be a usual one to stop on, or end rows at different steps.
fn undeclared_stop(
    tokens: &Grid,
    logits: Option<&Logits>,
    stops: &[u32],
    vocabulary: &Vocabulary,
) -> Result<Option<u32>> {
    let fillers = [&vocabulary.end_of_text[..], vocabulary.padding.as_slice(), &[0]].concat();
    let was_picked = |row, step, token| -> Result<bool> {
        let Some(logits) = logits else { return Ok(false) };
        let values = logits.read(row, step)?;
        Ok(values.iter().any(|value| value.is_nan()) || argmax(&values) == token)
    };
    let mut ends = HashMap::<i64, HashSet<usize>>::new();
    let mut continued = HashSet::<i64>::new();
    for (row, ids) in tokens.iter().enumerate().filter(|(_, ids)| !ids.is_empty()) {
        let tail = tail_start(ids);
        let is_padded = match fillers.iter().find(|&&filler| ids[tail] == i64::from(filler)) {
            Some(&filler) if tail > 0 => !was_picked(row, tail, filler)?,
            _ => false,
        };
        let last = if is_padded { tail - 1 } else { ids.len() - 1 };
        continued.extend(&ids[..last]);
        if is_padded {
            ends.entry(ids[last]).or_default().insert(tail);
        }
    }
    let is_stop = |(id, steps): (i64, HashSet<usize>)| {
        let id = u32::try_from(id).ok().filter(|_| !continued.contains(&id))?;
        let is_likely = steps.len() > 1 || vocabulary.usual_stops.contains(&id);
        (is_likely && !stops.contains(&id)).then_some(id)
    };
    Ok(ends.into_iter().filter_map(is_stop).min())
}
