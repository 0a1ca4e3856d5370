use crate::reference::fault::{Kind, Search, Settings};

pub const KIND: Kind = Kind {
    name: "chat-template",
    what: "A server turns messages into another prompt than the model's template does.",
    signature: "The chat endpoint's prompt has other text or another length. Token ids sent as they are give right logits.",
    advice: "Start the server with the model's own chat template, and remove any option that replaces it.",
    settings: Settings::OF_A_SERVER,
    plant: |_, _| None,
    search: Search::ByPattern,
};
inventory::submit!(KIND);
