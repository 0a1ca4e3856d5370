//! Goldens: the reference's and the twin's states for a forced row, computed once.

pub mod audit;
mod file;
mod recent;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use crate::data::{Description, REFERENCE_VERSION, Recipe};
use crate::model::{Config, Model};
use crate::reference::decoder::Sequence;
use crate::support::{Error, Result, files};

pub use file::{Golden, Header, read};

const STATES: &str = "states";
const STALE: &str = "is stale: the model or the reference has changed";
const EXTENSION: &str = "safetensors";

/// What to do about a golden that is stale or damaged. It is never used either way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unusable {
    Replace,
    /// For a folder that the user named: nothing in it changes until `golden build` runs.
    Keep,
}

/// The model that goldens belong to. A golden with the same name and another fingerprint is stale.
pub struct Owner {
    pub name: String,
    pub fingerprint: String,
}

impl Owner {
    /// `worker` describes the reference, unless that is our decoder.
    pub fn new(model: &Model, worker: Option<&Description>) -> Result<Self> {
        let (name, fingerprint) = (model.id()?.name, model.fingerprint()?);
        let Some(worker) = worker else { return Ok(Self { name, fingerprint }) };
        let fingerprint = files::short_hash((fingerprint, worker));
        Ok(Self { name: format!("{name} on {}", worker.name), fingerprint })
    }
}

/// The goldens of one model and recipe, in one folder.
pub struct Store {
    dir: PathBuf,
    model: String,
    fingerprint: String,
    recipe: Recipe,
    pub unusable: Unusable,
    /// This is the cache of free rows, whose files hold a hash in place of their tokens.
    is_recent: bool,
    /// The folder's files when it was opened, sorted.
    listing: Vec<PathBuf>,
    problems: Mutex<BTreeSet<String>>,
}

pub enum Lookup {
    Found(Golden),
    Absent,
    /// Stale or damaged files.
    Unusable(Vec<PathBuf>),
}

pub fn default_dir() -> PathBuf {
    files::cache_dir().join("goldens")
}

/// Every golden's file, by name.
pub fn list(dir: &Path) -> Result<Vec<PathBuf>> {
    files::list(&dir.join(STATES), EXTENSION)
}

/// What `golden show` takes: the file's name without its extension.
pub fn key(path: &Path) -> String {
    path.file_stem().unwrap_or_default().to_string_lossy().into_owned()
}

impl Store {
    /// With no `dir`, the user's cache.
    pub fn open(dir: Option<&Path>, owner: Owner, recipe: Recipe) -> Result<Self> {
        let unusable = if dir.is_some() { Unusable::Keep } else { Unusable::Replace };
        let dir = dir.map_or_else(default_dir, Path::to_owned);
        let listing = list(&dir).or_else(|error| match unusable {
            Unusable::Keep => Err(error),
            Unusable::Replace => Ok(Vec::new()),
        })?;
        Ok(Self {
            model: owner.name,
            fingerprint: owner.fingerprint,
            recipe,
            unusable,
            is_recent: false,
            listing,
            problems: Mutex::default(),
            dir,
        })
    }

    /// The cache of free rows that goes with these goldens.
    pub fn recent(&self, config: &Config) -> Option<Self> {
        recent::is_worthwhile(config).then(|| Self {
            dir: recent::dir(),
            model: self.model.clone(),
            fingerprint: self.fingerprint.clone(),
            recipe: self.recipe,
            unusable: Unusable::Replace,
            is_recent: true,
            listing: Vec::new(),
            problems: Mutex::default(),
        })
    }

    /// For the cache of free rows: keeps these, and as many others as fit.
    pub fn keep_recent<'r>(&self, rows: impl Iterator<Item = Sequence<'r>>) {
        rows.for_each(|row| recent::mark_used(&self.path(row)));
        recent::trim(list(&self.dir).unwrap_or_default(), recent::MOST_BYTES);
    }

    fn header(&self, row: Sequence) -> Header {
        Header {
            schema: file::SCHEMA,
            reference: REFERENCE_VERSION,
            model: self.model.clone(),
            fingerprint: self.fingerprint.clone(),
            precision: self.recipe,
            prompt_length: row.prompt_len,
            tokens: if self.is_recent { Vec::new() } else { row.tokens.to_vec() },
        }
    }

    /// A file is named `<input hash>-<model and version hash>`, so an outdated one can be found.
    fn input_hash(&self, row: Sequence) -> String {
        files::short_hash((self.recipe, row.prompt_len, row.tokens))
    }

    fn path(&self, row: Sequence) -> PathBuf {
        let source_hash = files::short_hash((&self.fingerprint, REFERENCE_VERSION));
        self.dir.join(STATES).join(format!("{}-{source_hash}.{EXTENSION}", self.input_hash(row)))
    }

    pub fn get(&self, row: Sequence) -> Lookup {
        let (path, wanted) = (self.path(row), self.header(row));
        let unusable = |paths: Vec<PathBuf>, why: &str| {
            let mut problems = self.problems.lock().unwrap_or_else(PoisonError::into_inner);
            problems.extend(paths.iter().map(|path| format!("{} {why}", path.display())));
            Lookup::Unusable(paths)
        };
        if path.exists() {
            return match read(&path) {
                // The same weights may go by another name.
                Ok((header, golden))
                    if Header { model: self.model.clone(), ..header.clone() } == wanted
                        && golden.exact.hidden.nrows() + row.prompt_len == row.tokens.len() + 1 =>
                {
                    Lookup::Found(golden)
                }
                Ok((header, _)) if header.reference != REFERENCE_VERSION => {
                    unusable(vec![path], STALE)
                }
                _ => unusable(vec![path], "is damaged"),
            };
        }
        let input_hash = self.input_hash(row);
        let first = self.listing.partition_point(|path| key(path) < input_hash);
        let same = self.listing[first..].iter().take_while(|it| key(it).starts_with(&input_hash));
        let is_stale =
            |path: &&PathBuf| read(path).is_ok_and(|(header, _)| header.model == self.model);
        match same.filter(is_stale).cloned().collect::<Vec<_>>() {
            stale if stale.is_empty() => Lookup::Absent,
            stale => unusable(stale, STALE),
        }
    }

    /// `found` is what [`Self::get`] gave for the row.
    pub fn put(&self, row: Sequence, golden: &Golden, found: &Lookup) -> Result<()> {
        let path = self.path(row);
        let outdated = match found {
            Lookup::Absent => &[][..],
            Lookup::Unusable(paths) if self.unusable == Unusable::Replace => paths,
            _ => return Ok(()),
        };
        match file::write(&path, &self.header(row), golden) {
            // A cache that cannot be written only costs time.
            Err(Error::Input { .. }) if [default_dir(), recent::dir()].contains(&self.dir) => {
                return Ok(());
            }
            written => written?,
        }
        // A file that cannot be removed is harmless, since lookups prefer the new one.
        outdated.iter().filter(|old| **old != path).for_each(|old| _ = std::fs::remove_file(old));
        Ok(())
    }

    /// The stale and damaged goldens that were met, in a sentence each.
    pub fn problems(&self) -> Vec<String> {
        self.problems.lock().unwrap_or_else(PoisonError::into_inner).iter().cloned().collect()
    }
}
