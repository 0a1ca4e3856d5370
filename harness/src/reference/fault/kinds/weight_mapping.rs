use crate::model::Config;
use crate::reference::fault::{Change, Kind, Lineup, Search, Settings};

pub const KIND: Kind = Kind {
    name: "weight-mapping",
    what: "Weights are left unloaded, or paired wrongly.",
    signature: "Every slot is far off from step 0.",
    advice: "Check that a tied output head is loaded, that query heads map to KV heads in groups, and the order of fused projections.",
    settings: Settings {
        variants: &["head", "kv-heads"],
        lacks: |config, variant| {
            (variant == "kv-heads" && !is_grouped(config)).then_some("grouped-query attention")
        },
        ..Settings::NONE
    },
    plant: |it, _| (it.variant == "kv-heads").then(|| Change::HeadModulo.everywhere()),
    search: Search::AtAnyLength(suspects),
};
inventory::submit!(KIND);

/// All else of this kind is an edit of tensors.
fn suspects(lineup: &mut Lineup) {
    if lineup.maybe_prefill && is_grouped(lineup.config) {
        lineup.fault(&[], |_| Change::HeadModulo.everywhere());
    }
}

fn is_grouped(config: &Config) -> bool {
    ![1, config.heads].contains(&config.kv_heads)
}
