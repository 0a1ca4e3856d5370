//! A blocked Cholesky factorisation of a packed triangle, whose work is in library products.

use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayView1, ArrayViewMut1, Axis, s};

use super::gram::triangle_row;
use super::parallel;
use crate::support::{Result, interrupt};

/// How many rows of the factor are made together, and how many of them one task takes.
const BLOCK: usize = 256;
const BAND: usize = 64;

/// The factor's packed lower triangle. `ridge` is added to the diagonal, relative to it.
/// None if that is too small to make the matrix positive definite.
pub fn factor(gram: &[f64], size: usize, ridge: f64) -> Result<Option<Vec<f32>>> {
    let diagonal = |row: usize| gram[triangle_row(row).end - 1];
    let mean = (0..size).map(diagonal).sum::<f64>() / size as f64;
    let mut blocks: Vec<Array2<f64>> = Vec::new();
    for start in (0..size).step_by(BLOCK) {
        interrupt::check()?;
        let end = size.min(start + BLOCK);
        let mut block = Array2::from_shape_fn((end - start, end), |(row, column)| {
            gram[triangle_row(start + row)].get(column).copied().unwrap_or(0.0)
        });
        let bands = block.axis_chunks_iter_mut(Axis(0), BAND);
        parallel::for_each(BLOCK * start * start, bands, |(): &mut (), mut band| {
            for (first, finished) in (0..).step_by(BLOCK).zip(&blocks) {
                let (known, mut next) =
                    band.multi_slice_mut((s![.., ..first], s![.., first..first + BLOCK]));
                general_mat_mul(-1.0, &known, &finished.slice(s![.., ..first]).t(), 1.0, &mut next);
                for mut row in next.rows_mut() {
                    (0..BLOCK).for_each(|at| solve(&mut row, finished.slice(s![at, first..]), at));
                }
            }
        });
        let (known, mut square) = block.multi_slice_mut((s![.., ..start], s![.., start..]));
        general_mat_mul(-1.0, &known, &known.t(), 1.0, &mut square);
        for index in 0..end - start {
            let (finished, mut row) = square.multi_slice_mut((s![..index, ..], s![index, ..]));
            (0..index).for_each(|at| solve(&mut row, finished.row(at), at));
            let padding = ridge * diagonal(start + index).max(mean).max(f32::MIN_POSITIVE.into());
            let earlier = row.slice(s![..index]);
            let pivot = row[index] + padding - earlier.dot(&earlier);
            if !pivot.is_finite() || pivot < padding / 2.0 {
                return Ok(None);
            }
            row[index] = pivot.sqrt();
        }
        blocks.push(block);
    }
    let mut packed = Vec::with_capacity(gram.len());
    for (index, row) in blocks.iter().flat_map(|block| block.rows()).enumerate() {
        packed.extend(row.iter().take(index + 1).map(|&value| value as f32));
    }
    Ok(Some(packed))
}

/// One step of forward substitution, against the finished row whose diagonal is at `at`.
fn solve(row: &mut ArrayViewMut1<f64>, finished: ArrayView1<f64>, at: usize) {
    let [known, theirs] = [row.view(), finished.view()].map(|it| it.split_at(Axis(0), at).0);
    row[at] = (row[at] - known.dot(&theirs)) / finished[at];
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_product_gives_its_factor_back_across_blocks() {
        let size = 2 * BLOCK + 7;
        let lower = Array2::from_shape_fn((size, size), |(row, column)| match row.cmp(&column) {
            std::cmp::Ordering::Less => 0.0,
            std::cmp::Ordering::Equal => 2.0,
            std::cmp::Ordering::Greater => ((row * row + 31 * row * column) as f64).sin() / 30.0,
        });
        let packed = |whole: &Array2<f64>| -> Vec<f64> {
            whole
                .indexed_iter()
                .filter(|((row, column), _)| column <= row)
                .map(|it| *it.1)
                .collect()
        };
        let ours = factor(&packed(&lower.dot(&lower.t())), size, 1e-12).unwrap().unwrap();
        assert_eq!(ours.len(), packed(&lower).len());
        assert!(ours.iter().zip(packed(&lower)).all(|(a, b)| (f64::from(*a) - b).abs() < 1e-5));
    }

    #[test]
    fn an_indefinite_matrix_has_no_factor() {
        assert_eq!(factor(&[1.0, 2.0, 1.0], 2, 1e-6).unwrap(), None);
    }
}
