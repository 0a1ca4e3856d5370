//! A log of API traffic.
#![no_main]

#[path = "../data.rs"]
mod data;
#[path = "../support.rs"]
mod support;

use data::api::{Input, log};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for exchange in log::read(&String::from_utf8_lossy(bytes), 64).unwrap_or_default() {
        for reply in exchange.replies.unwrap_or_default() {
            reply.has_more_than(0, 1);
            if let Some(Input::Chat(chat)) = exchange.request.input(reply.choice) {
                assert!(!chat.readings().is_empty());
            }
        }
    }
});
