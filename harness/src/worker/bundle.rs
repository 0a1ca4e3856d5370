//! The Python workers, embedded in the binary and unpacked to the cache.

use std::path::{Path, PathBuf};

use include_dir::{Dir, File, include_dir};

use crate::support::{Result, files};

static WORKERS: Dir = include_dir!("$CARGO_MANIFEST_DIR/workers");

/// A checkout may also hold bytecode and an editor's files.
fn sources(dir: &'static Dir) -> Vec<&'static File<'static>> {
    let own = dir.files().filter(|file| file.path().extension().is_some_and(|it| it == "py"));
    own.chain(dir.dirs().flat_map(sources)).collect()
}

/// The script that runs a module of the bundle.
pub fn launcher() -> Result<PathBuf> {
    let mut hasher = blake3::Hasher::new();
    for file in sources(&WORKERS) {
        hasher.update(file.path().as_os_str().as_encoded_bytes()).update(file.contents());
    }
    let dir = files::cache_dir().join("workers").join(&hasher.finalize().to_hex()[..16]);
    unpack(&dir)?;
    Ok(dir.join("launch.py"))
}

/// Each file is checked and replaced atomically, so concurrent runs and damaged copies are safe.
fn unpack(dir: &Path) -> Result<()> {
    for file in sources(&WORKERS) {
        let path = dir.join(file.path());
        if !std::fs::read(&path).is_ok_and(|found| found == file.contents()) {
            files::write(&path, file.contents())?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_copy_is_repaired() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("logitdiff/vllm/job.py");
        files::write(&path, b"cut").unwrap();
        unpack(dir.path()).unwrap();
        assert_eq!(
            std::fs::read(path).unwrap(),
            include_bytes!("../../workers/logitdiff/vllm/job.py")
        );
    }
}
