use crate::reference::fault::{Kind, Search, Settings};

pub const KIND: Kind = Kind {
    name: "last-logit-index",
    what: "The prefill's logits come from the wrong column.",
    signature: "Step 0 is far off in padded rows, and later steps recover.",
    advice: "Check that the prefill gathers each row's last real position, and that the padding side is the one that the stack expects.",
    settings: Settings::NONE,
    plant: |_, _| None,
    search: Search::ByPattern,
};
inventory::submit!(KIND);
