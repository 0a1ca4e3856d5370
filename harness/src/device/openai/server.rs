//! Finds out what a server is, and gets whole rows from it.

use serde_json::Value;

use super::client::{Client, Refusal};
use super::dialect::{Api, Dialect};
use super::reply::{Logprobs, Reply};
use super::spelling::Spelling;
use crate::data::{Admission, Failure, FailureKind, Options, Outcome, Output, Sampling, Scores};
use crate::support::Result;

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
}

impl Server {
    /// Settles on the richest request that the server accepts, and says what logprobs that gets.
    pub fn negotiate(&mut self, logprobs: Option<usize>) -> Outcome<Logprobs> {
        let counts = logprobs.map_or_else(|| [&LOGPROB_COUNTS[..], &[0]].concat(), |n| vec![n]);
        let dialects = [Api::Extended, Api::Strict]
            .map(|api| counts.iter().map(move |&logprobs| Dialect { api, logprobs }));
        let mut pending: Vec<_> = dialects.into_iter().flatten().rev().collect();
        let mut first_failure = None;
        while let Some(dialect) = pending.pop() {
            self.dialect = dialect;
            let refusal = match self.probe() {
                Ok(reply) if reply.from_llama_cpp => return self.negotiate_with_llama_cpp(),
                Ok(reply) => return Ok(reply.logprobs),
                Err(refusal) if refusal.is_nan() => return Ok(Logprobs::Real),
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

    fn negotiate_with_llama_cpp(&mut self) -> Outcome<Logprobs> {
        self.dialect.api = Api::LlamaCppNative;
        if let Some(reply) = self.probe().ok().filter(|reply| !reply.steps.is_empty()) {
            return Ok(reply.logprobs);
        }
        self.dialect.api = Api::LlamaCpp;
        // Over `/v1`, only logprobs name the tokens.
        self.dialect.logprobs = self.dialect.logprobs.max(1);
        Ok(self.probe()?.logprobs)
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

    fn outputs(&self, reply: &Reply, sampling: Sampling) -> Vec<Output> {
        let scored = reply.logprobs == Logprobs::Real && self.dialect.scale_is_known(sampling);
        self.spelling.outputs(reply, scored)
    }

    /// A refusal does not say which of `steps` has NaN, so this bisects the request's length.
    fn until_nan(&self, prompt: &[u32], steps: usize, sampling: Sampling) -> Outcome<Vec<Output>> {
        let (mut sent, mut refused, mut outputs) = (0, steps, Vec::new());
        while sent + 1 < refused {
            let middle = sent.midpoint(refused);
            match self.request(prompt, middle, sampling) {
                Err(refusal) if refusal.is_nan() => refused = middle,
                reply => (sent, outputs) = (middle, self.outputs(&reply?, sampling)),
            }
        }
        outputs.truncate(sent);
        let scores = Scores::Top(vec![(0, f32::NAN)]);
        outputs.push(Output { scores, token: Some(0), ..Output::default() });
        Ok(outputs)
    }

    pub fn complete(&self, row: &Admission) -> Outcome<Completion> {
        let (mut outputs, mut text) = (Vec::new(), String::new());
        let mut context = row.prompt.clone();
        loop {
            let wanted = row.steps - outputs.len();
            let seed = row.sampling.seed.wrapping_add(outputs.len() as u64);
            let sampling = Sampling { seed, ..row.sampling };
            let reply = match self.request(&context, wanted, sampling) {
                Err(refusal) if refusal.is_nan() => {
                    outputs.extend(self.until_nan(&context, wanted, sampling)?);
                    return Ok(Completion { outputs, text: None });
                }
                reply => reply?,
            };
            text += &reply.text;
            let mut named = self.outputs(&reply, sampling);
            named.truncate(wanted);
            let count = named.len();
            context.extend(named.iter().filter_map(|output| output.token));
            outputs.extend(named);
            if count < wanted && reply.has_more_than(count, wanted) {
                // Only the reference can tell which tokens made the text, so it may use all the
                // steps. A server that stopped spent one on the end-of-text token.
                let steps = (row.steps - usize::from(reply.stopped)).max(outputs.len() + 1);
                outputs
                    .resize(steps, Output { token: Some(0), text_only: true, ..Output::default() });
                return Ok(Completion { outputs, text: Some(text) });
            }
            let at_end_of_text = context.last().filter(|_| count > 0).is_some_and(|&id| {
                reply.end_of_text || reply.stopped && self.spelling.is_special(id)
            });
            // End-of-text does not stop a row, so a server that stops there is asked to go on.
            if !at_end_of_text || outputs.len() == row.steps {
                let is_whole = outputs.len() == count && count == reply.made(wanted);
                return Ok(Completion { outputs, text: is_whole.then_some(text) });
            }
        }
    }
}
