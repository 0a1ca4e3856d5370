use crate::reference::fault::{Change, Kind, Lineup, Search, Settings};

pub const KIND: Kind = Kind {
    name: "window",
    what: "The sliding window has the wrong width.",
    signature: "Rows are clean until about the window's length, then carry a lasting error.",
    advice: "Compare the mask and the ring buffer's size with the config's sliding_window, in prefill and in decode.",
    settings: Settings {
        variants: &["wider", "ignored", "early"],
        strength: Some("with `wider`, the number of extra keys"),
        lacks: |config, _| config.any_window().is_none().then_some("a sliding window"),
        ..Settings::NONE
    },
    plant: |it, _| {
        Some(match it.variant {
            "wider" => Change::WindowWider(it.strength.ceil() as i32).everywhere(),
            "ignored" => Change::WindowWider(i32::MAX).in_decode(),
            _ => Change::WindowWider(-1).in_decode(),
        })
    },
    search: Search::ByLength(suspects, in_blocks),
};
inventory::submit!(KIND);

fn suspects(lineup: &mut Lineup) {
    if lineup.config.any_window().is_some() {
        // A mask may also lose its window in one phase or in some layers, which no edit says.
        for keys in [i32::MAX, 1, -1, 2, 3, 4, 6, 8] {
            lineup.either_way(&[], move |_| Change::WindowWider(keys));
        }
    }
    lineup.edges().into_iter().for_each(|keys| lineup.fixed(Change::WindowOf(keys)));
}

/// A paged cache keeps or drops whole blocks.
fn in_blocks(lineup: &mut Lineup) {
    let window = lineup.config.any_window().unwrap_or(0);
    for block in (2..=8).map(|power| 1 << power).filter(|&block| block <= window) {
        for is_wider in [false, true] {
            lineup.either_way(&[], move |_| Change::WindowInBlocks { block, is_wider });
        }
    }
}
