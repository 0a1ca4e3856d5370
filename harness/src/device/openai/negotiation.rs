//! Finds out what a server accepts, and what its logprobs mean.

use serde_json::json;

use super::client::Refusal;
use super::dialect::{Api, CHAT_PATH, Dialect};
use super::server::Server;
use crate::data::api::{self, Conversation, Logprobs, Reply};
use crate::data::{Outcome, Sampling, Stage};

/// vLLM's default limit, OpenAI's, sglang-neuron's, and no logprobs at all.
const RIVALS: [Option<usize>; 4] = [Some(20), Some(5), Some(0), None];
/// Short prompts trip some Neuron stacks, so even these have a few tokens.
const PROMPTS: [[u32; 4]; 3] = [[40, 41, 42, 43], [70, 45, 81, 52], [55, 88, 47, 66]];
/// A token that is likelier than this has much the same logprob under any settings.
const NEARLY_CERTAIN: f32 = -0.1;

impl Server {
    /// Settles on the richest request that the server accepts, and says what logprobs that gets.
    pub fn negotiate(&mut self, logprobs: Option<usize>, has_chat: bool) -> Outcome<String> {
        self.endpoints.takes_messages = has_chat;
        Ok(match self.settle_dialect(logprobs) {
            // A gateway may pass nothing but chat.
            Err(refusal) if has_chat && matches!(refusal.status, Some(404 | 405)) => {
                self.endpoints.refuses_ids = true;
                self.settle_dialect(logprobs)
            }
            found => found,
        }?)
    }

    pub fn scores_prompts(&self) -> bool {
        let scored =
            || self.send(self.dialect.path(), self.dialect.scoring(&self.model, &PROMPTS[0]));
        self.dialect.logprobs.is_some()
            && !self.dialect.is_llama_cpp()
            && scored().is_ok_and(|it| it.of_prompt(&PROMPTS[0], 1).is_some())
    }

    fn settle_dialect(&mut self, logprobs: Option<usize>) -> Result<String, Refusal> {
        let counts = logprobs.map_or(RIVALS.into(), |count| vec![Some(count).filter(|&it| it > 0)]);
        let dialects = [Api::Extended, Api::Strict]
            .map(|api| counts.iter().map(move |&logprobs| Dialect { api, logprobs }));
        let mut pending: Vec<_> = dialects.into_iter().flatten().rev().collect();
        let mut first_failure = None;
        while let Some(dialect) = pending.pop() {
            self.dialect = dialect;
            let refusal = match self.probe() {
                Ok(reply) if reply.server == api::Server::LlamaCpp => {
                    return self.negotiate_with_llama_cpp();
                }
                Ok(reply) => return Ok(self.logprobs_in(&reply)),
                Err(refusal) if refusal.is_nan() => return Ok("NaN".into()),
                Err(refusal) if refusal.is_of_output() => return self.negotiate_with_llama_cpp(),
                Err(refusal) => refusal,
            };
            match refusal.status {
                _ if refusal.is_of_request() => {}
                // A server that samples on the device can fail on any request for logprobs.
                Some(500) => {
                    pending.retain(|next| next.api == dialect.api && next.logprobs < Some(1))
                }
                _ => return Err(refusal),
            }
            first_failure.get_or_insert(refusal);
        }
        Err(first_failure.expect("at least one dialect was tried"))
    }

    fn negotiate_with_llama_cpp(&mut self) -> Result<String, Refusal> {
        self.dialect.api = Api::LlamaCppNative;
        match self.probe() {
            Ok(reply) if !reply.steps.is_empty() => return Ok(self.logprobs_in(&reply)),
            Err(refusal) if refusal.is_of_output() => return Ok("unknown".into()),
            _ => {}
        }
        self.dialect.api = Api::LlamaCpp;
        // Over `/v1`, only logprobs name the tokens.
        self.dialect.logprobs = self.dialect.logprobs.max(Some(1));
        Ok(self.logprobs_in(&self.probe()?))
    }

    fn probe(&self) -> Result<Reply, Refusal> {
        self.ask(&PROMPTS[0], 4, Sampling::GREEDY)
    }

    /// On whichever endpoint the server has.
    fn ask(&self, prompt: &[u32], steps: usize, sampling: Sampling) -> Result<Reply, Refusal> {
        if !self.endpoints.refuses_ids {
            return self.request(prompt, steps, sampling);
        }
        let question = json!({"role": "user", "content": format!("{prompt:?}")});
        let conversation = Conversation { messages: vec![question], ..Conversation::default() };
        self.send(CHAT_PATH, self.dialect.chat(&self.model, &conversation, steps, sampling))
    }

    fn logprobs_in(&self, reply: &Reply) -> String {
        match reply.logprobs {
            Logprobs::Real if reply.steps.iter().all(|step| step.top.len() < 2) => {
                "the chosen token's alone".into()
            }
            Logprobs::Real => format!("top {}", self.dialect.logprobs.unwrap_or(0)),
            Logprobs::Placeholders => "placeholders, so tokens alone are judged".into(),
            Logprobs::Absent => "none, so tokens alone are judged".into(),
        }
    }

    /// The settings under which the logprobs of a row with `sampling` are taken, if they are known.
    pub fn logprobs_under(&self, sampling: Sampling) -> Option<Sampling> {
        let is_moot = Stage::ALL.iter().all(|stage| stage.of(sampling) == Sampling::PLAIN);
        if is_moot || self.dialect.is_llama_cpp() {
            return Some(Sampling::PLAIN);
        }
        self.stage.get_or_init(|| self.find_stage()).map(|stage| stage.of(sampling))
    }

    /// A reply does not say where its logprobs were taken. But under settings that leave only the
    /// best token, its logprob is 0 if they came first, and else that of a greedy request.
    fn find_stage(&self) -> Option<Stage> {
        self.dialect.logprobs?;
        let best = |prompt: &[u32], sampling| {
            let reply = self.ask(prompt, 1, sampling).ok()?;
            Some(reply.steps.first()?.logprob.unwrap_or(0.0))
        };
        let greedy = PROMPTS.iter().filter_map(|it| Some((it, best(it, Sampling::GREEDY)?)));
        let greedy = Vec::from_iter(greedy.filter(|&(_, logprob)| logprob < NEARLY_CERTAIN));
        let comes_first = |sampling| {
            let is_moved = |&(prompt, raw): &(&[u32; 4], f32)| {
                Some((best(prompt, sampling)? - raw).abs() > -raw / 2.0)
            };
            let moved = greedy.iter().map(is_moved).collect::<Option<Vec<_>>>()?;
            let count = moved.iter().filter(|&&is_moved| is_moved).count();
            (2 * count != moved.len()).then_some(2 * count > moved.len())
        };
        if !comes_first(Sampling { temperature: 0.02, ..Sampling::PLAIN })? {
            return Some(Stage::Raw);
        }
        // A server that refuses top-p is never asked for it again.
        let is_filtered = comes_first(Sampling { top_p: 1e-4, ..Sampling::PLAIN }) == Some(true);
        Some(if is_filtered { Stage::Filtered } else { Stage::Tempered })
    }
}
