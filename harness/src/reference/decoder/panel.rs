//! Turns rows into the columns of a panel, and back.

use ndarray::ArrayViewMut2;

/// Rows of `values`, each starting `stride` after the last.
pub struct Strided<V> {
    pub values: V,
    pub stride: usize,
}

/// The side of the squares that are turned whole.
const SIDE: usize = 8;

/// Writes `from`, which is [rows, columns], to `to` as [columns, rows].
pub fn transpose(from: Strided<&[f32]>, to: Strided<&mut [f32]>, [rows, columns]: [usize; 2]) {
    if rows == 0 || columns == 0 {
        return;
    }
    let from = Strided { values: &from.values[..(rows - 1) * from.stride + columns], ..from };
    let to = Strided { values: &mut to.values[..(columns - 1) * to.stride + rows], ..to };
    // SAFETY: both were just cut to hold this shape.
    unsafe { transpose_to(from, to.values.as_mut_ptr(), to.stride, [rows, columns]) }
}

/// As [`transpose`], into a block of a larger matrix whose other columns belong to other threads.
pub fn transpose_into(from: Strided<&[f32]>, mut to: ArrayViewMut2<f32>) {
    let ((columns, rows), stride) = (to.dim(), to.strides()[0].unsigned_abs());
    assert!(to.strides()[0] >= 0 && (to.strides()[1] == 1 || rows <= 1));
    if !to.is_empty() {
        let from = Strided { values: &from.values[..(rows - 1) * from.stride + columns], ..from };
        // SAFETY: `from` was just cut to hold the view's shape, and the view's rows are contiguous.
        unsafe { transpose_to(from, to.as_mut_ptr(), stride, [rows, columns]) }
    }
}

/// # Safety
/// `from` must hold the shape, and `to` must be valid for `columns` lines of `rows`, `stride` apart.
unsafe fn transpose_to(
    from: Strided<&[f32]>,
    to: *mut f32,
    stride: usize,
    [rows, columns]: [usize; 2],
) {
    let whole = [rows / SIDE * SIDE, columns / SIDE * SIDE];
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the CPU has AVX, and the squares lie within the caller's shape.
    let is_turned = is_x86_feature_detected!("avx")
        .then(|| unsafe { turn_squares(&from, to, stride, whole) })
        .is_some();
    #[cfg(not(target_arch = "x86_64"))]
    let is_turned = false;
    for row in 0..rows {
        for column in if is_turned && row < whole[0] { whole[1] } else { 0 }..columns {
            // SAFETY: the place lies within the caller's shape.
            unsafe { *to.add(column * stride + row) = from.values[row * from.stride + column] };
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn turn_squares(
    from: &Strided<&[f32]>,
    to: *mut f32,
    stride: usize,
    [rows, columns]: [usize; 2],
) {
    use std::arch::x86_64::*;
    // Each half of a vector is turned as a square of four, and loading halves does the rest.
    for column in (0..columns).step_by(SIDE / 2) {
        for row in (0..rows).step_by(SIDE) {
            // SAFETY: the caller's shape holds rows `row..row + 8` of columns `column..column + 4`.
            unsafe {
                let at = |n: usize| from.values.as_ptr().add((row + n) * from.stride + column);
                let (a, b) = (_mm256_loadu2_m128(at(4), at(0)), _mm256_loadu2_m128(at(5), at(1)));
                let (c, d) = (_mm256_loadu2_m128(at(6), at(2)), _mm256_loadu2_m128(at(7), at(3)));
                let (ab_low, ab_high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
                let (cd_low, cd_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
                let line = |n: usize| to.add((column + n) * stride + row);
                _mm256_storeu_ps(line(0), _mm256_shuffle_ps::<0x44>(ab_low, cd_low));
                _mm256_storeu_ps(line(1), _mm256_shuffle_ps::<0xee>(ab_low, cd_low));
                _mm256_storeu_ps(line(2), _mm256_shuffle_ps::<0x44>(ab_high, cd_high));
                _mm256_storeu_ps(line(3), _mm256_shuffle_ps::<0xee>(ab_high, cd_high));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_shape_is_transposed_and_nothing_else_is_written() {
        let from: Vec<f32> = (1..=144u8).map(f32::from).collect();
        for (rows, columns) in (0..10).flat_map(|rows| (0..10).map(move |columns| (rows, columns)))
        {
            let mut to = [0.0; 110];
            let target = Strided { values: &mut to[..], stride: 11 };
            transpose(Strided { values: &from, stride: 12 }, target, [rows, columns]);
            for (index, value) in to.into_iter().enumerate() {
                let (column, row) = (index / 11, index % 11);
                let is_inside = row < rows && column < columns;
                assert_eq!(value, if is_inside { from[row * 12 + column] } else { 0.0 });
            }
        }
    }
}
