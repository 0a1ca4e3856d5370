//! A hash of a model's files. Large files' hashes are remembered, since they take minutes.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use blake3::{Hash, Hasher};
use rayon::prelude::*;

use super::checkpoint::Checkpoint;
use super::fields::Fields;
use crate::support::{Result, files, interrupt};

/// Pieces are hashed in parallel. Changing their size changes every fingerprint.
const PIECE: usize = 16 << 20;

pub fn of(config: &Fields, checkpoint: &Checkpoint) -> Result<String> {
    let mut config = serde_json::Value::Object(config.values.clone());
    config.sort_all_objects();
    let mut hasher = Hasher::new();
    hasher.update(config.to_string().as_bytes());
    for (path, bytes) in &checkpoint.files {
        hasher.update(of_file(path, bytes)?.as_bytes());
    }
    Ok(hasher.finalize().to_hex().to_string())
}

fn of_file(path: &Path, bytes: &[u8]) -> Result<Hash> {
    let memo = memo_path(path).filter(|_| bytes.len() > PIECE);
    let remembered = memo.as_ref().and_then(|memo| Hash::from_hex(std::fs::read(memo).ok()?).ok());
    if let Some(hash) = remembered {
        return Ok(hash);
    }
    let pieces =
        bytes.par_chunks(PIECE).map(|piece| interrupt::check().map(|()| blake3::hash(piece)));
    let mut hasher = Hasher::new();
    for piece in pieces.collect::<Result<Vec<_>>>()? {
        hasher.update(piece.as_bytes());
    }
    let hash = hasher.finalize();
    if let Some(memo) = memo {
        // A cache that cannot be written only costs time.
        let _ = files::write(&memo, hash.to_hex().as_bytes());
    }
    Ok(hash)
}

/// Named after everything that a write to the file would change.
fn memo_path(path: &Path) -> Option<PathBuf> {
    let (path, meta) = (path.canonicalize().ok()?, path.metadata().ok()?);
    let times = [meta.mtime(), meta.mtime_nsec(), meta.ctime(), meta.ctime_nsec()];
    let key = format!("{path:?} {} {} {times:?}", meta.ino(), meta.len());
    Some(files::cache_dir().join("hashes-v1").join(&blake3::hash(key.as_bytes()).to_hex()[..32]))
}
