use crate::reference::fault::{Hypothesis, Kind, Lineup, Search, Settings, Stretch};

pub const KIND: Kind = Kind {
    name: "draft-rollback",
    what: "A rejected draft token stays in the cache.",
    signature: "With speculative decoding, a row goes wrong for good after a step at which the draft missed.",
    advice: "Turn off speculative decoding to confirm, then check that the cache's length is rolled back on a rejection.",
    settings: Settings {
        at: Some("the step before which a draft is rejected (5)"),
        slot: Some("the slot that is hit (1)"),
        ..Settings::NONE
    },
    plant: |_, _| None,
    search: Search::AtAnyLength(suspects),
};
inventory::submit!(KIND);

/// The draft is unknown, but was probably one of the model's own best few. A token that repeats
/// the row's last ones is left to `preemption`.
fn suspects(lineup: &mut Lineup) {
    let time = lineup.time;
    lineup.add(&[], move |Stretch { row, onset: step }, _| {
        let (own, context) = (&time.0[row], time.row(row).context());
        let last: Vec<&u32> = context.iter().take(own.position(step)).rev().take(2).collect();
        let best = step.checked_sub(1).into_iter().flat_map(|at| &own.steps[at].reference_top);
        let drafts = best.filter(|(token, _)| !last.contains(&token));
        drafts
            .map(|&(token, _)| Hypothesis::Spliced { step, lost: 0, stray: Some(token) })
            .collect()
    });
}
