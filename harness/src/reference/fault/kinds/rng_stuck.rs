use crate::reference::fault::{Kind, Search, Settings};

pub const KIND: Kind = Kind {
    name: "rng-stuck",
    what: "One random number serves every draw of every row.",
    signature: "The logits and greedy rows are right. Every sampled token lies at one quantile of its distribution.",
    advice: "Check whether the random number was traced into the graph as a constant, or the sampler is in a deterministic mode.",
    settings: Settings::NONE,
    plant: |_, _| None,
    search: Search::ByPattern,
};
inventory::submit!(KIND);
