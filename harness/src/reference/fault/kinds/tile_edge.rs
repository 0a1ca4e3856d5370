use crate::reference::fault::{Change, Hypothesis, Kind, Lineup, Search, Settings};

pub const KIND: Kind = Kind {
    name: "tile-edge",
    what: "Decode attention mishandles keys past the first tile.",
    signature: "Rows go wrong at one position, and so at different steps. The prefill is clean.",
    advice: "Change the attention kernel, or its tile or bucket size, and see whether the position moves.",
    settings: Settings {
        variants: &["unscaled", "dropped"],
        at: Some("the tile size (32)"),
        ..Settings::NONE
    },
    plant: |it, _| {
        let (keys, unscaled) = (it.at.unwrap_or(32), it.variant == "unscaled");
        Some(Change::Tiles { keys, skipped: 0, unscaled }.in_decode())
    },
    search: Search::ByLength(suspects, hidden_edges),
};
inventory::submit!(KIND);

fn suspects(lineup: &mut Lineup) {
    lineup.edges().into_iter().for_each(|keys| tiles(lineup, keys, false));
}

/// Tiles are counted from the row's first token, or from its left padding.
fn tiles(lineup: &mut Lineup, keys: usize, from_padding: bool) {
    let time = lineup.time;
    if !from_padding {
        lineup.fault(&[], move |_| Change::TilesAveraged(keys).in_decode());
    }
    for unscaled in [true, false] {
        lineup.add(&[], move |probe, _| {
            let skipped = if from_padding { time.row(probe.row).left_padding() } else { 0 };
            vec![Hypothesis::Attention(Change::Tiles { keys, skipped, unscaled }.in_decode())]
        });
    }
}

/// An edge that every flagged row had passed by its onset may lie anywhere before that.
fn hidden_edges(lineup: &mut Lineup) {
    let (time, flags) = (lineup.time, lineup.flags);
    let is_padded = flags.iter().any(|flag| time.row(flag.row).left_padding() > 0);
    for from_padding in [false, true].into_iter().filter(|&from| is_padded || !from) {
        let column = |row: usize, step: usize| {
            time.0[row].position(step) + usize::from(from_padding) * time.row(row).left_padding()
        };
        let first = flags.iter().map(|flag| column(flag.row, flag.onset)).min().unwrap_or(0);
        let reach =
            (0..time.0.len()).map(|row| column(row, time.row(row).steps().saturating_sub(4)));
        let passed = reach.filter(|&reach| reach < first).max().unwrap_or(0).max(2);
        let is_late =
            flags.iter().any(|flag| flag.onset > 1 && column(flag.row, flag.onset) == first);
        let from = if is_late { first.saturating_sub(3).max(2) } else { passed };
        let stride = (first.saturating_sub(from) / Lineup::SCANNED).max(1).next_power_of_two();
        (from..first)
            .filter(|keys| keys % stride == 0)
            .for_each(|keys| tiles(lineup, keys, from_padding));
    }
}
