use crate::reference::fault::{Change, Kind, Search, Settings};

pub const KIND: Kind = Kind {
    name: "masked-row-nan",
    what: "A pad's query sees no key, and its NaN spreads to real tokens.",
    signature: "All logits are NaN from step 0, in padded rows only.",
    advice: "Mask with a large finite number in place of -inf, or let each pad see itself.",
    settings: Settings::NONE,
    plant: |_, _| Some(Change::MaskedNan.everywhere()),
    search: Search::ByPattern,
};
inventory::submit!(KIND);
