//! A child's log. Its output passes through us, so that no secret reaches the file, and so that a
//! child which prints without end cannot fill the disk.

use std::fs::File;
use std::io::{self, PipeWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use crate::support::{Error, Result, files, secrets};

const TAIL_BYTES: u64 = 6000;
/// At least this much of the start of a child's output stays in the file, and as much of its end.
pub const KEPT_BYTES: u64 = 4 << 20;
/// At this size, the middle of a child's output is cut out.
const MOST_BYTES: u64 = 4 * KEPT_BYTES;
const CUT_MARK: &[u8] = b"\n[logitdiff cut the middle of this log, which passed 16 MiB]\n";
const LONGEST_LINE: usize = 1 << 20;
/// A process that could not be stopped may hold its pipe open for ever.
const TIME_TO_DRAIN: Duration = Duration::from_secs(2);

pub struct Log {
    part: Arc<Part>,
    /// Each copying thread holds a clone, so the channel closes when all have ended.
    copying: Sender<()>,
    copied: Receiver<()>,
}

/// One child's section of a log file. Several children may append to the same file in turn.
struct Part {
    path: PathBuf,
    start: u64,
    /// Standard output and standard error are copied by two threads.
    writing: Mutex<()>,
}

/// Appends whole lines to a file, redacted.
pub struct Redactor {
    part: Arc<Part>,
    file: File,
    pending: Vec<u8>,
    _copying: Sender<()>,
}

impl Log {
    pub fn new(path: &Path) -> Self {
        let (copying, copied) = mpsc::channel();
        let start = path.metadata().map_or(0, |metadata| metadata.len());
        let part = Part { path: path.to_owned(), start, writing: Mutex::default() };
        Self { part: Arc::new(part), copying, copied }
    }

    pub fn writer(&self) -> Result<Redactor> {
        let (part, file) = (self.part.clone(), files::append_to(&self.part.path)?);
        Ok(Redactor { part, file, pending: Vec::new(), _copying: self.copying.clone() })
    }

    /// A pipe into the log, for a child's output.
    pub fn pipe(&self) -> Result<PipeWriter> {
        let (mut from, to) = io::pipe().map_err(|e| Error::file("write", &self.part.path, &e))?;
        let mut writer = self.writer()?;
        std::thread::spawn(move || io::copy(&mut from, &mut writer));
        Ok(to)
    }

    /// Waits until all that a stopped child wrote is in the file.
    fn drain(&mut self) {
        let copied;
        (self.copying, copied) = mpsc::channel();
        let _ = std::mem::replace(&mut self.copied, copied).recv_timeout(TIME_TO_DRAIN);
    }

    /// The end of a stopped child's output.
    pub fn tail(&mut self) -> String {
        self.drain();
        tail(&self.part.path, self.part.start)
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.drain();
    }
}

/// The end of a file, from no earlier than `start`; empty if it cannot be read.
pub fn tail(path: &Path, start: u64) -> String {
    String::from_utf8_lossy(&end_of(path, start, TAIL_BYTES).unwrap_or_default()).into_owned()
}

/// The last `bytes` of a file, from no earlier than `start`.
pub fn end_of(path: &Path, start: u64, bytes: u64) -> io::Result<Vec<u8>> {
    let (mut file, mut end) = (File::open(path)?, Vec::new());
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(bytes).max(start)))?;
    file.take(bytes).read_to_end(&mut end).map(|_| end)
}

impl Part {
    /// Trims the middle while writing, so that the file has the newest output even if we are
    /// killed.
    fn append(&self, mut file: &File, bytes: &[u8]) -> io::Result<()> {
        let _writing = self.writing.lock().unwrap_or_else(PoisonError::into_inner);
        if file.metadata()?.len() + bytes.len() as u64 > self.start + MOST_BYTES {
            let end = end_of(&self.path, self.start, KEPT_BYTES)?;
            file.set_len(self.start + KEPT_BYTES)?;
            file.write_all(&[CUT_MARK, &end].concat())?;
        }
        file.write_all(bytes)
    }
}

impl Redactor {
    /// A full disk must not stop the child, so what cannot be written is dropped.
    fn emit(&mut self, length: usize) {
        let mut safe = Vec::with_capacity(length);
        for chunk in self.pending[..length].utf8_chunks() {
            safe.extend(
                secrets::redact(chunk.valid()).bytes().chain(chunk.invalid().iter().copied()),
            );
        }
        let _ = self.part.append(&self.file, &safe);
        self.pending.drain(..length);
    }
}

impl Write for Redactor {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.pending.extend(bytes);
        // A progress bar ends its lines with carriage returns.
        match bytes.iter().rev().position(|byte| b"\n\r".contains(byte)) {
            Some(after_line) => self.emit(self.pending.len() - after_line),
            None if self.pending.len() > LONGEST_LINE => self.emit(self.pending.len()),
            None => {}
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Redactor {
    fn drop(&mut self) {
        self.emit(self.pending.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_that_arrives_in_pieces_is_still_hidden() {
        let dir = tempfile::tempdir().unwrap();
        let mut log = Log::new(&dir.path().join("logs/a.log"));
        let mut writer = log.writer().unwrap();
        b"ok\nHF_TOKEN=hf_abc".chunks(2).for_each(|piece| writer.write_all(piece).unwrap());
        drop(writer);
        assert_eq!(log.tail(), "ok\nHF_TOKEN=[secret:HF_TOKEN]");
    }

    #[test]
    fn a_flood_loses_only_its_middle_and_an_earlier_child_loses_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a.log");
        std::fs::write(&path, "earlier\n").unwrap();
        let log = Log::new(&path);
        let mut writers = [log.writer().unwrap(), log.writer().unwrap()];
        let line = |number: usize| format!("{number:04} {}\n", ".".repeat(50_000));
        for number in 0..1000 {
            writers[number % 2].write_all(line(number).as_bytes()).unwrap();
            assert!(path.metadata().unwrap().len() <= 8 + MOST_BYTES);
        }
        let text = std::fs::read_to_string(&path).unwrap();
        assert!(text.starts_with(&format!("earlier\n{}", (0..80).map(line).collect::<String>())));
        assert!(text.ends_with(&(920..1000).map(line).collect::<String>()));
        assert_eq!(text.matches("logitdiff cut the middle").count(), 1);
    }
}
