//! The one conversion of prompts to the ids that both sides get.

use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::common::CommonConfig;
use super::tokenizer::Tokenizer;
use crate::data::api::Conversation;
use crate::data::{PASSAGE, Prompt, Scenario, Schedule, Special, Tokenised, plan};
use crate::support::{Error, Result};

/// The prompts that some workload uses, in the scenario's order.
pub fn tokenise(
    scenario: &Scenario,
    name: &str,
    config: &CommonConfig,
    tokenizer: Option<&Tokenizer>,
) -> Result<Vec<Tokenised>> {
    let (encoder, workloads) = (Encoder { name, config, tokenizer }, scenario.workloads());
    let prose = encoder.prose()?;
    let tokenised = |prompt: &Prompt| {
        let users =
            workloads.iter().filter(|w| w.prompts.is_empty() || w.prompts.contains(&prompt.name));
        let steps = users.map(|workload| workload.steps.unwrap_or(scenario.steps)).max()?;
        Some(encoder.tokenise(prompt, &prose, steps, scenario.seed))
    };
    let prompts: Vec<Tokenised> =
        scenario.prompts.iter().filter_map(tokenised).collect::<Result<_>>()?;
    if workloads.iter().any(|workload| workload.schedule == Schedule::Turns) {
        let longest = plan::shape(1, &plan::cells(scenario, &prompts)).longest_row - 1;
        if longest > config.context {
            return Err(Error::input(
                format!("a second turn has {longest} tokens, more than the context of {name}"),
                "shorten the prompts, or lower --steps",
            ));
        }
    }
    Ok(prompts)
}

struct Encoder<'m> {
    name: &'m str,
    config: &'m CommonConfig,
    tokenizer: Option<&'m Tokenizer>,
}

impl Encoder<'_> {
    /// The prompt's conversation, as far as the model's template has a place for it.
    fn conversation(&self, prompt: &Prompt) -> Result<Conversation> {
        let whole = prompt.conversation()?;
        let Some(tokenizer) = self.tokenizer.filter(|_| prompt.chat) else { return Ok(whole) };
        let render =
            |conversation: &Conversation| tokenizer.render_readings(conversation, None).ok();
        let without_tools = || render(&Conversation { tools: Vec::new(), ..whole.clone() });
        let fits = render(&whole)
            .is_some_and(|texts| whole.tools.is_empty() || Some(texts) != without_tools());
        Ok(if fits { whole } else { whole.last_question() })
    }

    fn encode(&self, prompt: &Prompt, conversation: &Conversation) -> Result<Vec<u32>> {
        let tokenizer = || -> Result<&Tokenizer> {
            self.tokenizer.ok_or_else(|| {
                prompt.refusal(
                    &format!("is text, but {} has no tokenizer.json", self.name),
                    "add the tokenizer to the model's folder, or give prompts as token ids",
                )
            })
        };
        match (&prompt.text, &prompt.messages) {
            (Some(text), _) if !prompt.chat || !tokenizer()?.has_chat_template() => {
                tokenizer()?.encode(text, true)
            }
            (Some(_), _) | (_, Some(_)) => {
                tokenizer()?.encode(&tokenizer()?.render_readings(conversation, None)?[0], false)
            }
            _ => Ok(prompt.ids.clone().unwrap_or_default()),
        }
    }

    fn tokenise(
        &self,
        prompt: &Prompt,
        prose: &[u32],
        steps: usize,
        seed: u64,
    ) -> Result<Tokenised> {
        let conversation = self.conversation(prompt)?;
        let mut ids = self.encode(prompt, &conversation)?;
        let length = prompt.length.unwrap_or(ids.len());
        let context = self.config.context;
        if length.saturating_add(steps) - 1 > context {
            return Err(prompt.refusal(
                &format!(
                    "has {length} tokens, which with {steps} steps is more than the context of {} ({context})",
                    self.name
                ),
                "shorten the prompt, or lower --steps",
            ));
        }
        let mut rest_of_passage = Vec::new();
        if let Some(number) = prompt.passage {
            ids = self.passage(number, prose, length + steps);
            rest_of_passage = ids.split_off(length);
        }
        if ids.is_empty() {
            return Err(prompt.refusal("has no tokens", "give it some text, or remove it"));
        }
        ids.truncate(length);
        let after_start = self.start_marks(&ids);
        let filler: Vec<u32> = prose.iter().cycle().take(length - ids.len()).copied().collect();
        ids.splice(after_start..after_start, filler);
        // Engines pad with 0 where the model names nothing.
        match prompt.special {
            Some(Special::EndOfText) => ids[length / 2] = *self.config.eos.first().unwrap_or(&0),
            Some(Special::Pad) => ids[length / 2] = self.config.pad.unwrap_or(0),
            None => {}
        }

        // The offset follows the ids alone, so a prompt keeps its golden when others change.
        let mut hasher = blake3::Hasher::new();
        ids.iter().for_each(|id| _ = hasher.update(&id.to_le_bytes()));
        hasher.update(&seed.to_le_bytes());
        let offset = ChaCha8Rng::from_seed(hasher.finalize().into()).random::<u32>() as usize;
        let rest = rest_of_passage.iter().chain(prose.iter().cycle().skip(offset % prose.len()));
        let forced: Vec<u32> =
            prompt.forced_ids.iter().flatten().chain(rest).take(steps).copied().collect();

        let vocabulary = self.config.vocabulary;
        if let Some(id) = ids.iter().chain(&forced).find(|&&id| id as usize >= vocabulary) {
            return Err(prompt.refusal(
                &format!("has the id {id}, but {} has only {vocabulary} tokens", self.name),
                "tokenise the prompt with this model's tokenizer",
            ));
        }
        Ok(Tokenised { name: prompt.name.clone(), ids, forced, conversation, marks: after_start })
    }

    /// The first `length` tokens of an endless text: the prose's sentences, in a new order each lap.
    fn passage(&self, number: u64, prose: &[u32], length: usize) -> Vec<u32> {
        let ends_sentence = |&id: &u32| match self.tokenizer {
            Some(tokenizer) => tokenizer.decode(&[id]).trim_end().ends_with('.'),
            None => id % 16 == 0,
        };
        let mut sentences: Vec<&[u32]> = prose.split_inclusive(ends_sentence).collect();
        let mut rng = ChaCha8Rng::seed_from_u64(number);
        let mut ids = self.marks();
        while ids.len() < length {
            sentences.shuffle(&mut rng);
            ids.extend(sentences.concat());
        }
        ids.truncate(length);
        ids
    }

    fn marks(&self) -> Vec<u32> {
        self.tokenizer.and_then(|t| t.encode("", true).ok()).unwrap_or_default()
    }

    /// How many leading ids are the tokenizer's own start marks, which must stay first.
    fn start_marks(&self, ids: &[u32]) -> usize {
        self.marks().iter().zip(ids).take_while(|(mark, id)| mark == id).count()
    }

    /// Never empty.
    fn prose(&self) -> Result<Vec<u32>> {
        let vocabulary = self.config.vocabulary as u32;
        let mut ids = match self.tokenizer {
            Some(tokenizer) => tokenizer.encode(PASSAGE, false)?,
            None => Vec::new(),
        };
        ids.retain(|&id| id < vocabulary);
        if ids.is_empty() {
            let mut rng = ChaCha8Rng::seed_from_u64(0);
            ids = (0..1024).map(|_| rng.random::<u32>() % vocabulary).collect();
        }
        Ok(ids)
    }
}
