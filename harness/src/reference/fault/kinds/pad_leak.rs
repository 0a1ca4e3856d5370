use crate::reference::fault::{Change, Kind, Lineup, PadQueries, Search, Settings};

pub const KIND: Kind = Kind {
    name: "pad-leak",
    what: "Padding is attended to.",
    signature: "Unpadded rows are clean. Padded rows go wrong from step 1, or from step 0, and more so with more padding.",
    advice: "Check the mask that the decode graph gets. Run with prompts of one length to confirm.",
    settings: Settings {
        variants: &["decode", "always"],
        strength: Some("the share of a pad's attention weight that gets through"),
        ..Settings::NONE
    },
    plant: |it, _| {
        Some(
            Change::MaskLeak { weight: it.strength, pads: PadQueries::default() }
                .in_prefill_if(it.variant == "always"),
        )
    },
    search: Search::AtAnyLength(suspects),
};
inventory::submit!(KIND);

fn suspects(lineup: &mut Lineup) {
    use PadQueries::*;
    let is_left = lineup.flagged().any(|row| row.left_padding() > 0);
    let tried = usize::from(lineup.is_mostly_padded()) * if is_left { 4 } else { 1 };
    for &pads in &[Themselves, Counted, Everything, Nothing][..tried] {
        lineup.either_way(&[1.0, 0.03], move |weight| Change::MaskLeak {
            weight: weight.max(1e-9),
            pads,
        });
    }
}
