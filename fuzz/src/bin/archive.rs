//! Zip archives: npz and `torch.save`.
#![no_main]

#[path = "../captures.rs"]
mod captures;
#[path = "../support.rs"]
mod support;

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    if file.starts_with(b"PK") {
        captures::read(file.to_vec());
    }
});
