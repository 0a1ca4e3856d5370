//! Every reader of `scan`: JSON and Python values, CSV, labels, logs and plain text.
#![no_main]

#[path = "../data.rs"]
mod data;
#[path = "../../../harness/src/tools/scan/read/mod.rs"]
mod read;
#[path = "../support.rs"]
mod support;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = read::read(&String::from_utf8_lossy(bytes), None);
});
