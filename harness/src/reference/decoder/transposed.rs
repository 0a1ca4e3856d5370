//! `x W`, where the sum runs over the mapped matrix's rows.

use std::ops::Range;

use pulp::{Arch, Simd, WithSimd};

#[cfg(target_arch = "x86_64")]
use super::paired;
use super::parallel;
use super::tile::{self, Aligned, MANY_ROWS, ROWS};
use crate::data::Dtype;
use crate::model::Matrix;
use crate::support::kernels::axpy;

/// The matrix is always cut into this many parts, so the order of sums is the same on any host.
const PARTS: usize = 12;
/// Rows of the matrix that are widened at one time.
const DEPTH: usize = 192;

/// `input` is [n, rows], and the result is [n, columns]. The input is rounded to bf16 on the way,
/// which suits errors but not the values that they are errors of.
pub fn product(input: &[f32], matrix: &Matrix) -> Vec<f32> {
    let count = input.len() / matrix.rows;
    let mut parts = vec![Vec::new(); PARTS];
    let share = matrix.rows.div_ceil(PARTS).next_multiple_of(2);
    let tasks = parts.iter_mut().enumerate();
    parallel::for_each(input.len() * matrix.columns, tasks, |scratch, (part, sums)| {
        let rows = part * share..matrix.rows.min((part + 1) * share);
        *sums = Part { input, matrix, rows, scratch }.sums();
    });
    let mut total = vec![0.0; count * matrix.columns];
    parts.iter().for_each(|part| axpy(1.0, part, &mut total));
    total
}

#[derive(Default)]
struct Scratch {
    row: Aligned,
    panels: Aligned,
    inputs: Aligned,
    sums: Aligned,
}

struct Part<'a> {
    input: &'a [f32],
    matrix: &'a Matrix,
    rows: Range<usize>,
    scratch: &'a mut Scratch,
}

