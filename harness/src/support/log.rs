//! A child's log. Its output passes through us, so that no secret reaches the file.

use std::fs::File;
use std::io::{self, PipeWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use crate::support::{Error, Result, files, secrets};

const TAIL_BYTES: u64 = 6000;
const LONGEST_LINE: usize = 1 << 20;
/// A process that could not be stopped may hold its pipe open for ever.
const TIME_TO_DRAIN: Duration = Duration::from_secs(2);

pub struct Log {
    path: PathBuf,
    /// Where this child's output begins, since several may share a file.
    start: u64,
    /// Each copying thread holds a clone, so the channel closes when all have ended.
    copying: Sender<()>,
    copied: Receiver<()>,
}

/// Appends whole lines to a file, redacted.
pub struct Redactor {
    file: File,
    pending: Vec<u8>,
    _copying: Sender<()>,
}

impl Log {
    pub fn new(path: &Path) -> Self {
        let (copying, copied) = mpsc::channel();
        let start = path.metadata().map_or(0, |metadata| metadata.len());
        Self { path: path.to_owned(), start, copying, copied }
    }

    pub fn writer(&self) -> Result<Redactor> {
        let file = files::append_to(&self.path)?;
        Ok(Redactor { file, pending: Vec::new(), _copying: self.copying.clone() })
    }

    /// A pipe into the log, for a child's output.
    pub fn pipe(&self) -> Result<PipeWriter> {
        let (mut from, to) = io::pipe().map_err(|e| Error::file("write", &self.path, &e))?;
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

    /// The last of a stopped child's output.
    pub fn tail(&mut self) -> String {
        self.drain();
        tail(&self.path, self.start)
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.drain();
    }
}

/// The end of a file, from no earlier than `start`; empty if it cannot be read.
pub fn tail(path: &Path, start: u64) -> String {
    let mut bytes = Vec::new();
    let _ = File::open(path).and_then(|mut file| {
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(TAIL_BYTES).max(start)))?;
        file.take(TAIL_BYTES).read_to_end(&mut bytes)
    });
    String::from_utf8_lossy(&bytes).into_owned()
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
        let _ = self.file.write_all(&safe);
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
}
