//! A search's folder: what has been probed, with each probe's logs and report.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::probe::Probe;
use crate::support::{Error, Result, files};

const SCHEMA: u32 = 1;
const STATE: &str = "search.json";
const PROBES: &str = "probes";
const DEFAULT_PARENT: &str = "logitdiff-runs";
pub const ANSWER: &str = "bisect.json";

#[derive(Serialize, Deserialize)]
struct State {
    schema: u32,
    /// A hash of all that decides a probe's result.
    search: String,
    finished: bool,
    probes: Vec<Probe>,
}

pub struct Store {
    dir: PathBuf,
    state: State,
}

impl Store {
    pub fn open(out: Option<&Path>, search: String, resume: bool) -> Result<Self> {
        let dir = match out {
            Some(out) => out.to_owned(),
            None if resume => latest(&search)?,
            None => new_folder()?,
        };
        let fresh = State { schema: SCHEMA, search, finished: false, probes: Vec::new() };
        let path = dir.join(STATE);
        let refuse =
            |why: &str, remedy| Err(Error::input(format!("{} {why}", dir.display()), remedy));
        let state = match path.exists().then(|| files::read_versioned::<State>(&path, SCHEMA)) {
            Some(old) => match old? {
                old if resume && old.search != fresh.search => {
                    return refuse(
                        "holds a different search",
                        "give the same arguments, or drop --resume",
                    );
                }
                mut old if resume => {
                    // A finished search is resumed after an obstacle was fixed, so its skipped
                    // versions are probed again.
                    if std::mem::take(&mut old.finished) {
                        old.probes.retain(|probe| probe.attempts.iter().any(|it| it.compared()));
                    }
                    old
                }
                old if !old.finished && !old.probes.is_empty() => {
                    return refuse(
                        "holds an unfinished search",
                        "add --resume, or choose another --out",
                    );
                }
                _ => {
                    crate::pipeline::set_aside(&dir, &[PROBES, ANSWER, STATE])?;
                    fresh
                }
            },
            None if dir.join(PROBES).exists() || dir.join("report.json").exists() => {
                return refuse("holds something other than a search", "choose another --out");
            }
            None => fresh,
        };
        let _ = std::fs::remove_file(dir.join(ANSWER));
        files::write_json(&path, &state)?;
        Ok(Self { dir, state })
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// In the order in which they were made.
    pub fn probes(&self) -> &[Probe] {
        &self.state.probes
    }

    pub fn find(&self, version: &str, swapped: Option<&str>) -> Option<&Probe> {
        self.probes().iter().find(|it| it.version == version && it.swapped.as_deref() == swapped)
    }

    /// An empty folder for a probe, relative to the search's.
    pub fn probe_folder(&self, label: &str) -> Result<String> {
        let folder = folder_of(label);
        let _ = std::fs::remove_dir_all(self.dir.join(&folder));
        files::create_dir(&self.dir.join(&folder)).map(|()| folder)
    }

    pub fn add(&mut self, probe: Probe) -> Result<()> {
        self.state.probes.push(probe);
        files::write_json(&self.dir.join(STATE), &self.state)
    }

    pub fn finish(&mut self) -> Result<()> {
        self.state.finished = true;
        files::write_json(&self.dir.join(STATE), &self.state)
    }
}

pub fn folder_of(label: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-+".contains(c);
    let mut name: String = label.chars().filter(|&c| is_plain(c)).take(80).collect();
    if name != label || name.starts_with(['.', '-']) {
        name = format!("{}-{name}", &blake3::hash(label.as_bytes()).to_hex()[..8]);
    }
    format!("{PROBES}/{name}")
}

fn new_folder() -> Result<PathBuf> {
    let parent = Path::new(DEFAULT_PARENT);
    files::create_dir(parent)?;
    let prefix = jiff::Timestamp::now().strftime("bisect-%Y%m%d-%H%M%S-").to_string();
    let made = tempfile::Builder::new().prefix(&prefix).rand_bytes(3).tempdir_in(parent);
    let made = made.map_err(|e| Error::file("write in", parent, &e))?.keep();
    Ok(parent.join(made.file_name().unwrap_or_default()))
}

/// The folder that `search` last wrote to.
fn latest(search: &str) -> Result<PathBuf> {
    let written = |dir: PathBuf| {
        let state: State = files::read_versioned(&dir.join(STATE), SCHEMA).ok()?;
        let at = dir.join(STATE).metadata().ok()?.modified().ok()?;
        (state.search == search).then_some((at, dir))
    };
    let folders = std::fs::read_dir(DEFAULT_PARENT).into_iter().flatten().flatten();
    folders.filter_map(|entry| written(entry.path())).max().map(|(_, dir)| dir).ok_or_else(|| {
        Error::input(
            format!("{DEFAULT_PARENT} holds no search with these arguments"),
            "name its folder with --out, or drop --resume",
        )
    })
}