impl Part<'_> {
    fn sums(self) -> Vec<f32> {
        #[cfg(target_arch = "x86_64")]
        if paired::is_available_for(self.matrix) && self.matrix.rows.is_multiple_of(2) {
            // SAFETY: the CPU has the features that this is compiled for.
            return unsafe { self.in_pairs() };
        }
        Arch::new().dispatch(self)
    }

    #[inline(always)]
    fn widened<S: Simd, const R: usize>(self, simd: S) -> Vec<f32> {
        let Self { input, matrix, rows, scratch } = self;
        let (count, width) = (input.len() / matrix.rows, tile::width::<S>());
        let padded = matrix.columns.next_multiple_of(width);
        let (row, panels) = (scratch.row.take(padded), scratch.panels.take(DEPTH * padded));
        let inputs = scratch.inputs.take(R * DEPTH);
        let sums = scratch.sums.take(count.next_multiple_of(R) * padded);
        sums.fill(0.0);
        for start in rows.clone().step_by(DEPTH) {
            let depth = DEPTH.min(rows.end - start);
            for line in 0..depth {
                matrix.widen(start + line, 0, &mut row[..matrix.columns]);
                for (panel, values) in panels.chunks_mut(DEPTH * width).zip(row.chunks_exact(width))
                {
                    panel[line * width..][..width].copy_from_slice(values);
                }
            }
            for (group, sums) in input.chunks(R * matrix.rows).zip(sums.chunks_mut(R * padded)) {
                for (line, own) in inputs.chunks_mut(DEPTH).zip(group.chunks(matrix.rows)) {
                    for (rounded, &value) in line.iter_mut().zip(&own[start..start + depth]) {
                        *rounded = Dtype::Bf16.round(value);
                    }
                }
                for column in (0..padded).step_by(width) {
                    let panel = &panels[column * DEPTH..][..depth * width];
                    let tile = tile::product::<S, R>(simd, inputs, DEPTH, panel, drop);
                    tile::store(simd, tile, &mut sums[column..], padded, true);
                }
            }
        }
        sums.chunks(padded).take(count).flat_map(|row| &row[..matrix.columns]).copied().collect()
    }

    /// Two rows of the matrix make one line of a panel.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512f,avx512bf16")]
    fn in_pairs(self) -> Vec<f32> {
        use paired::WIDTH;
        let Self { input, matrix, rows, scratch } = self;
        let panels = scratch.panels.take(DEPTH * matrix.columns);
        let inputs = scratch.inputs.take(MANY_ROWS * DEPTH);
        let mut sums = vec![0.0; input.len() / matrix.rows * matrix.columns];
        let halves = |row: usize| matrix.row_bytes(row).as_chunks::<2>().0.as_chunks::<WIDTH>().0;
        let fetch = matrix.prefetcher();
        let bits = |half: [u8; 2]| u32::from(u16::from_le_bytes(half));
        for start in rows.clone().step_by(2 * DEPTH) {
            let depth = DEPTH.min((rows.end - start) / 2);
            for line in 0..depth {
                let pairs = halves(start + 2 * line).iter().zip(halves(start + 2 * line + 1));
                for (panel, (low, high)) in panels.chunks_mut(DEPTH * WIDTH).zip(pairs) {
                    panel.as_chunks_mut::<WIDTH>().0[line] =
                        std::array::from_fn(|n| f32::from_bits(bits(low[n]) | bits(high[n]) << 16));
                }
            }
            let groups = input.chunks(MANY_ROWS * matrix.rows);
            // The groups share out the fetching of the next rows.
            let share = (2 * tile::FETCH_EVERY).div_ceil(groups.len());
            let shares = (start + 2 * DEPTH..).step_by(share);
            for ((group, sums), next) in
                groups.zip(sums.chunks_mut(MANY_ROWS * matrix.columns)).zip(shares)
            {
                for (line, own) in inputs.chunks_mut(DEPTH).zip(group.chunks(matrix.rows)) {
                    paired::write_pairs(&own[start..start + 2 * depth], line);
                }
                let lines = std::array::from_fn(|n| bytemuck::cast_slice(&inputs[n * DEPTH..]));
                for column in (0..matrix.columns).step_by(WIDTH) {
                    let panel = &panels[column * DEPTH..][..depth * WIDTH];
                    let mut tile = [0.0; MANY_ROWS * WIDTH];
                    let fetch = |k| fetch(next + k..next + k + share, column);
                    paired::multiply(lines, panel, &mut tile, WIDTH, fetch);
                    for (row, terms) in
                        sums.chunks_mut(matrix.columns).zip(tile.as_chunks::<WIDTH>().0)
                    {
                        row[column..][..WIDTH]
                            .iter_mut()
                            .zip(terms)
                            .for_each(|(sum, term)| *sum += term);
                    }
                }
            }
        }
        sums
    }
}

impl WithSimd for Part<'_> {
    type Output = Vec<f32>;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Vec<f32> {
        match S::REGISTER_COUNT {
            32.. => self.widened::<S, MANY_ROWS>(simd),
            _ => self.widened::<S, ROWS>(simd),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kernel_equals_plain_sums() {
        let wave = |n: usize| (n as f32 * 0.37).sin();
        for dtype in [Dtype::F32, Dtype::Bf16] {
            for (count, rows, columns) in [(1, 6, 32), (13, 5000, 64), (25, 777, 64), (7, 2500, 41)]
            {
                let matrix = Matrix::collect(dtype, [rows, columns], |row, values| {
                    values
                        .iter_mut()
                        .zip(row * columns..)
                        .for_each(|(v, n)| *v = wave(n * n % 9973));
                });
                let input: Vec<f32> = (0..count * rows).map(wave).collect();
                for (own, sums) in input.chunks(rows).zip(product(&input, &matrix).chunks(columns))
                {
                    let mut plain = vec![0.0; columns];
                    (0..rows).for_each(|row| {
                        axpy(Dtype::Bf16.round(own[row]), &matrix.row(row), &mut plain)
                    });
                    assert!(sums.iter().zip(plain).all(|(a, b)| (a - b).abs() < 1e-3));
                }
            }
        }
    }
}
