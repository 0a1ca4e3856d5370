use crate::reference::fault::{Change, Kind, Lineup, Search, Settings};

pub const KIND: Kind = Kind {
    name: "rope-layout",
    what: "The rotary embedding pairs the wrong dimensions.",
    signature: "Step 0 of a one-token prompt is clean, and all else is far off.",
    advice: "Check whether the kernel expects interleaved or half-split pairs, and permute the query and key weights to match.",
    settings: Settings {
        lacks: |config, _| config.any_rope().is_none().then_some("rotary positions"),
        ..Settings::NONE
    },
    plant: |_, _| Some(Change::Interleaved.everywhere()),
    search: Search::ByLength(suspects, |_| {}),
};
inventory::submit!(KIND);

fn suspects(lineup: &mut Lineup) {
    if lineup.config.any_rope().is_some() {
        lineup.either_way(&[], |_| Change::Interleaved);
    }
}
