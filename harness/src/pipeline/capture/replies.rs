//! Saved API traffic: a row for each completion that can be judged.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::Path;

use super::fields::{MAX_ROWS, check_size};
use super::reading::Reading;
use super::reply_row::{Candidate, Speller};
use super::skipped::Skipped;
use super::{Capture, precision, reply_prompt, stage};
use crate::data::api::log::{self, Exchange};
use crate::data::api::{Input, Reply};
use crate::data::{Call, Pass, Picks, Row, Sampling, ScoreSource, Scores, Trace};
use crate::device::openai::spelling::Spelling;
use crate::support::{Error, Result, input, interrupt, words};

const LARGEST_FILE: u64 = 1 << 30;
/// How far into a file its first whole line is looked for.
const HEAD_BYTES: u64 = 1 << 20;

pub struct Saved(pub Vec<Vec<Scores>>);

impl ScoreSource for Saved {
    fn read(&self, row: usize, step: usize) -> Result<Scores> {
        Ok(self.0[row].get(step).cloned().unwrap_or_default())
    }
}

/// Whether the file is text, in any encoding, with a JSON object near its start.
pub fn is_json(path: &Path) -> bool {
    let mut head = Vec::new();
    let read =
        path.is_file().then(|| std::fs::File::open(path)?.take(HEAD_BYTES).read_to_end(&mut head));
    // A safetensors file starts with a length, which may look like a brace.
    let is_binary = matches!(
        head[..],
        [_, _, _, _, 0, 0, 0, 0, ..] | [0x80 | 0x93, ..] | [0x1f, 0x8b, ..] | [b'P', b'K', 3, ..]
    ) || head.starts_with(b"_logits_");
    let visible = Vec::from_iter(head.into_iter().filter(u8::is_ascii_graphic));
    read.is_some()
        && !is_binary
        && (visible.starts_with(b"{") || visible.windows(2).any(|it| it == b"{\""))
}

pub fn read(path: &Path, reading: Reading) -> Result<Capture> {
    let exchanges = log::read(&input::read_lines(path, LARGEST_FILE)?, MAX_ROWS)?;
    judgeable(exchanges, reading)
}

pub fn judgeable(exchanges: Vec<Exchange>, mut reading: Reading) -> Result<Capture> {
    let (requests, mut skipped) = (exchanges.len(), Skipped::default());
    let candidates = candidates(exchanges, &mut skipped, &mut reading)?;
    let stage = stage::find(&candidates, &mut reading)?;
    let unstated = stage::unstated_temperature(&candidates, &reading)?;
    let (mut rows, mut all_scores) = (Vec::<Row>::new(), Vec::new());
    let (mut unpicked, mut narrowed) = (Vec::new(), Vec::new());
    for mut candidate in candidates {
        let (sampler, place) = (&candidate.sampler, &candidate.row.prompt);
        let divisor = unstated.filter(|_| candidate.may_be_processed && !sampler.knows_temperature);
        let under =
            if candidate.may_be_processed { stage.of(sampler.settings) } else { Sampling::PLAIN };
        let scores =
            candidate.scores.drain(..).filter(|_| sampler.spares(stage) && divisor.is_none());
        candidate.scores = scores.map(|scores| scores.taken_under(under)).collect();
        let obstacle = sampler.obstacle().filter(|_| !reading.options.forced);
        match (candidate.row.call.picks, obstacle) {
            (Picks::Unknown, _) if !candidate.has_scores() => {
                skipped.add(place, nothing_to_judge(obstacle, divisor));
                continue;
            }
            (Picks::Unknown, Some(obstacle)) => unpicked.push(obstacle.to_owned()),
            (Picks::Narrowed, Some(obstacle)) => narrowed.push(obstacle.to_owned()),
            _ => {}
        }
        reading.planned_steps.push(candidate.planned);
        rows.push(Row { batch: requests, ..candidate.row });
        all_scores.push(candidate.scores);
    }
    if rows.is_empty() {
        let empty = || Error::input("it holds no replies", "save one JSON object on each line");
        return Err(skipped.into_error().unwrap_or_else(empty));
    }
    let judged = rows.chunk_by(|a, b| a.slot == b.slot).count();
    let dtype = precision::choose(None, &[], &mut reading);
    if judged < requests {
        reading.note(format!("{judged} of {} could be judged", words::count(requests, "request")));
    }
    let gaps = [
        gap("The picks of", &unpicked, "only their log-probabilities are judged"),
        gap(
            "The filters of",
            &narrowed,
            "their picks need only be no wilder than the temperature allows",
        ),
    ];
    Ok(Capture {
        not_checked: skipped.sentences().chain(gaps.into_iter().flatten()).collect(),
        doubt: (2 * judged < requests)
            .then(|| format!("Most of the log: {} of {requests} requests", requests - judged)),
        ..reading.finish(Trace { rows, scores: Box::new(Saved(all_scores)) }, dtype)
    })
}

