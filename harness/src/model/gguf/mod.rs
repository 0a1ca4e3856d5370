//! A GGUF file as a model, through candle's reader.

mod metadata;
mod tensors;
mod vocabulary;

use std::path::Path;
use std::sync::Arc;

use candle_core::quantized::gguf_file::Content;

use super::checkpoint::{self, Checkpoint};
use super::fields::Fields;
use super::tokenizer::Tokenizer;
use crate::support::{Error, Result};

pub fn read(path: &Path) -> Result<(Fields, Checkpoint, Option<Tokenizer>)> {
    let file = Arc::new(checkpoint::map(path)?);
    if !file.starts_with(b"GGUF") {
        return Err(Error::input(
            format!("the model {} is a file, and not GGUF", path.display()),
            "give the folder that holds config.json and the weights",
        ));
    }
    let content = content(&file).map_err(|why| match why.contains("unknown dtype") {
        true => Error::input(
            format!("{} has a tensor type that the reference lacks: {why}", path.display()),
            "use a file with floats, Q4_0 to Q8_0, or K-quants",
        ),
        false => checkpoint::damaged(path, why),
    })?;
    let config = metadata::config(&content, path)?;
    let (config, matrices) = tensors::read(&content, &file, config, path)?;
    let tokenizer = vocabulary::tokenizer(content, path)?;
    Ok((config, Checkpoint::of_matrices(path, file, matrices), tokenizer))
}

fn content(file: &[u8]) -> Result<Content, String> {
    // candle divides by it unchecked. It is a u32, among the first keys.
    const ZERO_ALIGNMENT: &[u8] = b"general.alignment\x04\0\0\0\0\0\0\0";
    if file[..file.len().min(1 << 20)].windows(ZERO_ALIGNMENT.len()).any(|it| it == ZERO_ALIGNMENT)
    {
        return Err("its alignment is 0".into());
    }
    let first_line = |error: candle_core::Error| error.to_string().lines().take(1).collect();
    Content::read(&mut std::io::Cursor::new(file)).map_err(first_line)
}
