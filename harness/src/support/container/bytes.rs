//! A range of bytes, read by position. Files are not mapped, so that what has been read does not
//! count towards the process's memory.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, PoisonError};

use zip::{ZipArchive, ZipReadOptions};

use super::{damaged, no_room};
use crate::support::{Error, Result, interrupt};

#[derive(Clone)]
pub struct Bytes {
    store: Arc<Store>,
    start: u64,
    len: u64,
}

enum Store {
    File(File),
    Memory(Vec<u8>),
    Member(Member),
}

impl Bytes {
    pub fn from_file(file: File) -> io::Result<Self> {
        let len = file.metadata()?.len();
        Ok(Self { store: Arc::new(Store::File(file)), start: 0, len })
    }

    pub fn from_vec(bytes: Vec<u8>) -> Self {
        Self { len: bytes.len() as u64, store: Arc::new(Store::Memory(bytes)), start: 0 }
    }

    pub(super) fn from_member(member: Member, len: u64) -> Self {
        Self { store: Arc::new(Store::Member(member)), start: 0, len }
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    /// Where these bytes lie in the file, unless they are compressed or in memory.
    pub fn place(&self) -> Option<u64> {
        match &*self.store {
            Store::File(_) => Some(self.start),
            Store::Member(member) => Some(member.stored.as_ref()?.place()? + self.start),
            Store::Memory(_) => None,
        }
    }

    pub fn slice(&self, start: u64, len: u64) -> Result<Self> {
        self.require(start, len)?;
        Ok(Self { store: self.store.clone(), start: self.start + start, len })
    }

    /// Allocates `len` bytes, so the caller must bound it.
    pub fn read(&self, start: u64, len: u64) -> Result<Vec<u8>> {
        self.require(start, len)?;
        let start = self.start + start;
        match &*self.store {
            Store::Memory(bytes) => Ok(bytes[start as usize..][..len as usize].to_vec()),
            Store::Member(member) => member.unpacked()?.read(start, len),
            Store::File(file) => {
                let mut bytes = vec![0; len as usize];
                let read = file.read_exact_at(&mut bytes, start);
                read.map(|()| bytes).map_err(|e| damaged(format!("cannot read it: {e}")))
            }
        }
    }

    /// At most the first `len` bytes, without unpacking the rest of an archive's member.
    pub fn peek(&self, len: u64) -> Result<Vec<u8>> {
        match &*self.store {
            Store::Member(member) if self.start == 0 => member.peek(len.min(self.len)),
            _ => self.read(0, len.min(self.len)),
        }
    }

    fn require(&self, start: u64, len: u64) -> Result<()> {
        let end = u128::from(start) + u128::from(len);
        if end > u128::from(self.len) {
            let has = self.len;
            return Err(damaged(format!("cut short: it should have {end} bytes, and has {has}")));
        }
        Ok(())
    }

    pub(super) fn reader(&self) -> Reader {
        Reader { bytes: self.clone(), at: 0 }
    }
}

#[derive(Clone)]
pub struct Reader {
    bytes: Bytes,
    at: u64,
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.bytes.len.saturating_sub(self.at).min(buffer.len() as u64);
        if len > 0 {
            let read = self.bytes.read(self.at, len).map_err(io::Error::other)?;
            buffer[..read.len()].copy_from_slice(&read);
            self.at += len;
        }
        Ok(len as usize)
    }
}

impl Seek for Reader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let at = match to {
            SeekFrom::Start(at) => Some(at),
            SeekFrom::End(by) => self.bytes.len.checked_add_signed(by),
            SeekFrom::Current(by) => self.at.checked_add_signed(by),
        };
        self.at = at.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.at)
    }
}

/// A file in a zip archive.
pub struct Member {
    pub zip: ZipArchive<Reader>,
    pub index: usize,
    pub len: u64,
    pub has_checksum: bool,
    pub stored: Option<Bytes>,
    pub unpacked: Mutex<Option<Bytes>>,
}

impl Member {
    pub fn peek(&self, len: u64) -> Result<Vec<u8>> {
        let mut head = Vec::new();
        self.copy(len, &mut head)?;
        Ok(head)
    }

    /// The first call verifies the checksum, since a flipped bit would be blamed on the device.
    pub fn unpacked(&self) -> Result<Bytes> {
        let mut unpacked = self.unpacked.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(bytes) = &*unpacked {
            return Ok(bytes.clone());
        }
        // The checksum is compared only when a read reaches the end.
        let past_end = self.len.saturating_add(1);
        let bytes = match &self.stored {
            Some(stored) => self.copy(past_end, &mut std::io::sink()).map(|()| stored.clone())?,
            None => {
                let mut file = tempfile::tempfile().map_err(no_room)?;
                self.copy(past_end, &mut file)?;
                Bytes::from_file(file).map_err(no_room)?
            }
        };
        Ok(unpacked.insert(bytes).clone())
    }

    fn copy(&self, len: u64, to: &mut impl Write) -> Result<()> {
        let mut zip = self.zip.clone();
        let options = ZipReadOptions::new().ignore_crc32(!self.has_checksum);
        let mut from = zip.by_index_with_options(self.index, options).map_err(broken)?.take(len);
        let mut buffer = vec![0; len.min(1 << 18) as usize];
        loop {
            interrupt::check()?;
            match from.read(&mut buffer).map_err(broken)? {
                0 => return Ok(()),
                read => to.write_all(&buffer[..read]).map_err(no_room)?,
            }
        }
    }
}

pub fn broken(cause: impl std::fmt::Display) -> Error {
    damaged(format!("the zip archive is damaged: {cause}"))
}
