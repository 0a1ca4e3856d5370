//! safetensors: a length, a JSON header of that length, then the data.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{Bytes, Element, Node, Tensor, damaged, past_limit};
use crate::support::Result;

const MAX_HEADER_BYTES: u64 = 16 << 20;

#[derive(Deserialize)]
struct Header {
    #[serde(rename = "__metadata__")]
    _metadata: Option<IgnoredAny>,
    #[serde(flatten)]
    tensors: BTreeMap<String, Entry>,
}

#[derive(Deserialize)]
struct Entry {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: (u64, u64),
}

pub fn read(bytes: &Bytes) -> Result<Node> {
    let len = bytes.read(0, 8)?.iter().rev().fold(0, |len, &byte| len << 8 | u64::from(byte));
    if len > MAX_HEADER_BYTES {
        return Err(past_limit("the length of the safetensors header", len, MAX_HEADER_BYTES));
    }
    let header: Header = serde_json::from_slice(&bytes.read(8, len)?)
        .map_err(|e| damaged(format!("the safetensors header is damaged: {e}")))?;
    let mut entries: Vec<_> = header.tensors.into_iter().collect();
    entries.sort_by_key(|(_, entry)| entry.data_offsets);
    let mut tensors = Vec::new();
    let mut used = 0;
    for (name, Entry { dtype, shape, data_offsets: (start, end) }) in entries {
        if start != used || end < start {
            return Err(damaged(format!("`{name}` overlaps another tensor, or leaves a gap")));
        }
        used = end;
        let tensor = bytes
            .slice(8 + len + start, end - start)
            .and_then(|data| Tensor::dense(data, element(&dtype), shape))
            .map_err(|e| e.within(format_args!("`{name}`")))?;
        tensors.push((name, tensor.into()));
    }
    Ok(Node::Dict(tensors))
}

fn element(dtype: &str) -> Element {
    match dtype {
        "F64" => Element::F64,
        "F32" => Element::F32,
        "F16" => Element::F16,
        "BF16" => Element::Bf16,
        "I64" => Element::Signed(8),
        "I32" => Element::Signed(4),
        "I16" => Element::Signed(2),
        "I8" => Element::Signed(1),
        "U64" => Element::Unsigned(8),
        "U32" => Element::Unsigned(4),
        "U16" => Element::Unsigned(2),
        "U8" | "BOOL" => Element::Unsigned(1),
        _ if dtype.starts_with("F8_") => Element::F8,
        _ => Element::Other,
    }
}
