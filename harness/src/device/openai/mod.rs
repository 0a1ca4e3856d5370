//! Any OpenAI-compatible server. A row is one request, so there is no forcing and no known slot.

mod address;
mod chat;
mod client;
mod completion;
mod dialect;
mod launch;
mod negotiation;
pub mod prompt;
mod server;
mod settings;
pub mod spelling;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::address::{Address, KEY_VARIABLE};
use self::client::Client;
use self::completion::Completion;
use self::launch::Launched;
use self::server::Server;
use self::spelling::Spelling;
use crate::data::{
    Admission, Backend, Capabilities, Chat, Declared, Description, Failure, FailureKind, Feed,
    LongRope, Outcome, Output, Row, Session, Setup, Shape,
};
use crate::device::{BuiltIn, Kind, releases};
use crate::model::Model;
use crate::support::{Error, Progress, Result};

const SECONDS_FOR_METADATA: u64 = 30;
/// vLLM's first engine dies when it is asked for the logprobs of a prompt that it has cached.
const VLLM_WITHOUT_V0: [u64; 2] = [0, 11];
const PROMPT_CACHE: &str = "llama.cpp's prompt cache, which only `nightly` and `sweep` turn on";
const CHAT_ENDPOINT: &str =
    "The chat endpoint, with its template and tokenizer: `logitdiff run chat` calls it";
const NO_TOOLS: &str = "Tools: the model's chat template has no place for them";
const PARSERS: &str = "Parsers of tool calls and of reasoning";

pub const KIND: Kind = Kind::of::<OpenAiOptions>();
inventory::submit!(KIND);

#[derive(Default, Serialize, Deserialize, clap::Args)]
#[serde(default)]
struct OpenAiOptions {
    /// openai: the server's address, with or without /v1
    #[arg(long)]
    url: Option<String>,

    /// openai: starts the server at --url, which is stopped afterwards; {model} is the model's folder
    #[arg(long, value_name = "COMMAND")]
    server_command: Option<String>,

    /// openai: the model's name on the server [default: found from its list]
    #[arg(long, value_name = "NAME")]
    served_model: Option<String>,

    /// openai: how many logprobs to ask for at each step [default: 20, or what the server allows]
    #[arg(long, value_name = "K")]
    logprobs: Option<usize>,
}

impl BuiltIn for OpenAiOptions {
    const NAME: &str = "openai";
    const ABOUT: &str = "An OpenAI-compatible server";
    const SHARED: &[&str] = &["timeout"];

    fn connect<'m>(self, setup: &Setup, model: &'m Model) -> Result<Box<dyn Backend + 'm>> {
        let key = std::env::var(KEY_VARIABLE).ok();
        let spelling = Spelling::new(match &model.tokenizer {
            Some(tokenizer) => tokenizer.inner().clone(),
            // Servers that give ids need none.
            None => tokenizers::Tokenizer::new(tokenizers::models::bpe::BPE::default()),
        });
        let mut backend = OpenAi::connect(setup, key.as_deref(), spelling)?;
        let length = backend.context.filter(|_| backend.chooses_rope_once);
        if let Some((length, switch)) = length.zip(model.rope_switch()) {
            let long_rope =
                Some(if length as usize > switch { LongRope::Long } else { LongRope::Short });
            backend.description.numerics = Some(Declared { long_rope, ..Declared::default() });
        }
        if setup.has_chat
            && !model.tokenizer.as_ref().is_some_and(|it| it.template_mentions("tools"))
        {
            backend.server.leave_unchecked(NO_TOOLS);
        }
        Ok(Box::new(OpenAi { model: Some(model), ..backend }))
    }
}

struct OpenAi<'m> {
    /// For the chat endpoint.
    model: Option<&'m Model>,
    server: Server,
    description: Description,
    /// The most tokens in a row, where the server says.
    context: Option<u64>,
    /// It chooses long RoPE's factors by that length, for all rows.
    chooses_rope_once: bool,
    _launched: Option<Launched>,
}

