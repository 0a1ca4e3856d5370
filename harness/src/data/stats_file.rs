//! A cell's statistics on disk: safetensors, holding the rows as JSON and their residuals.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use half::bf16;
use ndarray::Array2;
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use serde::{Deserialize, Serialize};

use crate::data::{Description, Measured, Origin, upgrade};
use crate::support::{Error, Result, files};

const SCHEMA: u32 = 2;
/// The JSON is a tensor of bytes, since safetensors caps its header at 100 MB.
const JSON: &str = "json";

/// The text of each id that rows mention, so that reports need no tokenizer.
pub type Pieces = BTreeMap<u32, String>;

#[derive(Serialize, Deserialize)]
pub struct Statistics {
    schema: u32,
    pub origin: Origin,
    /// The reference that they were measured against.
    pub measured_by: Description,
    pub rows: Vec<Measured>,
    pub pieces: Pieces,
    residuals_checksum: String,
}

impl Statistics {
    pub fn new(
        rows: Vec<Measured>,
        origin: Origin,
        measured_by: Description,
        pieces: Pieces,
    ) -> Self {
        let residuals_checksum = checksum(rows.iter().map(residual_bytes));
        Self { schema: SCHEMA, origin, measured_by, rows, pieces, residuals_checksum }
    }
}

fn residual_bytes(row: &Measured) -> &[u8] {
    bytemuck::cast_slice(row.residuals.as_slice().unwrap_or_default())
}

fn checksum<'a>(residuals: impl Iterator<Item = &'a [u8]>) -> String {
    let mut hasher = blake3::Hasher::new();
    residuals.for_each(|bytes| _ = hasher.update(bytes));
    hasher.finalize().to_string()
}

pub fn write(path: &Path, statistics: &Statistics) -> Result<()> {
    let failed = |error: &dyn std::error::Error| {
        Error::file("write", path, &std::io::Error::other(error.to_string()))
    };
    let json = serde_json::to_vec(statistics).map_err(|e| failed(&e))?;
    let checksum = HashMap::from([("blake3".to_owned(), blake3::hash(&json).to_string())]);
    let mut tensors =
        vec![(JSON.to_owned(), TensorView::new(safetensors::Dtype::U8, vec![json.len()], &json))];
    for (index, row) in
        statistics.rows.iter().enumerate().filter(|(_, row)| !row.residuals.is_empty())
    {
        let bytes = residual_bytes(row);
        let view = TensorView::new(safetensors::Dtype::BF16, row.residuals.shape().to_vec(), bytes);
        tensors.push((format!("residuals.{index}"), view));
    }
    let tensors: Result<Vec<_>, _> =
        tensors.into_iter().map(|(name, v)| v.map(|v| (name, v))).collect();
    let bytes = tensors.and_then(|tensors| safetensors::serialize(tensors, Some(checksum)));
    files::write(path, &bytes.map_err(|e| failed(&e))?)
}

pub fn read(path: &Path) -> Result<Statistics> {
    let bytes = std::fs::read(path).map_err(|e| Error::file("read", path, &e))?;
    let damaged = || {
        Error::input(
            format!("{} is cut short or damaged", path.display()),
            "copy the run's folder again, or repeat the run",
        )
    };
    let (_, header) = SafeTensors::read_metadata(&bytes).map_err(|_| damaged())?;
    let tensors = SafeTensors::deserialize(&bytes).map_err(|_| damaged())?;
    let json = tensors.tensor(JSON).map_err(|_| damaged())?;
    let stored = header.metadata().as_ref().and_then(|metadata| metadata.get("blake3"));
    if stored != Some(&blake3::hash(json.data()).to_string()) {
        return Err(damaged());
    }
    let of_row = |(name, tensor): (&str, _)| {
        Some((name.strip_prefix("residuals.")?.parse::<usize>().ok()?, tensor))
    };
    let residuals: BTreeMap<usize, TensorView> = tensors.iter().filter_map(of_row).collect();
    let checksum = checksum(residuals.values().map(TensorView::data));
    let mut statistics: Statistics =
        files::parse_upgraded(json.data(), SCHEMA, path, |it| upgrade::statistics(it, &checksum))?;
    for (index, tensor) in residuals {
        let (Some(row), &[steps, width]) = (statistics.rows.get_mut(index), tensor.shape()) else {
            return Err(damaged());
        };
        let values = tensor.data().as_chunks().0.iter().map(|&pair| bf16::from_le_bytes(pair));
        row.residuals =
            Array2::from_shape_vec((steps, width), values.collect()).map_err(|_| damaged())?;
    }
    if statistics.residuals_checksum == checksum { Ok(statistics) } else { Err(damaged()) }
}
