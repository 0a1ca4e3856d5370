use crate::data::{Edit, Outline, Part};
use crate::reference::fault::{Injection, Kind, Search, Settings};

pub const KIND: Kind = Kind {
    name: "router-weights",
    what: "The chosen experts are weighted wrongly.",
    signature: "In a mixture of experts, every row is off from step 0, and the text stays fluent.",
    advice: "Check that the router's weights are normalised as the config says, and that they reach the sum over experts.",
    settings: Settings {
        variants: &["normalisation", "equal"],
        lacks: |config, _| config.experts.is_none().then_some("experts"),
        ..Settings::NONE
    },
    plant: |_, _| None,
    search: Search::ByPattern,
};
inventory::submit!(KIND);

const NORMALISED: &str = "norm_topk_prob";

pub fn planted(injection: Injection, outline: &Outline) -> Option<Edit> {
    if injection.variant == "equal" {
        return equal_experts(outline).map(|(edit, _)| edit);
    }
    let key = outline.keys().into_iter().find(|key| key.name() == NORMALISED)?;
    Some(outline.with_key(&key.path, Some((key.value != true).into())))
}

/// With the first layer's router. Logits that are scaled to next to nothing keep their order.
pub fn equal_experts(outline: &Outline) -> Option<(Edit, &Part)> {
    let is_router = |part: &&Part| {
        ["router", "router.layer", ".gate"].iter().any(|end| part.name.ends_with(end))
    };
    let router = outline.parts.iter().find(is_router)?;
    let key = outline.keys().into_iter().find(|key| key.name() == NORMALISED);
    let config = key.and_then(|key| outline.with_key(&key.path, Some(true.into())).config);
    Some((
        Edit { config, ..Outline::gains(outline.peers(router).map(|part| (part, 2f32.powi(-10)))) },
        router,
    ))
}
