//! Pickles, in an archive with storage, since a changed archive seldom passes its checksum.
#![no_main]

#[path = "../captures.rs"]
mod captures;
#[path = "../support.rs"]
mod support;

use std::io::{Cursor, Write};

use zip::write::SimpleFileOptions;

libfuzzer_sys::fuzz_target!(|pickle: &[u8]| {
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    let stored = SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
    for (name, bytes) in [("a/data.pkl", pickle), ("a/data/0", &[1; 256]), ("a/data/1", &[2; 256])]
    {
        zip.start_file(name, stored).unwrap();
        zip.write_all(bytes).unwrap();
    }
    captures::read(zip.finish().unwrap().into_inner());
});
