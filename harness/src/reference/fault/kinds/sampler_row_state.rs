use crate::reference::fault::{Kind, Search, Settings};

pub const KIND: Kind = Kind {
    name: "sampler-row-state",
    what: "Rows take on a neighbour's sampling settings.",
    signature: "The logits are right. Token choices go wrong beside rows with other settings, often once one of them ends.",
    advice: "Check that per-row sampling state is reindexed whenever the batch changes.",
    settings: Settings::NONE,
    plant: |_, _| None,
    search: Search::ByPattern,
};
inventory::submit!(KIND);
