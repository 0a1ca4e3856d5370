use crate::reference::fault::{Hypothesis, Kind, Lineup, Search, Settings};

pub const KIND: Kind = Kind {
    name: "last-logit-index",
    what: "The prefill's logits come from the wrong column.",
    signature: "Step 0 is far off, often in padded rows alone, and later steps recover.",
    advice: "Check that the prefill gathers each row's last real position, and that the padding side is the one that the stack expects.",
    settings: Settings::NONE,
    plant: |_, _| None,
    search: Search::ByLength(suspects, |_| {}),
};
inventory::submit!(KIND);

/// An index that is rounded or miscounted lands near the right column.
fn suspects(lineup: &mut Lineup) {
    const FARTHEST: isize = 8;
    let (time, pads, context) = (lineup.time, lineup.pad_tokens(), lineup.config.context);
    let recovers = |row: usize| time.0[row].ratio(0) > time.0[row].ratio(1).map(|it| 4.0 * it);
    if lineup.is_long || !lineup.flags.iter().all(|flag| flag.onset == 0 && recovers(flag.row)) {
        return;
    }
    lineup.add(&[], move |stretch, _| {
        let length = time.0[stretch.row].position(0);
        let is_in_row = |&offset: &isize| {
            length.checked_add_signed(offset).is_some_and(|it| (1..=context).contains(&it))
        };
        let offsets = (-FARTHEST..=FARTHEST).filter(|&offset| offset != 0).filter(is_in_row);
        let with_pads = |offset| {
            pads.iter()
                .take(if offset < 0 { 1 } else { pads.len() })
                .map(move |&pad| Hypothesis::ReadAt { offset, pad })
        };
        offsets.flat_map(with_pads).collect()
    });
}
