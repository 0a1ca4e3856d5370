//! bf16 times bf16, summed in f32, on CPUs with an instruction that does two such terms at once.
//!
//! Weights are read where they are mapped, with no widening at all.

use std::arch::x86_64::{__m512, __m512bh, _mm512_dpbf16_ps, _mm512_reduce_add_ps};

use bytemuck::{Zeroable, cast};
use ndarray::{ArrayViewMut2, Axis};

use super::gemm::{FEW_TOKENS, Order, Product};
use super::parallel;
use crate::model::Matrix;
use crate::precision::Dtype;

/// With two vectors each, a tile's sums take 24 of the 32 registers.
const ROWS: usize = 12;
/// Tokens in a panel, and bf16 values in a vector.
const WIDTH: usize = 32;
const TOKENS: usize = 4 * WIDTH;
const OUTPUTS: usize = 8 * ROWS;

/// Sixteen pairs of bf16 values.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Pairs([u32; 16]);

/// None where the CPU, the formats or the shape do not allow it.
pub fn apply(product: &Product, input: &[f32]) -> Option<Vec<f32>> {
    let matrix = product.weights.as_stored().filter(|matrix| matrix.dtype == Dtype::Bf16)?;
    let (outputs, depth) = (matrix.rows, matrix.columns);
    let is_possible = product.dtype == Dtype::Bf16
        && depth.is_multiple_of(WIDTH)
        && !input.is_empty()
        && is_x86_feature_detected!("avx512bf16")
        && input.iter().fold(0, |low, value| low | value.to_bits() << 16) == 0;
    if !is_possible {
        return None;
    }
    let tokens = input.len() / depth;
    let few = product.order == Order::Adaptive && tokens <= FEW_TOKENS;
    let packed = if few { pack_rows(input) } else { pack_panels(input, depth) };
    let mut output = vec![0.0; tokens * outputs];
    let mut view = ArrayViewMut2::from_shape((tokens, outputs), &mut output).ok()?;
    let mut bands: Vec<_> = view.axis_chunks_iter_mut(Axis(0), TOKENS).collect();
    let tasks = bands.iter_mut().enumerate().flat_map(|(band, rows)| {
        let input = &packed[band * TOKENS * depth / WIDTH..];
        let blocks = rows.axis_chunks_iter_mut(Axis(1), OUTPUTS).enumerate();
        blocks.map(move |(block, out)| (input, block * OUTPUTS, out))
    });
    let cost = tokens.max(8) * outputs * depth;
    parallel::for_each(cost, tasks, |(): &mut (), (input, first, mut out)| {
        let mut sums = [[0.0; OUTPUTS]; TOKENS];
        let (block, sums) = (first..first + out.ncols(), &mut sums[..out.nrows()]);
        // SAFETY: the CPU was found above to have the features that these are compiled for.
        unsafe {
            if few {
                by_dots(matrix, block, input, sums)
            } else {
                by_panels(matrix, block, input, sums)
            }
        }
        for (row, sums) in out.rows_mut().into_iter().zip(sums) {
            let Some(row) = row.into_slice() else { continue };
            row.copy_from_slice(&sums[..row.len()]);
            product.finish(first, row);
        }
    });
    Some(output)
}

fn pair([low, high]: &[f32; 2]) -> u32 {
    low.to_bits() >> 16 | high.to_bits()
}

fn pack_rows(input: &[f32]) -> Vec<Pairs> {
    let vectors = input.as_chunks::<2>().0.as_chunks::<16>().0;
    vectors.iter().map(|pairs| Pairs(pairs.each_ref().map(pair))).collect()
}

/// Each `WIDTH` tokens become a panel: for each pair along the depth, two vectors of tokens.
fn pack_panels(input: &[f32], depth: usize) -> Vec<Pairs> {
    let mut panels = vec![Pairs::default(); input.len().div_ceil(WIDTH * depth) * depth];
    let tasks = panels.chunks_mut(depth).zip(input.chunks(WIDTH * depth));
    parallel::for_each(16 * input.len(), tasks, |(): &mut (), (panel, rows)| {
        for (token, row) in rows.chunks(depth).enumerate() {
            for (line, values) in panel.as_chunks_mut::<2>().0.iter_mut().zip(row.as_chunks().0) {
                line[token / 16].0[token % 16] = pair(values);
            }
        }
    });
    panels
}

#[inline]
#[target_feature(enable = "avx512f,avx512bf16")]
fn add_products(sum: __m512, a: [u32; 16], b: [u32; 16]) -> __m512 {
    // SAFETY: both types are 64 bytes in which any bits are valid.
    let vector = |pairs| unsafe { std::mem::transmute::<[u32; 16], __m512bh>(pairs) };
    _mm512_dpbf16_ps(sum, vector(a), vector(b))
}

/// Rows of the matrix from `first`, the last one repeated where the block ends.
#[inline(always)]
fn rows<const N: usize>(matrix: &Matrix, first: usize, end: usize) -> [&[[u8; N]]; ROWS] {
    std::array::from_fn(|row| matrix.row_bytes((first + row).min(end - 1)).as_chunks().0)
}

#[target_feature(enable = "avx512f,avx512bf16")]
fn by_panels(
    matrix: &Matrix,
    block: std::ops::Range<usize>,
    panels: &[Pairs],
    sums: &mut [[f32; OUTPUTS]],
) {
    let pairs = matrix.columns / 2;
    for first in block.clone().step_by(ROWS) {
        let weights = rows::<4>(matrix, first, block.end).map(|row| &row[..pairs]);
        for (panel, sums) in panels.as_chunks::<2>().0.chunks(pairs).zip(sums.chunks_mut(WIDTH)) {
            let mut tile = [[__m512::zeroed(); 2]; ROWS];
            for (k, [left, right]) in panel[..pairs].iter().enumerate() {
                for row in 0..ROWS {
                    // SAFETY: `k` is below `pairs`, the length that each row was cut to.
                    let weight =
                        [u32::from_le_bytes(unsafe { *weights[row].get_unchecked(k) }); 16];
                    tile[row][0] = add_products(tile[row][0], weight, left.0);
                    tile[row][1] = add_products(tile[row][1], weight, right.0);
                }
            }
            let tile: [[f32; WIDTH]; ROWS] = cast(tile);
            for (token, sums) in sums.iter_mut().enumerate() {
                for (sum, row) in sums[first - block.start..].iter_mut().zip(&tile) {
                    *sum = row[token];
                }
            }
        }
    }
}

#[target_feature(enable = "avx512f,avx512bf16")]
fn by_dots(
    matrix: &Matrix,
    block: std::ops::Range<usize>,
    input: &[Pairs],
    sums: &mut [[f32; OUTPUTS]],
) {
    let vectors = matrix.columns / WIDTH;
    for first in block.clone().step_by(ROWS) {
        let weights = rows::<64>(matrix, first, block.end).map(|row| &row[..vectors]);
        for (token, sums) in input.chunks(vectors).zip(sums.iter_mut()) {
            let mut dots = [__m512::zeroed(); ROWS];
            for (k, values) in token[..vectors].iter().enumerate() {
                for row in 0..ROWS {
                    dots[row] = add_products(dots[row], cast(weights[row][k]), values.0);
                }
            }
            for (sum, dot) in sums[first - block.start..].iter_mut().zip(dots) {
                *sum = _mm512_reduce_add_ps(dot);
            }
        }
    }
}
