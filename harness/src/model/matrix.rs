//! A matrix in its stored format, widened to f32 a piece at a time.

use std::ops::Range;
use std::sync::Arc;

use crate::data::Dtype;
use crate::support::simd;

pub type Bytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// Quantised weights, which are decoded as they are used and never held whole.
pub(super) trait Encoded: Send + Sync {
    /// Fills `out` from `row`, starting at `column`.
    fn decode(&self, row: usize, column: usize, out: &mut [f32]);
}

/// Every `step`th row of `source`, from `first` on.
#[derive(Clone)]
struct EncodedRows {
    source: Arc<dyn Encoded>,
    first: usize,
    step: usize,
    first_column: usize,
}

#[derive(Clone)]
pub struct Matrix {
    /// Takes the place of `bytes`.
    encoded: Option<EncodedRows>,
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
        Self { encoded: None, bytes, offset, row_stride, column_stride, rows, columns, dtype }
    }

    pub(super) fn encoded(source: impl Encoded + 'static, shape: [usize; 2]) -> Self {
        let encoded =
            Some(EncodedRows { source: Arc::new(source), first: 0, step: 1, first_column: 0 });
        Self { encoded, ..Self::view(Arc::new([]), 0, Dtype::F32, shape, [0, 1]) }
    }

    /// `bytes` are its rows in turn.
    pub fn dense(bytes: Vec<u8>, dtype: Dtype, [rows, columns]: [usize; 2]) -> Self {
        assert_eq!(bytes.len(), rows * columns * dtype.size());
        Self::view(Arc::new(bytes), 0, dtype, [rows, columns], [columns, 1])
    }

    pub fn columns(&self, columns: Range<usize>) -> Self {
        let Some(mut encoded) = self.encoded.clone() else {
            return self.clone().transposed().slice(columns).transposed();
        };
        encoded.first_column += columns.start;
        Self { encoded: Some(encoded), columns: columns.len(), ..self.clone() }
    }

    /// A matrix in memory, whose rows `fill` writes in turn.
    #[cfg(test)]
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
        Self::dense(bytes, dtype, [rows, columns])
    }

    /// Not for an encoded matrix.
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
        self.every(1, rows)
    }

    /// Every `step`th of `rows`.
    pub(super) fn every(&self, step: usize, rows: Range<usize>) -> Self {
        let offset = self.offset + rows.start * self.row_stride * self.dtype.size();
        let encoded = self.encoded.clone().map(|it| EncodedRows {
            first: it.first + rows.start * it.step,
            step: it.step * step,
            ..it
        });
        let (rows, row_stride) = (rows.len().div_ceil(step), self.row_stride * step);
        Self { encoded, offset, rows, row_stride, ..self.clone() }
    }

    pub(super) fn is_encoded(&self) -> bool {
        self.encoded.is_some()
    }

    pub fn has_contiguous_rows(&self) -> bool {
        self.column_stride == 1
    }

    /// Tells this matrix from every other that is alive.
    pub fn identity(&self) -> [usize; 3] {
        match &self.encoded {
            Some(it) => [Arc::as_ptr(&it.source).addr(), self.rows, it.first],
            None => [self.bytes_from(0, 0).as_ptr().addr(), self.rows, self.row_stride],
        }
    }

    #[inline(always)]
    fn bytes_from(&self, row: usize, column: usize) -> &[u8] {
        let element = row * self.row_stride + column * self.column_stride;
        &(*self.bytes).as_ref()[self.offset + element * self.dtype.size()..]
    }

    /// Gives a function that asks the cache for one column of some rows, so that they arrive while
    /// earlier ones are in use. They need not exist.
    #[inline(always)]
    pub fn prefetcher(&self) -> impl Fn(Range<usize>, usize) + Copy + use<> {
        let (start, size) = (self.bytes_from(0, 0).as_ptr(), self.dtype.size());
        let stride = self.row_stride * size;
        #[inline(always)]
        move |rows, column| {
            rows.for_each(|row| prefetch(start.wrapping_add(row * stride + column * size)));
        }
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
        match &self.encoded {
            Some(it) => it.source.decode(it.first + row * it.step, it.first_column + column, out),
            None => self.dtype.decode(self.bytes_from(row, column), self.column_stride, out),
        }
    }

    pub fn row(&self, row: usize) -> Vec<f32> {
        let mut values = vec![0.0; self.columns];
        simd::widest(
            #[inline(always)]
            || self.widen(row, 0, &mut values),
        );
        values
    }
}

#[inline(always)]
fn prefetch(_address: *const u8) {
    // SAFETY: a prefetch reads nothing, so any address will do.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(_address.cast());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Numbered;

    impl Encoded for Numbered {
        fn decode(&self, row: usize, column: usize, out: &mut [f32]) {
            out.iter_mut().zip(10 * row + column..).for_each(|(out, value)| *out = value as f32);
        }
    }

    #[test]
    fn stored_and_encoded_matrices_are_cut_alike() {
        let stored = Matrix::collect(Dtype::F32, [4, 10], |row, out| Numbered.decode(row, 0, out));
        for matrix in [stored, Matrix::encoded(Numbered, [4, 10])] {
            assert_eq!(matrix.every(2, 1..4).columns(2..9).columns(3..5).row(1), [35.0, 36.0]);
        }
    }
}
