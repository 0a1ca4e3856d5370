//! The search itself: from what is known of each version, the next one to probe or the answer.
//!
//! The search keeps no state, so a resumed one only needs the earlier results.

/// If an end cannot be tested, up to this many neighbours are tried in its place. The limit keeps a
/// broken test from running on every version.
const SPARE_ENDS: usize = 4;

/// Which side of the change a version is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Before,
    After,
    Untestable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// `left` is the number of probes to go, this one included, if no more versions prove
    /// untestable.
    Probe { index: usize, left: usize },
    /// The change lies after `before` and no later than `after`. All between them are untestable.
    Found { before: usize, after: usize },
    /// The outermost versions that could be tested, which do not enclose a change.
    Unconfirmed { oldest: Option<usize>, newest: Option<usize> },
}

enum End {
    Unprobed(usize),
    Judged(usize),
    Untestable,
}

fn end(known: &[Option<Side>], inwards: impl Iterator<Item = usize>) -> End {
    let mut near = inwards.take(1 + SPARE_ENDS);
    match near.find(|&index| known[index] != Some(Side::Untestable)) {
        Some(index) if known[index].is_none() => End::Unprobed(index),
        Some(index) => End::Judged(index),
        None => End::Untestable,
    }
}

pub fn next(known: &[Option<Side>]) -> Step {
    let ends = [end(known, (0..known.len()).rev()), end(known, 0..known.len())];
    let unprobed_ends = ends.iter().filter(|end| matches!(end, End::Unprobed(_))).count();
    let mut judged = [None; 2];
    for (end, judged) in ends.iter().zip(&mut judged) {
        match *end {
            End::Unprobed(index) => {
                let unprobed = known.iter().filter(|side| side.is_none()).count();
                let left = unprobed_ends + halvings(unprobed.saturating_sub(unprobed_ends));
                return Step::Probe { index, left: left.min(unprobed) };
            }
            End::Judged(index) => *judged = Some(index),
            End::Untestable => {}
        }
    }
    let [newest, oldest] = judged;
    let side = |index: Option<usize>| known[index?];
    if (side(oldest), side(newest)) != (Some(Side::Before), Some(Side::After)) {
        return Step::Unconfirmed { oldest, newest };
    }
    let after = known.iter().position(|side| *side == Some(Side::After)).unwrap_or_default();
    let before =
        known[..after].iter().rposition(|side| *side == Some(Side::Before)).unwrap_or_default();

    // Untestable versions come in runs, so the middle of the longest gap is the safest cut.
    let unprobed: Vec<usize> = (before..after).filter(|&index| known[index].is_none()).collect();
    match unprobed.chunk_by(|a, b| a + 1 == *b).max_by_key(|gap| gap.len()) {
        Some(gap) => Step::Probe { index: gap[gap.len() / 2], left: halvings(unprobed.len()) },
        None => Step::Found { before, after },
    }
}

/// How many probes a binary search of `unprobed` versions needs.
fn halvings(unprobed: usize) -> usize {
    (usize::BITS - unprobed.leading_zeros()) as usize
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// The answer, and the `left` shown at each probe.
    fn search(truth: &[Side]) -> (Step, Vec<usize>) {
        let mut known = vec![None; truth.len()];
        let mut shown = Vec::new();
        loop {
            match next(&known) {
                Step::Probe { index, left } => {
                    assert_eq!(known[index].replace(truth[index]), None, "probed twice");
                    shown.push(left);
                }
                answer => return (answer, shown),
            }
        }
    }

    fn change_at(first: usize, count: usize) -> Vec<Side> {
        (0..count).map(|index| if index < first { Side::Before } else { Side::After }).collect()
    }

    #[test]
    fn twelve_versions_take_six_probes_at_most() {
        for after in 1..12 {
            let (answer, probes) = search(&change_at(after, 12));
            assert_eq!(answer, Step::Found { before: after - 1, after });
            assert!(probes.len() <= 6);
        }
    }

    #[test]
    fn a_long_untestable_run_is_stepped_over() {
        let mut truth = change_at(90, 100);
        truth[20..80].fill(Side::Untestable);
        let (answer, probes) = search(&truth);
        assert_eq!(answer, Step::Found { before: 89, after: 90 });
        assert!(probes.len() < 20, "{}", probes.len());
    }

    #[test]
    fn a_test_that_never_works_is_given_up() {
        let (answer, probes) = search(&[Side::Untestable; 100]);
        assert_eq!(answer, Step::Unconfirmed { oldest: None, newest: None });
        assert_eq!(probes.len(), 2 * (1 + SPARE_ENDS));
    }

    fn any_side() -> impl Strategy<Value = Side> {
        prop_oneof![Just(Side::Before), Just(Side::After), Just(Side::Untestable)]
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(7),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn it_never_takes_more_probes_than_it_shows(before in 1..200usize, after in 1..200usize) {
            let (answer, shown) = search(&change_at(before, before + after));
            prop_assert_eq!(answer, Step::Found { before: before - 1, after: before });
            prop_assert!(shown.iter().rev().zip(1..).all(|(&left, taken)| taken <= left));
            prop_assert_eq!(shown[0], 2 + ((before + after - 1) as f64).log2().ceil() as usize);
        }

        #[test]
        fn untestable_versions_widen_the_answer_and_no_more(
            before in 1..40usize,
            after in 1..40usize,
            untestable in prop::collection::vec(any::<bool>(), 80),
        ) {
            let mut truth = change_at(before, before + after);
            for index in (1..truth.len() - 1).filter(|&index| untestable[index]) {
                truth[index] = Side::Untestable;
            }
            let tightest = Step::Found {
                before: truth.iter().rposition(|side| *side == Side::Before).unwrap(),
                after: truth.iter().position(|side| *side == Side::After).unwrap(),
            };
            prop_assert_eq!(search(&truth).0, tightest);
        }

        #[test]
        fn any_answer_is_a_real_change(truth in prop::collection::vec(any_side(), 0..30)) {
            if let Step::Found { before, after } = search(&truth).0 {
                prop_assert_eq!((truth[before], truth[after]), (Side::Before, Side::After));
                prop_assert!(truth[before + 1..after].iter().all(|side| *side == Side::Untestable));
            }
        }
    }
}
