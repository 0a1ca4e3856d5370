//! Orthonormal coordinates for the logit changes that the output head can make.
//!
//! W is the head, scaled as the model scales its logits and centred over the vocabulary, and
//! L is the Cholesky factor of its Gram matrix. The columns of W L^-T are then orthonormal.

use std::ops::Range;
use std::path::PathBuf;

use candle_core::Tensor;
use ndarray::{Array2, ArrayView2};
use rayon::prelude::*;

use super::{ops, parallel, transposed};
use crate::data::Dtype;
use crate::model::{Matrix, Model};
use crate::support::{
    Error, Result, files, interrupt, kernels::axpy, kernels::dot, kernels::sum_pairs, simd,
};

/// Rows of the head that are widened at one time.
const BLOCK: usize = 1024;
/// Rows of the Gram matrix that one product makes, stopping at the diagonal.
const STRIP: usize = 192;
/// Ridges to try, relative to the diagonal. The first is above f32's error in the Gram matrix.
const RIDGES: [f64; 3] = [1e-6, 1e-4, 1e-2];
/// In multiply-adds: a smaller Gram matrix is quicker to compute than to look up.
const WORTH_CACHING: usize = 1 << 30;

pub struct HeadSpace {
    head: Matrix,
    scale: f32,
    means: Vec<f32>,
    /// L's lower triangle, row after row.
    factor: Vec<f32>,
    /// A unit vector that is taken out of all coordinates, or empty.
    ignored: Vec<f32>,
}

/// Where a row lies in a packed lower triangle.
fn triangle_row(row: usize) -> Range<usize> {
    row * (row + 1) / 2..(row + 1) * (row + 2) / 2
}

impl HeadSpace {
    /// `head` and `scale` are those of `model`.
    pub fn new(model: &Model, head: Matrix, scale: f32) -> Result<Self> {
        let (vocabulary, hidden) = (head.rows, head.columns);
        let mut space = Self { head, scale, means: vec![], factor: vec![], ignored: vec![] };
        let costly = vocabulary * hidden * hidden >= WORTH_CACHING;
        let path = costly.then(|| cache_path(model)).transpose()?;
        let count = hidden + triangle_row(hidden).start;
        if let Some(mut numbers) = path.as_ref().and_then(|path| read_cached(path, count)) {
            space.means = numbers.split_off(count - hidden);
            space.factor = numbers;
            return Ok(space);
        }
        space.means = column_means(&space.head);
        let gram = space.gram()?;
        for ridge in RIDGES {
            if let Some(factor) = cholesky(&gram, hidden, ridge)? {
                space.factor = factor;
                if let Some(path) = path {
                    write_cached(&path, [&space.factor, &space.means]);
                }
                return Ok(space);
            }
        }
        Err(Error::input(
            format!("the output head of {} holds numbers that are not finite", model.name),
            "download or export the weights again",
        ))
    }

    /// Leaves a direction out of the space from now on.
    pub fn ignore(&mut self, direction: Vec<f32>) {
        let length = dot(&direction, &direction).sqrt();
        if length.is_normal() {
            self.ignored = direction.into_iter().map(|value| value / length).collect();
        }
    }

    fn leave_out_ignored(&self, coordinates: &mut [f32]) {
        axpy(-dot(&self.ignored, coordinates), &self.ignored, coordinates);
    }

    /// Projects logit errors, [n, vocabulary], to [n, hidden].
    pub fn of_logits(&self, errors: ArrayView2<f32>) -> Result<Array2<f32>> {
        let (count, hidden) = (errors.nrows(), self.head.columns);
        if errors.ncols() != self.head.rows {
            return Err(candle_core::Error::msg("logits are not as wide as the vocabulary").into());
        }
        if count == 0 {
            return ops::array(Vec::new(), hidden);
        }
        let errors = errors.as_standard_layout();
        let errors = errors.as_slice().unwrap_or_default();
        let mut coordinates = transposed::product(errors, &self.head);
        coordinates.par_chunks_mut(hidden).zip(errors.par_chunks(self.head.rows)).for_each(
            |(values, errors)| {
                // The product used the head as it is stored, and errors that rounding left uncentred.
                let total = simd::widest(
                    #[inline(always)]
                    || sum_pairs(errors, errors, |error, _| Dtype::Bf16.round(error)),
                );
                axpy(-total, &self.means, values);
                values.iter_mut().for_each(|value| *value *= self.scale);
                for index in 0..hidden {
                    let row = &self.factor[triangle_row(index)];
                    values[index] = (values[index] - dot(&row[..index], values)) / row[index];
                }
                self.leave_out_ignored(values);
            },
        );
        ops::array(coordinates, hidden)
    }

    /// The coordinates of the logit changes that these changes of the hidden state make.
    pub fn of_hidden(&self, delta: ArrayView2<f32>) -> Result<Array2<f32>> {
        let hidden = self.head.columns;
        if delta.ncols() != hidden {
            return Err(candle_core::Error::msg("hidden states have the wrong width").into());
        }
        let mut coordinates = vec![0.0; delta.len()];
        parallel::for_each_row(&mut coordinates, hidden, |token, values| {
            for (index, &change) in delta.row(token).iter().enumerate() {
                axpy(change, &self.factor[triangle_row(index)], values);
            }
            self.leave_out_ignored(values);
        });
        ops::array(coordinates, hidden)
    }

