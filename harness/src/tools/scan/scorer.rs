//! Runs the reference over outputs, in the context that each most likely had.

use ndarray::{ArrayView1, Axis, s};

use super::likelihood::{self, Scores, Token};
use super::read::Text;
use crate::data::{Message, Recipe, argmax};
use crate::model::{Model, Tokenizer};
use crate::reference::decoder::{Decoder, Sequence};
use crate::support::{Error, Progress, Result, Silent, interrupt, kernels};

const TEXTS_TOGETHER: usize = 16;
/// Logits that are in memory at one time.
const BLOCK_VALUES: usize = 4 << 20;
/// How much of an output decides between its possible contexts.
const DECIDING_CHARS: usize = 24;

pub struct Scorer<'m> {
    model: &'m Model,
    tokenizer: &'m Tokenizer,
    decoder: Decoder<'m>,
    special: Vec<u32>,
    /// As declared.
    pub(super) temperature: Option<f32>,
}

/// One way in which the model may have seen an output.
struct Reading {
    ids: Vec<u32>,
    /// How many ids are context.
    context: usize,
    /// The character at which each later id starts.
    starts: Vec<usize>,
    /// How many of the output's own tokens are in the context.
    skipped: usize,
    has_prompt: bool,
    is_cut: bool,
}

impl<'m> Scorer<'m> {
    pub fn new(model: &'m Model, temperature: Option<f32>, memory: Option<u64>) -> Result<Self> {
        let tokenizer = model.tokenizer.as_ref().ok_or_else(|| {
            Error::input(
                format!("{} has no tokenizer.json", model.name),
                "add it, or leave --model out",
            )
        })?;
        let decoder = Decoder::new(model.network()?, Recipe::EXACT).with_memory(memory);
        Ok(Self { model, tokenizer, decoder, special: tokenizer.special_ids(), temperature })
    }

    pub(super) fn score(&self, texts: &[&Text], progress: &dyn Progress) -> Result<Vec<Scores>> {
        let mut scores = Vec::new();
        for texts in texts.chunks(TEXTS_TOGETHER) {
            let readings = self.likeliest_readings(texts)?;
            let rows: Vec<_> =
                readings.iter().zip(texts).map(|(r, text)| (r, *text, r.starts.len())).collect();
            for (tokens, reading) in self.tokens(&rows)?.into_iter().zip(&readings) {
                let &Reading { has_prompt, is_cut, skipped, context, .. } = reading;
                let prompt_len = if has_prompt { context - skipped } else { 0 };
                scores.push(Scores { tokens, has_prompt, is_cut, skipped, prompt_len });
            }
            progress.advance(texts.len() as u64);
        }
        Ok(scores)
    }

