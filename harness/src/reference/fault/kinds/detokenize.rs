use crate::reference::fault::{Kind, Search, Settings};

pub const KIND: Kind = Kind {
    name: "detokenize",
    what: "Tokens are turned into the wrong text, as when each is decoded alone.",
    signature: "Logits and ids are right, but the text is not theirs: it has U+FFFD for multi-byte characters, or lacks spaces.",
    advice: "Decode the whole sequence with the model's tokenizer, or hold back bytes until they form a character.",
    settings: Settings::NONE,
    plant: |_, _| None,
    search: Search::ByPattern,
};
inventory::submit!(KIND);
