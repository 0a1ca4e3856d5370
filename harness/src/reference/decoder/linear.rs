//! A matrix product with a recipe's quantised weights and inputs, and its sums over shards.

use std::ops::Range;

use candle_core::Tensor;

use super::gemm::{Order, Product};
use super::operand::Operand;
use super::{Decoder, ops, parallel};
use crate::data::{Extent, Module, Quant};
use crate::model::Matrix;
use crate::model::weights::Linear;
use crate::support::{Result, kernels};

/// Where in the model and among the tokens a product is.
#[derive(Clone, Copy)]
pub struct Band<'a> {
    pub layer: usize,
    /// The index of its first token among all.
    pub start: usize,
    pub prefills: &'a [Range<usize>],
}

impl Decoder<'_> {
    pub(super) fn linear(
        &self,
        module: Module,
        linear: &Linear,
        input: &Tensor,
        band: Band,
    ) -> Result<Tensor> {
        let Matrix { rows: outputs, columns: width, .. } = linear.matrix;
        let mut bias = linear.bias.clone();
        bias.iter_mut().for_each(|bias| self.recipe.dtype.round_all(bias));
        let [weights, inputs] =
            self.recipe.of(module, (band.layer, self.model.config.layers), width);
        let input = match inputs {
            Some(quant) => ops::tensor(
                ops::with_values(input, |it| self.quantised(it, width, quant, band))?,
                width,
            )?,
            None => input.clone(),
        };
        let product = self.product(&linear.matrix, bias.as_deref(), weights);
        match self.recipe.tp.filter(|_| matches!(module, Module::O | Module::Down)) {
            Some(shards) => ops::tensor(
                ops::with_values(&input, |it| self.sharded(&product, it, shards))?,
                outputs,
            ),
            None => Ok(input.apply_op1_no_bwd(&product)?),
        }
    }

    pub(super) fn apply_head(&self, hidden: &[f32], logits: &mut [f32]) {
        let head = &self.model.weights.head;
        let [weights, inputs] = self.recipe.of(Module::Head, (0, 1), head.columns);
        let band = Band { layer: 0, start: 0, prefills: &[] };
        let quantised = inputs.map(|quant| self.quantised(hidden, head.columns, quant, band));
        self.product(head, None, weights).write(quantised.as_deref().unwrap_or(hidden), logits);
    }

    pub(super) fn operand(&self, matrix: &Matrix, quant: Option<Quant>) -> Operand {
        let (room, repeated) = (self.budget.for_weights(), self.order == Order::Adaptive);
        self.prepared.get(matrix, (self.recipe.dtype, quant), room, repeated)
    }

    pub(super) fn product<'b>(
        &self,
        matrix: &Matrix,
        bias: Option<&'b [f32]>,
        quant: Option<Quant>,
    ) -> Product<'b> {
        Product {
            weights: self.operand(matrix, quant),
            bias,
            recipe: self.recipe,
            order: self.order,
        }
    }

    fn quantised(&self, input: &[f32], width: usize, quant: Quant, band: Band) -> Vec<f32> {
        let (mut values, end) = (input.to_vec(), band.start + input.len() / width);
        let within = |at: usize| (at.clamp(band.start, end) - band.start) * width;
        for prefill in band.prefills.iter().filter(|_| quant.spans_tokens()) {
            let shared = &mut values[within(prefill.start)..within(prefill.end)];
            quant.round_within(Extent::default().with(shared), shared);
        }
        parallel::for_each_row(&mut values, width, |token, row| {
            if !quant.spans_tokens()
                || !band.prefills.iter().any(|it| it.contains(&(band.start + token)))
            {
                quant.round_row(row);
            }
            self.recipe.dtype.round_all(row);
        });
        values
    }

    /// Each shard multiplies its own columns, and the running sum is rounded after each.
    fn sharded(&self, whole: &Product, input: &[f32], shards: usize) -> Vec<f32> {
        let Matrix { rows: outputs, columns: width, .. } = whole.weights.matrix;
        let (shards, size) = (shards.min(width), input.len() / width * outputs);
        let (mut sums, mut part) = (vec![0.0; size], vec![0.0; size]);
        for shard in 0..shards {
            let columns = shard * width / shards..(shard + 1) * width / shards;
            let own: Vec<f32> =
                input.chunks(width).flat_map(|it| &it[columns.clone()]).copied().collect();
            let (weights, bias) =
                (whole.weights.columns(columns), whole.bias.filter(|_| shard == 0));
            Product { weights, bias, ..*whole }.write(&own, &mut part);
            parallel::for_each_row(&mut sums, outputs, |token, sums| {
                kernels::axpy(1.0, &part[token * outputs..][..outputs], sums);
                self.recipe.round(sums);
            });
        }
        sums
    }
}
