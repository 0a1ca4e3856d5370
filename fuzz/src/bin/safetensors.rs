//! safetensors headers.
#![no_main]

#[path = "../captures.rs"]
mod captures;
#[path = "../support.rs"]
mod support;

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    if file.get(8) == Some(&b'{') {
        captures::read(file.to_vec());
    }
});
