//! The floating-point formats that a model runs in.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::support::simd;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema, clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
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
    pub(crate) fn ulp(self, value: f32) -> f32 {
        let epsilon = match self {
            Self::F32 => f32::EPSILON,
            Self::F16 => 1.0 / 1024.0,
            Self::Bf16 => 1.0 / 128.0,
        };
        f32::from_bits(value.to_bits() & 0x7f80_0000) * epsilon
    }

    /// Rounds to nearest, ties to even.
    #[inline(always)]
    pub(crate) fn round(self, value: f32) -> f32 {
        match self {
            Self::F32 => value,
            Self::F16 => round_f16(value),
            Self::Bf16 => round_bf16(value),
        }
    }

    pub(crate) fn round_all(self, values: &mut [f32]) {
        if self != Self::F32 {
            self.vectorised(
                #[inline(always)]
                |dtype| {
                    for value in values {
                        *value = dtype.round(*value);
                    }
                },
            );
        }
    }

    /// Unbiased stochastic rounding. The randomness comes from each value's own bits, so it is
    /// repeatable.
    pub(crate) fn round_all_stochastically(self, values: &mut [f32]) {
        if self == Self::F32 {
            return;
        }
        let unit = self.ulp(1.0);
        simd::widest(
            #[inline(always)]
            || {
                for value in values.iter_mut() {
                    let gap = (Self::F32.ulp(*value) / f32::EPSILON * unit).max(f32::MIN_POSITIVE);
                    let draw = (value.to_bits().wrapping_mul(0x9e37_79b1) >> 20) as f32 / 4096.0;
                    *value = (*value / gap + draw).floor() * gap;
                }
            },
        );
        self.round_all(values);
    }

    /// Runs `work` compiled for this format and for the CPU's widest vectors. For that, the
    /// closure must be `#[inline(always)]`.
    #[inline(always)]
    pub(crate) fn vectorised<R>(self, work: impl FnOnce(Self) -> R) -> R {
        simd::widest(
            #[inline(always)]
            || match self {
                Self::F32 => work(Self::F32),
                Self::F16 => work(Self::F16),
                Self::Bf16 => work(Self::Bf16),
            },
        )
    }

    /// The coarsest format that holds all of `values` exactly.
    pub(crate) fn narrowest_for(values: &[f32]) -> Self {
        let holds = |dtype: &Self| {
            dtype.vectorised(
                #[inline(always)]
                |dtype| {
                    for chunk in values.chunks(1024) {
                        let mut changed = 0;
                        for &value in chunk {
                            changed |= dtype.round(value).to_bits() ^ value.to_bits();
                        }
                        if changed != 0 {
                            return false;
                        }
                    }
                    true
                },
            )
        };
        [Self::Bf16, Self::F16].into_iter().find(holds).unwrap_or(Self::F32)
    }

    /// In bytes.
    pub(crate) const fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }

    /// Appends the values in this format, little-endian.
    pub(crate) fn encode(self, values: &[f32], bytes: &mut Vec<u8>) {
        let values = values.iter().copied();
        match self {
            Self::F32 => bytes.extend(values.flat_map(f32::to_le_bytes)),
            Self::F16 => bytes.extend(values.flat_map(|x| half::f16::from_f32(x).to_le_bytes())),
            Self::Bf16 => bytes.extend(values.flat_map(|x| half::bf16::from_f32(x).to_le_bytes())),
        }
    }

    /// Fills `out` from every `step`th little-endian value. Inlined so that callers vectorise it.
    #[inline(always)]
    pub(crate) fn decode(self, bytes: &[u8], step: usize, out: &mut [f32]) {
        match self {
            Self::F32 => convert(bytes, step, out, f32::from_le_bytes),
            Self::F16 => convert(bytes, step, out, widen_f16),
            Self::Bf16 => convert(bytes, step, out, widen_bf16),
        }
    }
}

#[inline(always)]
fn convert<const N: usize>(
    bytes: &[u8],
    step: usize,
    out: &mut [f32],
    widen: impl Fn([u8; N]) -> f32,
) {
    let (elements, _) = bytes.as_chunks::<N>();
    if step == 1 {
        for (out, element) in out.iter_mut().zip(elements) {
            *out = widen(*element);
        }
    } else {
        for (index, out) in out.iter_mut().enumerate() {
            *out = widen(elements[index * step]);
        }
    }
}

#[inline(always)]
fn widen_bf16(bytes: [u8; 2]) -> f32 {
    f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16)
}

/// Free of branches and of f32 subnormals, so that it vectorises and never stalls.
#[inline(always)]
fn widen_f16(bytes: [u8; 2]) -> f32 {
    const BIAS_GAP: u32 = (127 - 15) << 23;
    let bits = u32::from(u16::from_le_bytes(bytes));
    let magnitude = bits & 0x7fff;
    let normal = (magnitude << 13) + if magnitude >= 0x7c00 { 2 * BIAS_GAP } else { BIAS_GAP };
    let subnormal = (magnitude as i32 as f32 / 16_777_216.0).to_bits();
    f32::from_bits(if magnitude < 0x400 { subnormal } else { normal } | (bits & 0x8000) << 16)
}

// These two functions give the same results as a round trip through `half`, but they vectorise.

#[inline(always)]
fn round_bf16(value: f32) -> f32 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) & 0xffff_0000;
    if value.is_nan() { value } else { f32::from_bits(rounded) }
}

#[inline(always)]
fn round_f16(value: f32) -> f32 {
    // Adding a power of two 13 places above the value pushes its spare bits out of an f32.
    let exponent = (value.to_bits() >> 23 & 0xff).clamp(127 - 14, 127 + 16);
    let shift = f32::from_bits((exponent + 13) << 23);
    let rounded = (value.abs() + shift) - shift;
    (if rounded > 65504.0 { f32::INFINITY } else { rounded }).copysign(value)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_f16_widens_exactly() {
        for bits in 0..=u16::MAX {
            let (ours, theirs) = (widen_f16(bits.to_le_bytes()), half::f16::from_bits(bits));
            assert!(
                ours.to_bits() == theirs.to_f32().to_bits() || ours.is_nan() && theirs.is_nan(),
                "{bits:#x}"
            );
        }
    }

    #[test]
    fn rounding_equals_the_half_crate() {
        // Every tie of both formats, with its neighbours.
        let ties = (0..1u32 << 20).map(|high| high << 12);
        for bits in ties.flat_map(|tie| [tie.wrapping_sub(1), tie, tie + 1]) {
            let x = f32::from_bits(bits);
            let f16 = (Dtype::F16.round(x), half::f16::from_f32(x).to_f32());
            let bf16 = (Dtype::Bf16.round(x), half::bf16::from_f32(x).to_f32());
            for (ours, theirs) in [f16, bf16] {
                assert!(ours.to_bits() == theirs.to_bits() || ours.is_nan() && x.is_nan(), "{x}");
            }
        }
    }
}
