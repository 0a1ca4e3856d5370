//! Zip archives, which hold npz and `torch.save` files.

use std::collections::BTreeMap;
use std::sync::Mutex;

use zip::{CompressionMethod, ZipArchive};

use super::bytes::{Bytes, Member, Reader, broken};
use super::{damaged, past_limit};
use crate::support::Result;

const MAX_MEMBERS: usize = 1_000_000;
/// Deflate's highest possible compression ratio.
const MAX_COMPRESSION: u64 = 1032;
/// The largest size of the end-of-central-directory record, comment included.
const END_RECORD_BYTES: u64 = 22 + 0xffff;

pub struct Archive {
    bytes: Bytes,
    zip: ZipArchive<Reader>,
    members: BTreeMap<String, usize>,
}

impl Archive {
    pub fn open(bytes: &Bytes) -> Result<Self> {
        // The zip crate would search the whole of a truncated file for this record.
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
