//! Weights as a recipe sees them: widened, quantised and rounded on their way into a product.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use super::parallel;
use crate::data::{Dtype, Extent, Quant, Scale};
use crate::model::Matrix;
use crate::support::simd;

#[derive(Clone)]
pub struct Operand {
    pub matrix: Matrix,
    /// `F32` if the stored numbers need no rounding.
    rounding: Dtype,
}

impl Operand {
    pub fn new(matrix: &Matrix, dtype: Dtype) -> Self {
        Self {
            matrix: matrix.clone(),
            rounding: if matrix.dtype == dtype { Dtype::F32 } else { dtype },
        }
    }

    pub fn columns(&self, columns: std::ops::Range<usize>) -> Self {
        Self { matrix: self.matrix.columns(columns), ..*self }
    }

    /// The matrix, if its numbers can be used as they are.
    #[cfg(target_arch = "x86_64")]
    pub fn as_stored(&self) -> Option<&Matrix> {
        (self.rounding == Dtype::F32).then_some(&self.matrix)
    }

    /// Fills `out` from `row`, starting at `column`.
    #[inline(always)]
    pub fn fill(&self, row: usize, column: usize, out: &mut [f32]) {
        self.matrix.widen(row, column, out);
        self.rounding.round_all(out);
    }
}

/// Keeps converted copies of the matrices that are slow to convert, while there is room.
#[derive(Default)]
pub struct Prepared {
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    operands: HashMap<([usize; 3], Dtype, Option<Quant>), Operand>,
    bytes: u64,
}

impl Prepared {
    /// `repeated` says that the caller decodes step by step, where even rounding is worth saving.
    pub fn get(
        &self,
        matrix: &Matrix,
        (dtype, quant): (Dtype, Option<Quant>),
        room: u64,
        repeated: bool,
    ) -> Operand {
        let rounds = dtype != Dtype::F32 && dtype != matrix.dtype;
        if quant.is_none() && matrix.has_contiguous_rows() && !(rounds && repeated) {
            return Operand::new(matrix, dtype);
        }
        let (key, bytes) = (
            (matrix.identity(), dtype, quant),
            (matrix.rows * matrix.columns * dtype.size()) as u64,
        );
        let state = || self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let (known, has_room) = {
            let state = state();
            (state.operands.get(&key).cloned(), state.bytes + bytes <= room)
        };
        if known.is_some() || quant.is_none() && !has_room {
            return known.unwrap_or_else(|| Operand::new(matrix, dtype));
        }
        // Not under the lock: a thread that waits for rayon may take up another product meanwhile.
        let operand = Operand::new(&converted(matrix, dtype, quant), dtype);
        let mut state = state();
        if has_room && state.operands.insert(key, operand.clone()).is_none() {
            state.bytes += bytes;
        }
        operand
    }
}

fn converted(matrix: &Matrix, dtype: Dtype, quant: Option<Quant>) -> Matrix {
    let Matrix { rows, columns, .. } = *matrix;
    let height = match quant.map(|quant| quant.scale) {
        Some(Scale::Tensor) => rows,
        Some(Scale::Block(height, _)) => height.into(),
        _ => 1,
    };
    let width = quant.map_or(columns, |quant| quant.columns(columns));
    // The scales that several rows share.
    let mut extents = vec![
        vec![Extent::default(); columns.div_ceil(width)];
        usize::from(height > 1) * rows.div_ceil(height)
    ];
    for row in (0..rows).filter(|_| height > 1) {
        let (values, extents) = (matrix.row(row), &mut extents[row / height]);
        simd::widest(
            #[inline(always)]
            || {
                for (extent, group) in extents.iter_mut().zip(values.chunks(width)) {
                    *extent = extent.with(group);
                }
            },
        );
    }
    let mut bytes = vec![0; rows * columns * dtype.size()];
    let tasks = bytes.chunks_mut(columns * dtype.size()).enumerate();
    parallel::for_each(64 * rows * columns, tasks, |encoded: &mut Vec<u8>, (row, out)| {
        let mut values = matrix.row(row);
        match (quant, extents.get(row / height)) {
            (Some(quant), Some(extents)) => values
                .chunks_mut(width)
                .zip(extents)
                .for_each(|(group, &it)| quant.round_within(it, group)),
            (Some(quant), None) => quant.round_row(&mut values),
            (None, _) => {}
        }
        encoded.clear();
        dtype.encode(&values, encoded);
        out.copy_from_slice(encoded);
    });
    Matrix::dense(bytes, dtype, [rows, columns])
}
