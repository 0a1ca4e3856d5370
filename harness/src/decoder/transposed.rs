//! `x W`, where the sum runs over the mapped matrix's rows.

use pulp::{Arch, Simd, WithSimd};

use super::kernels::axpy;
use super::parallel;
use super::tile::{self, Aligned, ROWS};
use crate::model::Matrix;

/// The matrix is always cut into this many parts, so the order of sums is the same on any host.
const PARTS: usize = 12;
/// Rows of the matrix that are widened at one time.
const DEPTH: usize = 192;

/// `input` is [n, rows], and the result is [n, columns].
pub fn product(input: &[f32], matrix: &Matrix) -> Vec<f32> {
    let count = input.len() / matrix.rows;
    let mut parts = vec![Vec::new(); PARTS];
    let share = matrix.rows.div_ceil(PARTS);
    let tasks = parts.iter_mut().enumerate();
    parallel::for_each(input.len() * matrix.columns, tasks, |scratch, (part, sums)| {
        let rows = part * share..matrix.rows.min((part + 1) * share);
        *sums = Arch::new().dispatch(Part { input, matrix, rows, scratch });
    });
    let mut total = vec![0.0; count * matrix.columns];
    parts.iter().for_each(|part| axpy(1.0, part, &mut total));
    total
}

#[derive(Default)]
struct Scratch {
    panels: Aligned,
    inputs: Aligned,
    sums: Aligned,
}

struct Part<'a> {
    input: &'a [f32],
    matrix: &'a Matrix,
    rows: std::ops::Range<usize>,
    scratch: &'a mut Scratch,
}

impl WithSimd for Part<'_> {
    type Output = Vec<f32>;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Vec<f32> {
        let Self { input, matrix, rows, scratch } = self;
        let (count, width) = (input.len() / matrix.rows, tile::width::<S>());
        let padded = matrix.columns.next_multiple_of(width);
        let panels = scratch.panels.take(DEPTH * padded);
        let inputs = scratch.inputs.take(ROWS * DEPTH);
        let sums = scratch.sums.take(count.next_multiple_of(ROWS) * padded);
        sums.fill(0.0);
        for start in rows.clone().step_by(DEPTH) {
            let depth = DEPTH.min(rows.end - start);
            for row in 0..depth {
                for column in (0..matrix.columns).step_by(width) {
                    let line = &mut panels[column * DEPTH + row * width..];
                    matrix.widen(
                        start + row,
                        column,
                        &mut line[..width.min(matrix.columns - column)],
                    );
                }
            }
            for (group, sums) in
                input.chunks(ROWS * matrix.rows).zip(sums.chunks_mut(ROWS * padded))
            {
                for (line, own) in inputs.chunks_mut(DEPTH).zip(group.chunks(matrix.rows)) {
                    line[..depth].copy_from_slice(&own[start..start + depth]);
                }
                for column in (0..padded).step_by(width) {
                    let tile = tile::product(
                        simd,
                        inputs,
                        DEPTH,
                        &panels[column * DEPTH..][..depth * width],
                    );
                    tile::store(simd, tile, &mut sums[column..], padded, true);
                }
            }
        }
        sums.chunks(padded).take(count).flat_map(|row| &row[..matrix.columns]).copied().collect()
    }
}
