//! Finds out what a server is, and gets whole rows from it.

use serde_json::Value;

use super::client::{Client, Refusal};
use super::dialect::{Api, Dialect};
use super::reply::{Logprobs, Reply};
use super::spelling::Spelling;
use crate::backend::{Admission, Failure, FailureKind, Options, Outcome, Output};
use crate::sampling::Sampling;

/// vLLM's default limit, and then OpenAI's.
const LOGPROB_COUNTS: [usize; 2] = [20, 5];
/// Short prompts trip some Neuron stacks, so even this one has a few tokens.
const PROBE_PROMPT: [u32; 4] = [40, 41, 42, 43];

pub struct Server {
    pub client: Client,
    pub model: String,
    pub dialect: Dialect,
    pub spelling: Spelling,
    pub timeout: Option<u64>,
}

#[derive(Default)]
pub struct Completion {
    pub outputs: Vec<Output>,
    /// The server's own text of exactly these tokens.
    pub text: Option<String>,
    /// The server made more tokens, but its reply does not tell which.
    pub unreadable: bool,
}

impl Server {
    /// Settles on the richest request that the server accepts, and returns its reply to one.
    pub fn negotiate(&mut self, logprobs: Option<usize>) -> Outcome<Reply> {
        let counts = logprobs.map_or_else(|| [&LOGPROB_COUNTS[..], &[0]].concat(), |n| vec![n]);
        let dialects = [Api::Extended, Api::Strict]
            .map(|api| counts.iter().map(move |&logprobs| Dialect { api, logprobs }));
        let mut pending: Vec<_> = dialects.into_iter().flatten().rev().collect();
        let mut first_failure = None;
        while let Some(dialect) = pending.pop() {
            self.dialect = dialect;
            let refusal = match self.probe() {
                Ok(reply) if reply.from_llama_cpp => return self.negotiate_with_llama_cpp(),
                Ok(reply) => return Ok(reply),
                Err(refusal) => refusal,
            };
            match refusal.status {
                Some(400 | 422 | 501) => {}
                // A server that samples on the device can fail on any request for logprobs.
                Some(500) => pending.retain(|next| next.api == dialect.api && next.logprobs == 0),
                _ => return Err(refusal.failure),
            }
            first_failure.get_or_insert(refusal.failure);
        }
        Err(first_failure.expect("at least one dialect was tried"))
    }

    fn negotiate_with_llama_cpp(&mut self) -> Outcome<Reply> {
        self.dialect.api = Api::LlamaCppNative;
        if let Some(reply) = self.probe().ok().filter(|reply| !reply.steps.is_empty()) {
            return Ok(reply);
        }
        self.dialect.api = Api::LlamaCpp;
        // Over `/v1`, only logprobs name the tokens.
        self.dialect.logprobs = self.dialect.logprobs.max(1);
        Ok(self.probe()?)
    }

    fn probe(&self) -> Result<Reply, Refusal> {
        self.request(&PROBE_PROMPT, 4, Sampling::GREEDY)
    }

    fn request(&self, prompt: &[u32], steps: usize, sampling: Sampling) -> Result<Reply, Refusal> {
        let body = self.dialect.request(&self.model, prompt, steps, sampling);
        let seconds = self.timeout.unwrap_or(Options::DEFAULT_TIMEOUT + steps as u64);
        let json = self.client.call(self.dialect.path(), Some(&body), seconds)?;
        Reply::parse(&json).ok_or_else(|| Refusal { status: None, failure: self.puzzle(&json) })
    }

    fn puzzle(&self, json: &Value) -> Failure {
        let address = &self.client.address;
        let said: String = address.scrub(&json.to_string()).chars().take(400).collect();
        Failure::with_remedy(
            FailureKind::Protocol,
            format!("{} did not answer with a completion: {said}", address.root),
            "check that --url is an OpenAI-compatible server",
        )
    }

    pub fn complete(&self, row: &Admission) -> Outcome<Completion> {
        let mut completion = Completion::default();
        let mut context = row.prompt.clone();
        loop {
            let wanted = row.steps - completion.outputs.len();
            let seed = row.sampling.seed.wrapping_add(completion.outputs.len() as u64);
            let sampling = Sampling { seed, ..row.sampling };
            let reply = self.request(&context, wanted, sampling)?;
            let made = reply.made(wanted);
            let mut outputs = if reply.steps.is_empty() {
                self.outputs_from_text(&context, &reply, wanted, sampling)?
            } else {
                let scored = reply.logprobs == Logprobs::Real;
                self.spelling.outputs(&reply, scored && self.dialect.scale_is_known(sampling))
            };
            outputs.truncate(wanted);
            context.extend(outputs.iter().filter_map(|output| output.token));
            // Some servers count the end-of-text token that they stopped at, and do not list it.
            let listed =
                if reply.stopped { reply.steps.len().max(made.saturating_sub(1)) } else { made };
            completion.unreadable = outputs.len() < listed.min(wanted);
            let is_whole = completion.outputs.is_empty() && outputs.len() == made;
            completion.text = is_whole.then_some(reply.text);
            let last = outputs.last().and_then(|output| output.token);
            let at_end_of_text = last.is_some_and(|id| {
                reply.end_of_text || reply.stopped && self.spelling.is_special(id)
            });
            completion.outputs.extend(outputs);
            // End-of-text does not stop a row, so a server that stops there is asked to go on.
            if completion.unreadable || !at_end_of_text || completion.outputs.len() == row.steps {
                return Ok(completion);
            }
        }
    }

    /// A text may not encode back into the tokens that made it; a shorter one more often does.
    fn outputs_from_text(
        &self,
        prompt: &[u32],
        reply: &Reply,
        mut steps: usize,
        sampling: Sampling,
    ) -> Outcome<Vec<Output>> {
        let read = |reply: &Reply, steps| {
            let made = reply.made(steps);
            let unshown_end = made.checked_sub(1).filter(|_| reply.stopped);
            (self.spelling.retokenized(&reply.text, made))
                .or_else(|| self.spelling.retokenized(&reply.text, unshown_end?))
        };
        let mut ids = read(reply, steps);
        while ids.is_none() && steps > 1 {
            steps /= 2;
            ids = read(&self.request(prompt, steps, sampling)?, steps);
        }
        let output = |id| Output { token: Some(id), ..Output::default() };
        Ok(ids.into_iter().flatten().map(output).collect())
    }
}
