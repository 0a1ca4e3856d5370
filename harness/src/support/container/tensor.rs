//! A strided view of stored numbers, read one vector at a time.

use std::fs::File;
use std::os::unix::fs::FileExt;

use half::f16;

use super::bytes::Bytes;
use super::{damaged, no_room, past_limit};
use crate::support::{Error, Result, interrupt};

const MAX_AXES: usize = 32;
/// The longest vector that is read in one piece.
const MAX_VECTOR: usize = 1 << 24;
/// The most bytes that one read may span.
const MAX_SPAN: u64 = 1 << 22;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    F64,
    F32,
    F16,
    Bf16,
    /// Any 8-bit float. Its values are never read.
    F8,
    Signed(u8),
    /// Booleans too.
    Unsigned(u8),
    /// Text, objects, complex numbers and the like, which may sit beside a capture's tensors.
    Other,
}

impl Element {
    pub fn bytes(self) -> u64 {
        match self {
            Self::F64 => 8,
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::F8 => 1,
            Self::Signed(bytes) | Self::Unsigned(bytes) => bytes.into(),
            Self::Other => 0,
        }
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::F64 | Self::F32 | Self::F16 | Self::Bf16 | Self::F8)
    }
}

#[derive(Clone)]
pub struct Tensor {
    pub element: Element,
    shape: Vec<usize>,
    /// In elements.
    strides: Vec<u64>,
    /// In elements.
    offset: u64,
    big_endian: bool,
    bytes: Bytes,
}

pub enum Node {
    Tensor(Box<Tensor>),
    Int(i64),
    Float(f64),
    List(Vec<Node>),
    Dict(Vec<(String, Node)>),
    /// Something that a capture has no use for, such as text or `None`.
    Other,
}

impl From<Tensor> for Node {
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(Box::new(tensor))
    }
}

impl Tensor {
    /// A row-major tensor that fills `bytes`.
    pub fn dense(bytes: Bytes, element: Element, shape: Vec<usize>) -> Result<Self> {
        let mut count = 1u64;
        let mut strides = vec![0; shape.len()];
        for (stride, &len) in strides.iter_mut().zip(&shape).rev() {
            *stride = count;
            count = count.saturating_mul(len as u64);
        }
        let has = bytes.len();
        let tensor = Self::strided(bytes, element, shape, strides, 0)?;
        let needs = count.saturating_mul(element.bytes());
        if element != Element::Other && needs != has {
            let shape = &tensor.shape;
            return Err(damaged(format!("shape {shape:?} takes {needs} bytes, not {has}")));
        }
        Ok(tensor)
    }

    pub fn strided(
        bytes: Bytes,
        element: Element,
        shape: Vec<usize>,
        strides: Vec<u64>,
        offset: u64,
    ) -> Result<Self> {
        if shape.len() > MAX_AXES {
            return Err(past_limit("the number of axes", shape.len(), MAX_AXES));
        }
        if shape.len() != strides.len() {
            return Err(damaged(format!("shape {shape:?} has {} strides", strides.len())));
        }
        let reach = |(&len, &stride): (&usize, &u64)| (len as u64 - 1).saturating_mul(stride);
        if !shape.contains(&0) {
            let last = shape.iter().zip(&strides).map(reach).fold(offset, u64::saturating_add);
            let (needs, has) =
                (last.saturating_add(1).saturating_mul(element.bytes()), bytes.len());
            if needs > has || needs == u64::MAX {
                return Err(damaged(format!(
                    "cut short, or its shape is wrong: {shape:?} needs more than the {has} bytes \
                     that it has"
                )));
            }
        }
        Ok(Self { element, shape, strides, offset, big_endian: false, bytes })
    }

