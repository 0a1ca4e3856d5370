//! Atomic writes and versioned JSON: a file is either whole or absent.

use std::fs::Permissions;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::support::{Error, Result, input, interrupt};

/// Marks a file that is still being written.
pub const PARTIAL_PREFIX: &str = ".partial-";

pub fn cache_dir() -> PathBuf {
    let from_variable = std::env::var_os("XDG_CACHE_HOME").filter(|dir| !dir.is_empty());
    let base = from_variable.map(PathBuf::from).or_else(dirs::cache_dir);
    base.unwrap_or_else(std::env::temp_dir).join("logitdiff")
}

/// No flag sets the cache's path, so an error there must say how to change it.
fn failed(action: &str, path: &Path, source: &std::io::Error) -> Error {
    match Error::file(action, path, source) {
        error if !path.starts_with(cache_dir()) => error,
        error => Error::input(error, "set XDG_CACHE_HOME to a folder that you can write to"),
    }
}

pub fn create_dir(path: &Path) -> Result<()> {
    std::fs::create_dir_all(path).map_err(|e| failed("create", path, &e))?;
    // The cache is private to the user: it holds data derived from prompts, and code that we run.
    let cache = cache_dir();
    let is_open = || cache.metadata().is_ok_and(|it| it.permissions().mode() & 0o077 != 0);
    if path.starts_with(&cache) && is_open() {
        std::fs::set_permissions(&cache, Permissions::from_mode(0o700))
            .map_err(|e| failed("keep others out of", &cache, &e))?;
    }
    Ok(())
}

/// A temporary file beside `path`, which [`commit`] moves into place and dropping removes.
pub fn stage(path: &Path) -> Result<NamedTempFile> {
    let dir = path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
    create_dir(dir)?;
    tempfile::Builder::new()
        .prefix(PARTIAL_PREFIX)
        .permissions(Permissions::from_mode(if dir.starts_with(cache_dir()) {
            0o600
        } else {
            0o666
        }))
        .tempfile_in(dir)
        .map_err(|e| failed("write", path, &e))
}

pub fn commit(staged: NamedTempFile, path: &Path) -> Result<()> {
    staged.as_file().sync_data().map_err(|e| failed("write", path, &e))?;
    staged.persist(path).map(drop).map_err(|e| failed("write", path, &e.error))
}

pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut staged = stage(path)?;
    staged.write_all(bytes).map_err(|e| failed("write", path, &e))?;
    commit(staged, path)
}

pub fn append_to(path: &Path) -> Result<std::fs::File> {
    create_dir(path.parent().unwrap_or(path))?;
    let file = std::fs::File::options().create(true).append(true).open(path);
    file.map_err(|e| failed("write", path, &e))
}

/// Waits for the lock, which is held until the file is dropped. Some file systems cannot lock.
pub fn lock(path: &Path) -> Result<std::fs::File> {
    let file = append_to(path)?;
    while matches!(file.try_lock(), Err(std::fs::TryLockError::WouldBlock)) {
        interrupt::check()?;
        std::thread::sleep(std::time::Duration::from_millis(200));
    }
    Ok(file)
}

pub fn copy(from: &Path, to: &Path) -> Result<()> {
    let mut source = std::fs::File::open(from).map_err(|e| Error::file("read", from, &e))?;
    let mut staged = stage(to)?;
    std::io::copy(&mut source, staged.as_file_mut()).map_err(|e| failed("write", to, &e))?;
    commit(staged, to)
}

/// The files in `dir` that have this extension, by name. A folder that is not there has none.
pub fn list(dir: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let entries = match std::fs::read_dir(dir) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.map_err(|e| Error::file("read", dir, &e))?,
    };
    let mut paths: Vec<PathBuf> = entries.flatten().map(|entry| entry.path()).collect();
    paths.retain(|path| path.extension().is_some_and(|own| own == extension));
    paths.sort();
    Ok(paths)
}

