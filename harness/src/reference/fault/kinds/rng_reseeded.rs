use crate::reference::fault::{Kind, Search, Settings};

pub const KIND: Kind = Kind {
    name: "rng-reseeded",
    what: "Each row gets the same randomness at every step: its generator is seeded again, or its key is a constant.",
    signature: "The logits and greedy rows are right. Each sampled row repeats its own luck, and often its words.",
    advice: "Seed a row's generator once, and carry its state from step to step, outside any compiled graph.",
    settings: Settings::NONE,
    plant: |_, _| None,
    search: Search::ByPattern,
};
inventory::submit!(KIND);