impl OpenAi<'_> {
    fn connect(setup: &Setup, key: Option<&str>, spelling: Spelling) -> Result<Self> {
        let (options, timeout) =
            (setup.options.read::<OpenAiOptions>()?, setup.options.get("timeout"));
        let url = options.url.as_deref().ok_or_else(|| {
            Error::input(
                "the openai backend needs --url",
                "for example --url http://localhost:8000",
            )
        })?;
        let client = Client::new(Address::parse(url, key)?);
        let start = |command| Launched::start(command, setup, &client);
        let _launched = options.server_command.as_deref().map(start).transpose()?;
        let seconds = timeout.unwrap_or(SECONDS_FOR_METADATA);
        let listing = match client.call("/v1/models", None, seconds) {
            Err(refusal) if matches!(refusal.status, Some(404 | 405 | 501)) => Value::Null,
            listing => listing.map_err(Failure::from)?,
        };
        let (model, card) = choose_model(&listing, setup, &client.address)?;
        if card["meta"]["n_vocab"].as_u64().is_some_and(|size| size != setup.vocabulary as u64) {
            return Err(Error::input(
                format!(
                    "the server's model has {} tokens, and {} has {}",
                    card["meta"]["n_vocab"], setup.model, setup.vocabulary
                ),
                "name the model that the server runs with --model",
            ));
        }
        let mut server = Server::new(client, model, spelling, timeout);
        let logprobs = server.negotiate(options.logprobs, setup.has_chat)?;
        server.leave_unchecked(if setup.has_chat { PARSERS } else { CHAT_ENDPOINT });
        let owner = card["owned_by"].as_str().unwrap_or("unknown");
        let mut told = settings::ask(&server.client, card);
        let release = told.versions.get("vllm").map(|it| releases::version::numbers(it));
        let may_crash = owner == "vllm" && release.is_none_or(|it| it[..] < VLLM_WITHOUT_V0[..]);
        server.endpoints.scores_prompts = !setup.has_chat && !may_crash && server.scores_prompts();
        let address = &server.client.address;
        let facts = [
            ("url", address.root.clone()),
            ("server", address.scrub(owner)),
            ("served_model", address.scrub(&server.model)),
            ("logprobs", logprobs),
        ];
        told.facts.extend(facts.map(|(name, value)| (name.into(), value)));
        let description = Description {
            name: "openai".into(),
            versions: told.versions,
            facts: told.facts,
            ..Description::default()
        };
        let context = card["max_model_len"].as_u64().or(card["meta"]["n_ctx"].as_u64());
        let chooses_rope_once = ["vllm", "llamacpp"].contains(&owner);
        Ok(Self { model: None, server, description, context, chooses_rope_once, _launched })
    }
}

/// The name to put in requests, and the server's entry for it.
fn choose_model<'a>(
    listing: &'a Value,
    setup: &Setup,
    address: &Address,
) -> Result<(String, &'a Value)> {
    let cards = listing["data"].as_array().into_iter().flatten();
    let cards: Vec<_> = cards.filter_map(|card| Some((card["id"].as_str()?, card))).collect();
    let named: Option<String> = setup.options.get("served_model");
    let wanted = named.as_ref().unwrap_or(&setup.model);
    let base_name = |name: &str| name.rsplit('/').find(|s| !s.is_empty()).map(str::to_lowercase);
    let exact = cards.iter().find(|(id, _)| id == wanted);
    let alike = cards.iter().find(|(id, card)| {
        [Some(*id), card["root"].as_str()]
            .iter()
            .flatten()
            .any(|n| base_name(n) == base_name(wanted))
    });
    if exact.is_none() && (named.is_some() || cards.is_empty()) {
        return Ok((wanted.clone(), &Value::Null));
    }
    let chosen = exact.or(alike).or(cards.first().filter(|_| cards.len() == 1));
    chosen.map(|&(id, card)| (id.to_owned(), card)).ok_or_else(|| {
        let names: Vec<_> = cards.iter().take(10).map(|(id, _)| address.scrub(id)).collect();
        Error::input(
            format!("the server has several models and none is {wanted}: {}", names.join(", ")),
            "choose one with --served-model",
        )
    })
}

