use crate::reference::fault::{Kind, Search, Settings};

pub const KIND: Kind = Kind {
    name: "rng-shared",
    what: "The rows of a batch get the same random numbers.",
    signature: "The logits and greedy rows are right. Rows that sample one prompt with different seeds come out alike.",
    advice: "Give each row its own seed or stream, and check that the noise has a batch dimension.",
    settings: Settings::NONE,
    plant: |_, _| None,
    search: Search::ByPattern,
};
inventory::submit!(KIND);
