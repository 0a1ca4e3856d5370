//! Zip archives, which hold npz and `torch.save` files.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{Read, Write};
use std::sync::{Mutex, PoisonError};

use zip::{CompressionMethod, ZipArchive, ZipReadOptions};

use super::bytes::{Bytes, Reader};
use super::{damaged, no_room, past_limit};
use crate::error::{Error, Result};
use crate::interrupt;

const MAX_MEMBERS: usize = 1_000_000;
/// Deflate cannot shrink anything further than this.
const MAX_COMPRESSION: u64 = 1032;
/// The record that ends an archive, with the longest comment.
const END_RECORD_BYTES: u64 = 22 + 0xffff;

pub struct Archive {
    bytes: Bytes,
    zip: ZipArchive<Reader>,
    members: BTreeMap<String, usize>,
}

impl Archive {
    pub fn open(bytes: &Bytes) -> Result<Self> {
        // Left to itself, the zip reader would search all of a cut file for this record.
        let tail_len = bytes.len().min(END_RECORD_BYTES);
        let tail = bytes.read(bytes.len() - tail_len, tail_len)?;
        if !tail.windows(4).any(|signature| signature == b"PK\x05\x06") {
            return Err(damaged("the zip archive is cut short: its directory is missing"));
        }
        let zip = ZipArchive::new(bytes.reader()).map_err(broken)?;
        if zip.len() > MAX_MEMBERS {
            return Err(past_limit("the number of files in the archive", zip.len(), MAX_MEMBERS));
        }
        let names = zip.file_names_raw().map(|name| String::from_utf8_lossy(name).into_owned());
        Ok(Self { bytes: bytes.clone(), members: names.zip(0..).collect(), zip })
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.members.keys().map(String::as_str)
    }

    /// Nothing is unpacked until it is read.
    pub fn member(&self, name: &str) -> Result<Bytes> {
        let &index = self.members.get(name).ok_or_else(|| broken(format!("{name} is missing")))?;
        let mut zip = self.zip.clone();
        let file = zip.by_index_raw(index).map_err(broken)?;
        let (len, packed_len) = (file.size(), file.compressed_size());
        let packed = self.bytes.slice(file.data_start().unwrap_or(u64::MAX), packed_len)?;
        let is_stored = file.compression() == CompressionMethod::Stored;
        if len > packed_len.saturating_mul(if is_stored { 1 } else { MAX_COMPRESSION }) {
            return Err(broken(format!("{name} claims {len} bytes, and holds {packed_len}")));
        }
        let member = Member {
            zip: self.zip.clone(),
            index,
            len,
            // torch.save can be told to leave checksums out.
            has_checksum: file.crc32() != 0,
            stored: is_stored.then_some(packed),
            unpacked: Mutex::new(None),
        };
        Ok(Bytes::from_member(member, len))
    }
}

pub struct Member {
    zip: ZipArchive<Reader>,
    index: usize,
    len: u64,
    has_checksum: bool,
    stored: Option<Bytes>,
    unpacked: Mutex<Option<Bytes>>,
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

fn broken(cause: impl Display) -> Error {
    damaged(format!("the zip archive is damaged: {cause}"))
}
