//! `--shard I/N`: one job's share of a scenario or a suite.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::support::{Result, vectors};

const MOST_SHARDS: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
pub struct Shard {
    /// From 1.
    pub index: usize,
    pub count: usize,
}

#[derive(Deserialize)]
struct Unchecked {
    index: usize,
    count: usize,
}

impl TryFrom<Unchecked> for Shard {
    type Error = String;

    fn try_from(Unchecked { index, count }: Unchecked) -> Result<Self, String> {
        format!("{index}/{count}").parse().map_err(|_| format!("there is no shard {index}/{count}"))
    }
}

impl Shard {
    pub const WHOLE: Self = Self { index: 1, count: 1 };

    /// For each scenario, which of its batch sizes fall to this shard. A batch size is never
    /// split, so it is compiled once and its slots go through what they would in a whole run.
    pub fn share(self, batches: &[&[usize]]) -> Vec<Vec<usize>> {
        let units = batches.iter().enumerate();
        let mut units: Vec<(usize, usize)> =
            units.flat_map(|(member, own)| own.iter().map(move |&batch| (member, batch))).collect();
        // Dealt largest first, so that shards cost about the same.
        units.sort_by_key(|&(_, batch)| std::cmp::Reverse(batch));
        let mut shares = vec![Vec::new(); batches.len()];
        for (member, batch) in units.into_iter().skip(self.index - 1).step_by(self.count) {
            shares[member].push(batch);
        }
        shares
    }

    /// This shard's share of `rows`, which are tokens with a prompt length. Each row goes to the
    /// shard that it leaves with the least work, and costs it the tokens past the longest prefix
    /// that the shard already has.
    pub fn share_rows(self, rows: BTreeSet<(Vec<u32>, usize)>) -> Vec<(Vec<u32>, usize)> {
        let mut rows = Vec::from_iter(rows);
        rows.sort_by_key(|row| std::cmp::Reverse(row.0.len()));
        let mut shards = vec![(0, BTreeSet::new()); self.count.min(rows.len())];
        for row in rows {
            let work_with = |(work, own): &(usize, BTreeSet<(Vec<u32>, usize)>)| {
                let nearest =
                    own.range(..&row).next_back().into_iter().chain(own.range(&row..).next());
                let shared = nearest.map(|other| vectors::shared_prefix(&other.0, &row.0)).max();
                work + row.0.len() - shared.unwrap_or(0)
            };
            if let Some(shard) = shards.iter_mut().min_by_key(|shard| work_with(shard)) {
                shard.0 = work_with(shard);
                shard.1.insert(row);
            }
        }
        shards.into_iter().nth(self.index - 1).into_iter().flat_map(|(_, own)| own).collect()
    }
}

impl std::str::FromStr for Shard {
    type Err = String;

    /// 0 is another name for N, so jobs may count from 0 or from 1.
    fn from_str(text: &str) -> Result<Self, String> {
        let number = |part: &str| part.trim().parse::<usize>().ok();
        match text.split_once('/').and_then(|(index, count)| number(index).zip(number(count))) {
            Some((index, count @ 1..=MOST_SHARDS)) if index <= count => {
                Ok(Self { index: if index == 0 { count } else { index }, count })
            }
            _ => {
                Err(format!("give I/N, such as 2/4, with I at most N and N at most {MOST_SHARDS}"))
            }
        }
    }
}

impl std::fmt::Display for Shard {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_take_each_batch_size_once_counting_from_0_or_1() {
        let batches: [&[usize]; 2] = [&[1, 4, 32], &[4, 1]];
        for (count, first) in (1..8).flat_map(|count| [(count, 0), (count, 1)]) {
            let mut taken = [Vec::new(), Vec::new()];
            for index in first..count + first {
                let shard: Shard = format!("{index}/{count}").parse().unwrap();
                taken.iter_mut().zip(shard.share(&batches)).for_each(|(all, own)| all.extend(own));
            }
            taken.iter_mut().for_each(|all| all.sort_unstable());
            assert_eq!(taken, [vec![1, 4, 32], vec![1, 4]]);
        }
    }
}
