//! One saved reply as a row.

use super::Reading;
use super::reply_prompt::{self, BYTES_A_TOKEN};
use super::rows::Prompt;
use super::sampler::Sampler;
use crate::data::api::{Ending, Input, Reply, Request, Server};
use crate::data::{Call, Picks, Row, Sampling, Scores};
use crate::device::openai::spelling::Spelling;
use crate::model::Tokenizer;
use crate::support::{Error, Result};

/// A row whose scores are still as the server gave them.
pub struct Candidate {
    pub row: Row,
    /// Of the row's first steps.
    pub scores: Vec<Scores>,
    pub sampler: Sampler,
    /// Its server may take log-probabilities after the temperature.
    pub may_be_processed: bool,
    /// The steps that must be compared for none to count as missing.
    pub planned: usize,
}

impl Candidate {
    pub fn has_scores(&self) -> bool {
        self.scores.iter().any(|scores| *scores != Scores::Absent)
    }
}

pub struct Speller<'t> {
    pub tokenizer: &'t Tokenizer,
    pub spelling: Spelling,
}

impl Speller<'_> {
    /// The caller names the row.
    pub fn row(
        &self,
        request: &Request,
        mut reply: Reply,
        prompt: Vec<u32>,
        reading: &Reading,
    ) -> Result<Candidate> {
        let context = reading.vocabulary.context;
        let made = reply.made(0).max(reply.text.len() / BYTES_A_TOKEN);
        if made.saturating_add(prompt.len()) > context + 1 {
            let cause = format!(
                "it has {made} tokens after a prompt of {}, and the model's context is {context}",
                prompt.len()
            );
            return Err(Error::input(cause, "leave it out"));
        }
        if reply.is_uneven {
            let cause = "it has more or fewer log-probabilities than tokens";
            return Err(Error::input(
                cause,
                "give each token the log-probability with which it was picked",
            ));
        }
        self.take_echo_off(request, &mut reply, &prompt);
        let flags = reading.options.states_sampling.then_some(reading.options.sampling);
        let sampler = Sampler::of(request, &reply, flags, &reading.vocabulary.sampling_defaults)?;
        let is_forced = reading.options.forced;
        let (picks, sampling) =
            if is_forced { (Picks::Unknown, Sampling::GREEDY) } else { sampler.picks() };
        let outputs = self.spelling.outputs(&reply, Some(Sampling::PLAIN));
        let tokens = Vec::from_iter(outputs.iter().filter_map(|output| output.token));
        let named = tokens.len();

        let stop_strings = request.stop_strings();
        let was_cancelled = reply.is_streamed && reply.ending == Ending::Unstated;
        let call = Call {
            picks,
            was_cut: reply.may_end_at(&stop_strings) || was_cancelled,
            stop_strings,
            chat: reply_prompt::compared(request, &reply, self.tokenizer),
            ..Call::default()
        };
        let row = Prompt { tokens: prompt, padding: None }.into_row(0, 1, tokens, reading);
        let mut row = Row { slot_known: false, sampling, call, ..row };
        let mut planned = named;
        if !reply.has_more_than(named, 0) {
            row.text =
                Some(reply.text.clone()).filter(|text| !text.is_empty() && !reply.is_parsed());
            // A bare line may be the turns of a conversation, one after another.
            if !is_forced && (request.is_whole || reply.server != Server::None) {
                row.call.stop_tokens = request.stop_tokens(&reading.vocabulary.end_of_text);
            }
        } else if picks != Picks::Unknown {
            planned = self.go_on_by_text(&mut row, &reply, request)?;
        }
        if reply.is_parsed() || is_forced || request.filled().any(|key| key == "min_tokens") {
            row.call.stop_strings.clear();
        }
        // The one token of an empty reply was the end of the text, which the reference can judge.
        row.ended_early =
            reply.is_empty() && reply.stopped() && reply.count == Some(1) && !row.call.was_cut;
        if row.tokens.is_empty()
            && !row.ended_early
            && (picks != Picks::Unknown || reply.is_empty())
        {
            return Err(Error::inconclusive(
                "the reply is empty, or too short to read",
                "save replies with some text",
            ));
        }
        let scores = outputs.into_iter().map(|output| output.scores).collect();
        let may_be_processed = !matches!(reply.server, Server::LlamaCpp | Server::Ollama);
        Ok(Candidate { row, scores, sampler, may_be_processed, planned })
    }

    /// The prompt's own tokens as a row, if the server gave their log-probabilities.
    pub fn prompt_row(
        &self,
        reply: &Reply,
        prompt: &[u32],
        reading: &Reading,
    ) -> Option<Candidate> {
        let scored = reply.of_prompt(prompt, 1).filter(|_| reply.choice == 0)?;
        let outputs = self.spelling.outputs(&scored, Some(Sampling::PLAIN));
        let first = Prompt { tokens: prompt[..1].into(), padding: None };
        let row = first.into_row(0, 1, prompt[1..].into(), reading);
        let call = Call { picks: Picks::Unknown, ..Call::default() };
        (prompt.len() <= reading.vocabulary.context).then(|| Candidate {
            planned: row.steps(),
            row: Row { slot_known: false, sampling: Sampling::GREEDY, call, ..row },
            scores: outputs.into_iter().map(|output| output.scores).collect(),
            sampler: Sampler::of_settings(Sampling::GREEDY),
            may_be_processed: false,
        })
    }

    /// Some requests get the prompt back before the reply, or the message that the reply continues.
    fn take_echo_off(&self, request: &Request, reply: &mut Reply, prompt: &[u32]) {
        let echoes = ["echo", "return_full_text"].iter().any(|key| request.get(key) == true);
        let echo = match request.input(reply.choice) {
            Some(Input::Chat(chat)) => chat.begun().map(str::to_owned),
            Some(Input::Text(text)) if echoes => Some(text.clone()),
            _ => echoes.then(|| self.tokenizer.decode(prompt)),
        };
        if let Some(rest) = echo.and_then(|echo| reply.text.strip_prefix(&echo)) {
            reply.text = rest.to_owned();
        }
    }

    /// Leaves the tokens that the reply does not name for the reference to find from its text.
    /// Returns the steps that the row must then have.
    fn go_on_by_text(&self, row: &mut Row, reply: &Reply, request: &Request) -> Result<usize> {
        let named = row.steps();
        let text = reply.readable_text(row.call.was_cut);
        let spelled = self.tokenizer.encode(text, false)?.len();
        let made = reply.made(spelled);
        let is_chat = matches!(request.input(reply.choice), Some(Input::Chat(_)));
        // A parser may also take tokens out without leaving a trace, such as empty reasoning.
        let is_parsed =
            reply.is_parsed() || is_chat && !row.call.was_cut && made > spelled + spelled / 4 + 3;
        if is_parsed && named == 0 {
            return Err(Error::inconclusive(
                "the server parsed reasoning or a call of a tool out of the text, and gave no tokens",
                "ask for logprobs or for token ids",
            ));
        }
        if is_parsed || row.call.was_cut && text.len() <= self.tokenizer.decode(&row.tokens).len() {
            return Ok(named);
        }
        row.tokens.resize(made.max(named + 1), 0);
        (row.text, row.text_only_from) = (Some(text.to_owned()), Some(named));
        // A sampled row is followed only up to its first invalid byte.
        let is_broken = !row.sampling.is_greedy() && text.contains(char::REPLACEMENT_CHARACTER);
        let is_counted = reply.count.is_some() && !row.call.was_cut && !is_broken;
        Ok(if is_counted { made.saturating_sub(reply.stopped().into()) } else { named }.max(1))
    }
}
