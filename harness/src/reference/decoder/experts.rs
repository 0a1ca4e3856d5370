//! Mixtures of experts: routing, and how nearly each token went another way.

use std::collections::VecDeque;
use std::sync::{MutexGuard, PoisonError};

use candle_core::{Device, Tensor};

use super::linear::Band;
use super::routing::{NearTies, Noted, Routing};
use super::{Decoder, MlpFault, ops};
use crate::model::Experts;
use crate::model::weights::{Linear, Mlp};
use crate::support::{
    Quadrature, Result, kernels::dot, kernels::softmax_in_place, kernels::sum_pairs,
};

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
        let weights = (0..settings.count).map(|expert| router.matrix.row(expert)).collect();
        let router = Router { settings, weights, routing: &self.routing, fault: self.mlp_fault };
        let inputs: Vec<f32> = input.flatten_all()?.to_vec1()?;
        let assignments =
            ops::with_values(&logits, |logits| router.route(&inputs, logits, margins))?;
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

/// One call of a router.
struct Router<'a> {
    settings: &'a Experts,
    weights: Vec<Vec<f32>>,
    routing: &'a Routing,
    fault: Option<MlpFault>,
}

impl Router<'_> {
    /// The gap between two experts' logits, as the relative error of `input` that would
    /// typically close it.
    fn margin(&self, input: &[f32], logits: &[f32], [last, next]: [usize; 2]) -> f32 {
        let apart = sum_pairs(&self.weights[last], &self.weights[next], |a, b| (a - b) * (a - b));
        let reach = (apart * dot(input, input) / input.len() as f32)
            .sqrt()
            .in_quadrature(logits[last] / 2.0);
        (logits[last] - logits[next]) / reach.max(f32::MIN_POSITIVE)
    }

    fn route(&self, inputs: &[f32], logits: &[f32], margins: &mut [f32]) -> Vec<Assignment> {
        let Experts { count, chosen, normalise, .. } = *self.settings;
        let mut assignments = vec![Assignment::default(); count];
        let mut ties = match self.routing {
            Routing::Contrary(noted) => lock(noted).pop_front().unwrap_or_default(),
            _ => NearTies::new(),
        };
        let tokens = inputs.chunks(self.weights[0].len()).zip(logits.chunks(count)).zip(margins);
        for (token, ((input, logits), least)) in tokens.enumerate() {
            let mut ranking: Vec<usize> = (0..count).collect();
            ranking.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
            if let Some(&[last, next]) = ties.get(&token) {
                ranking.sort_by_key(|&expert| (expert != next, expert == last));
            } else if let Some(&[last, next]) = ranking.get(chosen - 1..=chosen) {
                let margin = self.margin(input, logits, [last, next]);
                *least = least.min(margin);
                if matches!(self.routing, Routing::Noting(tie, _) if margin < *tie) {
                    ties.insert(token, [last, next]);
                }
            }
            let mut shares = logits.to_vec();
            softmax_in_place(&mut shares);
            let picked = &ranking[..chosen];
            let normalise = match self.fault {
                Some(MlpFault::RouterNormalisation) => !normalise,
                Some(MlpFault::EqualExperts) => {
                    shares.fill(1.0);
                    true
                }
                Some(MlpFault::RawRouterLogits) => {
                    shares.copy_from_slice(logits);
                    false
                }
                Some(MlpFault::RouterSigmoid) => {
                    shares = logits.iter().map(|logit| (1.0 + (-logit).exp()).recip()).collect();
                    normalise
                }
                _ => normalise,
            };
            let total = if normalise { picked.iter().map(|&e| shares[e]).sum() } else { 1.0 };
            for &expert in picked {
                assignments[expert].tokens.push(token as u32);
                assignments[expert].weights.push(shares[expert] / total);
            }
        }
        if let Routing::Noting(_, noted) = self.routing {
            lock(noted).push_back(ties);
        }
        assignments
    }
}

fn lock(noted: &Noted) -> MutexGuard<'_, VecDeque<NearTies>> {
    noted.lock().unwrap_or_else(PoisonError::into_inner)
}
