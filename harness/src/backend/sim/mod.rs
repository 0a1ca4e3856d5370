//! A stand-in for an accelerator. It decodes step by step with cache slots and padded buckets,
//! rounds in its own way, and can have a fault planted in its computation.

mod forward;
mod injection;
mod picking;
mod session;

use std::collections::BTreeMap;

use self::injection::Injection;
use super::{Backend, Batching, Description, Outcome, Session, Setup, Shape};
use crate::decoder::{Decoder, Rounding};
use crate::error::Result;
use crate::fault::{Kind, Lane, Lanes, Work};
use crate::model::Model;
use crate::precision::Recipe;
use crate::progress::Progress;
use crate::trace::Padding;

pub struct Simulator<'m> {
    model: &'m Model,
    decoder: Decoder<'m>,
    recipe: Recipe,
    injection: Option<Injection>,
    batching: Batching,
    buckets: Vec<usize>,
    /// Where `fp16-overflow` overflows. No small model nears 65504, so the limit is just above the
    /// largest score of the first prompt.
    score_limit: Option<f32>,
    unloaded_head: std::cell::OnceCell<candle_core::Tensor>,
}

impl<'m> Simulator<'m> {
    pub fn new(model: &'m Model, setup: &Setup, memory: Option<u64>) -> Result<Self> {
        let options = &setup.options;
        let injection = options.inject.as_deref().map(Injection::parse).transpose()?;
        if let Some(injection) = &injection {
            injection.check_model(&model.config)?;
        }
        let decoder = Decoder::new(model, setup.recipe).with_rounding(Rounding::Fused);
        Ok(Self {
            model,
            decoder: decoder.with_memory(memory),
            recipe: setup.recipe,
            injection,
            batching: options.batching.unwrap_or(Batching::Continuous),
            buckets: options.buckets.clone().unwrap_or_default(),
            score_limit: None,
            unloaded_head: std::cell::OnceCell::new(),
        })
    }

    /// Refuses a mistyped fault before any model is fetched.
    pub fn check_injection(spec: &str) -> Result<()> {
        Injection::parse(spec).map(drop)
    }

    fn planted(&self, kind: Kind) -> Option<Injection> {
        self.injection.filter(|injection| injection.kind == kind)
    }

    fn set_score_limit(&mut self, prompt: &[u32]) -> Result<()> {
        if self.score_limit.is_none() && self.planted(Kind::Fp16Overflow).is_some() {
            let padding = Padding { left: 0, right: 0, token: 0 };
            let mut lane = Lane::new(&self.model.config, self.recipe, None, prompt.len(), padding);
            let mut lanes = Lanes(vec![(&mut lane, Work { prefill: true, decode: 0..0 })]);
            self.decoder.forward(prompt, &lanes.whole_positions(), &mut lanes)?;
            self.score_limit = Some(lane.largest_scores[0] * 1.05);
        }
        Ok(())
    }

    /// Without a fitting bucket: powers of two up to 128, then its multiples.
    fn bucket(&self, length: usize) -> usize {
        let automatic = length.next_power_of_two().max(8).min(length.next_multiple_of(128));
        let fitting = self.buckets.iter().copied().filter(|&bucket| bucket >= length).min();
        fitting.unwrap_or(automatic).min(self.model.config.context).max(length)
    }
}

impl Backend for Simulator<'_> {
    fn describe(&self) -> Description {
        let batching = format!("{:?}", self.batching).to_lowercase();
        Description {
            name: "sim".into(),
            versions: BTreeMap::new(),
            facts: BTreeMap::from([
                ("device".into(), "simulated on the CPU".into()),
                ("batching".into(), batching),
            ]),
            ..Description::default()
        }
    }

    fn open(&mut self, shape: &Shape, _: &dyn Progress) -> Outcome<Box<dyn Session + '_>> {
        Ok(Box::new(session::Slots::new(self, shape.clone())))
    }
}
