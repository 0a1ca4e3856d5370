use crate::reference::fault::{Change, Hypothesis, Kind, Lineup, PadQueries, Search, Settings};

pub const KIND: Kind = Kind {
    name: "stale-slot",
    what: "A reused slot still shows what its last row left.",
    signature: "A slot's first row is clean, and later ones go wrong from step 0 or 1.",
    advice: "Check that a slot's length, page table and cells are reset when it is reused.",
    settings: Settings { variants: &["length", "nan"], ..Settings::NONE },
    plant: |it, row| {
        let leak = Change::MaskLeak { weight: it.strength, pads: PadQueries::default() };
        row.has_leftovers
            .then(|| if it.variant == "nan" { Change::MaskedNan } else { leak }.in_decode())
    },
    search: Search::AtAnyLength(suspects),
};
inventory::submit!(KIND);

fn suspects(lineup: &mut Lineup) {
    let time = lineup.time;
    lineup.add(&[], move |probe, _| {
        time.predecessor(probe.row).map(|from| Hypothesis::Leftovers { from }).into_iter().collect()
    });
}
