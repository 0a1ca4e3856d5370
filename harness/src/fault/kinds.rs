//! The names that findings and `--inject` share, and what is known of each.

use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    PadLeak,
    MaskedRowNan,
    LastLogitIndex,
    RowStride,
    IdleRowBleed,
    PadWrite,
    StaleSlot,
    Compaction,
    TileEdge,
    Window,
    PrefixResume,
    IndexWrap,
    KvScale,
    DecodePosition,
    RopeConfig,
    RopeLayout,
    RopePrecision,
    RopeSwitch,
    Fp16Overflow,
    AttnPrecision,
    WeightMapping,
    TokenFeedback,
    SamplerPick,
    SamplerRowState,
    Detokenize,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct About {
    pub name: Kind,
    pub what: String,
    pub signature: String,
    pub advice: String,
    /// The first is the default.
    #[serde(default)]
    pub variants: Vec<String>,
    /// What each setting means, for the kinds that have it.
    pub strength: Option<String>,
    pub at: Option<String>,
    pub slot: Option<String>,
}

/// In the order of [`Kind`].
pub static KINDS: LazyLock<Vec<About>> = LazyLock::new(|| {
    #[derive(Deserialize)]
    struct Table {
        kinds: Vec<About>,
    }
    toml::from_str::<Table>(include_str!("kinds.toml")).expect("a test parses this file").kinds
});

impl Kind {
    pub fn about(self) -> &'static About {
        &KINDS[self as usize]
    }
}

impl std::fmt::Display for Kind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_lists_every_kind_in_order() {
        assert_eq!(KINDS.len(), Kind::Detokenize as usize + 1);
        assert!(KINDS.iter().enumerate().all(|(index, about)| about.name as usize == index));
        assert_eq!(Kind::Fp16Overflow.to_string(), "fp16-overflow");
    }
}
