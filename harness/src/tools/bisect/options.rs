//! The search for a smallest set of options that changes a test's result.
//!
//! The prefixes of the list are searched as versions are. The last option of the shortest prefix
//! that shows the change is needed, and the search repeats on the options before it.

use super::search::{self, Side, Step};
use crate::support::Result;
use crate::tools::shrink::search::fewest;

/// Indexes into the list of options, ascending.
pub type Set = Vec<usize>;

/// None if the full set does not show the change, or the empty set already does. `side` must cache
/// its answers, since it is asked about the same set more than once.
pub fn smallest(
    count: usize,
    mut side: impl FnMut(&[usize]) -> Result<Side>,
) -> Result<Option<Set>> {
    let (mut needed, mut open, mut is_certain) = (Set::new(), count, true);
    loop {
        let with_prefix =
            |length: usize| (0..length).chain(needed.iter().copied()).collect::<Set>();
        let mut known = vec![None; open + 1];
        let step = loop {
            match search::next(&known) {
                Step::Probe { index, .. } => known[index] = Some(side(&with_prefix(index))?),
                step => break step,
            }
        };
        let shortest = known.iter().position(|it| *it == Some(Side::After));
        let found = match (step, shortest) {
            (Step::Found { before, after }, _) => before..after,
            (_, None) => return Ok(None),
            (_, Some(0)) if needed.is_empty() => return Ok(None),
            (_, Some(0)) => break,
            // No shorter prefix could be tested.
            (_, Some(length)) => 0..length,
        };
        // Where no set between several options could be tested, any of those options may be the
        // cause.
        is_certain &= matches!(step, Step::Found { .. }) && found.len() == 1;
        open = found.start;
        needed.splice(0..0, found);
    }
    // Removing one option can make another needless, if that was only needed for the engine to
    // start.
    while !is_certain {
        let fewer = fewest(needed.clone(), |set| Ok(side(set)? == Side::After))?;
        (is_certain, needed) = (fewer == needed, fewer);
    }
    Ok(Some(needed))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// The answer, and how many sets were tried.
    fn search(
        count: usize,
        culprits: &[usize],
        starts: impl Fn(&[usize]) -> bool,
    ) -> (Option<Set>, usize) {
        let mut tried = BTreeSet::new();
        let side = |set: &[usize]| {
            tried.insert(set.to_vec());
            Ok(match culprits.iter().all(|it| set.contains(it)) {
                _ if !starts(set) => Side::Untestable,
                true => Side::After,
                false => Side::Before,
            })
        };
        (smallest(count, side).unwrap(), tried.len())
    }

    #[test]
    fn any_one_of_eight_takes_at_most_six_probes() {
        for culprit in 0..8 {
            let (found, probes) = search(8, &[culprit], |_| true);
            assert!(found == Some(vec![culprit]) && probes <= 6, "{found:?} in {probes}");
        }
    }

    #[test]
    fn ends_that_agree_name_nothing() {
        assert_eq!([search(4, &[], |_| true), search(4, &[9], |_| true)], [(None, 2), (None, 2)]);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(7),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn only_the_culprits_and_what_they_need_to_start_are_named(
            culprits in prop::collection::btree_set(0..12usize, 1..4),
            [dependent, base] in [0..12usize, 0..12usize],
        ) {
            let starts = |set: &[usize]| !set.contains(&dependent) || set.contains(&base);
            let mut expected = culprits.clone();
            expected.extend(culprits.contains(&dependent).then_some(base));
            let found = search(12, &Vec::from_iter(culprits), starts).0;
            prop_assert_eq!(found, Some(Vec::from_iter(expected)));
        }
    }
}
