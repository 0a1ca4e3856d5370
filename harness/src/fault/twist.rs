//! A way in which one row's attention can differ from the right computation.

use crate::precision::Quant;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Twist {
    pub change: Change,
    /// The change reaches the prefill too, not only one-token steps.
    pub prefill: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    /// Padding, or what a slot's last row left, is attended to with this share of its weight.
    Strays {
        weight: f32,
        pads: PadQueries,
    },
    /// Masked cells hold NaN, and are multiplied by their zero weight.
    MaskedNan,
    /// The last pad's keys and values land on the last real position.
    PadWrite,
    /// Cells from this position on are written elsewhere, and read back as zeros.
    Spill {
        from: usize,
    },
    /// Queries and keys are multiplied by this after rotation.
    RotatedScale(f32),
    /// Tiles of this many keys are merged without rescaling by their maxima.
    TilesUnscaled(usize),
    /// A last tile with fewer keys than this is left out.
    TileDropped(usize),
    /// The sliding window is this many keys wider.
    WindowWider(i32),
    /// The prompt's positions start again from 0 here.
    Restart {
        at: usize,
    },
    /// The cache has 8 bits, with a scale for each token or with a scale of 1.
    CacheBits {
        format: Quant,
        scaled: bool,
    },
    KeyScale(f32),
    ValueScale(f32),
    PositionShift(f32),
    PositionZero,
    Theta(f64),
    RopeUnscaled,
    /// Pairs (2i, 2i+1) are rotated in place of (i, i + d/2).
    Interleaved,
    /// Something on the way to the rotation angle keeps this many mantissa bits.
    RopeRounded {
        what: Rounded,
        bits: u32,
    },
    /// A row that decodes across this position divides its frequencies from there on.
    RopeSwitch {
        at: usize,
        factor: f32,
    },
    /// Attention scores past this size become infinite.
    ScoreLimit(f32),
    /// The softmax and the sum over values accumulate with this many mantissa bits.
    CoarseSums {
        bits: u32,
    },
    /// Query head h reads KV head `h mod n_kv`.
    HeadModulo,
}

/// What the queries of left padding see, which decides what the pads' later keys hold.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum PadQueries {
    #[default]
    Themselves,
    /// As `Themselves`, with the pads counting up to the prompt instead of sharing position 0.
    Counted,
    /// A row masked everywhere by a finite value weighs every column alike.
    Everything,
    Nothing,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rounded {
    Positions,
    Frequencies,
    /// Positions, frequencies and their product.
    Angles,
}

impl Change {
    pub fn in_decode(self) -> Twist {
        Twist { change: self, prefill: false }
    }

    pub fn everywhere(self) -> Twist {
        Twist { change: self, prefill: true }
    }
}

/// Rounds to `bits` of mantissa (7 is bf16), ties to even.
#[inline(always)]
pub fn keep_bits(value: f32, bits: u32) -> f32 {
    let dropped = 23 - bits.min(22);
    let raw = value.to_bits();
    let nudge = (1 << (dropped - 1)) - 1 + ((raw >> dropped) & 1);
    f32::from_bits(raw.wrapping_add(nudge) >> dropped << dropped)
}

#[cfg(test)]
mod tests {
    use crate::precision::Dtype;

    #[test]
    fn seven_bits_are_bf16() {
        for value in [0.0, 257.0, 259.0, -0.1, 1e-9, 12345.678] {
            assert_eq!(super::keep_bits(value, 7), Dtype::Bf16.round(value));
        }
    }
}
