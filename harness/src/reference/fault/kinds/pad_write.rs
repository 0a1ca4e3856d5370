use crate::reference::fault::{Change, Hypothesis, Kind, Lineup, Search, Settings, Stretch};

pub const KIND: Kind = Kind {
    name: "pad-write",
    what: "Keys and values of padding are written over real ones.",
    signature: "Step 0 is clean. Padded rows go wrong from step 1, or a neighbour does just after an admission.",
    advice: "Check the cache indices that padding is scattered to. Prompts that fill their bucket should be clean.",
    settings: Settings { variants: &["own", "neighbour"], ..Settings::NONE },
    plant: |it, _| (it.variant == "own").then(|| Change::PadWrite.in_decode()),
    search: Search::AtAnyLength(suspects),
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
