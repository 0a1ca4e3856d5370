//! File formats, read into a tree of tensors whose values stay on disk. Nothing here knows what
//! the tensors mean.

mod archive;
mod bytes;
pub mod llama_cpp;
mod npy;
mod pickle;
mod refusal;
mod safetensors;
mod tensor;
#[cfg(test)]
mod tests;
mod torch;

use crate::support::{Error, Result};
use archive::Archive;
pub use bytes::Bytes;
use refusal::{damaged, no_room, past_limit};
pub use tensor::{Element, Node, Tensor};

pub enum Contents {
    Tree(Node),
    LlamaCpp(llama_cpp::LogitsFile),
}

/// Tells the format from the first bytes, so a file's name does not matter.
pub fn read(bytes: &Bytes) -> Result<Contents> {
    let head = bytes.read(0, bytes.len().min(64))?;
    let tree = match head.as_slice() {
        [] => return Err(damaged("the file is empty")),
        [b'_', b'l', b'o', b'g', b'i', b't', b's', b'_', ..] => {
            return llama_cpp::LogitsFile::read(bytes).map(Contents::LlamaCpp);
        }
        // A safetensors file starts with a length, which may look like any other signature.
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => safetensors::read(bytes)?,
        [b'P', b'K', ..] => read_archive(&Archive::open(bytes)?)?,
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => npy::read(bytes)?.into(),
        [0x80, 2..=5, ..] => torch::read_bare_pickle(bytes)?,
        [_, _, _, _, _, _, _, _, b'{', b'"', ..] => safetensors::read(bytes)?,
        _ => return Err(unknown_format(&head)),
    };
    Ok(Contents::Tree(tree))
}

fn read_archive(archive: &Archive) -> Result<Node> {
    let is_pickle = |name: &&str| name.rsplit('/').next() == Some("data.pkl");
    if let Some(pickle) = archive.names().find(is_pickle) {
        return torch::read(archive, pickle);
    }
    let mut arrays = Vec::new();
    for name in archive.names() {
        let Some(key) = name.strip_suffix(".npy") else { continue };
        let array = npy::read(&archive.member(name)?).map_err(|e| e.within(name))?;
        arrays.push((key.to_owned(), array.into()));
    }
    if arrays.is_empty() {
        return Err(Error::input(
            "this zip archive was written by neither numpy.savez nor torch.save",
            "unpack it, and give the capture inside",
        ));
    }
    Ok(Node::Dict(arrays))
}

fn unknown_format(head: &[u8]) -> Error {
    let is_text = head.utf8_chunks().all(|chunk| chunk.invalid().len() <= 3)
        && String::from_utf8_lossy(head).chars().all(|c| !c.is_control() || c.is_whitespace());
    if head.starts_with(b"version https://git-lfs") {
        Error::input("this is a Git LFS pointer, not the capture", "run `git lfs pull`")
    } else if head.starts_with(b"\x1f\x8b") {
        Error::input("the file is compressed with gzip", "unpack it with gunzip")
    } else if head.len() < 10 {
        damaged(format!("the file is cut short at {} bytes", head.len()))
    } else if is_text {
        Error::input("this is text, not a capture", "give text and logs to `logitdiff scan`")
    } else {
        Error::input(
            "the file is damaged, or its format is unknown",
            "give safetensors, npz, a torch.save file or llama.cpp's logits file",
        )
    }
}
