use crate::reference::fault::{Change, Kind, Search, Settings};

pub const KIND: Kind = Kind {
    name: "fp16-overflow",
    what: "An intermediate value overflows.",
    signature: "Logits turn NaN at a step that follows the prompt, not the slot.",
    advice: "Run in bf16, or keep attention scores and the residual stream in f32.",
    settings: Settings::NONE,
    plant: |_, row| Some(Change::ScoreLimit(row.score_limit?).everywhere()),
    search: Search::ByPattern,
};
inventory::submit!(KIND);
