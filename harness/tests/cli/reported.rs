//! The built-in scenarios for the three public reports, with each report's fault simulated.

use std::collections::BTreeSet;

use crate::bench::Bench;

#[test]
fn tnx_94_passes_until_the_rows_above_zero_break() {
    let bench = Bench::new("llama");
    bench.simulate("tnx-94").expect(0);
    let broken = bench.simulate("tnx-94 --inject row-stride").expect(1);
    assert_eq!(broken.flagged(["batch", "slot"]), BTreeSet::from([[4, 1], [4, 2], [4, 3]]));
}

#[test]
fn tnx_13_passes_with_its_sampled_text() {
    Bench::new("gpt2").simulate("tnx-13").expect(0);
}

#[test]
fn tt_metal_17443_finds_user_31_and_runs_without_a_chat_template_too() {
    let bench = Bench::new("llama");
    let onset_in_slot_31 = || {
        let broken = bench.simulate("tt-metal-17443 --steps 24 --inject index-wrap").expect(1);
        let flagged = broken.flagged(["batch", "slot", "position"]);
        assert!(flagged.iter().all(|[batch, ..]| *batch == 32));
        flagged.iter().find(|[_, slot, _]| *slot == 31).unwrap()[2]
    };
    let in_template = onset_in_slot_31();
    std::fs::remove_file(bench.path("model/tokenizer_config.json")).unwrap();
    assert!(onset_in_slot_31() < in_template);
}
