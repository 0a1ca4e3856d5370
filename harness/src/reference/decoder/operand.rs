//! Weights as a recipe sees them: widened, quantised and rounded on their way into a product.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use crate::data::{Dtype, Quant};
use crate::model::Matrix;

#[derive(Clone)]
pub struct Operand {
    pub matrix: Matrix,
    /// `F32` if the stored numbers need no rounding.
    rounding: Dtype,
    /// With each row's scale.
    quant: Option<(Quant, Arc<[f32]>)>,
}

impl Operand {
    pub fn new(matrix: &Matrix, dtype: Dtype, quant: Option<Quant>) -> Self {
        let scales =
            |quant: Quant| (0..matrix.rows).map(|row| quant.scale(&matrix.row(row))).collect();
        let is_exact = quant.is_none() && matrix.dtype == dtype;
        Self {
            matrix: matrix.clone(),
            rounding: if is_exact { Dtype::F32 } else { dtype },
            quant: quant.map(|quant| (quant, scales(quant))),
        }
    }

    /// The matrix, if its numbers can be used as they are.
    #[cfg(target_arch = "x86_64")]
    pub fn as_stored(&self) -> Option<&Matrix> {
        (self.rounding == Dtype::F32 && self.quant.is_none()).then_some(&self.matrix)
    }

    /// Fills `out` from `row`, starting at `column`.
    #[inline(always)]
    pub fn fill(&self, row: usize, column: usize, out: &mut [f32]) {
        self.matrix.widen(row, column, out);
        if let Some((quant, scales)) = &self.quant {
            quant.round_with_scale(out, scales[row]);
        }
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
    operands: HashMap<[usize; 3], Operand>,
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
            return Operand::new(matrix, dtype, None);
        }
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(operand) = state.operands.get(&matrix.identity()) {
            return operand.clone();
        }
        let mut operand = Operand::new(matrix, dtype, quant);
        let bytes = (matrix.rows * matrix.columns * dtype.size()) as u64;
        if state.bytes + bytes <= room {
            state.bytes += bytes;
            let shape = [matrix.rows, matrix.columns];
            let copy = Matrix::collect(dtype, shape, |row, out| operand.fill(row, 0, out));
            operand = Operand::new(&copy, dtype, None);
        }
        state.operands.insert(matrix.identity(), operand.clone());
        operand
    }
}
