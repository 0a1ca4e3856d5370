//! Prompts, and their one conversion to the ids that both sides get.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::{Deserialize, Serialize};

use super::{Scenario, builtin};
use crate::error::{Error, Result};
use crate::model::{Message, Model, Tokenizer};

/// Exactly one of `text`, `ids` and `messages` is set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Prompt {
    pub name: String,
    pub text: Option<String>,
    /// Sends `text` as a user's message, if the model has a chat template.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub chat: bool,
    pub ids: Option<Vec<u32>>,
    pub messages: Option<Vec<Message>>,
    /// Cuts the prompt to this many tokens, or puts prose before it to reach that many.
    pub length: Option<usize>,
    /// What the forced pass feeds after the prompt, before going on with built-in prose.
    pub forced_ids: Option<Vec<u32>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tokenised {
    pub name: String,
    pub ids: Vec<u32>,
    /// As long as the longest workload that uses the prompt.
    pub forced: Vec<u32>,
}

pub fn name_the_unnamed(prompts: &mut [Prompt]) {
    for (index, prompt) in prompts.iter_mut().enumerate().filter(|(_, p)| p.name.is_empty()) {
        prompt.name = format!("prompt-{index}");
    }
}

impl Prompt {
    pub(super) fn validate(&self) -> Result<()> {
        let sizes = [
            self.text.as_ref().map(String::len),
            self.ids.as_ref().map(Vec::len),
            self.messages.as_ref().map(Vec::len),
        ];
        match sizes.into_iter().flatten().collect::<Vec<_>>()[..] {
            [size] if size > 0 && self.length != Some(0) => Ok(()),
            [_] => Err(self.refusal("is empty", "give it at least one token, or remove it")),
            _ => Err(self.refusal(
                "does not have exactly one of `text`, `ids` and `messages`",
                "give it one of the three",
            )),
        }
    }

    fn refusal(&self, problem: &str, remedy: &str) -> Error {
        Error::input(format!("the prompt {:?} {problem}", self.name), remedy)
    }

    fn encode(&self, model: &Model) -> Result<Vec<u32>> {
        let tokenizer = || -> Result<&Tokenizer> {
            model.tokenizer.as_ref().ok_or_else(|| {
                self.refusal(
                    &format!("is text, but {} has no tokenizer.json", model.name),
                    "add the tokenizer to the model's folder, or give prompts as token ids",
                )
            })
        };
        match (&self.text, &self.messages) {
            (Some(text), _) if self.chat && tokenizer()?.has_chat_template() => {
                tokenizer()?.encode_chat(&[Message { role: "user".into(), content: text.clone() }])
            }
            (Some(text), _) => tokenizer()?.encode(text, true),
            (_, Some(messages)) => tokenizer()?.encode_chat(messages),
            _ => Ok(self.ids.clone().unwrap_or_default()),
        }
    }

    fn tokenise(&self, model: &Model, prose: &[u32], steps: usize, seed: u64) -> Result<Tokenised> {
        let mut ids = self.encode(model)?;
        let length = self.length.unwrap_or(ids.len());
        let context = model.config.context;
        if length.saturating_add(steps) - 1 > context {
            return Err(self.refusal(
                &format!(
                    "has {length} tokens, which with {steps} steps is more than the context of {} ({context})",
                    model.name
                ),
                "shorten the prompt, or lower --steps",
            ));
        }
        if ids.is_empty() {
            return Err(self.refusal("has no tokens", "give it some text, or remove it"));
        }
        ids.truncate(length);
        let after_start = self.start_marks(model, &ids);
        let filler: Vec<u32> = prose.iter().cycle().take(length - ids.len()).copied().collect();
        ids.splice(after_start..after_start, filler);

        // The offset follows the ids alone, so a prompt keeps its golden when others change.
        let mut hasher = blake3::Hasher::new();
        ids.iter().for_each(|id| _ = hasher.update(&id.to_le_bytes()));
        hasher.update(&seed.to_le_bytes());
        let offset = ChaCha8Rng::from_seed(hasher.finalize().into()).random::<u32>() as usize;
        let rest = prose.iter().cycle().skip(offset % prose.len());
        let forced: Vec<u32> =
            self.forced_ids.iter().flatten().chain(rest).take(steps).copied().collect();

        let vocabulary = model.config.vocabulary;
        if let Some(id) = ids.iter().chain(&forced).find(|&&id| id as usize >= vocabulary) {
            return Err(self.refusal(
                &format!("has the id {id}, but {} has only {vocabulary} tokens", model.name),
                "tokenise the prompt with this model's tokenizer",
            ));
        }
        Ok(Tokenised { name: self.name.clone(), ids, forced })
    }

    /// How many leading ids are the tokenizer's own start marks, which must stay first.
    fn start_marks(&self, model: &Model, ids: &[u32]) -> usize {
        let marks = model.tokenizer.as_ref().and_then(|t| t.encode("", true).ok());
        marks.unwrap_or_default().iter().zip(ids).take_while(|(mark, id)| mark == id).count()
    }
}

impl Scenario {
    /// The prompts that some workload uses, in the scenario's order.
    pub fn tokenise(&self, model: &Model) -> Result<Vec<Tokenised>> {
        let prose = prose(model)?;
        let workloads = self.workloads();
        let steps_of = |prompt: &Prompt| {
            let users = workloads
                .iter()
                .filter(|w| w.prompts.is_empty() || w.prompts.contains(&prompt.name));
            users.map(|workload| workload.steps.unwrap_or(self.steps)).max()
        };
        self.prompts
            .iter()
            .filter_map(|prompt| Some(prompt.tokenise(model, &prose, steps_of(prompt)?, self.seed)))
            .collect()
    }
}

/// Never empty.
fn prose(model: &Model) -> Result<Vec<u32>> {
    let vocabulary = model.config.vocabulary as u32;
    let mut ids = match &model.tokenizer {
        Some(tokenizer) => tokenizer.encode(builtin::PASSAGE, false)?,
        None => Vec::new(),
    };
    ids.retain(|&id| id < vocabulary);
    if ids.is_empty() {
        let mut rng = ChaCha8Rng::seed_from_u64(0);
        ids = (0..1024).map(|_| rng.random::<u32>() % vocabulary).collect();
    }
    Ok(ids)
}
