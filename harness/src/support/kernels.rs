//! Operations on slices, vectorised for whichever CPU runs them.
//!
//! Sums run in a fixed number of lanes, so results do not depend on the vector width.

use crate::support::simd;

const LANES: usize = 16;

/// Sums `term` over pairs of elements.
#[inline(always)]
pub fn sum_pairs(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    let length = a.len().min(b.len());
    let (a, a_rest) = a[..length].as_chunks::<LANES>();
    let (b, b_rest) = b[..length].as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            sums[lane] += term(a[lane], b[lane]);
        }
    }
    let mut rest = 0.0;
    for (a, b) in a_rest.iter().zip(b_rest) {
        rest += term(*a, *b);
    }
    total(sums) + rest
}

/// Not inlined: LLVM would match the caller's loop to this 4-wide reduction, and use narrower
/// vectors.
#[inline(never)]
fn total(sums: [f32; LANES]) -> f32 {
    let four: [f32; 4] =
        std::array::from_fn(|i| (sums[i] + sums[i + 8]) + (sums[i + 4] + sums[i + 12]));
    (four[0] + four[2]) + (four[1] + four[3])
}

/// Skips NaN.
#[inline(always)]
pub fn largest(values: &[f32]) -> f32 {
    let (chunks, rest) = values.as_chunks::<LANES>();
    let mut tops = [f32::NEG_INFINITY; LANES];
    for chunk in chunks {
        for lane in 0..LANES {
            tops[lane] = if chunk[lane] > tops[lane] { chunk[lane] } else { tops[lane] };
        }
    }
    tops.iter().chain(rest).fold(f32::NEG_INFINITY, |top, &x| if x > top { x } else { top })
}

/// `e^x` to two ulps, without branches. It is 0 below -87, and stops growing at 88.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding 1.5 * 2^23 rounds a float to the nearest integer, and leaves that in the low bits.
    const SHIFT: f32 = 12_582_912.0;
    // Cody-Waite reduction: ln 2 in two parts, the first so short that its multiples are exact.
    const LN2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let bounded = x.clamp(-87.0, 88.0);
    let shifted = bounded * std::f32::consts::LOG2_E + SHIFT;
    let twos = shifted - SHIFT;
    let r = bounded - twos * LN2[0] - twos * LN2[1];
    let high = 1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0 + r * (1.0 / 5040.0)));
    let series = 1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * high)));
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { series * power }
}

pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    simd::widest(
        #[inline(always)]
        || sum_pairs(a, b, |a, b| a * b),
    )
}

/// `y += alpha * x`.
pub fn axpy(alpha: f32, x: &[f32], y: &mut [f32]) {
    simd::widest(
        #[inline(always)]
        || {
            for (y, x) in y.iter_mut().zip(x) {
                *y += alpha * x;
            }
        },
    );
}

pub fn softmax_in_place(values: &mut [f32]) {
    simd::widest(
        #[inline(always)]
        || softmax_between(values, |score| score, |share| share),
    );
}

/// A softmax that applies `before` to each input and `after` to each output. `before` must be
/// monotonic.
#[inline(always)]
pub fn softmax_between(
    values: &mut [f32],
    before: impl Fn(f32) -> f32,
    after: impl Fn(f32) -> f32,
) {
    let top = before(largest(values));
    let (chunks, rest) = values.as_chunks_mut::<LANES>();
    let (mut sums, mut rest_sum) = ([0.0; LANES], 0.0);
    for chunk in chunks.iter_mut() {
        for lane in 0..LANES {
            chunk[lane] = exp(before(chunk[lane]) - top);
            sums[lane] += chunk[lane];
        }
    }
    for value in rest {
        *value = exp(before(*value) - top);
        rest_sum += *value;
    }
    let scale = (total(sums) + rest_sum).recip();
    for value in values {
        *value = after(*value * scale);
    }
}

pub fn log_sum_exp(values: &[f32]) -> f32 {
    log_total_and_entropy(values).0
}

/// The logarithm of a softmax's denominator, and the entropy of that softmax.
pub fn log_total_and_entropy(values: &[f32]) -> (f32, f32) {
    simd::widest(
        #[inline(always)]
        || {
            let top = largest(values);
            if top.is_infinite() {
                return (top, 0.0);
            }
            let (mut terms, mut sum, mut gaps) = ([0.0; 512], 0.0, 0.0);
            for block in values.chunks(terms.len()) {
                for (term, value) in terms.iter_mut().zip(block) {
                    *term = exp(value - top);
                }
                sum += f64::from(sum_pairs(&terms, block, |term, _| term));
                gaps += f64::from(sum_pairs(&terms, block, |term, value| term * (top - value)));
            }
            (top + sum.ln() as f32, (sum.ln() + gaps / sum) as f32)
        },
    )
}

#[cfg(test)]
mod tests {
    use approx::assert_relative_eq;

    use super::*;

    #[test]
    fn exp_is_accurate_and_keeps_nan() {
        for x in (-8700..8800).map(|n| n as f32 / 100.0) {
            assert_relative_eq!(f64::from(exp(x)), f64::from(x).exp(), max_relative = 2.5e-7);
        }
        assert_eq!(exp(f32::NEG_INFINITY), 0.0);
        assert!(exp(f32::NAN).is_nan());
    }

    #[test]
    fn reductions_equal_plain_f64() {
        for length in [1, 15, 16, 17, 600, 50_000] {
            let mut values: Vec<f32> =
                (0..length).map(|i| (i as f32).sin() * 9.0 + 200.0).collect();
            let exact: Vec<f64> = values.iter().map(|&x| x.into()).collect();
            let squares: f64 = exact.iter().map(|x| x * x).sum();
            assert_relative_eq!(f64::from(dot(&values, &values)), squares, max_relative = 1e-5);
            let total = exact.iter().map(|x| x.exp()).sum::<f64>().ln();
            assert_relative_eq!(f64::from(log_sum_exp(&values)), total, max_relative = 2e-7);
            let entropy: f64 = exact.iter().map(|x| (x - total).exp() * (total - x)).sum();
            assert_relative_eq!(
                f64::from(log_total_and_entropy(&values).1),
                entropy,
                epsilon = 1e-5
            );
            softmax_in_place(&mut values);
            for (&share, x) in values.iter().zip(exact) {
                assert_relative_eq!(f64::from(share), (x - total).exp(), max_relative = 1e-5);
            }
        }
    }
}
