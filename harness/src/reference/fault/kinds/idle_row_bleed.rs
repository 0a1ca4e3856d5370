use crate::reference::fault::{Kind, Search, Settings};

pub const KIND: Kind = Kind {
    name: "idle-row-bleed",
    what: "Junk in unused rows reaches the live ones through a scale that the batch shares.",
    signature: "Full batches are clean. All live rows go wrong on the first step with an idle slot.",
    advice: "Fill idle rows with zeros or a copy of a live row, or scale activations by row.",
    settings: Settings {
        variants: &["huge", "nan"],
        strength: Some("the size of the junk, where 1 is 1,000 times the live values"),
        ..Settings::NONE
    },
    plant: |_, _| None,
    search: Search::ByPattern,
};
inventory::submit!(KIND);
