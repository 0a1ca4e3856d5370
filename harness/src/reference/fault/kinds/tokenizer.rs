use crate::reference::fault::{Kind, Search, Settings};

pub const KIND: Kind = Kind {
    name: "tokenizer",
    what: "A server makes other tokens of the prompt's text than the model's tokenizer does.",
    signature: "The prompt's text is right, but it has a start token too many or too few, or is split elsewhere.",
    advice: "Check that only one of the template and the tokenizer adds the start token, and that a converted model kept its pre-tokenizer.",
    settings: Settings::OF_A_SERVER,
    plant: |_, _| None,
    search: Search::ByPattern,
};
inventory::submit!(KIND);
