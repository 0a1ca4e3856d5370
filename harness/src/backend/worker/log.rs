//! A worker's log in the run's folder.

use std::fs::{File, OpenOptions};
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::files;

const TAIL_BYTES: u64 = 6000;
const TAIL_LINES: usize = 25;

pub struct Log {
    /// Relative to the run's folder.
    pub name: String,
    path: PathBuf,
    /// Where this process's output begins: sessions of the same shape share a file.
    start: u64,
}

impl Log {
    pub fn open(run_dir: &Path, stem: &str) -> Result<Self> {
        files::create_dir(&run_dir.join("logs"))?;
        let name = format!("logs/{stem}.log");
        let path = run_dir.join(&name);
        let start = path.metadata().map_or(0, |metadata| metadata.len());
        Ok(Self { name, path, start })
    }

    pub fn writer(&self) -> Result<File> {
        let file = OpenOptions::new().create(true).append(true).open(&self.path);
        file.map_err(|e| Error::file("write", &self.path, &e))
    }

    pub fn tail(&self) -> Option<String> {
        let mut file = File::open(&self.path).ok()?;
        let from = file.metadata().ok()?.len().saturating_sub(TAIL_BYTES).max(self.start);
        file.seek(SeekFrom::Start(from)).ok()?;
        let mut bytes = Vec::new();
        file.take(TAIL_BYTES).read_to_end(&mut bytes).ok()?;
        let text = String::from_utf8_lossy(&bytes);
        // A progress bar redraws its line after a carriage return.
        let lines = text.lines().filter_map(|line| line.trim_end().rsplit('\r').next());
        let lines: Vec<_> = lines.filter(|line| !line.is_empty()).collect();
        (!lines.is_empty()).then(|| lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n"))
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        if self.path.metadata().is_ok_and(|metadata| metadata.len() == 0) {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}
