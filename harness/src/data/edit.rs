//! A change to a model's config or weights, under which a reference can score tokens.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Map, Value};

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Edit {
    /// Takes the place of the whole `config.json`.
    pub config: Option<Map<String, Value>>,
    /// By the tensor's name in the checkpoint.
    pub tensors: BTreeMap<String, Rewrite>,
}

/// A tensor's rows and columns are its last two axes, and a vector is one row. Other tensors are
/// read as the checkpoint has them, whatever else the edit rewrites.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "how", rename_all = "lowercase")]
pub enum Rewrite {
    Affine {
        times: f32,
        plus: f32,
    },
    Copy {
        from: String,
    },
    /// Of a square matrix.
    Transposed,
    /// The rows or columns are cut into as many equal runs as there are factors.
    Scaled {
        by_row: bool,
        factors: Vec<f32>,
    },
    /// These rows of the tensors `from`, laid one below the other.
    Gathered {
        from: Vec<String>,
        rows: Vec<usize>,
    },
}

impl Edit {
    pub fn of_tensors(tensors: impl IntoIterator<Item = (String, Rewrite)>) -> Self {
        Self { config: None, tensors: tensors.into_iter().collect() }
    }
}
