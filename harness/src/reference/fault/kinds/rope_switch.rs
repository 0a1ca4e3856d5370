use crate::reference::fault::{Change, Kind, Lineup, Search, Settings};

pub const KIND: Kind = Kind {
    name: "rope-switch",
    what: "The rotary frequencies change in mid-row, and cached keys keep the old ones.",
    signature: "Rows that decode across one position go wrong there. Prompts already past it are clean.",
    advice: "Fix the frequencies for the whole row, or recompute the cache when they change.",
    settings: Settings {
        strength: Some("the change in frequency, where 1 halves it"),
        at: Some("the position of the switch (64)"),
        lacks: |config, _| config.any_rope().is_none().then_some("rotary positions"),
        ..Settings::NONE
    },
    plant: |it, _| {
        Some(Change::RopeSwitch { at: it.at.unwrap_or(64), factor: 1.0 + it.strength }.in_decode())
    },
    search: Search::ByLength(|_| {}, switched_frequencies),
};
inventory::submit!(KIND);

/// The fastest pair turns a radian for each position, so far into a row the effect changes
/// quickly with the factor, and many factors must be tried.
fn switched_frequencies(lineup: &mut Lineup) {
    let at = lineup.onset_positions()[1].saturating_sub(1);
    if lineup.config.any_rope().is_some() && lineup.flags.iter().any(|flag| flag.onset > 1) {
        let count = at.clamp(8, 2 * Lineup::SCANNED);
        let losses: Vec<f32> = (1..=count).map(|n| 0.8 * n as f32 / count as f32).collect();
        lineup.fault(&[&losses[..], &[0.002, 0.75, 0.5]].concat(), move |loss| {
            Change::RopeSwitch { at, factor: (1.0 - loss.min(0.99)).recip() }.in_decode()
        });
    }
}
