//! A hypothesis of what a device did to a row, which the reference can replay.

use crate::data::{LongRope, Padding, Row};
use crate::reference::fault::{AttentionFault, Change, PadQueries, Portion, Rounded};
use crate::support::words::count;

/// `from` is the index of another measured row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hypothesis {
    Attention(AttentionFault),
    /// The same, in a row with padding that the device did not report.
    Padded(AttentionFault, Padding),
    /// This token was fed into `step`.
    Fed {
        step: usize,
        token: u32,
    },
    /// Before the token for `step` is fed, the row loses its last tokens and may gain a stray one.
    Spliced {
        step: usize,
        lost: usize,
        stray: Option<u32>,
    },
    /// The cells that `from` left in the slot are attended to.
    Leftovers {
        from: usize,
        how: Reuse,
    },
    /// A pad that the device did not report is written over the prompt's last token.
    Overwritten(Pad),
    /// From `step` on, the row has the cache of `from`.
    Moved {
        from: usize,
        step: usize,
    },
    /// The padding of `from` is written over the prompt before `step`.
    Pads {
        from: usize,
        step: usize,
    },
    /// Cell `c` of the row is also cell `c + offset` of `from`, which writes last.
    Aliased {
        from: usize,
        offset: isize,
    },
    /// Step 0 is read so many columns from the prompt's last, with `pad` in those after it.
    ReadAt {
        offset: isize,
        pad: u32,
    },
}

/// Which of an earlier row's cells a row sees.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reuse {
    /// In decode, those past the prompt's end.
    Tail,
    /// All of them, beside its own.
    Beside,
    /// All of them, with its own positions following on.
    Continued,
    /// In decode, those in the prompt's place.
    InPrompt,
    /// Those in the place of any of its own.
    Instead { prefill: bool },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pad {
    pub token: u32,
    pub position: usize,
    /// How many tokens it attends to besides itself: those of the prompt, and then other pads.
    pub sees: usize,
    pub keys_only: bool,
}

impl Hypothesis {
    /// Otherwise it starts from the prefill that all such hypotheses share.
    pub fn changes_prefill(self) -> bool {
        match self {
            Self::Attention(AttentionFault {
                change: Change::MaskLeak { pads, .. },
                prefill,
                ..
            }) => prefill || pads != PadQueries::Themselves,
            Self::Attention(fault) => fault.prefill,
            Self::Leftovers { how, .. } => {
                matches!(how, Reuse::Beside | Reuse::Continued | Reuse::Instead { prefill: true })
            }
            Self::ReadAt { .. } | Self::Padded(..) => true,
            _ => false,
        }
    }

    /// It acts in each layer apart, so it may act in only some.
    pub fn is_layered(self) -> bool {
        use Hypothesis::*;
        let is_continued = matches!(self, Leftovers { how: Reuse::Continued, .. });
        !is_continued && !matches!(self, Fed { .. } | Spliced { .. } | ReadAt { .. })
    }

    /// The other row whose cache it needs.
    pub fn source(self) -> Option<usize> {
        match self {
            Self::Leftovers { from, .. }
            | Self::Moved { from, .. }
            | Self::Pads { from, .. }
            | Self::Aliased { from, .. } => Some(from),
            _ => None,
        }
    }

    /// Rounding errors depend on each other chaotically, so a replay matches them only in part.
    pub fn is_rounding(self) -> bool {
        use Change::*;
        let Self::Attention(fault) = self else { return false };
        matches!(fault.change, CacheIn(_) | CacheRounded { .. } | CoarseSums { .. })
    }

    /// Scrambled weights leave a real model so unstable that it magnifies rounding tenfold or more,
    /// and engines differ in what a pad attends to.
    pub fn is_approximate(self) -> bool {
        use Hypothesis::*;
        matches!(
            self,
            Attention(AttentionFault { change: Change::HeadModulo, .. }) | Overwritten(_)
        )
    }

    /// The first decode position that a hypothesis which spares the prefill can change.
    pub fn first_position(self, row: &Row) -> usize {
        use Change::*;
        let length = row.prompt_tokens.len();
        length.max(match self {
            Self::Attention(AttentionFault { change, from, .. }) => from.max(match change {
                Tiles { keys, skipped, .. } => keys.saturating_sub(skipped),
                WindowOf(at) | TilesAveraged(at) | RopeSwitch { at, .. } | Spill { from: at } => at,
                _ => 0,
            }),
            Self::Spliced { step, .. }
            | Self::Fed { step, .. }
            | Self::Moved { step, .. }
            | Self::Pads { step, .. } => length + step - 1,
            _ => 0,
        })
    }

    /// Keys that are scaled in the prefill too cannot be told from a wrong softmax scale, nor the
    /// values of a few layers from their weights.
    pub fn is_ambiguous(self, portion: Portion) -> bool {
        let Self::Attention(AttentionFault { change, prefill: true, .. }) = self else {
            return false;
        };
        matches!(change, Change::CacheScale { values, .. } if values == 1.0 || portion != Portion::Whole)
    }

    /// The flag and the value that would declare this, if a healthy device may do it.
    pub fn declaration(self) -> Option<[String; 2]> {
        let Self::Attention(AttentionFault { change, .. }) = self else { return None };
        let (flag, value) = match change {
            Change::CacheIn(format) => ("--kv-cache", format.to_string()),
            Change::CacheRounded { bits: 2 } => ("--kv-cache", "fp8-e5m2:none".into()),
            Change::RopeFactors(choice) => ("--long-rope", choice.name().into()),
            _ => return None,
        };
        Some([flag.into(), value])
    }

