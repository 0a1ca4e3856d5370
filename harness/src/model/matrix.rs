//! A matrix in its stored format, widened to f32 a piece at a time.

use std::ops::Range;
use std::sync::Arc;

use crate::precision::Dtype;

pub type Bytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

#[derive(Clone)]
pub struct Matrix {
    bytes: Bytes,
    /// In bytes; the strides are in elements.
    offset: usize,
    row_stride: usize,
    column_stride: usize,
    pub rows: usize,
    pub columns: usize,
    pub dtype: Dtype,
}

impl Matrix {
    /// The caller has checked that every element lies within `bytes`.
    pub(super) fn view(
        bytes: Bytes,
        offset: usize,
        dtype: Dtype,
        [rows, columns]: [usize; 2],
        [row_stride, column_stride]: [usize; 2],
    ) -> Self {
        Self { bytes, offset, row_stride, column_stride, rows, columns, dtype }
    }

    /// A matrix in memory, whose rows `fill` writes in turn.
    pub fn collect(
        dtype: Dtype,
        [rows, columns]: [usize; 2],
        mut fill: impl FnMut(usize, &mut [f32]),
    ) -> Self {
        let mut bytes = Vec::with_capacity(rows * columns * dtype.size());
        let mut values = vec![0.0; columns];
        for row in 0..rows {
            fill(row, &mut values);
            dtype.encode(&values, &mut bytes);
        }
        Self::view(Arc::new(bytes), 0, dtype, [rows, columns], [columns, 1])
    }

    pub(super) fn transposed(self) -> Self {
        Self {
            rows: self.columns,
            columns: self.rows,
            row_stride: self.column_stride,
            column_stride: self.row_stride,
            ..self
        }
    }

    pub(super) fn slice(&self, rows: Range<usize>) -> Self {
        let offset = self.offset + rows.start * self.row_stride * self.dtype.size();
        Self { offset, rows: rows.len(), ..self.clone() }
    }

    pub fn has_contiguous_rows(&self) -> bool {
        self.column_stride == 1
    }

    /// Tells this matrix from every other that is alive.
    pub fn identity(&self) -> [usize; 3] {
        [self.bytes_from(0, 0).as_ptr().addr(), self.rows, self.row_stride]
    }

    #[inline(always)]
    fn bytes_from(&self, row: usize, column: usize) -> &[u8] {
        let element = row * self.row_stride + column * self.column_stride;
        &(*self.bytes).as_ref()[self.offset + element * self.dtype.size()..]
    }

    /// For a matrix with contiguous rows.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub fn row_bytes(&self, row: usize) -> &[u8] {
        &self.bytes_from(row, 0)[..self.columns * self.dtype.size()]
    }

    /// Fills `out` from `row`, starting at `column`. Inlined so that callers vectorise it.
    #[inline(always)]
    pub fn widen(&self, row: usize, column: usize, out: &mut [f32]) {
        let (bytes, step) = (self.bytes_from(row, column), self.column_stride);
        match self.dtype {
            Dtype::F32 => convert(bytes, step, out, f32::from_le_bytes),
            Dtype::F16 => convert(bytes, step, out, widen_f16),
            Dtype::Bf16 => convert(bytes, step, out, widen_bf16),
        }
    }

    pub fn row(&self, row: usize) -> Vec<f32> {
        let mut values = vec![0.0; self.columns];
        pulp::Arch::new().dispatch(
            #[inline(always)]
            || self.widen(row, 0, &mut values),
        );
        values
    }
}

#[inline(always)]
fn convert<const N: usize>(
    bytes: &[u8],
    step: usize,
    out: &mut [f32],
    widen: impl Fn([u8; N]) -> f32,
) {
    let (elements, _) = bytes.as_chunks::<N>();
    if step == 1 {
        for (out, element) in out.iter_mut().zip(elements) {
            *out = widen(*element);
        }
    } else {
        for (index, out) in out.iter_mut().enumerate() {
            *out = widen(elements[index * step]);
        }
    }
}

#[inline(always)]
fn widen_bf16(bytes: [u8; 2]) -> f32 {
    f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16)
}

/// Free of branches and of f32 subnormals, so that it vectorises and never stalls.
#[inline(always)]
fn widen_f16(bytes: [u8; 2]) -> f32 {
    const BIAS_GAP: u32 = (127 - 15) << 23;
    let bits = u32::from(u16::from_le_bytes(bytes));
    let magnitude = bits & 0x7fff;
    let normal = (magnitude << 13) + if magnitude >= 0x7c00 { 2 * BIAS_GAP } else { BIAS_GAP };
    let subnormal = (magnitude as i32 as f32 / 16_777_216.0).to_bits();
    f32::from_bits(if magnitude < 0x400 { subnormal } else { normal } | (bits & 0x8000) << 16)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_f16_widens_exactly() {
        for bits in 0..=u16::MAX {
            let (ours, theirs) = (widen_f16(bits.to_le_bytes()), half::f16::from_bits(bits));
            assert!(
                ours.to_bits() == theirs.to_f32().to_bits() || ours.is_nan() && theirs.is_nan(),
                "{bits:#x}"
            );
        }
    }
}
