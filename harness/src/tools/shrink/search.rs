//! The two generic searches behind `shrink`: a binary search, and delta debugging.

use std::ops::Range;

use crate::support::Result;

/// The least number in `range` for which `holds` is true, or else `range.end`, for which it is
/// known to be. Good `guesses` save trials, and each bad one costs a trial.
pub fn least(
    range: Range<usize>,
    guesses: impl IntoIterator<Item = usize>,
    mut holds: impl FnMut(usize) -> Result<bool>,
) -> Result<usize> {
    let (mut open, mut guesses) = (range, guesses.into_iter());
    while !open.is_empty() {
        let guess = guesses.find(|guess| open.contains(guess));
        let next = guess.unwrap_or(open.start.midpoint(open.end - 1));
        if holds(next)? {
            open.end = next;
        } else {
            open.start = next + 1;
        }
    }
    Ok(open.end)
}

/// Delta debugging: drops ever smaller parts of `items` while `holds` stays true. At least one item
/// stays.
pub fn fewest<T: Clone>(
    mut items: Vec<T>,
    mut holds: impl FnMut(&[T]) -> Result<bool>,
) -> Result<Vec<T>> {
    let mut part = items.len();
    while part > 1 {
        part = part.min(items.len()).div_ceil(2);
        let mut end = items.len();
        while end > 0 {
            let start = end.saturating_sub(part);
            let rest = [&items[..start], &items[end..]].concat();
            if !rest.is_empty() && holds(&rest)? {
                items = rest;
            }
            end = start;
        }
    }
    Ok(items)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_right_guess_takes_two_trials() {
        let mut tried = Vec::new();
        let holds = |number| {
            tried.push(number);
            Ok(number >= 20)
        };
        assert_eq!(least(1..1000, [20, 19], holds).unwrap(), 20);
        assert_eq!(tried, [20, 19]);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(7),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn the_least_is_found_whatever_the_guesses(
            truth in 1..=100usize,
            guesses in prop::collection::vec(0..120usize, 0..5),
        ) {
            prop_assert_eq!(least(1..100, guesses, |number| Ok(number >= truth)).unwrap(), truth);
        }

        #[test]
        fn only_the_items_that_matter_are_kept(
            needed in prop::collection::btree_set(0..40u8, 1..5),
        ) {
            let holds = |items: &[u8]| Ok(needed.iter().all(|item| items.contains(item)));
            let kept = fewest((0..40).collect(), holds).unwrap();
            prop_assert_eq!(kept, Vec::from_iter(needed));
        }
    }
}
