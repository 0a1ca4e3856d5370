//! Activations times mapped weights.
//!
//! Weights are widened a few rows at a time into the first-level cache and never rearranged.
//! It is the activations, which are far smaller, that are packed into panels.
//! A library's GEMM would need f32 copies of the weights, and its sums are not batch-invariant.

use ndarray::{ArrayViewMut2, Axis};
use pulp::{Arch, Simd, WithSimd};

use super::operand::Operand;
use super::panel::{Strided, transpose, transpose_into};
use super::parallel;
use super::tile::{self, Aligned, MANY_ROWS, ROWS};
use crate::data::Recipe;

/// A task's panels, `TOKENS` by at most `DEPTH`, stay in the second-level cache.
pub const TOKENS: usize = 128;
const DEPTH: usize = 640;
pub const OUTPUTS: usize = 8 * MANY_ROWS;
/// Up to this many tokens, plain dot products beat a half-empty panel.
pub const FEW_TOKENS: usize = 12;

/// The order in which a product's terms are added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// Set by the weights' shape alone, so a token's result is the same in any batch.
    Fixed,
    /// The fastest for the number of tokens, and never that of `Fixed`.
    Adaptive,
}

/// `x W^T + bias`, rounded as `recipe` rounds results.
pub struct Product<'a> {
    pub weights: Operand,
    pub bias: Option<&'a [f32]>,
    pub recipe: Recipe,
    pub order: Order,
}

impl Product<'_> {
    pub fn write_on(&self, arch: Arch, input: &[f32], output: &mut [f32]) {
        if !input.is_empty() {
            arch.dispatch(Whole { product: self, input, output });
        }
    }

    /// Runs `work` on each block of the output, with its band of tokens and its first output.
    pub(super) fn for_each_block(
        &self,
        output: &mut [f32],
        work: impl Fn(&mut Scratch, usize, usize, ArrayViewMut2<f32>) + Sync,
    ) {
        let (outputs, depth) = (self.weights.matrix.rows, self.weights.matrix.columns);
        let tokens = output.len() / outputs;
        let Ok(mut output) = ArrayViewMut2::from_shape((tokens, outputs), output) else { return };
        let mut bands: Vec<_> = output.axis_chunks_iter_mut(Axis(0), TOKENS).collect();
        let tasks = bands.iter_mut().enumerate().flat_map(|(band, rows)| {
            let blocks = rows.axis_chunks_iter_mut(Axis(1), OUTPUTS).enumerate();
            blocks.map(move |(block, out)| (band, block * OUTPUTS, out))
        });
        // With few tokens, the time goes on fetching the weights.
        parallel::for_each(
            tokens.max(8) * outputs * depth,
            tasks,
            |scratch, (band, first, out)| {
                work(scratch, band, first, out);
            },
        );
    }

    /// `sums` has a row of `OUTPUTS` for each of `out`'s, whose outputs start at `first`.
    #[inline(always)]
    pub(super) fn finish(&self, first: usize, sums: &mut [f32], mut out: ArrayViewMut2<f32>) {
        let sums = &mut sums[..out.nrows() * OUTPUTS];
        for sums in sums.chunks_mut(OUTPUTS) {
            for (sum, bias) in sums.iter_mut().zip(self.bias.map_or(&[][..], |b| &b[first..])) {
                *sum += bias;
            }
        }
        self.recipe.round(sums);
        for (row, sums) in out.rows_mut().into_iter().zip(sums.chunks(OUTPUTS)) {
            let Some(row) = row.into_slice() else { continue };
            row.copy_from_slice(&sums[..row.len()]);
        }
    }

    /// As [`Self::finish`], from one [OUTPUTS, width] block for each panel of tokens.
    #[inline(always)]
    pub(super) fn finish_panels(
        &self,
        first: usize,
        blocks: &mut [f32],
        width: usize,
        mut out: ArrayViewMut2<f32>,
    ) {
        let outputs = out.ncols();
        for (panel, out) in out.axis_chunks_iter_mut(Axis(0), width).enumerate() {
            let block = &mut blocks[panel * OUTPUTS * width..][..outputs * width];
            for (sums, bias) in
                block.chunks_mut(width).zip(self.bias.map_or(&[][..], |b| &b[first..]))
            {
                sums.iter_mut().for_each(|sum| *sum += bias);
            }
            self.recipe.round(block);
            transpose_into(Strided { values: block, stride: width }, out);
        }
    }
}

struct Whole<'a> {
    product: &'a Product<'a>,
    input: &'a [f32],
    output: &'a mut [f32],
}

