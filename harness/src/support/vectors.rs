//! Passes over a vocabulary's worth of numbers, in a fixed order and with vector instructions.

use crate::support::simd;

/// Wide enough for several independent accumulators, which hides the latency of addition.
const LANES: usize = 64;

#[inline(always)]
fn fold(values: &[f32], term: impl Fn(f32) -> f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    simd::widest(
        #[inline(always)]
        || {
            let (blocks, rest) = values.as_chunks::<LANES>();
            let mut lanes = [0.0; LANES];
            for block in blocks {
                for lane in 0..LANES {
                    lanes[lane] = join(lanes[lane], term(block[lane]));
                }
            }
            lanes.into_iter().chain(rest.iter().map(|&value| term(value))).fold(0.0, &join)
        },
    )
}

#[inline(always)]
pub fn average(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    fold(values, term, |a, b| a + b) / values.len().max(1) as f32
}

/// Sums the offsets from the first value, so that a large common offset costs no precision.
pub fn mean(values: &[f32]) -> f32 {
    let origin = values.first().copied().unwrap_or(0.0);
    origin + average(values, |value| value - origin)
}

pub fn median(values: impl IntoIterator<Item = f32>) -> Option<f32> {
    let mut values: Vec<f32> = values.into_iter().collect();
    let middle = values.len() / 2;
    (!values.is_empty()).then(|| *values.select_nth_unstable_by(middle, f32::total_cmp).1)
}

/// Replaces `f32::hypot`, whose symbol needs glibc 2.35 and would not load on older hosts.
pub trait Quadrature {
    /// The size of two independent errors together.
    fn in_quadrature(self, other: f32) -> f32;
}

impl Quadrature for f32 {
    fn in_quadrature(self, other: f32) -> f32 {
        (f64::from(self).powi(2) + f64::from(other).powi(2)).sqrt() as f32
    }
}

pub fn rms_about(values: &[f32], centre: f32) -> f32 {
    average(values, |value| (value - centre) * (value - centre)).sqrt()
}

pub fn peak(values: &[f32]) -> f32 {
    fold(values, f32::abs, |a, b| if b > a { b } else { a })
}

/// The length of the common prefix.
pub fn shared_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

/// A fast, non-cryptographic hash of the bits. Changing any single value changes the hash.
pub fn digest(values: &[f32]) -> u64 {
    let mix = |state: u32, value: &f32| {
        (state.rotate_left(13) ^ value.to_bits()).wrapping_mul(0x9e37_79b1)
    };
    let (blocks, rest) = values.as_chunks::<LANES>();
    let mut lanes = [0; LANES];
    simd::widest(
        #[inline(always)]
        || {
            for block in blocks {
                for lane in 0..LANES {
                    lanes[lane] = mix(lanes[lane], &block[lane]);
                }
            }
        },
    );
    let words = lanes.into_iter().chain(rest.iter().map(|value| value.to_bits()));
    words.fold(0, |state, word| {
        (state.rotate_left(29) ^ u64::from(word)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    })
}

pub fn all_finite(values: &[f32]) -> bool {
    average(values, |value| value * 0.0) == 0.0
}

/// Subtracts `expected` from `values`, then subtracts the mean difference, and returns that mean.
pub fn centre_errors(values: &mut [f32], expected: &[f32]) -> f32 {
    // Larger errors are clamped, since their squares would overflow.
    const MAX_ERROR: f32 = 1e9;
    // With a huge constant logit, subtracting `expected` would round away, and the error would look
    // like a harmless offset.
    let origin = values.first().copied().filter(|first| first.abs() > 1e5).unwrap_or(0.0);
    simd::widest(
        #[inline(always)]
        || {
            for (value, expected) in values.iter_mut().zip(expected) {
                *value = (*value - origin - expected).clamp(-MAX_ERROR, MAX_ERROR);
            }
            let offset = mean(values);
            values.iter_mut().for_each(|value| *value -= offset);
            offset + origin
        },
    )
}

/// The best `count` finite values with their ids, best first and lowest id first among ties.
pub fn top(values: &[f32], count: usize) -> Vec<(u32, f32)> {
    let mut best: Vec<(u32, f32)> = Vec::with_capacity(count + 1);
    let mut bar = f32::NEG_INFINITY;
    simd::widest(
        #[inline(always)]
        || {
            for (start, block) in (0..).step_by(LANES).zip(values.chunks(LANES)) {
                // Few blocks hold a value above the current worst, and this test of a whole block
                // vectorises.
                let has_one =
                    |block: &[f32; LANES]| block.iter().fold(false, |any, &v| any | (v > bar));
                if !block.try_into().map_or(true, has_one) {
                    continue;
                }
                for (id, &value) in (start..).zip(block) {
                    if value > bar && value.is_finite() {
                        best.insert(best.partition_point(|kept| kept.1 >= value), (id, value));
                        best.truncate(count);
                        if best.len() == count {
                            bar = best[count - 1].1;
                        }
                    }
                }
            }
        },
    );
    best
}

#[cfg(test)]
mod tests {
    use approx::assert_relative_eq;

    use super::*;

    #[test]
    fn passes_agree_with_plain_f64_sums() {
        let values: Vec<f32> = (0..1003).map(|i| 100.0 + (i as f32 * 0.7).sin()).collect();
        let wide = || values.iter().map(|&value| f64::from(value));
        let centre = wide().sum::<f64>() / 1003.0;
        let rms = (wide().map(|value| (value - centre).powi(2)).sum::<f64>() / 1003.0).sqrt();
        assert_relative_eq!(mean(&values), centre as f32, max_relative = 1e-6);
        assert_relative_eq!(rms_about(&values, centre as f32), rms as f32, max_relative = 1e-5);
        assert_eq!(peak(&values), top(&values, 3)[0].1);
    }

    #[test]
    fn one_bad_value_anywhere_is_seen() {
        for (at, bad) in [(0, f32::NAN), (17, f32::INFINITY), (34, f32::NEG_INFINITY)] {
            let mut values = [1.0; 35];
            assert!(all_finite(&values));
            values[at] = bad;
            assert!(!all_finite(&values));
        }
    }
}
