//! Compares versions as pip, dpkg and rpm print them.

use std::cmp::Ordering;

use pep440_rs::Version;

/// The version without a build hash or the revision of a deb or an rpm.
pub fn public(version: &str) -> &str {
    version.trim().split(['+', '-', '_']).next().unwrap_or_default()
}

/// By PEP 440, without the local part that names a build.
fn parse(version: &str) -> Option<Version> {
    version.parse().or_else(|_| public(version).parse()).ok().map(Version::without_local)
}

/// The leading numbers: `[2, 1, 1]` for `2.1.1b0`.
pub fn numbers(version: &str) -> Vec<u64> {
    parse(version).map_or_else(Vec::new, |version| version.release().to_vec())
}

/// Python's order. Names that are no versions come first, in the order of their text.
pub fn compare(a: &str, b: &str) -> Ordering {
    match (parse(a), parse(b)) {
        (None, None) => a.cmp(b),
        (a, b) => a.cmp(&b),
    }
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
        assert!(compare("1.0-rc1", "1.0").is_lt() && compare("1!0.1", "2.0").is_gt());
        assert!(compare("1.0a1.dev2", "1.0a1").is_lt() && compare("1.0-1", "1.0").is_gt());
        for (a, b) in [("2.19", "2.19.0+abc"), ("1.0-RC.1", "v1rc1"), ("2.21.46.0-69b7", "2.21.46")]
        {
            assert!(same(a, b), "{a}");
        }
    }
}
