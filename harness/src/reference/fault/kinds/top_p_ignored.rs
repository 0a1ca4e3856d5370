use crate::reference::fault::{Kind, Search, Settings};

pub const KIND: Kind = Kind {
    name: "top-p-ignored",
    what: "The sampler ignores top-p.",
    signature: "The logits are right. Sampled rows pick tokens from outside the nucleus.",
    advice: "Check that each request's top-p reaches the sampler, and is not fixed when the graph is compiled.",
    settings: Settings::NONE,
    plant: |_, _| None,
    search: Search::ByPattern,
};
inventory::submit!(KIND);
