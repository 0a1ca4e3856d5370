//! bf16 times bf16, summed in f32, on CPUs with an instruction that does two such terms at once.
//!
//! Weights are read where they are mapped, with no widening at all. Unit tests emulate the
//! instruction where the CPU lacks it, so that the kernel is tested on every machine.

use std::arch::x86_64::{__m512, __m512bh, _mm512_dpbf16_ps};

use bytemuck::{Zeroable, cast};

use super::gemm::{self, FEW_TOKENS, OUTPUTS, Order, Product, Scratch, TOKENS};
use super::parallel;
use super::tile::{Aligned, FETCH_EVERY, MANY_ROWS as ROWS};
use crate::data::Dtype;
use crate::model::Matrix;
use crate::support::simd;
#[cfg(test)]
use emulated::{add_products, total};
#[cfg(not(test))]
use {native_add_products as add_products, std::arch::x86_64::_mm512_reduce_add_ps as total};

/// Columns of a panel, and bf16 values in a vector.
pub const WIDTH: usize = 32;

/// Sixteen pairs of bf16 values. Buffers keep each pair in the bits of one f32.
type Pairs = [f32; 16];

pub fn is_available_for(matrix: &Matrix) -> bool {
    matrix.dtype == Dtype::Bf16
        && matrix.has_contiguous_rows()
        && matrix.columns.is_multiple_of(WIDTH)
        && is_x86_feature_detected!("avx512bf16")
}

/// False, with nothing written, where the CPU, the formats or the shape do not allow it.
pub fn try_product(product: &Product, input: &[f32], output: &mut [f32]) -> bool {
    let matrix = product.weights.as_stored().filter(|matrix| is_available_for(matrix));
    let is_bf16 =
        |_: &_| product.recipe.dtype == Dtype::Bf16 && Dtype::narrowest_for(input) == Dtype::Bf16;
    // SAFETY: the CPU was just found to have the instruction.
    matrix.filter(is_bf16).map(|matrix| unsafe { write(product, matrix, input, output) }).is_some()
}

/// # Safety
/// Outside unit tests, the CPU must have AVX-512 BF16.
pub unsafe fn write(product: &Product, matrix: &Matrix, input: &[f32], output: &mut [f32]) {
    let pairs = matrix.columns / 2;
    let few = product.order == Order::Adaptive && input.len() <= FEW_TOKENS * matrix.columns;
    let mut storage = Aligned::default();
    let packed =
        &*if few { pair_up(input, &mut storage) } else { pack_panels(input, pairs, &mut storage) };
    product.for_each_block(output, |Scratch { blocks, sums, .. }, band, first, out| {
        let (input, block) = (&packed[band * TOKENS * pairs..], first..first + out.ncols());
        // SAFETY: the caller vouches for the CPU.
        #[cfg_attr(test, allow(unused_unsafe))]
        unsafe {
            if few {
                let sums = sums.take(OUTPUTS * FEW_TOKENS);
                by_dots(matrix, block, input, sums);
                product.finish(first, sums, out);
            } else {
                let blocks = blocks.take(OUTPUTS * TOKENS);
                by_panels(matrix, block, input, out.nrows(), blocks);
                product.finish_panels(first, blocks, WIDTH, out);
            }
        }
    });
}

/// Rounds each two neighbouring values into one pair.
#[inline(always)]
pub fn write_pairs(values: &[f32], pairs: &mut [f32]) {
    let bits = |value: f32| Dtype::Bf16.round(value).to_bits();
    for (pair, &[low, high]) in pairs.iter_mut().zip(values.as_chunks().0) {
        *pair = f32::from_bits(bits(low) >> 16 | bits(high) & 0xffff_0000);
    }
}

fn pair_up<'s>(values: &[f32], storage: &'s mut Aligned) -> &'s mut [f32] {
    let pairs = storage.take(values.len() / 2);
    simd::widest(
        #[inline(always)]
        || write_pairs(values, pairs),
    );
    pairs
}

/// Each `WIDTH` tokens become one [pairs, WIDTH] panel.
fn pack_panels<'s>(input: &[f32], pairs: usize, storage: &'s mut Aligned) -> &'s mut [f32] {
    let panels = storage.take((input.len() / 2).next_multiple_of(WIDTH * pairs));
    let tasks = panels.chunks_mut(WIDTH * pairs).zip(input.chunks(2 * WIDTH * pairs));
    parallel::for_each(32 * input.len(), tasks, |scratch, (panel, rows)| {
        gemm::fill_panel(pair_up(rows, scratch), pairs, WIDTH, panel);
    });
    panels
}

#[inline]
#[target_feature(enable = "avx512f,avx512bf16")]
fn native_add_products(sum: __m512, a: Pairs, b: Pairs) -> __m512 {
    // SAFETY: both types are 64 bytes in which any bits are valid.
    let vector = |pairs| unsafe { std::mem::transmute::<Pairs, __m512bh>(pairs) };
    _mm512_dpbf16_ps(sum, vector(a), vector(b))
}

