//! A golden on disk: safetensors, with what it is a golden of, and a checksum over all of it.

use std::collections::HashMap;
use std::path::Path;

use half::{bf16, f16};
use ndarray::Array2;
use safetensors::tensor::TensorView;
use safetensors::{Dtype as Stored, SafeTensors};
use serde::{Deserialize, Serialize};

use crate::data::{Dtype, NearTie, Recipe, upgrade};
use crate::reference::decoder::Scored;
use crate::support::{Error, Result, files};

pub const SCHEMA: u32 = 2;
/// One key holds all metadata, because safetensors writes several in no fixed order.
const METADATA: &str = "logitdiff";
const CHECKSUM: &str = "blake3";
const TENSORS: [&str; 3] = ["reference", "twin", "router_margin"];

/// One row's hidden states. There is no twin where the device claims plain f32.
#[derive(Clone)]
pub struct Golden {
    pub exact: Scored,
    pub twin: Option<Scored>,
}

/// Holds no time stamp, so the same golden has the same bytes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub schema: u32,
    /// The [`super::REFERENCE_VERSION`] that computed it.
    pub reference: u32,
    pub model: String,
    /// Of the weights and the config.
    pub fingerprint: String,
    pub precision: Recipe,
    pub prompt_length: usize,
    /// The prompt, then the forced tokens. Empty in the cache of recent rows, which are private.
    pub tokens: Vec<u32>,
}

impl Header {
    pub fn steps(&self) -> usize {
        (self.tokens.len() + 1).saturating_sub(self.prompt_length)
    }
}

fn checksum<'a>(header: &str, tensors: impl Iterator<Item = &'a [u8]>) -> blake3::Hash {
    let mut hasher = blake3::Hasher::new();
    hasher.update(header.as_bytes());
    tensors.for_each(|bytes| _ = hasher.update(bytes));
    hasher.finalize()
}

pub fn write(path: &Path, header: &Header, golden: &Golden) -> Result<()> {
    let near_ties = golden.exact.near_ties.iter().map(|tie| [tie.margin, tie.swing]);
    let margins = Array2::from(near_ties.collect::<Vec<_>>());
    let arrays =
        [Some(&golden.exact.hidden), golden.twin.as_ref().map(|t| &t.hidden), Some(&margins)];
    let encode = |(name, array): (&'static str, Option<&Array2<f32>>)| {
        let array = array.filter(|array| !array.is_empty())?;
        let values: Vec<f32> = array.iter().copied().collect();
        let (dtype, mut bytes) = (Dtype::narrowest_for(&values), Vec::new());
        dtype.encode(&values, &mut bytes);
        let stored = match dtype {
            Dtype::F32 => Stored::F32,
            Dtype::F16 => Stored::F16,
            Dtype::Bf16 => Stored::BF16,
        };
        Some((name, stored, array.shape().to_vec(), bytes))
    };
    let mut tensors: Vec<_> = TENSORS.into_iter().zip(arrays).filter_map(encode).collect();
    let json = serde_json::to_string(header).unwrap_or_default();
    let hash = checksum(&json, tensors.iter().map(|tensor| &tensor.3[..]));
    tensors.push((CHECKSUM, Stored::U8, vec![blake3::OUT_LEN], hash.as_bytes().to_vec()));
    let views = tensors.iter().map(|(name, stored, shape, bytes)| {
        TensorView::new(*stored, shape.clone(), bytes).map(|view| (*name, view))
    });
    let metadata = HashMap::from([(METADATA.to_owned(), json)]);
    let bytes = (views.collect::<Result<Vec<_>, _>>())
        .and_then(|views| safetensors::serialize(views, Some(metadata)))
        .map_err(|e| Error::file("write", path, &std::io::Error::other(e)))?;
    files::write(path, &bytes)
}

pub fn read(path: &Path) -> Result<(Header, Golden)> {
    let bytes = std::fs::read(path).map_err(|e| Error::file("read", path, &e))?;
    let damaged = || {
        Error::input(
            format!("the golden {} is cut short or damaged", path.display()),
            "`logitdiff golden build` makes it again",
        )
    };
    let (_, metadata) = SafeTensors::read_metadata(&bytes).map_err(|_| damaged())?;
    let json =
        metadata.metadata().as_ref().and_then(|all| all.get(METADATA)).ok_or_else(damaged)?;
    let file = SafeTensors::deserialize(&bytes).map_err(|_| damaged())?;
    let views = TENSORS.map(|name| file.tensor(name).ok());
    let upgrade = |header: &mut _| upgrade::golden(header, views[2].is_some());
    let header: Header = files::parse_upgraded(json.as_bytes(), SCHEMA, path, upgrade)?;
    let hash = checksum(json, views.iter().flatten().map(TensorView::data));
    if !file.tensor(CHECKSUM).is_ok_and(|stored| hash == *stored.data()) {
        return Err(damaged());
    }
    let decode = |view: &Option<TensorView>| {
        view.as_ref().map(|view| values(view).ok_or_else(damaged)).transpose()
    };
    let [exact, twin, margins] = &views;
    let margins = Vec::from_iter(decode(margins)?.into_iter().flatten());
    let near_ties =
        margins.as_chunks().0.iter().map(|&[margin, swing]| NearTie { margin, swing }).collect();
    let exact = Scored { hidden: decode(exact)?.ok_or_else(damaged)?, near_ties };
    let twin = decode(twin)?.map(|hidden| Scored { hidden, near_ties: Vec::new() });
    Ok((header, Golden { exact, twin }))
}

fn values(view: &TensorView) -> Option<Array2<f32>> {
    let &[steps, width] = view.shape() else { return None };
    let halves = || view.data().as_chunks().0.iter();
    let values = match view.dtype() {
        Stored::F32 => view.data().as_chunks().0.iter().map(|&b| f32::from_le_bytes(b)).collect(),
        Stored::F16 => halves().map(|&pair| f16::from_le_bytes(pair).to_f32()).collect(),
        Stored::BF16 => halves().map(|&pair| bf16::from_le_bytes(pair).to_f32()).collect(),
        _ => return None,
    };
    Array2::from_shape_vec((steps, width), values).ok()
}
