use std::collections::BTreeSet;

use crate::data::{Pass, timeline};
use crate::reference::fault::{Hypothesis, Kind, Lineup, Search, Settings, Stretch};

pub const KIND: Kind = Kind {
    name: "token-feedback",
    what: "A row is fed a token other than the one that it picked.",
    signature: "A free row goes wrong abruptly and for good. Forced rows can be clean.",
    advice: "Check the buffer that carries picked tokens to the next step, above all under asynchronous scheduling.",
    settings: Settings {
        variants: &["repeat", "neighbour"],
        at: Some("the step that gets the wrong token (5)"),
        slot: Some("the slot that is hit (1)"),
        ..Settings::NONE
    },
    plant: |_, _| None,
    search: Search::AtAnyLength(suspects),
};
inventory::submit!(KIND);

fn suspects(lineup: &mut Lineup) {
    let time = lineup.time;
    let vocabulary = lineup.config.vocabulary as u32;
    lineup.add(&[], move |Stretch { row, onset: step }, _| {
        let own = time.row(row);
        if step == 0 {
            return Vec::new();
        }
        let fed_beside = time.beside(row, step).into_iter().filter_map(|other| {
            let other = time.row(other);
            other.fed().get(timeline::call(own, step) - other.admitted_at - 1).copied()
        });
        let before = own.context().get(own.prompt_tokens.len() + step - 2).copied();
        let picked = own.tokens.get(step - 1).copied().filter(|_| own.pass == Pass::Forced);
        let tokens: BTreeSet<u32> =
            fed_beside.take(4 * Lineup::SOURCES).chain(before).chain(picked).collect();
        let known = tokens.into_iter().filter(|&token| token < vocabulary);
        known.map(|token| Hypothesis::Fed { step, token }).collect()
    });
}
