//! Every detector of `scan`.
#![no_main]

#[path = "../../../harness/src/tools/scan/detect/mod.rs"]
mod detect;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    for defect in detect::defects(&text) {
        assert!(defect.span.start <= defect.span.end && defect.span.end <= text.chars().count());
    }
});
