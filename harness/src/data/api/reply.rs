//! One completion, in the same shape whichever server made it and whether or not it was streamed.

use serde_json::Value;

use super::steps::{self, Logprobs, Name, Step};

/// The kind of server, recognised by the fields that only it writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Server {
    /// Saved tokens or text that are in no server's format.
    #[default]
    None,
    Unknown,
    LlamaCpp,
    Ollama,
    Sglang,
    Tgi,
    Vllm,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ending {
    /// The reply does not say, or its stream was cut off.
    #[default]
    Unstated,
    Limit,
    /// The reply ended before its length limit, and the server does not say at which stop.
    Stop,
    EndOfText,
    StopString,
}

#[derive(Clone, Debug, Default)]
pub struct Reply {
    pub id: Option<String>,
    /// Its index among the completions of one request.
    pub choice: usize,
    /// It is a chunk of a stream, or was joined from chunks.
    pub is_streamed: bool,
    /// It holds all that its stream has made so far.
    pub is_cumulative: bool,
    pub server: Server,
    pub model: Option<String>,
    /// In seconds since 1970.
    pub created: Option<i64>,
    /// The sampler's settings, from a server that repeats them.
    pub settings: Value,
    /// Empty if the server gave only text.
    pub steps: Vec<Step>,
    /// Where the server lists them apart from `steps`.
    pub(super) ids: Vec<u32>,
    pub logprobs: Logprobs,
    /// Some of its tokens were put there by a tool or a user, and not picked.
    pub has_given_tokens: bool,
    /// It has more or fewer log-probabilities than tokens.
    pub is_uneven: bool,
    pub text: String,
    pub reasoning: String,
    pub calls_tools: bool,
    /// How many tokens the server says that it made.
    pub count: Option<usize>,
    pub ending: Ending,
    /// The text that the server tokenised.
    pub prompt_text: Option<String>,
    pub prompt_ids: Option<Vec<u32>>,
    pub prompt_count: Option<usize>,
    /// One for each of the prompt's tokens, or none.
    pub prompt_steps: Vec<Step>,
}

impl Reply {
    pub fn of_text(text: &str) -> Self {
        Self { text: text.to_owned(), ..Self::default() }
    }

    /// Takes in the next chunk of its stream.
    pub(super) fn append(&mut self, chunk: Self) {
        if chunk.is_cumulative {
            (self.steps, self.ids, self.text) = Default::default();
        }
        self.is_streamed = true;
        self.steps.extend(chunk.steps);
        self.ids.extend(chunk.ids);
        self.text += &chunk.text;
        self.reasoning += &chunk.reasoning;
        self.calls_tools |= chunk.calls_tools;
        self.server = self.server.max(chunk.server);
        self.ending = self.ending.max(chunk.ending);
        self.count = chunk.count.or(self.count);
        self.prompt_count = chunk.prompt_count.or(self.prompt_count);
        self.prompt_ids = self.prompt_ids.take().or(chunk.prompt_ids);
        if !chunk.settings.is_null() {
            self.settings = chunk.settings;
        }
    }

    /// Joins the ids to the logprobs, once all chunks are in.
    pub(super) fn finish(&mut self) {
        // With `echo`, the prompt's tokens come first, and the very first has no logprob.
        let is_echo =
            self.steps.first().is_some_and(|it| it.logprob.is_none() && it.top.is_empty())
                && self.steps.get(1).is_some_and(|it| it.logprob.is_some());
        let echoed = self.prompt_count.filter(|&count| {
            is_echo && self.count.and_then(|made| made.checked_add(count)) == Some(self.steps.len())
        });
        let echoed = Vec::from_iter(self.steps.drain(..echoed.unwrap_or(0)));
        if self.prompt_steps.is_empty() {
            self.prompt_steps = echoed;
        }
        self.logprobs = steps::classify(&self.steps);
        if !self.ids.is_empty() {
            self.steps = steps::align(&self.ids, std::mem::take(&mut self.steps));
        } else if self.logprobs == Logprobs::Placeholders {
            steps::read_ids_from_logprobs(&mut self.steps);
        }
        if self.logprobs != Logprobs::Real {
            self.steps.iter_mut().for_each(|step| (step.logprob, step.top) = (None, Vec::new()));
        }
        if steps::classify(&self.prompt_steps) != Logprobs::Real {
            self.prompt_steps.clear();
        }
    }

    /// The tokens of `prompt` from `start` on, as a reply, if the server scored them.
    pub fn of_prompt(&self, prompt: &[u32], start: usize) -> Option<Self> {
        let named = |(step, &id): (&Step, &u32)| {
            let token = Name::Id(id);
            let listed = step.top.iter().find(|(name, _)| *name == token).map(|it| it.1);
            Step { token: Some(token), logprob: step.logprob.or(listed), top: step.top.clone() }
        };
        let steps = self.prompt_steps.iter().zip(prompt).skip(start).map(named).collect();
        (self.prompt_steps.len() == prompt.len() && start < prompt.len()).then(|| Self {
            steps,
            logprobs: Logprobs::Real,
            ..Self::default()
        })
    }

    /// Whether it stopped at one of `strings`, or does not say that it did not.
    pub fn may_end_at(&self, strings: &[String]) -> bool {
        self.ending == Ending::StopString || self.ending == Ending::Stop && !strings.is_empty()
    }

    /// The text that whole tokens spell. A stop string can begin inside a token of the last word.
    pub fn readable_text(&self, was_cut: bool) -> &str {
        match was_cut {
            true => self.text.trim_end().trim_end_matches(|c: char| !c.is_whitespace()).trim_end(),
            false => &self.text,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.steps.is_empty() && self.ids.is_empty() && self.text.is_empty() && !self.is_parsed()
    }

    /// Whether the server parsed the output into parts, so that `text` is not all that the tokens
    /// spell.
    pub fn is_parsed(&self) -> bool {
        self.calls_tools || !self.reasoning.is_empty()
    }

    /// Whether the reply ended before its length limit.
    pub fn stopped(&self) -> bool {
        self.ending >= Ending::Stop
    }

    /// Whether `steps` has every token. llama.cpp lists none for part of a character, nor in a
    /// stream for a token whose text it holds back.
    pub fn lists_every_token(&self) -> bool {
        let is_trusted = !self.is_streamed && self.server != Server::LlamaCpp;
        !self.ids.is_empty() || self.count.map_or(is_trusted, |it| it <= self.steps.len())
    }

    /// Whether the server made more tokens than the `named` ones whose ids could be told.
    pub fn has_more_than(&self, named: usize, wanted: usize) -> bool {
        if self.steps.is_empty() {
            return !(self.stopped() && self.text.is_empty());
        }
        // Some servers count the end-of-text token that they stopped at, and do not list it.
        named < self.steps.len().max(self.made(wanted) - usize::from(self.stopped()))
    }

    /// How many tokens the server made when it was asked for `wanted`.
    pub fn made(&self, wanted: usize) -> usize {
        let listed = self.steps.len();
        self.count.unwrap_or(if listed == 0 { wanted } else { listed }).max(listed)
    }
}