    /// The reference's logits of a few tokens, not centred. An id out of range gets minus infinity.
    pub fn logits_at(&self, hidden: &[f32], ids: &[u32]) -> Vec<f32> {
        let logit = |&id: &u32| match id as usize {
            id if id < self.head.rows => dot(&self.head.row(id), hidden) * self.scale,
            _ => f32::NEG_INFINITY,
        };
        ids.iter().map(logit).collect()
    }

    fn blocks(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.head.rows).step_by(BLOCK).map(|start| start..self.head.rows.min(start + BLOCK))
    }

    fn centred(&self, rows: Range<usize>) -> Result<Tensor> {
        let mut values = vec![0.0; rows.len() * self.head.columns];
        parallel::for_each_row(&mut values, self.head.columns, |index, row| {
            self.head.widen(rows.start + index, 0, row);
            for (value, mean) in row.iter_mut().zip(&self.means) {
                *value = (*value - mean) * self.scale;
            }
        });
        ops::tensor(values, self.head.columns)
    }

    /// The lower triangle of W^T W.
    fn gram(&self) -> Result<Vec<f64>> {
        let hidden = self.head.columns;
        let mut gram = vec![0.0; triangle_row(hidden).start];
        for rows in self.blocks() {
            let columns = self.centred(rows)?.t()?.contiguous()?;
            for start in (0..hidden).step_by(STRIP) {
                interrupt::check()?;
                let end = hidden.min(start + STRIP);
                let strip = columns.narrow(0, start, end - start)?;
                ops::with_values(&strip.matmul(&columns.narrow(0, 0, end)?.t()?)?, |products| {
                    for (row, products) in (start..end).zip(products.chunks(end)) {
                        for (sum, &product) in gram[triangle_row(row)].iter_mut().zip(products) {
                            *sum += f64::from(product);
                        }
                    }
                })?;
            }
        }
        Ok(gram)
    }
}

fn column_means(matrix: &Matrix) -> Vec<f32> {
    let mut sums = vec![0.0; matrix.columns];
    for row in 0..matrix.rows {
        sums.iter_mut().zip(matrix.row(row)).for_each(|(sum, value)| *sum += f64::from(value));
    }
    sums.into_iter().map(|sum| (sum / matrix.rows as f64) as f32).collect()
}

/// None if the ridge is too small to make the matrix positive definite.
fn cholesky(gram: &[f64], size: usize, ridge: f64) -> Result<Option<Vec<f32>>> {
    /// Rows that are solved together against the finished ones, each fetched once for them all.
    const BAND: usize = 16;
    let diagonal = |row: usize| gram[triangle_row(row).end - 1];
    let mean = (0..size).map(diagonal).sum::<f64>() / size as f64;
    let mut factor: Vec<f64> = Vec::with_capacity(gram.len());
    let solve = |row: &mut [f64], finished: &[f64]| {
        let (pivot, earlier) = (finished[finished.len() - 1], &finished[..finished.len() - 1]);
        let known = ndarray::aview1(&row[..earlier.len()]).dot(&ndarray::aview1(earlier));
        row[earlier.len()] = (row[earlier.len()] - known) / pivot;
    };
    let stride = BAND * rayon::current_num_threads();
    for start in (0..size).step_by(stride) {
        interrupt::check()?;
        let mut rows: Vec<_> =
            (start..size.min(start + stride)).map(|row| gram[triangle_row(row)].to_vec()).collect();
        parallel::for_each(stride * start * start, rows.chunks_mut(BAND), |(): &mut (), band| {
            for column in 0..start {
                band.iter_mut().for_each(|row| solve(row, &factor[triangle_row(column)]));
            }
        });
        for (index, mut row) in (start..).zip(rows) {
            (start..index).for_each(|column| solve(&mut row, &factor[triangle_row(column)]));
            let padding = ridge * diagonal(index).max(mean).max(f32::MIN_POSITIVE.into());
            let square = row[index] + padding - row[..index].iter().map(|x| x * x).sum::<f64>();
            if !square.is_finite() || square < padding / 2.0 {
                return Ok(None);
            }
            row[index] = square.sqrt();
            factor.extend(row);
        }
    }
    Ok(Some(factor.iter().map(|&value| value as f32).collect()))
}

fn cache_path(model: &Model) -> Result<PathBuf> {
    Ok(files::cache_dir().join("heads-v1").join(model.fingerprint()?))
}

/// The file is the numbers and then their hash.
fn read_cached(path: &std::path::Path, count: usize) -> Option<Vec<f32>> {
    let bytes = std::fs::read(path).ok()?;
    let (numbers, hash) = bytes.split_at_checked(count * size_of::<f32>())?;
    let numbers = (blake3::hash(numbers) == *hash).then_some(numbers)?;
    Some(numbers.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect())
}

fn write_cached(path: &std::path::Path, parts: [&[f32]; 2]) {
    let mut bytes: Vec<u8> = parts.into_iter().flatten().flat_map(|x| x.to_le_bytes()).collect();
    bytes.extend(*blake3::hash(&bytes).as_bytes());
    // A cache that cannot be written only costs time.
    let _ = files::write(path, &bytes);
}
