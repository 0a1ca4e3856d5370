//! A line of saved API replies.
#![no_main]

#[path = "../../../harness/src/device/openai/reply.rs"]
mod reply;
#[path = "../../../harness/src/pipeline/capture/reply_shapes.rs"]
mod reply_shapes;

libfuzzer_sys::fuzz_target!(|line: &[u8]| {
    if let Ok(line) = serde_json::from_slice(line) {
        let _ = reply_shapes::exchange(&line).completion.as_ref().and_then(reply::Reply::parse);
    }
});
