//! llama.cpp's logits file.
#![no_main]

#[path = "../captures.rs"]
mod captures;
#[path = "../support.rs"]
mod support;

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    if file.starts_with(b"_logits_") {
        captures::read(file.to_vec());
    }
});
