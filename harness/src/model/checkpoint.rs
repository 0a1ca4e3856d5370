//! The weight files of a model folder, mapped, and the tensors in them by name.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Display;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use memmap2::Mmap;
use safetensors::SafeTensors;

use super::fields::Fields;
use super::matrix::Matrix;
use crate::data::Dtype;
use crate::support::{
    Error, Result, container, container::Bytes, container::Contents, container::Element,
    container::Node,
};

/// In order of preference.
pub const ENTRY_FILES: [&str; 4] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
];

/// Where a tensor lies in its file.
pub struct Entry {
    /// The format's name, if it is not one of ours.
    pub dtype: Result<Dtype, String>,
    pub offset: usize,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

pub struct Checkpoint {
    dir: PathBuf,
    pub files: Vec<(PathBuf, Arc<Mmap>)>,
    tensors: HashMap<String, (usize, Entry)>,
}

impl Checkpoint {
    pub fn empty(dir: &Path) -> Self {
        Self { dir: dir.to_owned(), files: vec![], tensors: HashMap::new() }
    }

    /// Empty where the folder has no file of weights.
    pub fn open(dir: &Path) -> Result<Self> {
        let mut checkpoint = Self::empty(dir);
        let Some(entry) = entry_file(dir) else { return Ok(checkpoint) };
        let names = weight_files(dir, entry)?;
        if !names.iter().any(|name| dir.join(name).exists()) {
            return Ok(checkpoint);
        }
        for name in names {
            let path = dir.join(name);
            let map = map(&path)?;
            let is_pytorch = entry.starts_with("pytorch");
            let entries = if is_pytorch { pytorch(&path) } else { safetensors(&map) };
            for (name, entry) in entries.map_err(|why| damaged(&path, why))? {
                if !entry.lies_within(map.len()) {
                    return Err(damaged(&path, format!("{name} ends past the end of the file")));
                }
                checkpoint.tensors.insert(name, (checkpoint.files.len(), entry));
            }
            checkpoint.files.push((path, Arc::new(map)));
        }
        Ok(checkpoint)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// A vector as one row, a matrix, or the matrix at `index` in a stack of them.
    pub fn matrix(&self, name: &str, shape: &[usize], index: usize) -> Result<Matrix> {
        let mismatch = |what: String| {
            Error::input(
                format!("the weights in {} do not fit config.json: {what}", self.dir.display()),
                "use the config.json and the weights of one and the same model",
            )
        };
        let (file, entry) =
            self.tensors.get(name).ok_or_else(|| mismatch(format!("{name} is missing")))?;
        let dtype = entry.dtype.clone().map_err(|format| {
            Error::input(
                format!("{name} in {} is stored as {format}", self.dir.display()),
                "give the unquantised model, in f32, f16 or bf16",
            )
        })?;
        if entry.shape != shape {
            return Err(mismatch(format!("{name} is {:?}, not {shape:?}", entry.shape)));
        }
        // Missing leading dimensions have size 1.
        let from_end = |list: &[usize], back: usize| list.iter().rev().nth(back).map_or(1, |&n| n);
        let offset = entry.offset + index * from_end(&entry.strides, 2) * dtype.size();
        let last_two = |list: &[usize]| [from_end(list, 1), from_end(list, 0)];
        let bytes = self.files[*file].1.clone();
        Ok(Matrix::view(bytes, offset, dtype, last_two(shape), last_two(&entry.strides)))
    }
}

impl Entry {
    fn lies_within(&self, length: usize) -> bool {
        let Ok(dtype) = self.dtype else { return true };
        let end = || {
            let mut elements = 1usize;
            for (size, stride) in self.shape.iter().zip(&self.strides) {
                elements = elements.checked_add((size - 1).checked_mul(*stride)?)?;
            }
            elements.checked_mul(dtype.size())?.checked_add(self.offset)
        };
        self.shape.len() == self.strides.len()
            && (self.shape.contains(&0) || end().is_some_and(|end| end <= length))
    }
}

fn entry_file(dir: &Path) -> Option<&'static str> {
    ENTRY_FILES.into_iter().find(|name| dir.join(name).exists())
}

pub fn has_all_weights(dir: &Path) -> bool {
    let names = entry_file(dir).and_then(|entry| weight_files(dir, entry).ok());
    names.is_some_and(|names| names.iter().all(|name| dir.join(name).exists()))
}

/// The files that hold tensors: `entry` itself, or the shards that it lists.
pub fn weight_files(dir: &Path, entry: &str) -> Result<BTreeSet<String>> {
    if !entry.ends_with(".json") {
        return Ok([entry.to_owned()].into());
    }
    let index = Fields::read(&dir.join(entry))?;
    let shards: HashMap<String, String> = index.required("weight_map")?;
    let is_inside = |name: &str| {
        !name.is_empty() && Path::new(name).components().all(|c| matches!(c, Component::Normal(_)))
    };
    match shards.values().find(|name| !is_inside(name)) {
        Some(name) => Err(index.invalid("weight_map", format!("\"{name}\" is outside the folder"))),
        None => Ok(shards.into_values().collect()),
    }
}

fn map(path: &Path) -> Result<Mmap> {
    let file = std::fs::File::open(path).map_err(|e| Error::file("read", path, &e))?;
    // SAFETY: the map is read only. As with every mapped checkpoint, the file must not be cut
    // while we run; downloads replace files by renaming, which leaves a map intact.
    let map = unsafe { Mmap::map(&file) }.map_err(|e| Error::file("map", path, &e))?;
    if map.starts_with(b"version https://git-lfs") {
        return Err(Error::input(
            format!("{} is a Git LFS pointer, not the weights", path.display()),
            "run `git lfs pull` in the model folder",
        ));
    }
    Ok(map)
}

fn damaged(path: &Path, why: impl Display) -> Error {
    Error::input(
        format!("the weights file {} is cut short or damaged: {why}", path.display()),
        "delete it, and download or copy it again",
    )
}

/// The pickle is parsed as data and never run.
fn pytorch(path: &Path) -> Result<Vec<(String, Entry)>, String> {
    let bytes = std::fs::File::open(path).and_then(Bytes::from_file).map_err(|e| e.to_string())?;
    let Contents::Tree(Node::Dict(items)) = container::read(&bytes).map_err(|e| e.to_string())?
    else {
        return Err("it does not hold a state dict".into());
    };
    let entry = |(name, node)| {
        let Node::Tensor(tensor) = node else { return None };
        let dtype = match tensor.element {
            Element::F32 => Ok(Dtype::F32),
            Element::F16 => Ok(Dtype::F16),
            Element::Bf16 => Ok(Dtype::Bf16),
            other => Err(format!("{other:?}")),
        };
        let shape = tensor.shape().to_vec();
        let entry = tensor
            .layout()
            .map(|(offset, strides)| (name, Entry { dtype, offset, shape, strides }));
        Some(entry.ok_or_else(|| "its tensors are compressed".into()))
    };
    items.into_iter().filter_map(entry).collect()
}

fn safetensors(bytes: &[u8]) -> Result<Vec<(String, Entry)>, String> {
    let (header, metadata) = SafeTensors::read_metadata(bytes).map_err(|e| e.to_string())?;
    let entries = metadata.tensors().into_iter().map(|(name, info)| {
        let dtype = match info.dtype {
            safetensors::Dtype::F32 => Ok(Dtype::F32),
            safetensors::Dtype::F16 => Ok(Dtype::F16),
            safetensors::Dtype::BF16 => Ok(Dtype::Bf16),
            other => Err(format!("{other:?}")),
        };
        let shape = info.shape.clone();
        let stride = |axis| shape[axis..].iter().fold(1usize, |n, size| n.saturating_mul(*size));
        let strides = (1..=shape.len()).map(stride).collect();
        (
            name,
            Entry {
                dtype,
                offset: size_of::<u64>() + header + info.data_offsets.0,
                shape,
                strides,
            },
        )
    });
    Ok(entries.collect())
}
