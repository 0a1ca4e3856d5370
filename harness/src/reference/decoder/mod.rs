//! The one decoder behind the reference, the twin, the simulator and fault replay.

pub mod cholesky;
mod experts;
mod gemm;
mod generate;
mod gram;
mod head_space;
mod layers;
mod linear;
pub mod memory;
mod operand;
mod ops;
mod packed;
#[cfg(target_arch = "x86_64")]
mod paired;
mod panel;
mod parallel;
mod product;
mod score;
mod tile;
mod transposed;

use std::sync::Arc;

use ndarray::{Array2, ArrayView2, ArrayViewMut2};

pub use generate::{Branch, Cache};
pub use head_space::HeadSpace;
pub use score::{Scored, Sequence};

use crate::data::{Dtype, Recipe};
use crate::model::Network;
use crate::support::Result;
use gemm::Order;
use memory::Budget;
use operand::Prepared;

/// The part of a layer that mixes tokens: RoPE, the cache and the softmax.
pub trait Attention {
    /// Gives [tokens, heads * head_dim], which the decoder then rounds.
    fn attend(&mut self, layer: usize, qkv: Qkv) -> Result<Array2<f32>>;

    /// The tokens that a device computes in one call, and that so share a tensor's scale.
    fn prefills(&self) -> Vec<std::ops::Range<usize>> {
        Vec::new()
    }

    /// The tokens whose final states are read, if not all. The others skip the last layer, but
    /// for their keys and values.
    fn read(&self) -> Option<Vec<usize>> {
        None
    }

    /// Called after each block has been added to the stream.
    fn residual(&mut self, _layer: usize, _block: Block, _stream: ArrayViewMut2<f32>) {}
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Block {
    Attention,
    Mlp,
}

/// One row a token, in standard layout, after any QK norm and before RoPE.
pub struct Qkv {
    pub q: Array2<f32>,
    pub k: Array2<f32>,
    pub v: Array2<f32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Rounding {
    /// After every operation, as transformers' eager path does: the noisiest healthy device.
    #[default]
    Eager,
    /// Once for each fused operation, with sums in another order.
    Fused,
}

#[derive(Clone)]
pub struct Decoder<'m> {
    pub model: &'m Network,
    recipe: Recipe,
    rounding: Rounding,
    order: Order,
    budget: Budget,
    prepared: Arc<Prepared>,
}

impl<'m> Decoder<'m> {
    pub fn new(model: &'m Network, recipe: Recipe) -> Self {
        let (rounding, order) = (Rounding::Eager, Order::Fixed);
        let (budget, prepared) = (Budget::new(None), Arc::default());
        Self { model, recipe, rounding, order, budget, prepared }
    }

    /// This decoder with other numerics. The two share the weights that they convert alike.
    pub fn with_recipe(&self, recipe: Recipe) -> Self {
        Self { recipe, ..self.clone() }
    }

    /// This decoder, with converted weights of its own that go when it does.
    pub fn apart(&self) -> Self {
        Self { prepared: Arc::default(), ..self.clone() }
    }

    pub fn with_rounding(self, rounding: Rounding) -> Self {
        let order = if rounding == Rounding::Fused { Order::Adaptive } else { Order::Fixed };
        Self { rounding, order, ..self }
    }

    /// This decoder on an edited model. The two share the weights that they convert alike.
    pub fn with_model<'e>(&self, model: &'e Network) -> Decoder<'e> {
        let Self { recipe, rounding, order, budget, .. } = *self;
        Decoder { model, recipe, rounding, order, budget, prepared: self.prepared.clone() }
    }

    /// Faster for few tokens, whose last bits then depend on their company.
    pub fn in_any_order(self) -> Self {
        Self { order: Order::Adaptive, ..self }
    }

    /// `limit` is for the whole process, of which one decoder takes a part.
    pub fn with_memory(self, limit: Option<u64>) -> Self {
        Self { budget: Budget::new(limit), ..self }
    }

    /// Takes packed tokens through every layer and the final norm. `positions` index learned
    /// position embeddings, and are clamped to their table.
    pub fn forward(
        &self,
        tokens: &[u32],
        positions: &[usize],
        attention: &mut dyn Attention,
    ) -> Result<Array2<f32>> {
        Ok(self.run(tokens, positions, attention)?.hidden)
    }

    /// The output head, on final hidden states.
    pub fn logits(&self, hidden: ArrayView2<f32>) -> Result<Array2<f32>> {
        let vocabulary = self.model.config.vocabulary;
        let mut logits = vec![0.0; hidden.nrows() * vocabulary];
        self.write_logits(hidden, &mut logits)?;
        ops::array(logits, vocabulary)
    }

    /// As [`Self::logits`], for a caller that uses one buffer for many blocks.
    pub fn write_logits(&self, hidden: ArrayView2<f32>, logits: &mut [f32]) -> Result<()> {
        let config = &self.model.config;
        if hidden.ncols() != config.hidden || logits.len() != hidden.nrows() * config.vocabulary {
            let why = format!("hidden states of shape {:?} do not fit the head", hidden.dim());
            return Err(candle_core::Error::msg(why).into());
        }
        let hidden = hidden.as_standard_layout();
        self.apply_head(hidden.as_slice().unwrap_or_default(), logits);
        if config.logit_scale != 1.0 {
            logits.iter_mut().for_each(|logit| *logit *= config.logit_scale);
            self.recipe.dtype.round_all(logits);
        }
        Ok(())
    }

    /// The length of a hidden state.
    pub fn width(&self) -> usize {
        self.model.config.hidden
    }

    /// How many tokens' keys and values may be kept for all layers at once.
    pub fn cached_tokens(&self) -> usize {
        self.budget.cached_tokens(&self.model.config)
    }

    fn formats(&self) -> ops::Formats {
        let steps = if self.rounding == Rounding::Eager { self.recipe.dtype } else { Dtype::F32 };
        ops::Formats { steps, output: self.recipe }
    }
}

#[cfg(test)]
mod tests;
