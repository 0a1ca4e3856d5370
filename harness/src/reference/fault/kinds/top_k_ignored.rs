use crate::reference::fault::{Kind, Search, Settings};

pub const KIND: Kind = Kind {
    name: "top-k-ignored",
    what: "The sampler ignores top-k.",
    signature: "The logits are right. Sampled rows pick tokens from outside the best k.",
    advice: "Check that each request's top-k reaches the sampler, and is not fixed when the graph is compiled.",
    settings: Settings::NONE,
    plant: |_, _| None,
    search: Search::ByPattern,
};
inventory::submit!(KIND);
