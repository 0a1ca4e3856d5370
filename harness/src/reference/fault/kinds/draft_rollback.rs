use std::collections::BTreeSet;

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

/// The draft is unknown, but was probably one of the model's own best few, or what followed the
/// row's last tokens earlier in it. The token that was then fed would have been accepted.
fn suspects(lineup: &mut Lineup) {
    let time = lineup.time;
    lineup.add(&[], move |Stretch { row, onset: step }, _| {
        let (own, context) = (&time.0[row], time.row(row).context());
        let Some((fed, seen)) = context.get(..own.position(step)).and_then(<[_]>::split_last)
        else {
            return Vec::new();
        };
        let Some(before) = step.checked_sub(1) else { return Vec::new() };
        let best = own.steps[before].reference_top.iter().map(|(token, _)| token);
        let looked_up = (1..=3).filter_map(|length| {
            seen.windows(length + 1).rev().find(|it| seen.ends_with(&it[..length]))?.last()
        });
        let drafts: BTreeSet<&u32> = best.chain(looked_up).filter(|&it| it != fed).collect();
        let splice = |&token| Hypothesis::Spliced { step, lost: 0, stray: Some(token) };
        drafts.into_iter().map(splice).collect()
    });
}