/// `rows` [ROWS, pairs] times `panel` [pairs, WIDTH], as [`super::tile::product`] does in f32.
#[inline]
#[cfg_attr(not(test), target_feature(enable = "avx512f,avx512bf16"))]
#[allow(clippy::needless_range_loop, reason = "an iterator would hold a reference to the sums")]
pub fn multiply(
    rows: [&[[u8; 4]]; ROWS],
    panel: &[f32],
    out: &mut [f32],
    out_stride: usize,
    fetch_ahead: impl Fn(usize),
) {
    let panel = panel.as_chunks::<16>().0.as_chunks::<2>().0;
    assert!(rows.iter().all(|row| row.len() >= panel.len()));
    let mut sums = [[__m512::zeroed(); 2]; ROWS];
    for start in (0..panel.len()).step_by(FETCH_EVERY) {
        fetch_ahead(2 * start);
        for k in start..panel.len().min(start + FETCH_EVERY) {
            let [left, right] = panel[k];
            for row in 0..ROWS {
                // SAFETY: no row is shorter than the panel.
                let value = [f32::from_le_bytes(unsafe { *rows[row].get_unchecked(k) }); 16];
                sums[row][0] = add_products(sums[row][0], value, left);
                sums[row][1] = add_products(sums[row][1], value, right);
            }
        }
    }
    // A reference to the sums, even here, would make the loop above store each one that it changes.
    let out = &mut out[..(ROWS - 1) * out_stride + WIDTH];
    for row in 0..ROWS {
        // SAFETY: `out` was cut above to reach the last row's last value.
        unsafe {
            out.as_mut_ptr().add(row * out_stride).cast::<[__m512; 2]>().write_unaligned(sums[row])
        };
    }
}

/// Rows of the matrix from `first`, the last one repeated where the block ends.
#[inline(always)]
fn rows<const N: usize>(matrix: &Matrix, first: usize, end: usize) -> [&[[u8; N]]; ROWS] {
    std::array::from_fn(|row| matrix.row_bytes((first + row).min(end - 1)).as_chunks().0)
}

#[cfg_attr(not(test), target_feature(enable = "avx512f,avx512bf16"))]
fn by_panels(
    matrix: &Matrix,
    block: std::ops::Range<usize>,
    panels: &[f32],
    tokens: usize,
    blocks: &mut [f32],
) {
    let fetch = matrix.prefetcher();
    let panels = panels.chunks(matrix.columns / 2 * WIDTH).take(tokens.div_ceil(WIDTH));
    for first in block.clone().step_by(ROWS) {
        let weights = rows(matrix, first, block.end);
        let fetch = |k| fetch(first + ROWS..first + 2 * ROWS, k);
        for (panel, out) in panels.clone().zip(blocks.chunks_mut(OUTPUTS * WIDTH)) {
            let out = &mut out[(first - block.start) * WIDTH..][..ROWS * WIDTH];
            multiply(weights, panel, out, WIDTH, fetch);
        }
    }
}

#[cfg_attr(not(test), target_feature(enable = "avx512f,avx512bf16"))]
fn by_dots(matrix: &Matrix, block: std::ops::Range<usize>, input: &[f32], sums: &mut [f32]) {
    let vectors = matrix.columns / WIDTH;
    for first in block.clone().step_by(ROWS) {
        let weights = rows::<64>(matrix, first, block.end).map(|row| &row[..vectors]);
        for (token, sums) in input.as_chunks().0.chunks(vectors).zip(sums.chunks_mut(OUTPUTS)) {
            let mut dots = [__m512::zeroed(); ROWS];
            for (k, values) in token[..vectors].iter().enumerate() {
                for row in 0..ROWS {
                    dots[row] = add_products(dots[row], cast(weights[row][k]), *values);
                }
            }
            for (sum, dot) in sums[first - block.start..].iter_mut().zip(dots) {
                *sum = total(dot);
            }
        }
    }
}

#[cfg(test)]
mod emulated {
    use super::*;

    #[inline(always)]
    pub fn add_products(sum: __m512, a: Pairs, b: Pairs) -> __m512 {
        if is_x86_feature_detected!("avx512bf16") {
            // SAFETY: the CPU has the instruction.
            return unsafe { native_add_products(sum, a, b) };
        }
        in_software(sum, a, b)
    }

    fn in_software(sum: __m512, a: Pairs, b: Pairs) -> __m512 {
        let halves =
            |pair: f32| [pair.to_bits() & 0xffff_0000, pair.to_bits() << 16].map(f32::from_bits);
        let mut lanes: [f32; 16] = cast(sum);
        for (lane, (a, b)) in lanes.iter_mut().zip(a.map(halves).into_iter().zip(b.map(halves))) {
            *lane = *lane + a[0] * b[0] + a[1] * b[1];
        }
        cast(lanes)
    }

    pub fn total(sum: __m512) -> f32 {
        cast::<_, [f32; 16]>(sum).iter().sum()
    }

    #[test]
    fn the_instruction_and_its_emulation_add_both_products_of_each_pair() {
        let [mut a, mut b] = [[0.0; 16]; 2];
        write_pairs(&std::array::from_fn::<_, 32, _>(|i| i as f32), &mut a);
        write_pairs([[2.0, -0.5]; 16].as_flattened(), &mut b);
        let expected: [f32; 16] = std::array::from_fn(|lane| 3.0 * lane as f32 + 0.5);
        for add in [add_products, in_software] {
            assert_eq!(cast::<_, [f32; 16]>(add(cast([1f32; 16]), a, b)), expected);
        }
    }
}
