//! The weight files of a model folder, mapped, and the tensors in them by name.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Display;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use memmap2::Mmap;
use safetensors::SafeTensors;

use super::fields::Fields;
use super::matrix::Matrix;
use super::quantised::{Code, Codes, Scaled, Scheme};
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
    /// A GGUF file's tensors, under transformers' names.
    ready: HashMap<String, Matrix>,
}

impl Checkpoint {
    pub fn empty(dir: &Path) -> Self {
        Self { dir: dir.to_owned(), files: vec![], tensors: HashMap::new(), ready: HashMap::new() }
    }

    pub fn of_matrices(path: &Path, file: Arc<Mmap>, ready: HashMap<String, Matrix>) -> Self {
        Self { files: vec![(path.to_owned(), file)], ready, ..Self::empty(path) }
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
        self.tensors.contains_key(name) || self.ready.contains_key(name)
    }

    fn mismatch(&self, what: impl Display) -> Error {
        Error::input(
            format!("the weights in {} do not fit config.json: {what}", self.dir.display()),
            "use the config.json and the weights of one and the same model",
        )
    }

    fn entry(&self, name: &str) -> Result<&(usize, Entry)> {
        self.tensors.get(name).ok_or_else(|| self.mismatch(format!("{name} is missing")))
    }

    /// A vector as one row, a matrix, or the matrix at `index` in a stack of them.
    pub fn matrix(&self, name: &str, shape: &[usize], index: usize) -> Result<Matrix> {
        let misfit = |found: &[usize]| self.mismatch(format!("{name} is {found:?}, not {shape:?}"));
        if let Some(matrix) = self.ready.get(name) {
            let found = [matrix.rows, matrix.columns];
            return if found == last_two(shape) { Ok(matrix.clone()) } else { Err(misfit(&found)) };
        }
        let (file, entry) = self.entry(name)?;
        let dtype = entry.dtype.clone().map_err(|format| {
            self.mismatch(format!("{name} is stored as {format}, which nothing there explains"))
        })?;
        if entry.shape != shape {
            return Err(misfit(&entry.shape));
        }
        let offset = entry.offset + index * from_end(&entry.strides, 2) * dtype.size();
        let bytes = self.files[*file].1.clone();
        Ok(Matrix::view(bytes, offset, dtype, last_two(shape), last_two(&entry.strides)))
    }

    /// As [`Self::matrix`], for weights that `scheme` may have quantised.
    pub fn dequantised(
        &self,
        name: &str,
        shape: &[usize],
        index: usize,
        scheme: Option<Scheme>,
    ) -> Result<Matrix> {
        let with = |suffixes: &[&str]| {
            suffixes.iter().map(|it| format!("{name}{it}")).find(|it| self.contains(it))
        };
        let stored = with(&["", "_packed", "_blocks"]).unwrap_or_else(|| name.to_owned());
        let is_coded = self.tensors.get(&stored).is_some_and(|(_, entry)| entry.dtype.is_err());
        let Some(scheme) = scheme.filter(|_| is_coded) else {
            return self.matrix(name, shape, index);
        };
        let ([rows, columns], stack) = (last_two(shape), from_end(shape, 2));
        let part = |name: &str, bytes| self.numbers(name, bytes, (stack, index));
        let codes = part(&stored, Code::E2M1)?;
        if [codes.rows, codes.columns] != [rows, columns] {
            let found = [codes.rows, codes.columns];
            return Err(self.mismatch(format!("{stored} holds {found:?} numbers, not {shape:?}")));
        }
        let scale_name = with(&["_scale", "_scale_inv", "_scales"]);
        let scale_name =
            scale_name.ok_or_else(|| self.mismatch(format!("{stored} has no scale")))?;
        let scales = part(&scale_name, Code::E8M0)?;
        let zero_points = with(&["_zero_point"]).map(|it| part(&it, Code::Int8)).transpose()?;
        let size = |it: &Matrix| [it.rows, it.columns];
        let block = scheme.block_of([rows, columns], size(&scales));
        let block = block
            .filter(|_| zero_points.iter().all(|it| size(it) == size(&scales)))
            .ok_or_else(|| {
                self.mismatch(format!(
                    "{scale_name} is {:?}, for weights of {shape:?}",
                    size(&scales)
                ))
            })?;
        Ok(Matrix::encoded(Scaled { codes, scales, zero_points, block }, [rows, columns]))
    }

    /// Matrix `index` of a `stack`, as floats or as codes. Axes after its first count as columns.
    fn numbers(&self, name: &str, bytes: Code, (stack, index): (usize, usize)) -> Result<Matrix> {
        let (file, Entry { dtype, offset, shape, strides }) = self.entry(name)?;
        let own = if stack == 1 { Some(&shape[..]) } else { shape.strip_prefix(&[stack]) };
        let own = own.filter(|_| !shape.contains(&0) && *strides == row_major(shape));
        let own = own.ok_or_else(|| self.mismatch(format!("{name} is {shape:?}")))?;
        let (rows, width) =
            (own.first().copied().unwrap_or(1), own.iter().skip(1).product::<usize>());
        let (file, start) = (self.files[*file].1.clone(), index * rows * width);
        match dtype {
            Ok(dtype) => Ok(Matrix::view(
                file,
                offset + start * dtype.size(),
                *dtype,
                [rows, width],
                [width, 1],
            )),
            Err(format) => match Code::named(format, bytes)
                .filter(|_| offset + stack * rows * width <= file.len())
            {
                Some(code) => {
                    Ok(Codes::matrix(file, offset + start, code, [rows, width * code.in_a_byte()]))
                }
                None => Err(Error::input(
                    format!("{name} in {} is stored as {format}", self.dir.display()),
                    "use fp8, int8 or MXFP4 weights, or --reference transformers",
                )),
            },
        }
    }
}

fn row_major(shape: &[usize]) -> Vec<usize> {
    let stride = |axis| shape[axis..].iter().fold(1usize, |n, size| n.saturating_mul(*size));
    (1..=shape.len()).map(stride).collect()
}

/// Missing leading dimensions have size 1.
fn from_end(list: &[usize], back: usize) -> usize {
    list.iter().rev().nth(back).map_or(1, |&size| size)
}

fn last_two(list: &[usize]) -> [usize; 2] {
    [from_end(list, 1), from_end(list, 0)]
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

pub fn map(path: &Path) -> Result<Mmap> {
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

pub fn damaged(path: &Path, why: impl Display) -> Error {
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
        let strides = row_major(&shape);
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
