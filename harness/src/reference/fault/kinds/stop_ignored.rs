use crate::reference::fault::{Kind, Search, Settings};

pub const KIND: Kind = Kind {
    name: "stop-ignored",
    what: "Generation goes on where it should end.",
    signature: "A reply has more after an end-of-text token, or after a stop token or string of its request.",
    advice: "Check that the server has every end-of-text id of generation_config.json, and looks for stop strings across tokens.",
    settings: Settings::OF_A_SERVER,
    plant: |_, _| None,
    search: Search::ByPattern,
};
inventory::submit!(KIND);
