use crate::reference::fault::{Change, Kind, Lineup, Search, Settings};

pub const KIND: Kind = Kind {
    name: "chunked-prefill",
    what: "A prompt that is prefilled in chunks loses part of its context.",
    signature: "Prompts that fit one chunk are clean. Longer ones go wrong from step 0 or 1, even at batch 1.",
    advice: "Turn off chunked prefill, then check that a chunk attends to the earlier ones, and that a short last chunk is cached.",
    settings: Settings {
        variants: &["alone", "unwritten"],
        at: Some("the chunk size (64)"),
        ..Settings::NONE
    },
    plant: |it, _| {
        let size = it.at.unwrap_or(64);
        Some(match it.variant {
            "alone" => Change::ChunkAlone { size }.everywhere(),
            _ => Change::ChunkUnwritten { size }.in_decode(),
        })
    },
    search: Search::ByLength(suspects, |_| {}),
};
inventory::submit!(KIND);

fn suspects(lineup: &mut Lineup) {
    if !lineup.is_mostly_early() {
        return;
    }
    for size in lineup.thresholds() {
        lineup.fault(&[], move |_| Change::ChunkUnwritten { size }.in_decode());
        if lineup.maybe_prefill {
            lineup.fault(&[], move |_| Change::ChunkAlone { size }.everywhere());
            lineup.fault(&[], move |_| Change::ChunkMaskUnshifted { size }.everywhere());
        }
    }
}
