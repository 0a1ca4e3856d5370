//! The simulator's model, and what was planted in it.

use crate::data::{Batching, Padding, Recipe, Setup};
use crate::model::{Model, Network, Tokenizer};
use crate::reference::decoder::{Decoder, Rounding};
use crate::reference::fault::{Injection, Kind, Lane, Lanes, Work, kinds};
use crate::support::Result;

pub struct Simulator<'m> {
    pub model: &'m Network,
    pub tokenizer: Option<&'m Tokenizer>,
    pub decoder: Decoder<'m>,
    pub recipe: Recipe,
    pub injection: Option<Injection>,
    pub batching: Batching,
    buckets: Vec<usize>,
    /// Where `fp16-overflow` overflows. No small model nears 65504, so the limit is just above the
    /// largest score of the first prompt.
    pub score_limit: Option<f32>,
    pub unloaded_head: std::cell::OnceCell<candle_core::Tensor>,
}

impl<'m> Simulator<'m> {
    pub fn new(files: &'m Model, setup: &Setup, inject: Option<&str>) -> Result<Self> {
        let (options, tokenizer) = (&setup.options, files.tokenizer.as_ref());
        let model = files.network_with(setup.recipe.long_rope)?;
        let injection = inject.map(Injection::parse).transpose()?;
        if let Some(injection) = &injection {
            injection.check_model(&model.config)?;
        }
        let edit = match injection {
            Some(it) if it.kind == kinds::router_weights::KIND => {
                kinds::router_weights::planted(it, &files.outline()?)
            }
            Some(it) if it.kind == kinds::rope_config::KIND => {
                kinds::rope_config::planted(it, &files.outline()?)
            }
            _ => None,
        };
        // Sessions borrow the model for as long as its files. An edited one holds only views of them.
        let edited = edit.map(|edit| files.edited(&edit, setup.recipe.long_rope)).transpose()?;
        let model = edited.map_or(model, |edited| Box::leak(Box::new(edited)));
        let decoder = Decoder::new(model, setup.recipe).with_rounding(Rounding::Fused);
        Ok(Self {
            model,
            tokenizer,
            decoder: decoder.with_memory(setup.memory),
            recipe: setup.recipe,
            injection,
            batching: options.get("batching").unwrap_or(Batching::Continuous),
            buckets: options.get("buckets").unwrap_or_default(),
            score_limit: None,
            unloaded_head: std::cell::OnceCell::new(),
        })
    }

    pub fn planted(&self, kind: Kind) -> Option<Injection> {
        self.injection.filter(|injection| injection.kind == kind)
    }

    pub fn set_score_limit(&mut self, prompt: &[u32]) -> Result<()> {
        if self.score_limit.is_none() && self.planted(kinds::fp16_overflow::KIND).is_some() {
            let padding = Padding { left: 0, right: 0, token: 0 };
            let mut lane = Lane::new(&self.model.config, self.recipe, None, prompt.len(), padding);
            let mut lanes = Lanes(vec![(&mut lane, Work { prefill: true, decode: 0..0 })]);
            self.decoder.forward(prompt, &lanes.whole_positions(), &mut lanes)?;
            self.score_limit = Some(lane.largest_scores[0] * 1.05);
        }
        Ok(())
    }

    /// Without a fitting bucket: powers of two up to 128, then its multiples.
    pub fn bucket(&self, length: usize) -> usize {
        let automatic = length.next_power_of_two().max(8).min(length.next_multiple_of(128));
        let fitting = self.buckets.iter().copied().filter(|&bucket| bucket >= length).min();
        fitting.unwrap_or(automatic).min(self.model.config.context).max(length)
    }
}
