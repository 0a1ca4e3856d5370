//! Norms and activations as candle operations that round where a device does.

use candle_core::{
    CpuStorage, CustomOp1, Device, InplaceOp1, InplaceOp2, Layout, Shape, Storage, Tensor,
};
use ndarray::Array2;

use super::parallel;
use crate::data::{Dtype, Recipe};
use crate::model::{Activation, NormKind};
use crate::support::{Error, Result, kernels::exp, kernels::sum_pairs};

impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        Self::inconclusive(format!("the reference failed: {error}"), "report this as a bug")
    }
}

pub fn contiguous<'s>(storage: &'s CpuStorage, layout: &Layout) -> candle_core::Result<&'s [f32]> {
    match layout.contiguous_offsets() {
        Some((start, end)) => Ok(&storage.as_slice()?[start..end]),
        None => candle_core::bail!("a tensor is not contiguous"),
    }
}

fn contiguous_mut<'s>(
    storage: &'s mut CpuStorage,
    layout: &Layout,
) -> candle_core::Result<&'s mut [f32]> {
    match (storage, layout.contiguous_offsets()) {
        (CpuStorage::F32(values), Some((start, end))) => Ok(&mut values[start..end]),
        _ => candle_core::bail!("a tensor is not contiguous f32"),
    }
}

pub fn tensor(values: Vec<f32>, width: usize) -> Result<Tensor> {
    let rows = values.len() / width;
    Ok(Tensor::from_vec(values, (rows, width), &Device::Cpu)?)
}

pub fn array(values: Vec<f32>, width: usize) -> Result<Array2<f32>> {
    let shape = (values.len() / width, width);
    Ok(Array2::from_shape_vec(shape, values).map_err(candle_core::Error::wrap)?)
}

/// Reads a tensor without copying it.
pub fn with_values<R>(tensor: &Tensor, read: impl FnOnce(&[f32]) -> R) -> Result<R> {
    let (storage, layout) = tensor.storage_and_layout();
    match &*storage {
        Storage::Cpu(storage) => Ok(read(contiguous(storage, layout)?)),
        _ => Err(candle_core::Error::msg("a tensor is not on the CPU").into()),
    }
}

/// Where an operation of several steps rounds.
#[derive(Clone, Copy)]
pub struct Formats {
    pub steps: Dtype,
    pub output: Recipe,
}

/// Normalises each run of `gain.len()` values: a token, or one head of it.
pub struct Normalise {
    pub kind: NormKind,
    pub epsilon: f32,
    pub gain: Vec<f32>,
    pub bias: Option<Vec<f32>>,
    pub formats: Formats,
}

impl Normalise {
    pub fn apply(&self, input: &[f32]) -> Vec<f32> {
        let width = self.gain.len();
        // Only Llama's kind of norm rounds before the gain.
        let steps = if self.kind == NormKind::Rms { self.formats.steps } else { Dtype::F32 };
        let offset = if self.kind == NormKind::RmsPlusOne { 1.0 } else { 0.0 };
        let mut output = vec![0.0; input.len()];
        parallel::for_each_row(&mut output, width, |index, out| {
            let row = &input[index * width..][..width];
            steps.vectorised(
                #[inline(always)]
                |steps| {
                    let mean = match self.kind {
                        NormKind::Layer => sum_pairs(row, row, |x, _| x) / width as f32,
                        NormKind::Rms | NormKind::RmsPlusOne => 0.0,
                    };
                    let squares = sum_pairs(row, row, |x, _| (x - mean) * (x - mean));
                    let scale = (squares / width as f32 + self.epsilon).sqrt().recip();
                    for ((out, x), gain) in out.iter_mut().zip(row).zip(&self.gain) {
                        *out = steps.round((x - mean) * scale) * (gain + offset);
                    }
                    for (out, bias) in out.iter_mut().zip(self.bias.as_deref().unwrap_or(&[])) {
                        *out += bias;
                    }
                },
            );
            self.formats.output.round(out);
        });
        output
    }
}

impl CustomOp1 for Normalise {
    fn name(&self) -> &'static str {
        "rounded-norm"
    }

    fn cpu_fwd(&self, x: &CpuStorage, layout: &Layout) -> candle_core::Result<(CpuStorage, Shape)> {
        Ok((CpuStorage::F32(self.apply(contiguous(x, layout)?)), layout.shape().clone()))
    }
}

/// An activation in place, times a second tensor if the MLP is gated.
pub struct Activate {
    pub activation: Activation,
    pub formats: Formats,
}

impl Activate {
    fn apply(&self, values: &mut [f32], factors: Option<&[f32]>) {
        const RUN: usize = 2048;
        parallel::for_each_row(values, RUN, |index, run| {
            self.formats.steps.vectorised(
                #[inline(always)]
                |steps| {
                    activate(self.activation, run, steps);
                    let factors = factors.map_or(&[][..], |factors| &factors[index * RUN..]);
                    for (value, factor) in run.iter_mut().zip(factors) {
                        let factor = match self.activation {
                            Activation::ClampedSwish { limit, .. } => {
                                steps.round(factor.clamp(-limit, limit) + 1.0)
                            }
                            _ => *factor,
                        };
                        *value = steps.round(*value) * factor;
                    }
                },
            );
            self.formats.output.round(run);
        });
    }
}

impl InplaceOp1 for Activate {
    fn name(&self) -> &'static str {
        "rounded-activation"
    }

    fn cpu_fwd(&self, x: &mut CpuStorage, layout: &Layout) -> candle_core::Result<()> {
        self.apply(contiguous_mut(x, layout)?, None);
        Ok(())
    }
}

impl InplaceOp2 for Activate {
    fn name(&self) -> &'static str {
        "rounded-gate"
    }

    fn cpu_fwd(
        &self,
        gate: &mut CpuStorage,
        gate_layout: &Layout,
        up: &CpuStorage,
        up_layout: &Layout,
    ) -> candle_core::Result<()> {
        self.apply(contiguous_mut(gate, gate_layout)?, Some(contiguous(up, up_layout)?));
        Ok(())
    }
}

#[inline(always)]
fn activate(activation: Activation, values: &mut [f32], steps: Dtype) {
    match activation {
        Activation::Silu => {
            for x in values {
                *x /= 1.0 + exp(-*x);
            }
        }
        Activation::ClampedSwish { alpha, limit } => {
            for x in values {
                let clamped = if *x > limit { limit } else { *x };
                *x = clamped * steps.round(1.0 / (1.0 + exp(-steps.round(alpha * clamped))));
            }
        }
        Activation::Relu => {
            for x in values {
                *x = if *x < 0.0 { 0.0 } else { *x };
            }
        }
        Activation::Gelu => {
            for x in values {
                let erf = statrs::function::erf::erf(f64::from(*x) / std::f64::consts::SQRT_2);
                *x *= 0.5 * (1.0 + erf as f32);
            }
        }
        Activation::GeluTanh => {
            for x in values {
                *x = gelu_tanh(*x, Dtype::F32);
            }
        }
        Activation::GeluStepwise => {
            for x in values {
                *x = gelu_tanh(*x, steps);
            }
        }
    }
}

#[inline(always)]
fn gelu_tanh(x: f32, steps: Dtype) -> f32 {
    const ROOT_2_OVER_PI: f32 = 0.797_884_6;
    let cube = steps.round(steps.round(x * x) * x);
    let argument = steps.round(ROOT_2_OVER_PI * steps.round(x + steps.round(0.044715 * cube)));
    let tanh = steps.round(1.0 - 2.0 / (1.0 + exp(2.0 * argument)));
    0.5 * x * steps.round(1.0 + tanh)
}
