use crate::reference::fault::{Change, Kind, Lineup, Search, Settings};

pub const KIND: Kind = Kind {
    name: "attn-precision",
    what: "Attention accumulates in half precision.",
    signature: "The text is fluent, and a small error grows with the length attended to.",
    advice: "Accumulate the softmax and the sum over values in f32.",
    settings: Settings {
        strength: Some("the size of the rounding, where 1 is bf16's"),
        ..Settings::NONE
    },
    plant: |it, _| Some(Change::CoarseSums { bits: it.bits() }.everywhere()),
    search: Search::ByLength(suspects, |_| {}),
};
inventory::submit!(KIND);

fn suspects(lineup: &mut Lineup) {
    lineup.widths().iter().for_each(|&bits| lineup.fixed(Change::CoarseSums { bits }));
}
