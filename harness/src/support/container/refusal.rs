//! The ways in which a file is refused.

use std::fmt::Display;

use crate::support::Error;

pub fn damaged(cause: impl Display) -> Error {
    Error::input(cause, "copy the capture again, or write it again")
}

pub fn past_limit(what: &str, size: impl Display, limit: impl Display) -> Error {
    Error::input(
        format!("{what} is {size}, past the limit of {limit}"),
        "if the file is sound, save only input_ids, attention_mask, tokens and logits, as tensors",
    )
}

pub fn no_room(error: std::io::Error) -> Error {
    Error::input(
        format!("cannot unpack it into {}: {error}", std::env::temp_dir().display()),
        "set TMPDIR to a folder with room, or save the capture uncompressed",
    )
}