    pub fn needs_padding(self) -> bool {
        matches!(
            self,
            Self::Attention(AttentionFault {
                change: Change::MaskLeak { .. } | Change::PadWrite,
                ..
            })
        )
    }

    pub fn involves_others(self) -> bool {
        !matches!(
            self,
            Self::Attention(_) | Self::Padded(..) | Self::Overwritten(_) | Self::ReadAt { .. }
        )
    }

    /// The first step that this changes in any row that it hits, where the mechanism tells.
    pub fn onset(self, row: &Row) -> Option<usize> {
        use Change::*;
        let Self::Attention(AttentionFault { change, prefill, from: 0 }) = self else {
            return None;
        };
        let first = usize::from(!prefill);
        match change {
            Tiles { keys: at, skipped: 0, .. }
            | TilesAveraged(at)
            | WindowOf(at)
            | RopeSwitch { at, .. } => {
                Some((at + 1).saturating_sub(row.prompt_tokens.len()).max(first))
            }
            MaskLeak { .. } | PadWrite | Edited(..) | CacheIn(_) | CacheRounded { .. } => {
                Some(first)
            }
            CacheScale { .. } | PositionShift(_) => Some(first),
            _ => None,
        }
    }

    /// Completes "The reference with ...".
    pub fn words(self) -> String {
        match self {
            Self::Attention(AttentionFault { change, prefill, from }) => match (prefill, from) {
                (true, _) => words(change),
                (false, 0) => format!("{} in decode", words(change)),
                (false, _) => format!("{} from the onset", words(change)),
            },
            Self::Padded(fault, _) => format!("unreported {}", Self::Attention(fault).words()),
            Self::Fed { step, token } => format!("token {token} fed into step {step}"),
            Self::Spliced { step, stray: Some(token), .. } => {
                format!("an extra token {token} before step {step}")
            }
            Self::Spliced { step, lost, .. } => {
                format!("{} lost before step {step}", count(lost, "token"))
            }
            Self::Leftovers { how: Reuse::InPrompt | Reuse::Instead { .. }, .. } => {
                "an earlier row's cache in place of this one's".into()
            }
            Self::Leftovers { .. } => "the slot's previous row left visible".into(),
            Self::Overwritten(_) => words(Change::PadWrite),
            Self::Moved { .. } => "the cache of a row that had just ended".into(),
            Self::Pads { .. } => "a newly admitted row's padding written over the prompt".into(),
            Self::Aliased { .. } => "another slot's cache writes landing in this one".into(),
            Self::ReadAt { offset, .. } => {
                let side = if offset < 0 { "before" } else { "after" };
                format!(
                    "step 0 read {} {side} the prompt's last",
                    count(offset.unsigned_abs(), "column")
                )
            }
        }
    }
}

fn words(change: Change) -> String {
    use Change::*;
    match change {
        MaskLeak { weight, .. } if weight > 0.9 => "padding attended to".into(),
        MaskLeak { weight, .. } => format!("padding attended to at {weight:.3} of its weight"),
        MaskedNan => "NaN in masked cells".into(),
        PadWrite => "the last pad written over the last prompt token".into(),
        Spill { from } => format!("cache writes lost from position {from}"),
        Edited(edit, size) => (edit.words)(size),
        Tiles { keys, unscaled: true, .. } => {
            format!("tiles of {keys} keys merged without rescaling")
        }
        Tiles { keys, .. } => format!("the last partial tile of {keys} keys dropped"),
        TilesAveraged(keys) => format!("tiles of {keys} keys merged with equal weights"),
        WindowInBlocks { block, .. } => format!("the window cut at blocks of {block} keys"),
        ChunkMaskUnshifted { size } => format!("each chunk of {size} tokens masked as the first"),
        WindowWider(i32::MAX) => "no sliding window".into(),
        WindowWider(keys) => format!("the window's width changed by {keys:+}"),
        WindowOf(keys) => format!("a window of {keys} keys"),
        Restart { at, .. } => format!("positions restarting after {at} tokens"),
        ChunkAlone { size } => format!("each chunk of {size} tokens attending only to itself"),
        ChunkUnwritten { size } => format!("the last partial chunk of {size} tokens not cached"),
        CacheIn(format) => format!("the cache in {format}"),
        CacheRounded { bits } => format!("a cache of {bits} mantissa bits"),
        CacheScale { keys, values } => {
            format!("cached keys multiplied by {keys:.2} and values by {values:.2}")
        }
        PositionShift(shift) => format!("positions shifted by {shift:+.2}"),
        PositionStuck(position) => format!("the position stuck at {position}"),
        RopeFactors(LongRope::ByRow) => "long RoPE's factors chosen by the row's length".into(),
        RopeFactors(choice) => format!("long RoPE's {} factors at every length", choice.name()),
        Interleaved => "interleaved RoPE pairs".into(),
        RopeRounded { what, bits } => {
            let what = match what {
                Rounded::Positions => "positions",
                Rounded::Frequencies => "frequencies",
                Rounded::Angles => "angles",
            };
            format!("RoPE {what} rounded to {bits} mantissa bits")
        }
        RopeSwitch { at, factor } => {
            format!("RoPE frequencies divided by {factor:.2} from position {at}")
        }
        ScoreLimit(limit) => format!("attention scores overflowing at {limit:.1}"),
        CoarseSums { bits } => format!("attention summed with {bits} mantissa bits"),
        HeadModulo => "query heads mapped to KV heads in turn".into(),
    }
}
