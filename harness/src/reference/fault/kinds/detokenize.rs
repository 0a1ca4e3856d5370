use crate::reference::fault::{Kind, Search, Settings};

pub const KIND: Kind = Kind {
    name: "detokenize",
    what: "Tokens are turned into text one at a time.",
    signature: "Logits and ids are right, but the text has U+FFFD in place of multi-byte characters.",
    advice: "Decode the whole sequence, or hold back bytes until they form a character.",
    settings: Settings::NONE,
    plant: |_, _| None,
    search: Search::ByPattern,
};
inventory::submit!(KIND);
