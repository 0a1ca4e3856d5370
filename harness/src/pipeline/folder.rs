//! Where a saved run keeps its files. Nothing in it names its own path, so it can be moved.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::data::{
    CellId, Manifest, Measured, Pieces, Scenario, Statistics, Trace, stats_file, trace_file,
};
use crate::report::{EARLIER, RUNS};
use crate::support::{Error, Result, files, input};

const DEFAULT_PARENT: &str = "logitdiff-runs";
const MANIFEST: &str = Manifest::FILE;
pub const SUITE_MANIFEST: &str = "suite.json";
/// All that a run writes. Anything else in the folder is the user's, and is left alone.
const RUN_FILES: [&str; 12] = [
    "layers.json",
    "report.json",
    "report.html",
    "report.md",
    "junit.xml",
    "scenario.toml",
    "traces",
    "stats",
    "logs",
    RUNS,
    SUITE_MANIFEST,
    MANIFEST,
];

#[derive(Clone, Debug)]
pub struct Folder {
    path: PathBuf,
    /// Keeps other runs out while this one writes.
    _lock: Option<Arc<Lock>>,
}

#[derive(Debug)]
struct Lock(File);

impl Drop for Lock {
    /// Unlocks explicitly. Closing the file is not enough, since a child that another thread has
    /// just forked shares the lock.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

impl Folder {
    /// A run that is already in `out` moves to a numbered folder under `out/earlier`.
    pub fn create(out: Option<&Path>, name: &str) -> Result<Self> {
        let Some(out) = out else {
            let name = files::safe_name(name);
            let stem = format!("{}-{name}", jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S"));
            let numbered = |n| if n == 1 { stem.clone() } else { format!("{stem}-{n}") };
            return Self::at(claim(Path::new(DEFAULT_PARENT), numbered)?).locked();
        };
        files::create_dir(out)?;
        let folder = Self::at(out.to_owned()).locked()?;
        let has_cells = |(dir, extension)| {
            let paths = files::list(&out.join(dir), extension).unwrap_or_default();
            let mut names = paths.iter().filter_map(|path| path.file_stem()?.to_str());
            names.any(|name| name.ends_with("-forced") || name.ends_with("-free"))
        };
        let is_run = holds_run(out)
            || [("stats", "safetensors"), ("traces", "trace")].into_iter().any(has_cells);
        let in_the_way = RUN_FILES
            .iter()
            .filter(|name| out.join(name).is_file() || is_run && out.join(name).exists());
        set_aside(out, &in_the_way.copied().collect::<Vec<_>>())?;
        Ok(folder)
    }

    pub fn at(path: PathBuf) -> Self {
        Self { path, _lock: None }
    }

    /// Where the file system has no locks, the folder is simply not guarded.
    pub fn locked(self) -> Result<Self> {
        let Ok(dir) = File::open(&self.path) else { return Ok(self) };
        if let Err(TryLockError::WouldBlock) = dir.try_lock() {
            return Err(Error::input(
                format!("another run is writing to {}", self.path.display()),
                "wait for it, or give each run its own --out",
            ));
        }
        Ok(Self { _lock: Some(Arc::new(Lock(dir))), ..self })
    }

    /// The newest automatically named folder of a run called `name`.
    pub fn newest(name: &str) -> Option<PathBuf> {
        let name = files::safe_name(name);
        let is_ours = |path: &PathBuf| {
            let own = path.file_name().unwrap_or_default().to_string_lossy();
            let rest = own.splitn(3, '-').nth(2).and_then(|rest| rest.strip_prefix(&name));
            rest.is_some_and(|rest| rest.is_empty() || rest.parse::<i32>().is_ok_and(|n| n < 0))
        };
        std::fs::read_dir(DEFAULT_PARENT).ok()?.flatten().map(|e| e.path()).filter(is_ours).max()
    }

    /// Takes the folder, or a file in it such as its `report.json`.
    pub fn open(path: &Path) -> Result<Self> {
        let folder = if path.is_file() { path.with_file_name("") } else { path.to_owned() };
        if folder.join(MANIFEST).is_file() {
            return Ok(Self::at(folder));
        }
        let parents = [folder.join(RUNS), folder];
        let inside = parents.iter().flat_map(std::fs::read_dir).flatten().flatten();
        let remedy = match inside.map(|entry| entry.path()).filter(|dir| holds_run(dir)).min() {
            Some(run) => format!("it holds runs: give those, such as {}", run.display()),
            None => "give the folder that `run`, `record` or `check` wrote".into(),
        };
        Err(Error::input(
            format!("{} is not a saved run: it has no {MANIFEST}", path.display()),
            remedy,
        ))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn scenario(&self) -> PathBuf {
        self.path.join("scenario.toml")
    }

    pub fn saved_scenario(&self) -> Result<Scenario> {
        let path = self.scenario();
        Scenario::parse(&input::read_text(&path, u64::MAX)?, &path.to_string_lossy())
    }

    pub fn logs(&self) -> PathBuf {
        self.path.join("logs")
    }

    /// Whether the device's work on `cell` is done.
    pub fn has(&self, cell: &CellId) -> bool {
        self.trace(cell).exists() || self.stats(cell).exists()
    }

    pub fn has_rows(&self, manifest: &Manifest) -> bool {
        manifest.cells.iter().any(|cell| self.has(cell))
    }

    pub fn report(&self) -> PathBuf {
        self.path.join("report.json")
    }

    pub fn trace(&self, cell: &CellId) -> PathBuf {
        self.path.join("traces").join(cell.file_stem() + ".trace")
    }

    pub fn stats(&self, cell: &CellId) -> PathBuf {
        self.path.join("stats").join(cell.file_stem() + ".safetensors")
    }

    pub fn manifest(&self) -> Result<Manifest> {
        Manifest::read(&self.path)
    }

    pub fn save(&self, manifest: &Manifest) -> Result<()> {
        files::write_json(&self.path.join(MANIFEST), manifest)
    }

    /// None where the file is absent, or is that of another run or cell.
    pub fn own_trace(&self, manifest: &Manifest, cell: &CellId) -> Result<Option<Trace>> {
        let path = self.trace(cell);
        let opened = path.exists().then(|| trace_file::open(&path)).transpose()?;
        let is_own = |(trace, origin): &(Trace, _)| manifest.owns(cell, origin, trace.rows.iter());
        Ok(opened.filter(is_own).map(|(trace, _)| trace))
    }

    /// As [`Self::own_trace`].
    pub fn own_stats(&self, manifest: &Manifest, cell: &CellId) -> Result<Option<Statistics>> {
        let path = self.stats(cell);
        let stored = path.exists().then(|| stats_file::read(&path)).transpose()?;
        Ok(stored.filter(|it| manifest.owns(cell, &it.origin, it.rows.iter().map(|row| &row.row))))
    }

    /// The rows of every measured cell, in the order that a finding's `row` counts them.
    pub fn rows(&self, manifest: &Manifest) -> Result<(Vec<Measured>, Pieces)> {
        let (mut rows, mut pieces) = (Vec::new(), Pieces::new());
        for cell in &manifest.cells {
            if let Some(statistics) = self.own_stats(manifest, cell)? {
                rows.extend(statistics.rows);
                pieces.extend(statistics.pieces);
            }
        }
        Ok((rows, pieces))
    }

    /// Frees the disk that measured cells' logits take.
    pub fn drop_traces(&self, manifest: &Manifest) {
        // Errors are ignored, since a leftover trace only wastes disk.
        for cell in manifest.cells.iter().filter(|cell| self.stats(cell).exists()) {
            let _ = std::fs::remove_file(self.trace(cell));
        }
        let _ = std::fs::remove_dir(self.path.join("traces"));
    }
}

/// Whether `dir` holds a run or a suite.
fn holds_run(dir: &Path) -> bool {
    [MANIFEST, SUITE_MANIFEST].iter().any(|name| dir.join(name).exists())
}

/// Moves these entries of `dir` to a new numbered folder under `dir/earlier`.
pub fn set_aside(dir: &Path, names: &[impl AsRef<Path>]) -> Result<()> {
    let present: Vec<_> = names.iter().filter(|name| dir.join(name).exists()).collect();
    if present.is_empty() {
        return Ok(());
    }
    let aside = claim(&dir.join(EARLIER), |n| n.to_string())?;
    present.into_iter().try_for_each(|name| {
        let from = dir.join(name);
        let to = aside.join(from.file_name().unwrap_or_default());
        std::fs::rename(&from, to).map_err(|e| Error::file("move", &from, &e))
    })
}

/// The newest folder that [`set_aside`] made in `dir`.
pub fn last_set_aside(dir: &Path) -> Option<PathBuf> {
    let folders = std::fs::read_dir(dir.join(EARLIER)).ok()?.flatten();
    folders
        .max_by_key(|entry| entry.metadata().and_then(|it| it.modified()).ok())
        .map(|it| it.path())
}

/// Creates the first free folder of `name(1)`, `name(2)` and so on. Concurrent runs get different
/// ones.
fn claim(parent: &Path, name: impl Fn(usize) -> String) -> Result<PathBuf> {
    files::create_dir(parent)?;
    let mut number = 1;
    loop {
        let path = parent.join(name(number));
        match std::fs::create_dir(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => number += 1,
            result => {
                return result.map(|()| path.clone()).map_err(|e| Error::file("create", &path, &e));
            }
        }
    }
}
