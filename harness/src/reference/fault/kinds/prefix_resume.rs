use std::collections::BTreeSet;

use crate::reference::fault::{Change, Hypothesis, Kind, Lineup, Search, Settings};

pub const KIND: Kind = Kind {
    name: "prefix-resume",
    what: "Positions start again from 0 after a cached prefix or an earlier chunk.",
    signature: "Prompts that are long, or share a prefix with an earlier one, are wrong from step 0, even at batch 1.",
    advice: "Turn off prefix caching and chunked prefill, then check the position offset of a resumed prefill.",
    settings: Settings {
        variants: &["chunk", "hit"],
        at: Some("the chunk size (64), or the cached block size (16)"),
        ..Settings::NONE
    },
    plant: |it, row| {
        let block = it.at.unwrap_or(16);
        let cached = row.cached_prefix.min(row.prompt_len - 1) / block * block;
        let at = if it.variant == "chunk" { it.at.unwrap_or(64) } else { cached };
        Some(Change::Restart { at, repeats: false }.everywhere())
    },
    search: Search::ByLength(suspects, |_| {}),
};
inventory::submit!(KIND);

fn suspects(lineup: &mut Lineup) {
    let (time, thresholds) = (lineup.time, lineup.thresholds());
    if !lineup.maybe_prefill {
        return;
    }
    lineup.add(&[], move |probe, _| {
        let prompt = &time.row(probe.row).prompt_tokens;
        if time.0[probe.row].ratio(0) <= Some(3.0) {
            return Vec::new();
        }
        let shared = |other: usize| {
            let pairs = time.row(other).prompt_tokens.iter().zip(prompt);
            pairs.take_while(|(a, b)| a == b).count().min(prompt.len() - 1)
        };
        let cached = time.earlier(probe.row).map(shared).max().unwrap_or(0);
        let mut starts: BTreeSet<usize> =
            (1..=32).map(|block| cached / block * block).filter(|at| 2 * at > cached).collect();
        starts.extend(&thresholds);
        starts.retain(|&at| at > 0 && (prompt.len() <= Lineup::LONG_PROMPT || at % 16 == 0));
        let restart =
            |at, repeats| Hypothesis::Attention(Change::Restart { at, repeats }.everywhere());
        let again = starts.iter().filter(|&&at| at % 4 == 0 && 2 * at < prompt.len());
        let again = again.map(|&at| restart(at, true));
        starts.iter().map(|&at| restart(at, false)).chain(again).collect()
    });
}
