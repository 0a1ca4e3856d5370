use crate::reference::fault::{Kind, Search, Settings};

pub const KIND: Kind = Kind {
    name: "sampler-pick",
    what: "The sampler returns a token that its logits do not allow.",
    signature: "The logits are right, but the token is not their best, or lies outside the vocabulary.",
    advice: "Sample on the host to confirm, then check vocabulary shard offsets and padding in the device's sampler.",
    settings: Settings { variants: &["shard", "zero-pad"], ..Settings::NONE },
    plant: |_, _| None,
    search: Search::ByPattern,
};
inventory::submit!(KIND);
