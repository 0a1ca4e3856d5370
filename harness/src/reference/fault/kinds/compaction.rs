use crate::reference::fault::{Hypothesis, Kind, Lineup, Search, Settings, Stretch};

pub const KIND: Kind = Kind {
    name: "compaction",
    what: "A row moves into a freed slot and leaves its cache behind.",
    signature: "A surviving row goes wrong on the step after another row ends.",
    advice: "Check that the cache or page table moves with the row when the batch is compacted.",
    settings: Settings::NONE,
    plant: |_, _| None,
    search: Search::AtAnyLength(suspects),
};
inventory::submit!(KIND);

fn suspects(lineup: &mut Lineup) {
    let time = lineup.time;
    lineup.add(&[], move |Stretch { row, onset: step }, _| {
        let ended = time.just_ended(row, step).into_iter().filter(|_| step > 0);
        ended.take(Lineup::SOURCES).map(|from| Hypothesis::Moved { from, step }).collect()
    });
}
