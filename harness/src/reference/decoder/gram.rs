//! The Gram matrix of the centred output head, which for a wide model is most of a first run's work.

use std::ops::Range;

use pulp::{Arch, Simd, WithSimd};

use super::panel::{Strided, transpose};
use super::parallel;
use super::tile::{self, Aligned, MANY_ROWS, ROWS};
use crate::model::Matrix;
use crate::support::{Result, interrupt};

/// Rows of the head whose products are summed in f32, before they are added to the f64 total.
const DEPTH: usize = 1024;
/// Not a power of two, which would put all rows of a tile in one set of the CPU's cache.
const STRIDE: usize = DEPTH + 16;
/// Panels that one task fills.
const FILLED: usize = 16;
/// A strip of the result has this many panels' width as its height: a whole number of tiles.
const STRIP: usize = 3;

/// Where a row lies in a packed lower triangle.
pub fn triangle_row(row: usize) -> Range<usize> {
    row * (row + 1) / 2..(row + 1) * (row + 2) / 2
}

/// W^T W, where W is `(head - means) * scale`.
pub struct Gram<'a> {
    pub head: &'a Matrix,
    pub means: &'a [f32],
    pub scale: f32,
}

impl Gram<'_> {
    pub fn lower_triangle(self) -> Result<Vec<f64>> {
        Arch::new().dispatch(self)
    }

    /// Cuts these rows of W into [`DEPTH`, `width`] panels, padded with zeros.
    fn fill(&self, rows: Range<usize>, width: usize, panels: &mut [f32]) {
        let cost = 32 * panels.len();
        let tasks = panels.chunks_mut(FILLED * width * DEPTH).zip((0..).step_by(FILLED * width));
        parallel::for_each(cost, tasks, |values: &mut Vec<f32>, (panels, first)| {
            values.resize((FILLED * width).min(self.head.columns - first), 0.0);
            for (line, row) in rows.clone().enumerate() {
                self.head.widen(row, first, values);
                for (value, mean) in values.iter_mut().zip(&self.means[first..]) {
                    *value = (*value - mean) * self.scale;
                }
                for (panel, part) in panels.chunks_mut(width * DEPTH).zip(values.chunks(width)) {
                    panel[line * width..][..part.len()].copy_from_slice(part);
                }
            }
        });
    }
}

impl WithSimd for Gram<'_> {
    type Output = Result<Vec<f64>>;

    fn with_simd<S: Simd>(self, simd: S) -> Self::Output {
        let (size, width) = (self.head.columns, tile::width::<S>());
        let mut sums = vec![0.0; triangle_row(size).start];
        let mut storage = Aligned::default();
        let panels = storage.take(size.next_multiple_of(width) * DEPTH);
        for start in (0..self.head.rows).step_by(DEPTH) {
            interrupt::check()?;
            let depth = DEPTH.min(self.head.rows - start);
            self.fill(start..start + depth, width, panels);
            let (cost, mut rest) = (sums.len() * depth, &mut sums[..]);
            // The longest strips go first, so that the cores finish together.
            let strips = (0..size).step_by(STRIP * width).rev().filter_map(|first| {
                let sums = rest.split_off_mut(triangle_row(first).start..)?;
                Some(Strip { rows: first..size.min(first + STRIP * width), panels, depth, sums })
            });
            parallel::for_each(cost, strips, |scratch, strip| {
                simd.vectorize(
                    #[inline(always)]
                    || match S::REGISTER_COUNT {
                        32.. => strip.add::<S, MANY_ROWS>(simd, scratch),
                        _ => strip.add::<S, ROWS>(simd, scratch),
                    },
                );
            });
        }
        Ok(sums)
    }
}

/// Some rows of the result, as far as the diagonal.
struct Strip<'a> {
    rows: Range<usize>,
    panels: &'a [f32],
    depth: usize,
    sums: &'a mut [f64],
}

impl Strip<'_> {
    #[inline(always)]
    fn add<S: Simd, const R: usize>(self, simd: S, [lines, products]: &mut [Aligned; 2]) {
        let (Self { rows, panels, depth, sums }, width) = (self, tile::width::<S>());
        let panel = |column: usize| &panels[column * DEPTH..][..depth * width];
        let (lines, products) = (lines.take(STRIP * width * STRIDE), products.take(R * width));
        for (first, values) in rows.clone().step_by(width).zip(lines.chunks_mut(width * STRIDE)) {
            let from = Strided { values: panel(first), stride: width };
            transpose(from, Strided { values, stride: STRIDE }, [depth, width]);
        }
        for column in (0..rows.end).step_by(width) {
            for (first, lines) in rows.clone().step_by(R).zip(lines.chunks(R * STRIDE)) {
                let tile = tile::product::<S, R>(simd, lines, STRIDE, panel(column), drop);
                tile::store(simd, tile, products, width, false);
                for (row, products) in (first..rows.end).zip(products.chunks(width)) {
                    let start = triangle_row(row).start - triangle_row(rows.start).start;
                    let own = sums[start..=start + row].get_mut(column..).unwrap_or_default();
                    for (sum, &product) in own.iter_mut().zip(products) {
                        *sum += f64::from(product);
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::Dtype;

    #[test]
    fn every_kernel_equals_plain_sums() {
        for (rows, columns) in [(3, 1), (1100, 41), (70, 530)] {
            let head = Matrix::collect(Dtype::F32, [rows, columns], |row, values| {
                let numbered = values.iter_mut().zip(row * columns..);
                numbered.for_each(|(value, n)| *value = ((n * n % 9973) as f32).sin());
            });
            let means: Vec<f32> = (0..columns).map(|n| (n % 3) as f32 / 4.0).collect();
            let centred = ndarray::Array2::from_shape_fn((rows, columns), |(row, column)| {
                f64::from(head.row(row)[column] - means[column]) / 2.0
            });
            let plain = centred.t().dot(&centred);
            for arch in [Arch::new(), Arch::Scalar] {
                let sums = arch.dispatch(Gram { head: &head, means: &means, scale: 0.5 }).unwrap();
                for row in 0..columns {
                    let mut pairs = sums[triangle_row(row)].iter().zip(plain.row(row));
                    assert!(pairs.all(|(ours, plain)| (ours - plain).abs() < 2e-3), "row {row}");
                }
            }
        }
    }
}