impl Backend for OpenAi<'_> {
    fn describe(&self) -> Description {
        let (not_checked, shows) = (self.server.unchecked(), Some(Default::default()));
        Description { not_checked, shows, ..self.description.clone() }
    }

    fn open(&mut self, shape: &Shape, _: &dyn Progress) -> Outcome<Box<dyn Session + '_>> {
        // Some servers would cut the row short in silence, which looks like a fault.
        if let Some(context) = self.context.filter(|&context| context < shape.longest_row as u64) {
            return Err(Failure::with_remedy(
                FailureKind::Missing,
                format!("a row needs {} tokens, and the server takes {context}", shape.longest_row),
                "use fewer --steps or shorter prompts, or give the server a longer context",
            ));
        }
        if self.server.dialect.is_llama_cpp() && !shape.serving.prompt_cache {
            self.server.leave_unchecked(PROMPT_CACHE);
        }
        Ok(Box::new(Requests { server: &self.server, model: self.model, rows: BTreeMap::new() }))
    }
}

struct Requests<'a> {
    server: &'a Server,
    model: Option<&'a Model>,
    /// What is left of each slot's completion, last step first.
    rows: BTreeMap<usize, Completion>,
}

impl Requests<'_> {
    /// All the rows' requests are in flight at once.
    fn start(
        &mut self,
        rows: &[Admission],
        run: impl Fn(usize, &Admission) -> Outcome<Completion> + Sync,
    ) -> Outcome<Vec<Output>> {
        let run = &run;
        let completions: Vec<_> = std::thread::scope(|scope| {
            let threads = Vec::from_iter(
                rows.iter().enumerate().map(|(index, row)| scope.spawn(move || run(index, row))),
            );
            let results = threads.into_iter().map(|thread| thread.join());
            results.map(|result| result.unwrap_or_else(|p| std::panic::resume_unwind(p))).collect()
        });
        for (row, completion) in rows.iter().zip(completions) {
            let mut completion = completion?;
            completion.outputs.reverse();
            self.rows.insert(row.slot, completion);
        }
        Ok(rows.iter().map(|row| self.next(row.slot)).collect())
    }

    fn next(&mut self, slot: usize) -> Output {
        let end = Output { ended: true, ..Output::default() };
        self.rows.entry(slot).or_default().outputs.pop().unwrap_or(end)
    }
}

impl Session for Requests<'_> {
    fn capabilities(&self) -> Capabilities {
        let endpoints = self.server.endpoints;
        Capabilities { partial_batch: true, sampler: true, endpoints, ..Capabilities::default() }
    }

    fn admit(&mut self, rows: &[Admission]) -> Outcome<Vec<Output>> {
        let server = self.server;
        self.start(rows, |_, row| if row.forced { server.score(row) } else { server.complete(row) })
    }

    fn converse(&mut self, rows: &[Admission], chats: &[Chat]) -> Outcome<Vec<Output>> {
        let model = self.model.and_then(|it| Some((it.tokenizer.as_ref()?, &it.config.eos)));
        let (tokenizer, end_of_text) = model
            .ok_or_else(|| Failure::new(FailureKind::Missing, "the model has no tokenizer"))?;
        let server = self.server;
        self.start(rows, |index, row| server.converse(row, &chats[index], tokenizer, end_of_text))
    }

    fn amend(&mut self, slot: usize, row: &mut Row) {
        if let Some(Completion { call, prompt, .. }) = self.rows.get_mut(&slot) {
            row.call = std::mem::take(call);
            row.ended_early &= !row.call.was_cut;
            prompt.take().into_iter().for_each(|prompt| row.prompt_tokens = prompt);
        }
    }

    fn step(&mut self, feeds: &[Feed]) -> Outcome<Vec<Output>> {
        Ok(feeds.iter().map(|feed| self.next(feed.slot)).collect())
    }

    fn release(&mut self, slots: &[usize]) -> Outcome<Vec<Option<String>>> {
        let text = |slot| self.rows.remove(slot).filter(|row| row.outputs.is_empty())?.text;
        Ok(slots.iter().map(text).collect())
    }
}

#[cfg(test)]
mod mock;
#[cfg(test)]
mod tests;
