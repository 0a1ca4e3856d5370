use std::collections::BTreeSet;

use crate::data::{Timeline, timeline};
use crate::reference::fault::{Change, Hypothesis, Kind, Lineup, Search, Settings, Stretch};

pub const KIND: Kind = Kind {
    name: "index-wrap",
    what: "A cache address overflows and wraps around.",
    signature: "Only a large batch fails: its highest slots late in the row, and the low slots that they overwrite.",
    advice: "Look for a narrow integer in the cache's address arithmetic. A shorter compiled length should move or remove the fault.",
    settings: Settings {
        at: Some("the position that wraps (two thirds into the row)"),
        slot: Some("the first slot that wraps (31)"),
        ..Settings::NONE
    },
    plant: |_, row| Some(Change::Spill { from: row.wraps_from? }.in_decode()),
    search: Search::AtAnyLength(suspects),
};
inventory::submit!(KIND);

fn suspects(lineup: &mut Lineup) {
    /// With fewer slots, no cache address is large enough to wrap.
    const LARGE_BATCH: usize = 8;
    let time = lineup.time;
    if lineup.flagged().all(|row| row.batch >= LARGE_BATCH && !row.is_logged()) {
        lineup.add(&[], move |stretch, _| wrapped_addresses(time, stretch));
    }
}

/// A high slot loses its writes, or lands them in a low one.
fn wrapped_addresses(time: Timeline, Stretch { row, onset }: Stretch) -> Vec<Hypothesis> {
    let own = time.row(row);
    let left = |row: usize| time.row(row).left_padding() as isize;
    let mut hypotheses = Vec::new();
    if 2 * own.slot >= own.batch && onset > 0 {
        // Writes that were lost in the prefill show only at step 1.
        let last = time.0[row].position(onset) - 1;
        let starts = (if onset == 1 { last.saturating_sub(Lineup::SCANNED) } else { last })..=last;
        hypotheses
            .extend(starts.map(|from| Hypothesis::Attention(Change::Spill { from }.in_decode())));
    }
    for from in time.beside(row, onset) {
        let other = time.row(from);
        let distance = other.slot.abs_diff(own.slot);
        if distance.is_power_of_two() && 4 * distance >= own.batch {
            let offsets = BTreeSet::from([0, left(row) - left(from)]);
            hypotheses
                .extend(offsets.into_iter().map(|offset| Hypothesis::Aliased { from, offset }));
        }
        if other.slot + 1 == own.batch && onset > 1 {
            let calls = timeline::call(own, onset).saturating_sub(other.admitted_at);
            let offset = (other.prompt_tokens.len() + calls) as isize - 2;
            hypotheses.push(Hypothesis::Aliased { from, offset });
        }
    }
    hypotheses
}
