use crate::reference::fault::{Kind, Search, Settings};

pub const KIND: Kind = Kind {
    name: "temperature-ignored",
    what: "The sampler ignores the temperature.",
    signature: "The logits are right. Sampled rows draw as at temperature 1, or greedily.",
    advice: "Check that each request's temperature reaches the sampler, and that no default overrides it.",
    settings: Settings { variants: &["one", "greedy"], ..Settings::NONE },
    plant: |_, _| None,
    search: Search::ByPattern,
};
inventory::submit!(KIND);