impl WithSimd for Whole<'_> {
    type Output = ();

    fn with_simd<S: Simd>(self, simd: S) {
        let Self { product, input, output } = self;
        let depth = product.weights.matrix.columns;
        let tokens = input.len() / depth;
        let few = product.order == Order::Adaptive && tokens <= FEW_TOKENS;
        let mut storage = Aligned::default();
        let packed = if few {
            pad_rows(input, depth, S::F32_LANES, &mut storage)
        } else {
            pack_panels(input, depth, tile::width::<S>(), &mut storage)
        };
        product.for_each_block(output, |scratch, band, first, out| {
            let task = Task { product, input: &packed[band * TOKENS * depth..], first, out };
            simd.vectorize(
                #[inline(always)]
                || match S::REGISTER_COUNT {
                    _ if few => task.by_dots(simd, scratch),
                    32.. => task.by_panels::<S, MANY_ROWS>(simd, scratch),
                    _ => task.by_panels::<S, ROWS>(simd, scratch),
                },
            );
        });
    }
}

fn pad_rows<'s>(input: &[f32], depth: usize, lanes: usize, storage: &'s mut Aligned) -> &'s [f32] {
    let padded = depth.next_multiple_of(lanes);
    let rows = storage.take(input.len() / depth * padded);
    for (row, values) in rows.chunks_mut(padded).zip(input.chunks(depth)) {
        row[..depth].copy_from_slice(values);
    }
    rows
}

/// Each `width` tokens become one [depth, width] panel.
fn pack_panels<'s>(
    input: &[f32],
    depth: usize,
    width: usize,
    storage: &'s mut Aligned,
) -> &'s [f32] {
    let panels = storage.take(input.len().next_multiple_of(width * depth));
    parallel::for_each_row(panels, width * depth, |index, panel| {
        fill_panel(&input[index * width * depth..], depth, width, panel);
    });
    panels
}

/// Lays the first `width` of `rows` down as the columns of `panel`.
pub(super) fn fill_panel(rows: &[f32], depth: usize, width: usize, panel: &mut [f32]) {
    let (from, count) = (Strided { values: rows, stride: depth }, width.min(rows.len() / depth));
    transpose(from, Strided { values: panel, stride: width }, [count, depth]);
}

/// A block of the output: up to `TOKENS` tokens by `OUTPUTS` outputs, from output `first`.
struct Task<'a, 'o> {
    product: &'a Product<'a>,
    input: &'a [f32],
    first: usize,
    out: ArrayViewMut2<'o, f32>,
}

#[derive(Default)]
pub(super) struct Scratch {
    weights: Aligned,
    pub blocks: Aligned,
    pub sums: Aligned,
}

impl Task<'_, '_> {
    #[inline(always)]
    fn by_panels<S: Simd, const R: usize>(self, simd: S, scratch: &mut Scratch) {
        let (tokens, outputs) = self.out.dim();
        let (width, operand) = (tile::width::<S>(), &self.product.weights);
        let depth = operand.matrix.columns;
        let parts = depth.div_ceil(DEPTH) + usize::from(self.product.order == Order::Adaptive);
        let part = depth.div_ceil(parts).next_multiple_of(16);
        let weights = scratch.weights.take(R * DEPTH);
        let blocks = scratch.blocks.take(OUTPUTS * TOKENS);
        let fetch = operand.matrix.prefetcher();
        for start in (0..depth).step_by(part) {
            let length = part.min(depth - start);
            for group in (0..outputs).step_by(R) {
                for (row, line) in (group..outputs).zip(weights.chunks_exact_mut(DEPTH)) {
                    operand.fill(self.first + row, start, &mut line[..length]);
                }
                let (row, column) = match group + R < outputs {
                    true => (group + R, start),
                    false if start + part < depth => (0, start + part),
                    false => (outputs, 0),
                };
                let fetch = |k| fetch(self.first + row..self.first + row + R, column + k);
                for panel in 0..tokens.div_ceil(width) {
                    let lines = &self.input[(panel * depth + start) * width..][..length * width];
                    let tile = tile::product::<S, R>(simd, weights, DEPTH, lines, fetch);
                    let block = &mut blocks[(panel * OUTPUTS + group) * width..];
                    tile::store(simd, tile, block, width, start > 0);
                }
            }
        }
        self.product.finish_panels(self.first, blocks, width, self.out);
    }

