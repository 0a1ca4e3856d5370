use std::collections::BTreeSet;

use crate::reference::fault::{Change, Hypothesis, Kind, Lineup, Pad, Search, Settings, Stretch};

pub const KIND: Kind = Kind {
    name: "pad-write",
    what: "Keys and values of padding are written over real ones.",
    signature: "Step 0 is clean. Padded rows go wrong from step 1, or a neighbour does just after an admission.",
    advice: "Check the cache indices that padding is scattered to. Prompts that fill their bucket should be clean.",
    settings: Settings { variants: &["own", "neighbour"], ..Settings::NONE },
    plant: |it, _| (it.variant == "own").then(|| Change::PadWrite.in_decode()),
    search: Search::ByLength(suspects, unreported_pads),
};
inventory::submit!(KIND);

fn suspects(lineup: &mut Lineup) {
    if lineup.is_mostly_padded() {
        lineup.fault(&[], |_| Change::PadWrite.in_decode());
    }
    let time = lineup.time;
    lineup.add(&[], move |Stretch { row, onset: step }, _| {
        let new = time.just_admitted(row, step).into_iter();
        let padded = new.filter(|&other| step > 0 && time.row(other).is_padded());
        padded.take(Lineup::SOURCES).map(|from| Hypothesis::Pads { from, step }).collect()
    });
}

/// A backend need not say how it pads, least of all within a chunk.
fn unreported_pads(lineup: &mut Lineup) {
    let (time, config) = (lineup.time, lineup.config);
    if 2 * lineup.flags.iter().filter(|flag| flag.onset == 1).count() < lineup.flags.len() {
        return;
    }
    for token in lineup.pad_tokens() {
        for keys_only in [false, true] {
            lineup.add(&[], move |probe, _| {
                let length = time.0[probe.row].position(0);
                let ends = (2..=7).map(|power| (length + 1).next_multiple_of(1 << power) - 1);
                let ends = ends.chain([length]).filter(|&end| end < config.context);
                let places = ends.flat_map(|end| [(end, end), (end, length)]);
                let places = places.chain([(0, 0), (0, length), (length - 1, length)]);
                let pad = |(position, sees)| Pad { token, position, sees, keys_only };
                BTreeSet::from_iter(places)
                    .into_iter()
                    .map(pad)
                    .map(Hypothesis::Overwritten)
                    .collect()
            });
        }
    }
}
