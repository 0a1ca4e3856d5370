//! Number formats, and the recipe that says which one a device uses where.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema, clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum Dtype {
    #[serde(alias = "float32", alias = "fp32")]
    #[value(alias = "float32", alias = "fp32")]
    F32,
    #[serde(alias = "float16", alias = "fp16")]
    #[value(alias = "float16", alias = "fp16")]
    F16,
    #[serde(alias = "bfloat16")]
    #[value(alias = "bfloat16")]
    Bf16,
}

impl Dtype {
    /// The gap between neighbouring numbers at the size of `value`.
    pub fn ulp(self, value: f32) -> f32 {
        let epsilon = match self {
            Self::F32 => f32::EPSILON,
            Self::F16 => 1.0 / 1024.0,
            Self::Bf16 => 1.0 / 128.0,
        };
        f32::from_bits(value.to_bits() & 0x7f80_0000) * epsilon
    }

    /// Rounds to nearest, ties to even.
    #[inline(always)]
    pub fn round(self, value: f32) -> f32 {
        match self {
            Self::F32 => value,
            Self::F16 => half::f16::from_f32(value).to_f32(),
            Self::Bf16 => half::bf16::from_f32(value).to_f32(),
        }
    }

    pub fn round_all(self, values: &mut [f32]) {
        if self != Self::F32 {
            values.iter_mut().for_each(|value| *value = self.round(*value));
        }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
        })
    }
}

/// An 8-bit storage format.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema, clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum Quant {
    Int8,
    /// E4M3.
    Fp8,
}

impl Quant {
    fn largest(self) -> f32 {
        match self {
            Self::Int8 => 127.0,
            Self::Fp8 => 448.0,
        }
    }

    /// Rounds with a scale of 1, saturating.
    #[inline(always)]
    pub fn round(self, value: f32) -> f32 {
        let value = value.clamp(-self.largest(), self.largest());
        let gap = match self {
            Self::Int8 => 1.0,
            Self::Fp8 => (Dtype::Bf16.ulp(value) * 16.0).max(1.0 / 512.0),
        };
        (value / gap).round_ties_even() * gap
    }

    /// Rounds a group that shares one scale, set by its largest magnitude.
    pub fn round_scaled(self, values: &mut [f32]) {
        let scale = values.iter().fold(0f32, |max, value| max.max(value.abs())) / self.largest();
        if scale > 0.0 {
            values.iter_mut().for_each(|value| *value = self.round(*value / scale) * scale);
        }
    }
}

impl fmt::Display for Quant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Int8 => "int8",
            Self::Fp8 => "fp8",
        })
    }
}

/// Where a decoder rounds, and to what.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Recipe {
    /// The format of activations and logits, and of weights and cache unless they are quantised.
    pub dtype: Dtype,
    /// The layers' matrices, with one scale for each output channel.
    pub weights: Option<Quant>,
    /// Cached keys and values, with one scale for each token.
    pub cache: Option<Quant>,
}

impl Recipe {
    /// The reference.
    pub const EXACT: Self = Self::plain(Dtype::F32);

    pub const fn plain(dtype: Dtype) -> Self {
        Self { dtype, weights: None, cache: None }
    }
}
