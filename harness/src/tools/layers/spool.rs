//! The device's tensors, on their way to the reference. They go to disk as they arrive.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::data::{Dtype, Output, Row, Scores, Tensor};
use crate::support::{Error, Result, files};

pub struct Spool {
    dir: TempDir,
    file: File,
    length: usize,
    /// For each row of the cell and each of its steps, where the tensors lie in the file.
    rows: BTreeMap<usize, Vec<Vec<Value>>>,
}

impl Spool {
    pub fn create(parent: &Path) -> Result<Self> {
        let dir = tempfile::Builder::new().prefix(files::PARTIAL_PREFIX).tempdir_in(parent);
        let dir = dir.map_err(|e| Error::file("write in", parent, &e))?;
        let file = files::append_to(&values(&dir))?;
        Ok(Self { dir, file, length: 0, rows: BTreeMap::new() })
    }

    /// Adds the next step of `row`. Its logits are one more tensor, so that the head is compared too.
    pub fn push(&mut self, row: usize, output: &Output) -> Result<()> {
        let logits = match &output.scores {
            Scores::Full(logits) if !output.tensors.is_empty() => Some(Tensor {
                name: ":logits".into(),
                aliases: Vec::new(),
                dtype: Dtype::F32,
                count: logits.len(),
                width: logits.len(),
                bytes: logits.iter().flat_map(|logit| logit.to_le_bytes()).collect(),
            }),
            _ => None,
        };
        let mut step = Vec::new();
        for tensor in output.tensors.iter().chain(&logits) {
            let written = self.file.write_all(&tensor.bytes);
            written.map_err(|e| Error::file("write", &values(&self.dir), &e))?;
            step.push(json!([self.length, tensor]));
            self.length += tensor.bytes.len();
        }
        self.rows.entry(row).or_default().push(step);
        Ok(())
    }

    /// What the reference needs to compare `rows`. None if none of them showed a tensor.
    pub fn request(&self, rows: &[(usize, &Row)]) -> Result<Option<Value>> {
        let entry = |&(index, row): &(usize, &Row)| {
            let steps = self.rows.get(&index).filter(|it| it.iter().any(|it| !it.is_empty()))?;
            let mut entry = tokens(row);
            entry["steps"] = json!(steps);
            Some(entry)
        };
        let (rows, index) =
            (Vec::from_iter(rows.iter().filter_map(entry)), self.dir.path().join("index"));
        files::write_json(&index, &rows)?;
        let [index, values] = [index, values(&self.dir)].map(|it| absolute(&it));
        Ok((!rows.is_empty()).then(|| json!({"index": index, "values": values})))
    }
}

/// What the reference needs to find `rows` in a dump that the device wrote by itself.
pub fn dump_request<'r>(dump: &Path, rows: impl Iterator<Item = &'r Row>) -> Value {
    json!({"dump": absolute(dump), "rows": Vec::from_iter(rows.map(tokens))})
}

fn tokens(row: &Row) -> Value {
    json!({"tokens": row.context(), "prompt_length": row.prompt_tokens.len()})
}

fn absolute(path: &Path) -> String {
    std::path::absolute(path).as_deref().unwrap_or(path).to_string_lossy().into_owned()
}

fn values(dir: &TempDir) -> PathBuf {
    dir.path().join("values")
}
