//! A server, and single requests to it.

use std::collections::BTreeSet;
use std::sync::{Mutex, OnceLock, PoisonError};

use serde_json::Value;

use super::client::{Client, Refusal};
use super::dialect::{Api, Dialect};
use super::spelling::Spelling;
use crate::data::api::{self, Ending, Reply};
use crate::data::{Endpoints, Failure, FailureKind, Options, Sampling, Stage};

pub struct Server {
    pub client: Client,
    pub model: String,
    pub dialect: Dialect,
    pub endpoints: Endpoints,
    pub spelling: Spelling,
    pub timeout: Option<u64>,
    /// Found once a row needs it.
    pub stage: OnceLock<Option<Stage>>,
    /// What the server's refusals kept from being checked.
    gaps: Mutex<BTreeSet<String>>,
}

impl Server {
    pub fn new(client: Client, model: String, spelling: Spelling, timeout: Option<u64>) -> Self {
        let dialect = Dialect { api: Api::Extended, logprobs: None };
        let (endpoints, stage, gaps) = Default::default();
        Self { client, model, dialect, endpoints, spelling, timeout, stage, gaps }
    }

    pub fn leave_unchecked(&self, what: &str) {
        self.gaps.lock().unwrap_or_else(PoisonError::into_inner).insert(what.to_owned());
    }

    pub fn unchecked(&self) -> BTreeSet<String> {
        self.gaps.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// How long a request for `steps` may take.
    pub fn seconds(&self, steps: u64) -> u64 {
        self.timeout.unwrap_or(Options::DEFAULT_TIMEOUT + steps)
    }

    pub fn request(
        &self,
        prompt: &[u32],
        steps: usize,
        sampling: Sampling,
    ) -> Result<Reply, Refusal> {
        self.send(self.dialect.path(), self.dialect.request(&self.model, prompt, steps, sampling))
    }

    /// A request that is refused is sent again without its seed, as sglang-neuron's host sampler needs.
    pub fn send(&self, path: &str, mut body: Value) -> Result<Reply, Refusal> {
        let seconds = self.seconds(body["max_tokens"].as_u64().unwrap_or(0));
        let reply = self.client.call(path, Some(&body), seconds).and_then(|json| self.read(&json));
        let has_seed = body.as_object_mut().and_then(|it| it.shift_remove("seed")).is_some();
        match reply {
            Err(refusal) if refusal.is_of_request() && has_seed => self.send(path, body),
            reply => reply,
        }
    }

    fn read(&self, json: &Value) -> Result<Reply, Refusal> {
        let reply = api::replies(json).into_iter().next();
        // SGLang can answer a request that it did not admit with an empty completion.
        let is_aborted = json["choices"][0]["finish_reason"] == "abort";
        let is_given = |it: &Reply| {
            !is_aborted && (!it.is_empty() || it.ending != Ending::Unstated || it.count.is_some())
        };
        reply.filter(is_given).ok_or_else(|| {
            let address = &self.client.address;
            let said: String = address.scrub(&json.to_string()).chars().take(400).collect();
            let failure = Failure::with_remedy(
                FailureKind::Protocol,
                format!("{} did not answer with a completion: {said}", address.root),
                "check that --url is an OpenAI-compatible server",
            );
            Refusal { status: is_aborted.then_some(400), failure }
        })
    }
}
