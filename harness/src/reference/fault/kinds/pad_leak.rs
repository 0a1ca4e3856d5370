use std::collections::BTreeSet;

use crate::data::Padding;
use crate::data::timeline::PadRule;
use crate::reference::fault::{Change, Hypothesis, Kind, Lineup, PadQueries, Search, Settings};

pub const KIND: Kind = Kind {
    name: "pad-leak",
    what: "Padding is attended to.",
    signature: "Unpadded rows are clean. Padded rows go wrong from step 1, or from step 0, and more so with more padding.",
    advice: "Check the mask that the decode graph gets. Run with prompts of one length to confirm.",
    settings: Settings {
        variants: &["decode", "always"],
        strength: Some("the share of a pad's attention weight that gets through"),
        ..Settings::NONE
    },
    plant: |it, _| {
        Some(
            Change::MaskLeak { weight: it.strength, pads: PadQueries::default() }
                .in_prefill_if(it.variant == "always"),
        )
    },
    search: Search::ByLength(suspects, unreported_pads),
};
inventory::submit!(KIND);

fn suspects(lineup: &mut Lineup) {
    use PadQueries::*;
    let is_left = lineup.flagged().any(|row| row.left_padding() > 0);
    let tried = usize::from(lineup.is_mostly_padded()) * if is_left { 4 } else { 1 };
    for &pads in &[Themselves, Counted, Everything, Nothing][..tried] {
        lineup.either_way(&[1.0, 0.03], move |weight| Change::MaskLeak {
            weight: weight.max(1e-9),
            pads,
        });
    }
}

/// Few backends say how they pad.
fn unreported_pads(lineup: &mut Lineup) {
    use PadQueries::*;
    if lineup.is_long
        || !lineup.is_mostly_early()
        || lineup.flagged().any(|it| it.padding.is_some())
    {
        return;
    }
    let (time, context) = (lineup.time, lineup.config.context);
    let in_prefill =
        2 * lineup.flags.iter().filter(|it| it.onset == 0).count() > lineup.flags.len();
    for token in lineup.pad_tokens() {
        for (is_left, pads) in [(true, Themselves), (true, Counted), (false, Themselves)] {
            let fault = Change::MaskLeak { weight: 1.0, pads }.in_prefill_if(in_prefill);
            lineup.add(&[], move |probe, _| {
                let room = context.saturating_sub(time.0[probe.row].position(0));
                let counts = PadRule::usual().map(|rule| time.likely_pads(probe.row, rule));
                let padded = |count| {
                    let (left, right) = if is_left { (count, 0) } else { (0, count) };
                    Hypothesis::Padded(fault, Padding { left, right, token })
                };
                let counts: BTreeSet<usize> = counts.filter(|it| (1..=room).contains(it)).collect();
                counts.into_iter().map(padded).collect()
            });
        }
    }
}
