//! Bounds the cache of free rows' states. A device says much the same each night, so it is worth keeping.

use std::cmp::Reverse;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::model::Config;
use crate::support::files;

pub const MOST_BYTES: u64 = 256 << 20;
/// Layers times the hidden size squared. A smaller model is quicker to run than to look up.
const WORTH_CACHING: usize = 1 << 20;

pub fn dir() -> PathBuf {
    files::cache_dir().join("recent")
}

pub fn is_worthwhile(config: &Config) -> bool {
    config.layers * config.hidden * config.hidden >= WORTH_CACHING
}

/// A failure here, or in [`trim`], costs only time or room.
pub fn mark_used(path: &Path) {
    _ = File::open(path).and_then(|file| file.set_modified(SystemTime::now()));
}

/// Deletes the least recently used of `paths`, until the rest fit.
pub fn trim(paths: Vec<PathBuf>, most_bytes: u64) {
    let mut found: Vec<_> =
        paths.into_iter().filter_map(|path| Some((path.metadata().ok()?, path))).collect();
    found.sort_by_key(|(metadata, _)| Reverse(metadata.modified().ok()));
    let mut bytes = 0;
    for (metadata, path) in found {
        bytes += metadata.len();
        if bytes > most_bytes {
            _ = std::fs::remove_file(path);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_least_recently_used_go_first() {
        let dir = tempfile::tempdir().unwrap();
        let paths: Vec<PathBuf> = (0..4).map(|n| dir.path().join(n.to_string())).collect();
        for (seconds, path) in (0..).zip(&paths) {
            std::fs::write(path, [0; 10]).unwrap();
            let time = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
            File::open(path).unwrap().set_modified(time).unwrap();
        }
        mark_used(&paths[0]);
        trim(paths.clone(), 25);
        let kept: Vec<bool> = paths.iter().map(|path| path.exists()).collect();
        assert_eq!(kept, [true, false, false, true]);
    }
}
