//! Atomic writes and versioned JSON: a file is either whole or absent.

use std::io::Write;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;

use crate::error::{Error, Result};

/// Marks a file that is still being written.
pub const PARTIAL_PREFIX: &str = ".partial-";

pub fn cache_dir() -> PathBuf {
    let from_variable = std::env::var_os("XDG_CACHE_HOME").filter(|dir| !dir.is_empty());
    let base = from_variable.map(PathBuf::from).or_else(dirs::cache_dir);
    base.unwrap_or_else(std::env::temp_dir).join("logitdiff")
}

pub fn create_dir(path: &Path) -> Result<()> {
    std::fs::create_dir_all(path).map_err(|e| Error::file("create", path, &e))
}

/// A temporary file beside `path`, which [`commit`] moves into place and dropping removes.
pub fn stage(path: &Path) -> Result<NamedTempFile> {
    use std::os::unix::fs::PermissionsExt;
    let dir = path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
    create_dir(dir)?;
    tempfile::Builder::new()
        .prefix(PARTIAL_PREFIX)
        .permissions(std::fs::Permissions::from_mode(0o666))
        .tempfile_in(dir)
        .map_err(|e| Error::file("write", path, &e))
}

pub fn commit(staged: NamedTempFile, path: &Path) -> Result<()> {
    staged.as_file().sync_data().map_err(|e| Error::file("write", path, &e))?;
    staged.persist(path).map(drop).map_err(|e| Error::file("write", path, &e.error))
}

pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut staged = stage(path)?;
    staged.write_all(bytes).map_err(|e| Error::file("write", path, &e))?;
    commit(staged, path)
}

pub fn to_json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string_pretty(value).map(|text| text + "\n").map_err(|e| {
        Error::input(format!("cannot express this as JSON: {e}"), "use UTF-8 names and paths")
    })
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write(path, to_json(value)?.as_bytes())
}

/// Parses JSON that we stored, refusing it if its `schema` is newer than `newest`.
pub fn parse_versioned<T: DeserializeOwned>(json: &[u8], newest: u32, path: &Path) -> Result<T> {
    #[derive(serde::Deserialize)]
    struct Version {
        schema: u32,
    }
    let json = json.strip_prefix(b"\xef\xbb\xbf").unwrap_or(json);
    let damaged = |e| {
        Error::input(
            format!("{} is damaged, or not written by logitdiff: {e}", path.display()),
            "copy it again from its source, or repeat the command that wrote it",
        )
    };
    let Version { schema } = serde_json::from_slice(json).map_err(damaged)?;
    if schema > newest {
        return Err(Error::input(
            format!("{} has format {schema}; this logitdiff reads up to {newest}", path.display()),
            "upgrade logitdiff",
        ));
    }
    serde_json::from_slice(json).map_err(damaged)
}

pub fn read_versioned<T: DeserializeOwned>(path: &Path, newest: u32) -> Result<T> {
    let json = std::fs::read(path).map_err(|e| Error::file("read", path, &e))?;
    parse_versioned(&json, newest, path)
}
