//! The two ways to take attention's products. Both add each sum's terms in order, one at a time.

use pulp::Simd;

use crate::reference::decoder::tile;
#[cfg(target_arch = "x86_64")]
use crate::{data::Dtype, reference::decoder::paired};

/// Operands are *words*: the bits of an f32, which hold `TERMS` neighbouring terms of a sum.
pub trait Kernel: Copy {
    const ROWS: usize;
    const WIDTH: usize;
    const TERMS: usize;

    /// Turns `values[start..]` into words, which begin at `start / TERMS`.
    fn into_words(values: &mut [f32], start: usize);

    /// Makes a word of each column. An absent `second` row is zeros.
    fn join(first: &[f32], second: Option<&[f32]>, words: &mut [f32]);

    /// `rows` [ROWS, depth] times `panel` [depth, WIDTH].
    fn multiply(
        self,
        rows: &[f32],
        stride: usize,
        panel: &[f32],
        out: &mut [f32],
        out_stride: usize,
    );
}

#[derive(Clone, Copy)]
pub struct Plain<S, const R: usize>(pub S);

impl<S: Simd, const R: usize> Kernel for Plain<S, R> {
    const ROWS: usize = R;
    const WIDTH: usize = tile::width::<S>();
    const TERMS: usize = 1;

    #[inline(always)]
    fn into_words(_: &mut [f32], _: usize) {}

    #[inline(always)]
    fn join(first: &[f32], _: Option<&[f32]>, words: &mut [f32]) {
        words.copy_from_slice(first);
    }

    #[inline(always)]
    fn multiply(
        self,
        rows: &[f32],
        stride: usize,
        panel: &[f32],
        out: &mut [f32],
        out_stride: usize,
    ) {
        let sums = tile::product::<S, R>(self.0, rows, stride, panel, drop);
        tile::store(self.0, sums, out, out_stride, false);
    }
}

/// For bf16 operands, at twice the speed. It exists only on a CPU that has AVX-512 BF16.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
pub struct Paired(());

#[cfg(target_arch = "x86_64")]
impl Paired {
    pub fn new(operands: Dtype, head_dim: usize) -> Option<Self> {
        let fits = operands == Dtype::Bf16 && head_dim.is_multiple_of(2);
        (fits && is_x86_feature_detected!("avx512bf16")).then_some(Self(()))
    }

    /// The instruction adds the high halves' product first.
    #[inline(always)]
    fn word(first: f32, second: f32) -> f32 {
        f32::from_bits(first.to_bits() & 0xffff_0000 | second.to_bits() >> 16)
    }
}

#[cfg(target_arch = "x86_64")]
impl Kernel for Paired {
    const ROWS: usize = tile::MANY_ROWS;
    const WIDTH: usize = paired::WIDTH;
    const TERMS: usize = 2;

    #[inline(always)]
    fn into_words(values: &mut [f32], start: usize) {
        const RUN: usize = 16;
        let (mut word, end) = (start / 2, values.len() / 2);
        // A run is read whole before it is written over, which lets the compiler vectorise it.
        while let Some(&run) = values[2 * word..].first_chunk::<{ 2 * RUN }>() {
            let words = &mut values[word..word + RUN];
            for at in 0..RUN {
                words[at] = Self::word(run[2 * at], run[2 * at + 1]);
            }
            word += RUN;
        }
        for word in word..end {
            values[word] = Self::word(values[2 * word], values[2 * word + 1]);
        }
    }

    #[inline(always)]
    fn join(first: &[f32], second: Option<&[f32]>, words: &mut [f32]) {
        let (first, second) =
            (&first[..words.len()], &second.unwrap_or(&[0.0; paired::WIDTH])[..words.len()]);
        for at in 0..words.len() {
            words[at] = Self::word(first[at], second[at]);
        }
    }

    #[inline(always)]
    fn multiply(
        self,
        rows: &[f32],
        stride: usize,
        panel: &[f32],
        out: &mut [f32],
        out_stride: usize,
    ) {
        let rows = std::array::from_fn(|row| bytemuck::cast_slice(&rows[row * stride..]));
        // SAFETY: `new` found that the CPU has the instruction.
        #[cfg_attr(test, allow(unused_unsafe))]
        unsafe {
            paired::multiply(rows, panel, out, out_stride, drop);
        }
    }
}
