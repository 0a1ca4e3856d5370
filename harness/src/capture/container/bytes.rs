//! A range of bytes, read by position. Files are not mapped, so that what has been read does not
//! count towards the process's memory.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::archive::Member;
use super::damaged;
use crate::error::Result;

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

    pub fn slice(&self, start: u64, len: u64) -> Result<Self> {
        self.require(start, len)?;
        Ok(Self { store: self.store.clone(), start: self.start + start, len })
    }

    /// The caller limits `len`.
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
pub(super) struct Reader {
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
