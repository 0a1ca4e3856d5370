use crate::reference::fault::{Hypothesis, Kind, Lineup, Search, Settings, Stretch};

pub const KIND: Kind = Kind {
    name: "preemption",
    what: "A row's cache is rebuilt in mid-row with a token repeated or lost.",
    signature: "A row goes wrong abruptly and for good, usually when the cache is full.",
    advice: "Give the cache more room to confirm, then check which tokens a preempted row is recomputed from.",
    settings: Settings {
        variants: &["repeated", "lost"],
        at: Some("the step before which the row is rebuilt (5)"),
        slot: Some("the slot that is hit (1)"),
        ..Settings::NONE
    },
    plant: |_, _| None,
    search: Search::AtAnyLength(suspects),
};
inventory::submit!(KIND);

fn suspects(lineup: &mut Lineup) {
    let time = lineup.time;
    lineup.add(&[], move |Stretch { row, onset: step }, _| {
        if step == 0 {
            return Vec::new();
        }
        let context = time.row(row).context();
        let seen = context.iter().take(time.0[row].position(step));
        let repeated = seen.rev().take(2).map(|&token| (0, Some(token)));
        let lost = [1, step - 1].into_iter().filter(|lost| (1..step).contains(lost));
        let splices = repeated.chain(lost.map(|lost| (lost, None)));
        splices.map(|(lost, stray)| Hypothesis::Spliced { step, lost, stray }).collect()
    });
}
