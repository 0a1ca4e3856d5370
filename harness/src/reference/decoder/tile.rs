//! The innermost loops of every matrix product, sized to keep their sums in registers.

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use pulp::Simd;

/// Rows of a tile. With two vectors each, its sums take 12 of AVX2's 16 registers.
pub const ROWS: usize = 6;
/// Rows of a tile where there are 32 registers.
pub const MANY_ROWS: usize = 12;
/// Steps along the depth between two calls to fetch ahead: a cache line of f32.
pub const FETCH_EVERY: usize = 16;

/// Columns of a tile.
pub const fn width<S: Simd>() -> usize {
    2 * S::F32_LANES
}

/// Zeroed numbers that start on a cache line, so that they can be viewed as vectors.
#[derive(Default)]
pub struct Aligned {
    values: Vec<f32>,
}

impl Aligned {
    const SLACK: usize = 16;

    /// Earlier contents are left in place.
    pub fn take(&mut self, length: usize) -> &mut [f32] {
        if self.values.len() < length + Self::SLACK {
            self.values = vec![0.0; length + Self::SLACK];
        }
        let start = self.values.as_ptr().addr().wrapping_neg() % 64 / size_of::<f32>();
        &mut self.values[start..start + length]
    }
}

/// `rows` [R, depth] times `panel` [depth, width], each sum taken in order of depth.
/// `fetch_ahead` is told how far along the depth the work is.
#[inline(always)]
pub fn product<S: Simd, const R: usize>(
    simd: S,
    rows: &[f32],
    row_stride: usize,
    panel: &[f32],
    fetch_ahead: impl Fn(usize),
) -> [[S::f32s; 2]; R] {
    let (panel, _) = cast_slice::<f32, S::f32s>(panel).as_chunks::<2>();
    let rows = &rows[..(R - 1) * row_stride + panel.len()];
    let mut sums = [[S::f32s::zeroed(); 2]; R];
    for (start, lines) in (0..).step_by(FETCH_EVERY).zip(panel.chunks(FETCH_EVERY)) {
        fetch_ahead(start);
        for (k, [left, right]) in (start..).zip(lines) {
            for (row, sum) in sums.iter_mut().enumerate() {
                // SAFETY: `rows` was cut above to reach the last row's last value.
                let value = simd.splat_f32s(unsafe { *rows.get_unchecked(row * row_stride + k) });
                sum[0] = simd.mul_add_e_f32s(value, *left, sum[0]);
                sum[1] = simd.mul_add_e_f32s(value, *right, sum[1]);
            }
        }
    }
    sums
}

/// Writes or adds a tile into `out`, whose rows are `row_stride` apart.
#[inline(always)]
pub fn store<S: Simd, const R: usize>(
    simd: S,
    tile: [[S::f32s; 2]; R],
    out: &mut [f32],
    row_stride: usize,
    add: bool,
) {
    for (row, sums) in tile.iter().enumerate() {
        let line = cast_slice_mut::<f32, S::f32s>(&mut out[row * row_stride..][..width::<S>()]);
        for (out, &sum) in line.iter_mut().zip(sums) {
            *out = if add { simd.add_f32s(*out, sum) } else { sum };
        }
    }
}

/// The dot product of each of `A` rows with each of `B` rows, all a whole number of vectors long.
#[inline(always)]
pub fn dots<S: Simd, const A: usize, const B: usize>(
    simd: S,
    a: &[f32],
    b: &[f32],
    length: usize,
) -> [[f32; A]; B] {
    let count = length / S::F32_LANES;
    let (a, b) = (cast_slice::<f32, S::f32s>(a), cast_slice::<f32, S::f32s>(b));
    let (mut a_rows, mut b_rows) = ([&a[..count]; A], [&b[..count]; B]);
    for (index, row) in a_rows.iter_mut().enumerate() {
        *row = &a[index * count..][..count];
    }
    for (index, row) in b_rows.iter_mut().enumerate() {
        *row = &b[index * count..][..count];
    }
    let mut sums = [[S::f32s::zeroed(); A]; B];
    // Iterating an array by value leaves a call to its drop in the loop, in an incremental build.
    for k in 0..count {
        for (sums, b_row) in sums.iter_mut().zip(&b_rows) {
            for (sum, a_row) in sums.iter_mut().zip(&a_rows) {
                *sum = simd.mul_add_e_f32s(a_row[k], b_row[k], *sum);
            }
        }
    }
    let mut totals = [[0.0; A]; B];
    for (totals, sums) in totals.iter_mut().zip(&sums) {
        for (total, &sum) in totals.iter_mut().zip(sums) {
            *total = simd.reduce_sum_f32s(sum);
        }
    }
    totals
}
