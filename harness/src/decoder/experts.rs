//! Mixtures of experts: routing, and how nearly each token went another way.

use candle_core::{Device, Tensor};

use super::kernels::{dot, softmax_in_place};
use super::{Decoder, ops};
use crate::error::Result;
use crate::model::weights::Mlp;
use crate::model::{Experts, Matrix};

/// The tokens sent to one expert, with the weight that each gives it.
#[derive(Clone, Default)]
struct Assignment {
    tokens: Vec<u32>,
    weights: Vec<f32>,
}

impl Decoder<'_> {
    /// Lowers each token's margin to this router's, if that is smaller.
    pub(super) fn mixture(
        &self,
        router: &Matrix,
        experts: &[Mlp],
        input: &Tensor,
        margins: &mut [f32],
    ) -> Result<Tensor> {
        let (config, formats) = (&self.model.config, self.formats());
        let Some(settings) = &config.experts else { return Ok(input.zeros_like()?) };
        let logits = input.apply_op1_no_bwd(&self.product(router, None, None))?;
        let assignments = ops::with_values(&logits, |logits| {
            route(settings, logits, self.contrary_below, margins)
        })?;
        let mut output = vec![0.0; input.elem_count()];
        for (expert, Assignment { tokens, weights }) in experts.iter().zip(&assignments) {
            if tokens.is_empty() {
                continue;
            }
            let chosen = input.index_select(&Tensor::new(&tokens[..], &Device::Cpu)?, 0)?;
            ops::with_values(&self.mlp(expert, &chosen)?, |changes| {
                let rows = changes.chunks(config.hidden).zip(tokens).zip(weights);
                for ((change, &token), &weight) in rows {
                    let sums = &mut output[token as usize * config.hidden..];
                    formats.steps.vectorised(
                        #[inline(always)]
                        |steps| {
                            for (sum, change) in sums.iter_mut().zip(change) {
                                *sum =
                                    steps.round(*sum + steps.round(change * steps.round(weight)));
                            }
                        },
                    );
                }
            })?;
        }
        formats.output.round_all(&mut output);
        ops::tensor(output, config.hidden)
    }
}

fn route(
    settings: &Experts,
    logits: &[f32],
    contrary_below: f32,
    margins: &mut [f32],
) -> Vec<Assignment> {
    let mut assignments = vec![Assignment::default(); settings.count];
    for (token, (logits, margin)) in logits.chunks(settings.count).zip(margins).enumerate() {
        let mut ranking: Vec<usize> = (0..settings.count).collect();
        ranking.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
        if let Some(&[last, next]) = ranking.get(settings.chosen - 1..=settings.chosen) {
            let scale = (dot(logits, logits) / settings.count as f32).sqrt();
            let own = (logits[last] - logits[next]) / scale.max(f32::MIN_POSITIVE);
            *margin = margin.min(own);
            if own < contrary_below {
                ranking.swap(settings.chosen - 1, settings.chosen);
            }
        }
        let chosen = &ranking[..settings.chosen];
        let mut shares = logits.to_vec();
        softmax_in_place(&mut shares);
        let total = if settings.normalise { chosen.iter().map(|&e| shares[e]).sum() } else { 1.0 };
        for &expert in chosen {
            assignments[expert].tokens.push(token as u32);
            assignments[expert].weights.push(shares[expert] / total);
        }
    }
    assignments
}