/// Removes the partial files that a killed process left in `dir`. Errors are ignored, since such
/// files only waste disk.
pub fn remove_partial(dir: &Path) {
    for entry in std::fs::read_dir(dir).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(PARTIAL_PREFIX) {
            let _ = std::fs::remove_file(entry.path());
        }
    }
}

/// A file name that resembles `text`, and cannot be read as a path.
pub fn safe_name(text: &str) -> String {
    let safe = |c: char| if c.is_alphanumeric() || "._".contains(c) { c } else { '-' };
    text.trim_start_matches('.').chars().map(safe).take(100).collect()
}

/// A short hash, for naming a file by its contents.
pub fn short_hash(parts: impl Serialize) -> String {
    let json = serde_json::to_vec(&parts).unwrap_or_default();
    blake3::hash(&json).to_hex()[..20].to_owned()
}

/// Parses TOML that a user wrote, refusing it if its `schema` is newer than `newest`.
pub fn parse_toml<T: DeserializeOwned>(
    text: &str,
    newest: u32,
    name: &str,
    remedy: &str,
) -> Result<T> {
    let invalid = |error: toml::de::Error| {
        Error::input(format!("{name} is not valid: {}", error.to_string().trim_end()), remedy)
    };
    let text = &input::mend_toml(text);
    // The schema is checked first, since a newer file probably has keys that this version rejects.
    let table: toml::Table = toml::from_str(text).map_err(invalid)?;
    match table.get("schema").and_then(toml::Value::as_integer) {
        Some(schema) if schema > i64::from(newest) => Err(too_new(name, schema, newest)),
        _ => toml::from_str(text).map_err(invalid),
    }
}

fn too_new(name: impl std::fmt::Display, schema: i64, newest: u32) -> Error {
    Error::input(
        format!("{name} has format {schema}; this logitdiff reads up to {newest}"),
        "upgrade logitdiff",
    )
}

pub fn to_json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string_pretty(value).map(|text| text + "\n").map_err(|e| {
        Error::input(format!("cannot express this as JSON: {e}"), "use UTF-8 names and paths")
    })
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write(path, to_json(value)?.as_bytes())
}

pub fn damaged(path: &Path, error: &serde_json::Error) -> Error {
    Error::input(
        format!("{} is damaged, or not written by logitdiff: {error}", path.display()),
        "copy it again from its source, or repeat the command that wrote it",
    )
}

/// Parses JSON that we stored. One whose `schema` is newer than `newest` is refused, and an older
/// one goes through `upgrade` first.
pub fn parse_upgraded<T: DeserializeOwned>(
    json: &[u8],
    newest: u32,
    path: &Path,
    upgrade: impl FnOnce(&mut Value) -> Result<()>,
) -> Result<T> {
    #[derive(serde::Deserialize)]
    struct Version {
        schema: u32,
    }
    let json = json.strip_prefix(b"\xef\xbb\xbf").unwrap_or(json);
    let damaged = |error| damaged(path, &error);
    let Version { schema } = serde_json::from_slice(json).map_err(damaged)?;
    if schema > newest {
        return Err(too_new(path.display(), schema.into(), newest));
    } else if schema == newest {
        return serde_json::from_slice(json).map_err(damaged);
    }
    let mut value = Value::Object(serde_json::from_slice(json).map_err(damaged)?);
    upgrade(&mut value)?;
    value["schema"] = newest.into();
    serde_json::from_value(value).map_err(damaged)
}

pub fn read_upgraded<T: DeserializeOwned>(
    path: &Path,
    newest: u32,
    upgrade: impl FnOnce(&mut Value) -> Result<()>,
) -> Result<T> {
    let json = std::fs::read(path).map_err(|e| Error::file("read", path, &e))?;
    parse_upgraded(&json, newest, path, upgrade)
}

/// For a format that has had only one schema.
pub fn read_versioned<T: DeserializeOwned>(path: &Path, newest: u32) -> Result<T> {
    read_upgraded(path, newest, |_| Ok(()))
}