    pub fn big_endian(self, big_endian: bool) -> Self {
        Self { big_endian, ..self }
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The first element's place in the file and the strides, if the file can be mapped.
    pub fn layout(&self) -> Option<(usize, Vec<usize>)> {
        let start = self.bytes.place().filter(|_| !self.big_endian)?;
        let strides = self.strides.iter().map(|&stride| stride as usize).collect();
        Some((start.checked_add(self.offset.checked_mul(self.element.bytes())?)? as usize, strides))
    }

    /// With the axes in reverse order.
    pub fn transposed(mut self) -> Self {
        self.shape.reverse();
        self.strides.reverse();
        self
    }

    /// The slice at `index` of `axis`, both of which must exist.
    pub fn select(&self, axis: usize, index: usize) -> Self {
        let mut slice = self.clone();
        assert!(index < slice.shape.remove(axis), "index {index} of {:?}", self.shape);
        let skipped = slice.strides.remove(axis).saturating_mul(index as u64);
        slice.offset = slice.offset.saturating_add(skipped);
        slice
    }

    /// Matrices stored column by column, as in Fortran order, are copied to a temporary file row
    /// by row. Otherwise reading any one row would pass over all the data.
    pub fn row_major(matrices: Vec<Self>) -> Result<Vec<Self>> {
        let is_by_column = |matrix: &Self| match (&matrix.shape[..], &matrix.strides[..]) {
            (&[rows @ 2..=MAX_VECTOR, 2..=MAX_VECTOR], &[down @ (1..), across]) => {
                // Elements of unknown type take no bytes, so the file's size does not bound their
                // shape.
                matrix.element.bytes() > 0 && down.saturating_mul(rows as u64) <= across
            }
            _ => false,
        };
        if matrices.is_empty() || !matrices.iter().all(is_by_column) {
            return Ok(matrices);
        }
        let file = tempfile::tempfile().map_err(no_room)?;
        let mut starts = vec![0];
        for (n, matrix) in matrices.iter().enumerate() {
            starts.push(starts[n] + matrix.write_rows(&file, starts[n])?);
        }
        let copy = Bytes::from_file(file).map_err(no_room)?;
        let view = |(matrix, ends): (Self, &[u64])| {
            let bytes = copy.slice(ends[0], ends[1] - ends[0])?;
            Ok(Self::dense(bytes, matrix.element, matrix.shape)?.big_endian(matrix.big_endian))
        };
        matrices.into_iter().zip(starts.windows(2)).map(view).collect()
    }

    /// Returns how many bytes it wrote.
    fn write_rows(&self, file: &File, start: u64) -> Result<u64> {
        let size = self.element.bytes();
        let (rows, columns) = (self.shape[0] as u64, self.shape[1] as u64);
        let (down, across) = (self.strides[0] * size, self.strides[1] * size);
        let per_read = (4 * MAX_SPAN / across.max(1)).max(1);
        for first in (0..columns).step_by(per_read as usize) {
            interrupt::check()?;
            let count = per_read.min(columns - first);
            let len = (count - 1) * across + (rows - 1) * down + size;
            let span = self.bytes.read(self.offset * size + first * across, len)?;
            for row in 0..rows {
                let part = gather(&span[(row * down) as usize..], count, across, size);
                file.write_all_at(&part, start + (row * columns + first) * size)
                    .map_err(no_room)?;
            }
        }
        Ok(rows * columns * size)
    }

    /// The values of a vector.
    pub fn floats(&self) -> Result<Vec<f32>> {
        let bytes = self.packed()?;
        Ok(match self.element {
            Element::F64 => convert(&bytes, |b| f64::from_le_bytes(b) as f32),
            Element::F32 => convert(&bytes, f32::from_le_bytes),
            Element::F16 => convert(&bytes, |b| f16::from_le_bytes(b).to_f32()),
            Element::Bf16 => convert(&bytes, |[low, high]| f32::from_le_bytes([0, 0, low, high])),
            _ => return Err(wrong_type("16-bit, 32-bit or 64-bit floats")),
        })
    }

    /// The values of a vector. Floats are accepted if they are whole numbers that their type holds
    /// exactly.
    pub fn integers(&self) -> Result<Vec<i64>> {
        let (size, is_signed) = match self.element {
            Element::Signed(size) => (usize::from(size), true),
            Element::Unsigned(size) => (usize::from(size), false),
            Element::F8 | Element::Other => return Err(wrong_type("integers")),
            float => {
                let exact_below = if float.bytes() == 2 { 256.0 } else { 16_777_216.0 };
                let whole =
                    |x: f32| (x.fract() == 0.0 && x.abs() < exact_below).then_some(x as i64);
                let values: Option<_> = self.floats()?.into_iter().map(whole).collect();
                return values.ok_or_else(|| wrong_type("integers"));
            }
        };
        let widen = |value: &[u8]| {
            let mut wide = [if is_signed && value[size - 1] >= 0x80 { 0xff } else { 0 }; 8];
            wide[..size].copy_from_slice(value);
            i64::from_le_bytes(wide)
        };
        Ok(self.packed()?.chunks_exact(size).map(widen).collect())
    }

    /// A vector's elements, side by side and little-endian.
    fn packed(&self) -> Result<Vec<u8>> {
        let (&[len], &[stride]) = (&self.shape[..], &self.strides[..]) else {
            return Err(damaged(format!("expected a vector, and found shape {:?}", self.shape)));
        };
        if len > MAX_VECTOR {
            return Err(past_limit("the length of an axis", len, MAX_VECTOR));
        }
        let size = self.element.bytes();
        if size == 0 {
            return Ok(Vec::new());
        }
        let gap = stride.saturating_mul(size);
        let per_read = (MAX_SPAN / gap.max(1)).max(1);
        let mut packed = Vec::with_capacity(len * size as usize);
        for first in (0..len as u64).step_by(per_read as usize) {
            let count = per_read.min(len as u64 - first);
            let start = (self.offset + first * stride) * size;
            let span = self.bytes.read(start, (count - 1) * gap + size)?;
            packed.extend(if stride == 1 { span } else { gather(&span, count, gap, size) });
        }
        if self.big_endian {
            packed.chunks_exact_mut(size as usize).for_each(<[u8]>::reverse);
        }
        Ok(packed)
    }
}

fn gather(span: &[u8], count: u64, gap: u64, size: u64) -> Vec<u8> {
    (0..count).flat_map(|n| &span[(n * gap) as usize..][..size as usize]).copied().collect()
}

fn convert<const N: usize>(bytes: &[u8], read: impl Fn([u8; N]) -> f32) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&value| read(value)).collect()
}

fn wrong_type(expected: &str) -> Error {
    Error::input(
        format!("it does not hold {expected}"),
        "save ids and masks as int64, and logits as floats",
    )
}
