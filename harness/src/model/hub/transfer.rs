//! One file's download, which goes on where it was cut and is checked against the Hub's hash.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::{Failure, Remote, Repo, failure, header, unreachable};
use crate::support::{Error, Result, files, interrupt};

/// Smaller files come too quickly to deserve a progress bar.
const SHOWN_SIZE: u64 = 8 << 20;
const CHUNK: usize = 1 << 18;

impl Repo<'_> {
    /// The lock and the partial file are huggingface_hub's own, so either can finish the other's work.
    pub(super) fn transfer(
        &self,
        url: &str,
        name: &str,
        remote: &Remote,
        to: &Path,
    ) -> Result<(), Failure> {
        let own_name = to.file_name().unwrap_or_default().display();
        let locks = self.hub.cache.join(".locks").join(self.dir.file_name().unwrap_or_default());
        let _lock = files::lock(&locks.join(format!("{own_name}.lock")))?;
        if remote.fits(to) {
            return Ok(());
        }
        let partial = to.with_file_name(format!("{own_name}.incomplete"));
        let failed = |e| Error::file("write", &partial, &e);
        let mut file = files::append_to(&partial)?;
        let mut length = file.metadata().map_err(failed)?.len();
        // Without a hash, nothing would show that the two parts are of different files.
        if !remote.has_hash() || remote.size.is_none_or(|size| length > size) {
            file.set_len(0).map_err(failed)?;
            length = 0;
        }
        if remote.size != Some(length) {
            let mut request = self.hub.authorised(self.hub.agent.get(url));
            if length > 0 {
                request = request.header("range", format!("bytes={length}-"));
            }
            let response = request.call().map_err(unreachable)?;
            match response.status().as_u16() {
                206 if header(&response, &["content-range"]).is_some() => {}
                200 => length = file.set_len(0).map(|()| 0).map_err(failed)?,
                _ => return Err(failure(&response, &format!("{name}: "))),
            }
            let shown = remote.size.filter(|&size| size >= SHOWN_SIZE);
            if let Some(size) = shown {
                let task = format!("Downloading {name} of {} ({} MB)", self.id, size / 1_000_000);
                self.progress.begin(&task, size - length);
            }
            let (mut body, mut buffer) = (response.into_body().into_reader(), vec![0; CHUNK]);
            while let count @ 1.. = body.read(&mut buffer).map_err(unreachable)? {
                interrupt::check()?;
                file.write_all(&buffer[..count]).map_err(failed)?;
                length += count as u64;
                self.furthest.set(self.furthest.get().max(self.finished.get() + length));
                shown.inspect(|_| self.progress.advance(count as u64));
            }
            shown.inspect(|_| self.progress.end());
        }
        if remote.size.is_some_and(|size| length < size) {
            return Err(unreachable(format!("{name} ended after {length} bytes")));
        }
        if !remote.is_hash_of(&partial, length)? {
            let _ = std::fs::remove_file(&partial);
            return Err(unreachable(format!("{name} does not have the hash that the Hub gives")));
        }
        self.finished.set(self.finished.get() + length);
        Ok(file.sync_data().and_then(|()| std::fs::rename(&partial, to)).map_err(failed)?)
    }
}

impl Remote {
    pub(super) fn fits(&self, path: &Path) -> bool {
        path.metadata().is_ok_and(|meta| self.size.is_none_or(|size| size == meta.len()))
    }

    fn has_hash(&self) -> bool {
        let etag = self.etag.as_deref().unwrap_or_default();
        matches!(etag.len(), 40 | 64) && etag.bytes().all(|byte| byte.is_ascii_hexdigit())
    }

    /// The ETag is the SHA-256 of a large file, and Git's object id of a small one. Some mirrors
    /// give the plain SHA-1 instead.
    fn is_hash_of(&self, path: &Path, length: u64) -> Result<bool> {
        let Some(etag) = self.etag.as_deref().filter(|_| self.has_hash()) else { return Ok(true) };
        let mut hashes = vec![Context::new(&SHA256)];
        if etag.len() == 40 {
            hashes = vec![Context::new(&SHA1_FOR_LEGACY_USE_ONLY); 2];
            hashes[0].update(format!("blob {length}\0").as_bytes());
        }
        let failed = |e| Error::file("read", path, &e);
        let (mut file, mut buffer) = (File::open(path).map_err(failed)?, vec![0; CHUNK]);
        while let count @ 1.. = file.read(&mut buffer).map_err(failed)? {
            interrupt::check()?;
            hashes.iter_mut().for_each(|hash| hash.update(&buffer[..count]));
        }
        let hex = |hash: Context| -> String {
            hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
        };
        Ok(hashes.into_iter().any(|hash| hex(hash).eq_ignore_ascii_case(etag)))
    }
}
