//! A way in which one row's attention can differ from the right computation.

use crate::data::{LongRope, Quant};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionFault {
    pub change: Change,
    /// The change reaches the prefill too, not only one-token steps.
    pub prefill: bool,
    /// Earlier positions are computed rightly.
    pub from: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    /// Padding, or what a slot's last row left, is attended to with this share of its weight.
    MaskLeak {
        weight: f32,
        pads: PadQueries,
    },
    /// Masked cells hold NaN, and are multiplied by their zero weight.
    MaskedNan,
    /// The last pad's keys and values land on the last real position.
    PadWrite,
    /// Entries from this position on are written elsewhere, and read back as zeros.
    Spill {
        from: usize,
    },
    /// A kind's own edit, at this size.
    Edited(&'static Edit, f32),
    /// Tiles of `keys` cells, the first `skipped` of them padding, are merged without rescaling
    /// by their maxima, or else lose a last one that is not full.
    Tiles {
        keys: usize,
        skipped: usize,
        unscaled: bool,
    },
    /// Each tile of this many cells has its own softmax, and the results are averaged.
    TilesAveraged(usize),
    /// The sliding window is this many keys wider.
    WindowWider(i32),
    /// The window starts at a boundary of blocks: the one before its true start, or the one after.
    WindowInBlocks {
        block: usize,
        is_wider: bool,
    },
    /// Every layer sees only this many keys.
    WindowOf(usize),
    /// The prompt's positions start again from 0 here, and perhaps at each multiple.
    Restart {
        at: usize,
        repeats: bool,
    },
    /// Each chunk of the prompt attends only to itself.
    ChunkAlone {
        size: usize,
    },
    /// Each chunk of the prompt has the first one's causal mask.
    ChunkMaskUnshifted {
        size: usize,
    },
    /// A last chunk that is not full reaches the cache as zeros.
    ChunkUnwritten {
        size: usize,
    },
    /// The cache is quantised.
    CacheIn(Quant),
    /// The cache keeps this many mantissa bits.
    CacheRounded {
        bits: u32,
    },
    /// The cache is read back this many times too large.
    CacheScale {
        keys: f32,
        values: f32,
    },
    PositionShift(f32),
    /// Every token gets this position.
    PositionStuck(usize),
    RopeFactors(LongRope),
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

/// A change to one token's values at a time, which a kind of fault defines for itself.
#[derive(Debug)]
pub struct Edit {
    pub sites: &'static [Site],
    /// Takes the fault's size, and the values of all heads.
    pub apply: fn(f32, &mut [f32]),
    /// Completes "The reference with ...".
    pub words: fn(f32) -> String,
}

impl PartialEq for Edit {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

/// Queries and keys are edited after their rotation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Site {
    Queries,
    Keys,
    Values,
}

/// What the queries of left padding see, which decides what the pads' later keys hold.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum PadQueries {
    #[default]
    Themselves,
    /// Unmasked pads see those before them, and count up to the prompt.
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
    pub fn in_decode(self) -> AttentionFault {
        AttentionFault { change: self, prefill: false, from: 0 }
    }

    pub fn everywhere(self) -> AttentionFault {
        AttentionFault { change: self, prefill: true, from: 0 }
    }

    pub fn in_prefill_if(self, prefill: bool) -> AttentionFault {
        AttentionFault { change: self, prefill, from: 0 }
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
    use crate::data::Dtype;

    #[test]
    fn seven_bits_are_bf16() {
        for value in [0.0, 257.0, 259.0, -0.1, 1e-9, 12345.678] {
            assert_eq!(super::keep_bits(value, 7), Dtype::Bf16.round(value));
        }
    }
}
