//! Mixtures of experts: routing, and how nearly each token went another way.

use candle_core::{Device, Tensor};

use super::linear::Band;
use super::{Decoder, ops};
use crate::data::RouterChoice;
use crate::model::weights::{Linear, Mlp};
use crate::model::{Experts, RouterScores};
use crate::support::{Result, kernels::softmax_in_place, vectors};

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
        router: &Linear,
        experts: &[Mlp],
        input: &Tensor,
        margins: &mut [f32],
        band: Band,
    ) -> Result<Tensor> {
        let (config, formats) = (&self.model.config, self.formats());
        let Some(settings) = &config.experts else { return Ok(input.zeros_like()?) };
        let logits =
            input.apply_op1_no_bwd(&self.product(&router.matrix, router.bias.as_deref(), None))?;
        let assignments = ops::with_values(&logits, |logits| route(settings, logits, margins))?;
        let mut output = vec![0.0; input.elem_count()];
        for (expert, Assignment { tokens, weights }) in experts.iter().zip(&assignments) {
            if tokens.is_empty() {
                continue;
            }
            let chosen = input.index_select(&Tensor::new(&tokens[..], &Device::Cpu)?, 0)?;
            ops::with_values(&self.mlp(expert, &chosen, band)?, |changes| {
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
        formats.output.round(&mut output);
        ops::tensor(output, config.hidden)
    }
}

fn route(settings: &Experts, logits: &[f32], margins: &mut [f32]) -> Vec<Assignment> {
    let Experts { count, chosen, normalise, scores, .. } = *settings;
    let mut assignments = vec![Assignment::default(); count];
    for (token, (logits, least)) in logits.chunks(count).zip(margins).enumerate() {
        let mut ranking: Vec<usize> = (0..count).collect();
        ranking.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
        if let Some(&[last, next]) = ranking.get(chosen - 1..=chosen) {
            let spread = vectors::rms_about(logits, vectors::mean(logits));
            let choice =
                RouterChoice { last_chosen: logits[last], first_rejected: logits[next], spread };
            *least = least.min(choice.margin());
        }
        let mut shares = logits.to_vec();
        match scores {
            RouterScores::Softmax => softmax_in_place(&mut shares),
            RouterScores::Sigmoid => {
                shares.iter_mut().for_each(|it| *it = (1.0 + (-*it).exp()).recip())
            }
            RouterScores::Logits => {}
        }
        let (picked, normalise) = (&ranking[..chosen], normalise && scores != RouterScores::Logits);
        let total = if normalise { picked.iter().map(|&e| shares[e]).sum() } else { 1.0 };
        for &expert in picked {
            assignments[expert].tokens.push(token as u32);
            assignments[expert].weights.push(shares[expert] / total);
        }
    }
    assignments
}