    #[inline(always)]
    fn by_dots<S: Simd>(self, simd: S, scratch: &mut Scratch) {
        let (tokens, outputs) = self.out.dim();
        let operand = &self.product.weights;
        let depth = operand.matrix.columns;
        let padded = depth.next_multiple_of(S::F32_LANES);
        let weights = scratch.weights.take(ROWS * padded);
        let sums = scratch.sums.take(OUTPUTS * FEW_TOKENS);
        for group in (0..outputs).step_by(ROWS) {
            for (row, line) in (group..outputs).zip(weights.chunks_exact_mut(padded)) {
                operand.fill(self.first + row, 0, &mut line[..depth]);
            }
            for token in (0..tokens).step_by(2) {
                let (input, sums) =
                    (&self.input[token * padded..], &mut sums[token * OUTPUTS + group..]);
                if token + 1 < tokens {
                    let [first, second] = tile::dots::<S, ROWS, 2>(simd, weights, input, padded);
                    sums[..ROWS].copy_from_slice(&first);
                    sums[OUTPUTS..][..ROWS].copy_from_slice(&second);
                } else {
                    let [only] = tile::dots::<S, ROWS, 1>(simd, weights, input, padded);
                    sums[..ROWS].copy_from_slice(&only);
                }
            }
        }
        self.product.finish(self.first, sums, self.out);
    }
}

#[cfg(test)]
mod tests {
    use candle_core::{Device, Tensor};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::data::Dtype;
    use crate::model::Matrix;

    fn noise(seed: usize) -> f32 {
        ((seed as u32).wrapping_mul(2_654_435_761) >> 8) as f32 / 8_388_608.0 - 1.0
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 40, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        #[cfg(target_arch = "x86_64")]
        fn the_bf16_kernel_equals_the_plain_one(
            tokens in prop_oneof![1..14usize, 1..300usize],
            outputs in 1..220usize,
            vectors in 1..40usize,
            order in prop::sample::select(&[Order::Fixed, Order::Adaptive]),
        ) {
            let (dtype, depth) = (Dtype::Bf16, 32 * vectors);
            let matrix = Matrix::collect(dtype, [outputs, depth], |row, values| {
                values.iter_mut().zip(row * depth..).for_each(|(value, i)| *value = noise(i * i));
            });
            let input: Vec<f32> = (0..tokens * depth).map(|i| dtype.round(noise(7 * i * i))).collect();
            let bias: Vec<f32> = (0..outputs).map(noise).collect();
            let weights = Operand::new(&matrix, dtype);
            let product = Product { weights, bias: Some(&bias), recipe: Recipe::plain(dtype), order };
            let [mut fast, mut plain] = [(); 2].map(|()| vec![f32::NAN; tokens * outputs]);
            // SAFETY: this is a unit test.
            unsafe { crate::reference::decoder::paired::write(&product, &matrix, &input, &mut fast) };
            product.write_on(Arch::Scalar, &input, &mut plain);
            prop_assert!(fast.iter().zip(&plain).all(|(a, b)| (a - b).abs() <= dtype.ulp(*b) + 3e-4));
        }

        #[test]
        fn equals_candles_matmul(
            tokens in prop_oneof![1..14usize, 1..300usize],
            outputs in 1..220usize,
            depth in prop_oneof![1..40usize, 1..1400usize],
            stored in prop::sample::select(&[Dtype::F32, Dtype::F16, Dtype::Bf16]),
        ) {
            let matrix = Matrix::collect(stored, [outputs, depth], |row, values| {
                values.iter_mut().zip(row * depth..).for_each(|(value, i)| *value = noise(i * i));
            });
            let tensor = |values: Vec<f32>, rows| Tensor::from_vec(values, (rows, depth), &Device::Cpu);
            let input: Vec<f32> = (0..tokens * depth).map(|i| noise(7 * i * i + 1)).collect();
            let weights = tensor((0..outputs * depth).map(|i| stored.round(noise(i * i))).collect(), outputs)?;
            let bias: Vec<f32> = (0..outputs).map(noise).collect();
            let expected = tensor(input.clone(), tokens)?.matmul(&weights.t()?)?;
            let expected = expected.broadcast_add(&Tensor::new(&bias[..], &Device::Cpu)?)?;
            let expected = expected.flatten_all()?.to_vec1::<f32>()?;
            for arch in [Arch::new(), Arch::Scalar] {
                for order in [Order::Fixed, Order::Adaptive] {
                    let weights = Operand::new(&matrix, Dtype::F32);
                    let product = Product { weights, bias: Some(&bias), recipe: Recipe::EXACT, order };
                    let mut ours = vec![f32::NAN; expected.len()];
                    product.write_on(arch, &input, &mut ours);
                    prop_assert!(ours.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 3e-4));
                }
            }
        }
    }
}
