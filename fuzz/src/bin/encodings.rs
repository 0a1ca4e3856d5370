//! Bytes to text.
#![no_main]

#[path = "../../../harness/src/input/decode.rs"]
mod decode;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = decode::decode(bytes).text;
    assert!(!text.contains('\r'));
    assert!(decode::windows_1252(bytes).is_none_or(|text| !text.contains('\r')));
    let as_utf16 = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let saved: Vec<u8> = as_utf16.encode_utf16().flat_map(u16::to_be_bytes).collect();
    assert_eq!(decode::decode(&saved).text, text);
});