/// `obstacles` has one for each row.
fn gap(what: &str, obstacles: &[String], instead: &str) -> Option<String> {
    let (rows, distinct) = (words::count(obstacles.len(), "row"), BTreeSet::from_iter(obstacles));
    (!obstacles.is_empty())
        .then(|| format!("{what} {rows}, because of {}: {instead}", words::list(distinct)))
}

fn nothing_to_judge(obstacle: Option<&str>, divisor: Option<f32>) -> Error {
    match (divisor, obstacle) {
        (Some(divisor), _) => Error::input(
            format!("its log-probabilities come after an unstated temperature of about {divisor}"),
            "give --temperature; if none was set, the engine scales its logits wrongly",
        ),
        (None, Some(obstacle)) => Error::inconclusive(
            format!(
                "because of {obstacle} its picks cannot be judged, and it has no log-probabilities that can"
            ),
            "ask for logprobs, and give the server's default as --temperature",
        ),
        (None, None) => Error::input(
            "forced tokens say nothing without log-probabilities",
            "save those too, or leave --forced out",
        ),
    }
}

fn candidates(
    exchanges: Vec<Exchange>,
    skipped: &mut Skipped,
    reading: &mut Reading,
) -> Result<Vec<Candidate>> {
    let tokenizer = reading.vocabulary.tokenizer.ok_or_else(|| {
        Error::input(
            "replies cannot be read without the model's tokenizer.json",
            "add it to the model's folder",
        )
    })?;
    let speller = Speller { tokenizer, spelling: Spelling::new(tokenizer.inner().clone()) };
    let base_name =
        |name: &str| name.rsplit('/').find(|it| !it.is_empty()).unwrap_or(name).to_lowercase();
    let own_name = base_name(&reading.vocabulary.model);
    let is_own = |reply: &Reply| reply.model.as_deref().map(|name| base_name(name) == own_name);
    // A gateway may serve several models, but a server may also go by any name.
    let mut replies = exchanges.iter().flat_map(|it| it.replies.iter().flatten());
    let names_models = replies.any(|reply| is_own(reply) == Some(true));

    let (mut candidates, mut encoded, mut tokens) = (Vec::new(), 0, 0);
    for (slot, Exchange { line, id, request, replies }) in exchanges.into_iter().enumerate() {
        interrupt::check()?;
        let place = Call::place(line, id.as_deref());
        let replies = replies.map_err(|error| skipped.add(&place, error)).unwrap_or_default();
        for reply in replies {
            let is_encoded = reply.prompt_ids.is_none()
                && matches!(request.input(reply.choice), Some(Input::Text(_) | Input::Chat(_)));
            let is_unchecked = is_encoded && reply.prompt_count.is_none();
            let prompt = match names_models && is_own(&reply) == Some(false) {
                true => Err(Error::input("another model answered", "check its replies apart")),
                false => reply_prompt::ids(&request, &reply, slot, tokenizer, reading),
            };
            let Ok(prompt) = prompt.map_err(|error| skipped.add(&place, error)) else { continue };
            let of_prompt = speller.prompt_row(&reply, &prompt, reading);
            let own = speller.row(&request, reply, prompt, reading);
            let own = own.map_err(|error| of_prompt.is_none().then(|| skipped.add(&place, error)));
            encoded += usize::from(is_unchecked && own.is_ok());
            let named = [(of_prompt, format!("the prompt of {place}")), (own.ok(), place.clone())];
            for (candidate, name) in named {
                let Some(mut candidate) = candidate else { continue };
                let row = &mut candidate.row;
                (row.slot, row.prompt) = (slot, name);
                (row.call.line, row.call.id) = (Some(line), id.clone());
                if reading.options.forced {
                    (row.pass, row.forced) = (Pass::Forced, Some(row.tokens.clone()));
                }
                tokens += row.prompt_tokens.len() + row.steps();
                candidates.push(candidate);
            }
            check_size(candidates.len(), tokens / 2)?;
        }
    }
    if encoded > 0 {
        let prompts = words::count(encoded, "prompt");
        reading.note(format!("{prompts} had no token ids and no count, so the server is taken to tokenise as the model's files say"));
    }
    Ok(candidates)
}
