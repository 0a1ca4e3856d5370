use crate::reference::fault::{Change, Edit, Kind, Lineup, Search, Settings, Site};

pub const KIND: Kind = Kind {
    name: "row-stride",
    what: "A kernel handles the first rows of a batch and botches the rest.",
    signature: "Batch 1 and slot 0 are clean. Later slots go wrong from step 0 or 1, whatever prompt they hold.",
    advice: "Look for a kernel that is chosen at batch sizes above 1, such as fused RoPE or attention, and turn it off.",
    settings: Settings {
        variants: &["decode", "prefill"],
        strength: Some("the share of the rotated queries and keys that is lost"),
        slot: Some("the first bad slot (1)"),
        ..Settings::NONE
    },
    plant: |it, row| {
        (row.slot >= it.slot.unwrap_or(1))
            .then(|| lose(it.strength).in_prefill_if(it.variant == "prefill"))
    },
    search: Search::AtAnyLength(suspects),
};
inventory::submit!(KIND);

fn suspects(lineup: &mut Lineup) {
    let first = lineup.flagged().next().map(|row| row.slot);
    let reaches_up =
        lineup.flagged().any(|row| row.slot + 1 == row.batch || Some(row.slot) != first);
    if reaches_up && lineup.flagged().all(|row| row.slot > 0 && row.slot_known) {
        lineup.either_way(&[1.0, 0.6, 0.25], lose);
        lineup.late(&[1.0], lose);
    }
}

fn lose(share: f32) -> Change {
    static LOSS: Edit = Edit {
        sites: &[Site::Queries, Site::Keys],
        apply: |share, values| values.iter_mut().for_each(|value| *value *= 1.0 - share),
        words: |share| match 1.0 - share {
            left if left.abs() < 0.005 => "Q and K set to zero".into(),
            left => format!("Q and K multiplied by {left:.2}"),
        },
    };
    Change::Edited(&LOSS, share)
}
