use crate::reference::fault::{Change, Kind, Lineup, Rounded, Search, Settings};

pub const KIND: Kind = Kind {
    name: "rope-precision",
    what: "Rotation angles are computed in half precision.",
    signature: "The error grows with position, from 256 on where positions are rounded.",
    advice: "Compute positions, frequencies and angles in f32, and round only the sines and cosines.",
    settings: Settings {
        variants: &["positions", "frequencies", "angles"],
        strength: Some("the size of the rounding, where 1 is bf16's"),
        lacks: |config, _| config.any_rope().is_none().then_some("rotary positions"),
        ..Settings::NONE
    },
    plant: |it, _| {
        let what = match it.variant {
            "positions" => Rounded::Positions,
            "frequencies" => Rounded::Frequencies,
            _ => Rounded::Angles,
        };
        Some(Change::RopeRounded { what, bits: it.bits() }.everywhere())
    },
    search: Search::ByLength(suspects, |_| {}),
};
inventory::submit!(KIND);

fn suspects(lineup: &mut Lineup) {
    if lineup.config.any_rope().is_some() {
        for what in [Rounded::Positions, Rounded::Frequencies, Rounded::Angles] {
            for &bits in lineup.widths().iter().chain(&[10]) {
                lineup.fixed(Change::RopeRounded { what, bits });
            }
        }
    }
}
