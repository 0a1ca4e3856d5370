//! Orthonormal coordinates for the logit changes that the output head can make.
//!
//! W is the head, scaled as the model scales its logits and centred over the vocabulary, and
//! L is the Cholesky factor of its Gram matrix. The columns of W L^-T are then orthonormal.

use std::path::PathBuf;

use ndarray::{Array2, ArrayView2};
use rayon::prelude::*;

use super::gram::{Gram, triangle_row};
use super::{cholesky, ops, parallel, transposed};
use crate::data::Dtype;
use crate::model::{Matrix, Model};
use crate::support::{Error, Result, files, kernels::axpy, kernels::dot, kernels::sum_pairs, simd};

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
        let gram = Gram { head: &space.head, means: &space.means, scale }.lower_triangle()?;
        for ridge in RIDGES {
            if let Some(factor) = cholesky::factor(&gram, hidden, ridge)? {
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
}

fn column_means(matrix: &Matrix) -> Vec<f32> {
    let mut sums = vec![0.0; matrix.columns];
    for row in 0..matrix.rows {
        sums.iter_mut().zip(matrix.row(row)).for_each(|(sum, value)| *sum += f64::from(value));
    }
    sums.into_iter().map(|sum| (sum / matrix.rows as f64) as f32).collect()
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
