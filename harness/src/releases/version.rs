//! Compares versions as pip, dpkg and rpm print them.

use std::cmp::Ordering;

/// The version without a build hash or a package revision.
pub fn public(version: &str) -> &str {
    version.trim().split(['+', '-', '_']).next().unwrap_or_default()
}

/// The leading numbers: `[2, 1, 1]` for `2.1.1b0`.
pub fn numbers(version: &str) -> Vec<u64> {
    split(version).0
}

fn split(version: &str) -> (Vec<u64>, &str) {
    let version = public(version).trim_start_matches('v');
    let end = version.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(version.len());
    let numbers = version[..end].split('.').map_while(|part| part.parse().ok());
    (numbers.collect(), &version[end..])
}

/// Python's order: trailing zeros mean nothing, and `1.0.dev1 < 1.0rc1 < 1.0 < 1.0.post1`.
pub fn compare(a: &str, b: &str) -> Ordering {
    let key = |version| {
        let (mut numbers, suffix) = split(version);
        while numbers.last() == Some(&0) {
            numbers.pop();
        }
        let stage = suffix.trim_end_matches(|c: char| c.is_ascii_digit());
        let rank = match stage {
            "dev" => 0,
            "" => 2,
            "post" => 3,
            _ => 1,
        };
        (numbers, rank, stage, suffix[stage.len()..].parse::<u64>().ok())
    };
    key(a).cmp(&key(b))
}

pub fn same(a: &str, b: &str) -> bool {
    compare(a, b).is_eq()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_sort_as_python_sorts_them() {
        let sorted =
            ["2.9.1", "2.10.dev1", "2.10b2", "2.10rc1", "2.10rc10", "2.10", "2.10.post1", "2.10.1"];
        assert!(sorted.windows(2).all(|pair| compare(pair[0], pair[1]).is_lt()));
        assert!(same("2.19", "2.19.0+abc"));
    }
}
