use crate::reference::fault::{
    Change, Hypothesis, Kind, Lineup, PadQueries, Reuse, Search, Settings,
};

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
    let in_decode = [Reuse::Tail, Reuse::InPrompt, Reuse::Instead { prefill: false }];
    let in_prefill = [Reuse::Beside, Reuse::Continued, Reuse::Instead { prefill: true }];
    let maybe_prefill = lineup.maybe_prefill;
    for how in in_decode.into_iter().chain(in_prefill.into_iter().filter(|_| maybe_prefill)) {
        lineup.add(&[], move |probe, _| {
            let earlier =
                || std::iter::successors(time.predecessor(probe.row), |&it| time.predecessor(it));
            // Cells that are never replaced are those of the slot's first row.
            let first = earlier().skip(1).last().filter(|_| how != Reuse::Tail);
            earlier().take(1).chain(first).map(|from| Hypothesis::Leftovers { from, how }).collect()
        });
    }
}
