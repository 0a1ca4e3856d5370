use std::collections::BTreeSet;

use crate::reference::fault::{Change, Hypothesis, Kind, Lineup, Search, Settings};

pub const KIND: Kind = Kind {
    name: "decode-position",
    what: "Decode steps use the wrong position.",
    signature: "Step 0 is clean and every later step is off, often mildly.",
    advice: "Check the position ids that decode steps get: the first one is the unpadded prompt length.",
    settings: Settings {
        variants: &["plus-one", "zero", "longest"],
        strength: Some("with `plus-one`, the shift in positions"),
        ..Settings::NONE
    },
    plant: |it, row| {
        let change = match it.variant {
            "plus-one" => Change::PositionShift(it.strength),
            "zero" => Change::PositionStuck(0),
            _ => Change::PositionShift((row.longest_live_prompt - row.prompt_len) as f32),
        };
        Some(change.in_decode())
    },
    search: Search::AtAnyLength(suspects),
};
inventory::submit!(KIND);

fn suspects(lineup: &mut Lineup) {
    let time = lineup.time;
    let shifts: &[f32] =
        if lineup.config.any_rope().is_some() { &[1.0, -1.0, 3.0] } else { &[1.0, -1.0, 2.0] };
    lineup.fault(shifts, |shift| Change::PositionShift(shift).in_decode());
    lineup.late(shifts, Change::PositionShift);
    lineup.late(&[], |_| Change::PositionStuck(0));
    lineup.add(&[], move |probe, _| {
        let own = time.row(probe.row);
        let length = own.prompt_tokens.len();
        let beside = time.beside(probe.row, 1).into_iter().map(|other| time.row(other));
        let longest = beside.map(|row| row.prompt_tokens.len()).max().unwrap_or(0);
        let padded = own.padding.map_or(0, |padding| padding.left + padding.right);
        let shifts = BTreeSet::from([longest.saturating_sub(length), padded]);
        let shifts = shifts.into_iter().filter(|&shift| shift > 0);
        let stuck = [0, length - 1, length].map(Change::PositionStuck);
        let changes = shifts.map(|shift| Change::PositionShift(shift as f32)).chain(stuck);
        changes.map(|change| Hypothesis::Attention(change.in_decode())).collect()
    });
}