    fn likeliest_readings(&self, texts: &[&Text]) -> Result<Vec<Reading>> {
        let choices = texts.iter().map(|text| self.readings(text)).collect::<Result<Vec<_>>>()?;
        let mut rows = Vec::new();
        for (readings, &text) in choices.iter().zip(texts) {
            for reading in readings {
                let end = reading.starts.first().map_or(0, |first| first + DECIDING_CHARS);
                let deciding = reading.starts.partition_point(|&start| start < end);
                rows.push((reading, text, if readings.len() > 1 { deciding } else { 0 }));
            }
        }
        let surprise = |tokens: Vec<Token>| tokens.iter().map(|token| token.surprise).sum::<f32>();
        let mut surprises = self.tokens(&rows)?.into_iter().map(surprise);
        let best = |readings: Vec<Reading>| {
            let scored = readings.into_iter().zip(surprises.by_ref());
            scored.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(reading, _)| reading)
        };
        Ok(choices.into_iter().filter_map(best).collect())
    }

    /// Logs seldom say whether a chat template was used, and many strip the output's first space.
    fn readings(&self, text: &Text) -> Result<Vec<Reading>> {
        let is_whole =
            |prompt: &&str| !prompt.trim().is_empty() && !prompt.contains("<long prompt");
        let prompt = text.prompt.as_deref().filter(is_whole);
        let own = prompt.and_then(|prompt| text.text.strip_prefix(prompt)).unwrap_or(&text.text);
        let echo = text.text.chars().count() - own.chars().count();
        let ids = self.tokenizer.encode(prompt.unwrap_or_default(), true)?;
        let is_usable = |prompt: &&str| {
            // A text that starts with a chat's frame or padding has its prompt inside.
            let is_framed = own.trim_start().starts_with(['<', '[']) && own.contains(prompt);
            !is_framed && !ids.is_empty() && ids.len() < self.model.config.context
        };
        let Some(prompt) = prompt.filter(is_usable) else {
            return Ok(vec![self.reading(
                self.tokenizer.encode("", true)?,
                "",
                &text.text,
                0,
                false,
            )?]);
        };
        let mut readings = vec![self.reading(ids.clone(), "", own, echo, true)?];
        if let Some(bare) = own.strip_prefix(' ') {
            // SentencePiece adds this space itself.
            readings.push(self.reading(ids.clone(), "", bare, echo + 1, true)?);
        } else if !own.starts_with('\n') {
            for lead in [" ", "\n", "\n\n"] {
                readings.push(self.reading(ids.clone(), lead, own, echo, true)?);
            }
        }
        let chat = self.tokenizer.encode_chat(&[Message::of_user(prompt)]);
        if let Some(ids) =
            chat.ok().filter(|ids| (1..self.model.config.context).contains(&ids.len()))
        {
            readings.push(self.reading(ids, "", own, echo, true)?);
        }
        Ok(readings)
    }

    /// `text` starts at character `offset` of the output, and `lead` is put back before it.
    fn reading(
        &self,
        mut ids: Vec<u32>,
        lead: &str,
        text: &str,
        offset: usize,
        has_prompt: bool,
    ) -> Result<Reading> {
        let config = &self.model.config;
        let mut own = self.tokenizer.encode_with_starts(&format!("{lead}{text}"))?;
        let is_special = |token: &(u32, usize)| self.special.contains(&token.0);
        own.truncate(own.iter().rposition(|token| !is_special(token)).map_or(0, |last| last + 1));
        let is_padding = |id: u32| config.eos.contains(&id) || config.pad == Some(id);
        own.drain(..own.iter().take_while(|token| is_padding(token.0)).count());
        own.truncate(own.iter().take_while(|token| (token.0 as usize) < config.vocabulary).count());
        if !has_prompt && own.first().is_some_and(|first| ids.first() == Some(&first.0)) {
            ids.clear();
        }
        let room = config.context.saturating_sub(ids.len());
        let is_cut = own.len() > room;
        own.truncate(room);
        // A chat's frame inside the text ends its prompt.
        let frame =
            own.iter().rposition(is_special).filter(|_| !has_prompt).map_or(0, |last| last + 1);
        let skipped = frame.max(usize::from(ids.is_empty())).min(own.len());
        let context = ids.len() + skipped;
        ids.extend(own.iter().map(|token| token.0));
        let starts = own[skipped..].iter().map(|token| offset + token.1.saturating_sub(lead.len()));
        Ok(Reading { ids, context, starts: starts.collect(), skipped, has_prompt, is_cut })
    }

    /// Scores the first `count` tokens of each reading.
    fn tokens(&self, rows: &[(&Reading, &Text, usize)]) -> Result<Vec<Vec<Token>>> {
        let sequences = rows.iter().filter(|row| row.2 > 0).map(|(reading, _, count)| Sequence {
            tokens: &reading.ids[..reading.context + count - 1],
            prompt_len: reading.context,
        });
        let mut scored = self.decoder.score(&sequences.collect::<Vec<_>>(), &Silent)?.into_iter();
        let row = |&(reading, text, count): &(&Reading, &Text, usize)| {
            let mut tokens: Vec<Token> = Vec::new();
            let Some(scored) = (count > 0).then(|| scored.next()).flatten() else {
                return Ok(tokens);
            };
            let bytes: Vec<usize> = text.text.char_indices().map(|(byte, _)| byte).collect();
            let hidden = scored.hidden.slice(s![..count, ..]);
            for block in hidden
                .axis_chunks_iter(Axis(0), BLOCK_VALUES.div_ceil(self.model.config.vocabulary))
            {
                interrupt::check()?;
                for logits in self.decoder.logits(block)?.rows() {
                    let start = reading.starts[tokens.len()];
                    let rest = bytes.get(start).map_or("", |&byte| &text.text[byte..]);
                    tokens.push(self.token(
                        logits,
                        reading.ids[reading.context + tokens.len()],
                        start,
                        rest,
                    ));
                }
            }
            Ok(tokens)
        };
        rows.iter().map(row).collect()
    }

    fn token(&self, logits: ArrayView1<f32>, id: u32, start: usize, rest: &str) -> Token {
        let mut logits = logits.to_vec();
        // The text went on, so the run may have ruled its end out, or hidden it.
        for &end in self.model.config.eos.iter().filter(|&&end| end != id) {
            logits.get_mut(end as usize).into_iter().for_each(|logit| *logit = -1e4);
        }
        let best = argmax(&logits);
        let regret = logits[best as usize] - logits[id as usize];
        let spelled = self.tokenizer.decode(&[best]);
        // How the model splits a text need not be how the tokenizer does.
        let is_resplit = best != id && !spelled.is_empty() && rest.starts_with(&spelled);
        let log_total = |logits: &[f32], temperature: f32| {
            kernels::log_sum_exp(
                &logits.iter().map(|logit| logit / temperature).collect::<Vec<_>>(),
            )
        };
        let log_chance = |t: f32| logits[id as usize] / t - log_total(&logits, t);
        let heat = |t: f32| log_chance(likelihood::HOTTER * t) - log_chance(t);
        let floor = logits[best as usize] - likelihood::NEAR_TIE;
        let near: Vec<f32> = logits.iter().copied().filter(|&logit| logit >= floor).collect();
        let usual = likelihood::USUAL_TEMPERATURE;
        Token {
            start,
            regret,
            is_resplit,
            is_blank: spelled.trim().is_empty(),
            surprise: -log_chance(1.0),
            luck: log_total(&logits, usual) - log_total(&near, usual),
            heat_over_usual: heat(usual),
            heat: heat(self.temperature.unwrap_or(1.0).max(likelihood::LOWEST_TEMPERATURE)),
        }
    }
}
