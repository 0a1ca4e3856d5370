//! The table of quantised formats.

/// How a group's scale follows from its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scaling {
    /// The largest magnitude lands on the largest number.
    Symmetric,
    /// The range, with 0 in it, spans all the integers.
    ZeroPoint,
    /// As in ggml: the value of largest magnitude lands on the most negative integer.
    Signed,
    /// The exponent of the largest magnitude is shared.
    PowerOfTwo,
    /// As `Symmetric`, with the scale itself in E4M3.
    Fp8Scale,
    /// A direct cast.
    Unscaled,
}

#[derive(Clone, Copy, Debug)]
pub struct Format {
    pub name: &'static str,
    /// The gap between numbers, as a share of their power of two. 0 for integers.
    pub relative_gap: f32,
    pub least_gap: f32,
    pub largest: f32,
    pub scaling: Scaling,
    /// The values that share a scale, where the format fixes that.
    pub group: Option<u16>,
}

const fn integer(name: &'static str, largest: f32, scaling: Scaling, group: Option<u16>) -> Format {
    Format { name, relative_gap: 0.0, least_gap: 1.0, largest, scaling, group }
}

const fn float(name: &'static str, mantissa_bits: u32, least_gap: f32, largest: f32) -> Format {
    let relative_gap = 1.0 / (1 << mantissa_bits) as f32;
    Format { name, relative_gap, least_gap, largest, scaling: Scaling::Symmetric, group: None }
}

impl Format {
    const fn with(self, scaling: Scaling, group: Option<u16>) -> Self {
        Self { scaling, group, ..self }
    }
}

pub const FORMATS: [Format; 21] = [
    integer("int8", 127.0, Scaling::Symmetric, None),
    float("fp8", 3, 1.0 / 512.0, 448.0),
    integer("int4", 7.0, Scaling::Symmetric, None),
    integer("uint8", 255.0, Scaling::ZeroPoint, None),
    integer("uint4", 15.0, Scaling::ZeroPoint, None),
    float("fp8-240", 3, 1.0 / 512.0, 240.0),
    float("fp8-e5m2", 2, 1.0 / 65_536.0, 57_344.0),
    integer("bfp8", 127.0, Scaling::PowerOfTwo, Some(16)),
    integer("bfp4", 7.0, Scaling::PowerOfTwo, Some(16)),
    float("mxfp8", 3, 1.0 / 512.0, 448.0).with(Scaling::PowerOfTwo, Some(32)),
    float("mxfp4", 1, 0.5, 6.0).with(Scaling::PowerOfTwo, Some(32)),
    float("nvfp4", 1, 0.5, 6.0).with(Scaling::Fp8Scale, Some(16)),
    float("tf32", 10, f32::MIN_POSITIVE, f32::MAX).with(Scaling::Unscaled, None),
    float("bf16", 7, f32::MIN_POSITIVE, f32::MAX).with(Scaling::Unscaled, None),
    float("f16", 10, 1.0 / 16_777_216.0, 65_504.0).with(Scaling::Unscaled, None),
    integer("q4_0", 7.0, Scaling::Signed, Some(32)),
    integer("q5_0", 15.0, Scaling::Signed, Some(32)),
    integer("q6_k", 31.0, Scaling::Signed, Some(16)),
    integer("q4_k", 15.0, Scaling::ZeroPoint, Some(32)),
    integer("q4_k_m", 15.0, Scaling::ZeroPoint, Some(32)),
    integer("q8_k", 127.0, Scaling::Symmetric, Some(256)),
];
