//! Turns rows into the columns of a panel, and back.

/// Rows of `values`, each starting `stride` after the last.
pub struct Strided<V> {
    pub values: V,
    pub stride: usize,
}

/// Writes `from`, which is [rows, columns], to `to` as [columns, rows].
#[inline(always)]
pub fn transpose(from: Strided<&[f32]>, to: Strided<&mut [f32]>, [rows, columns]: [usize; 2]) {
    let (whole_rows, whole_columns) = (rows / 4 * 4, columns / 4 * 4);
    for row in (0..whole_rows).step_by(4) {
        let line = |n: usize| &from.values[(row + n) * from.stride..][..whole_columns];
        let [a, b, c, d] = [0, 1, 2, 3].map(|n| line(n).as_chunks::<4>().0);
        for (index, (((a, b), c), d)) in a.iter().zip(b).zip(c).zip(d).enumerate() {
            for (column, turned) in (4 * index..).zip(turn([*a, *b, *c, *d])) {
                to.values[column * to.stride + row..][..4].copy_from_slice(&turned);
            }
        }
    }
    for row in 0..rows {
        for column in if row < whole_rows { whole_columns } else { 0 }..columns {
            to.values[column * to.stride + row] = from.values[row * from.stride + column];
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn turn(square: [[f32; 4]; 4]) -> [[f32; 4]; 4] {
    let [mut a, mut b, mut c, mut d] = bytemuck::cast(square);
    // SAFETY: every x86-64 CPU has SSE.
    unsafe { std::arch::x86_64::_MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d) };
    bytemuck::cast([a, b, c, d])
}

#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
fn turn(square: [[f32; 4]; 4]) -> [[f32; 4]; 4] {
    std::array::from_fn(|column| square.map(|row| row[column]))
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
