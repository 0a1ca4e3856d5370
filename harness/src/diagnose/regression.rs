//! Least squares of an error on several effects at once. Numbers in, numbers out.

use ndarray::{Array1, Array2, Axis};

use super::fit::{Effect, Probe};
use crate::reference::decoder::cholesky;
use crate::support::kernels::dot;

/// Relative to an effect's power. It keeps effects that are nearly alike from cancelling each other.
const RIDGE: f64 = 0.02;
/// Where the coefficients themselves are wanted, and the effects are exact slopes.
const FINE_RIDGE: f64 = 0.001;

pub struct Regression {
    gram: Array2<f32>,
    /// Each effect's product with the error, whose own power is 1.
    along: Array1<f32>,
    /// How many numbers the error has.
    pub size: usize,
    ridge: f64,
}

/// What makes steps comparable.
#[derive(Clone, Copy, PartialEq)]
pub enum Weighting {
    /// Every vector has length 1 at every step, so only directions count.
    Directions,
    /// A step's vectors are divided by its error, so coefficients are multiples of the effects.
    ByError,
}

impl Regression {
    /// Each of `effects` has one for each probe.
    pub fn new(probes: &[Probe], effects: &[&[Effect]], weighting: Weighting) -> Self {
        let steps = || {
            let own = probes
                .iter()
                .enumerate()
                .flat_map(|(at, it)| it.faulty().map(move |seen| (at, seen)));
            own.filter(|(_, seen)| seen.power.is_normal())
        };
        let (size, share) =
            (steps().map(|it| it.1.error.len()).sum(), (steps().count() as f32).recip());
        let mut vectors = Array2::zeros((effects.len() + 1, size));
        for (index, mut vector) in vectors.outer_iter_mut().enumerate() {
            let mut rest = vector.as_slice_mut().unwrap_or_default();
            for (probe, seen) in steps() {
                let out = rest.split_off_mut(..seen.error.len()).unwrap_or_default();
                let own =
                    effects.get(index).map_or(Some(&seen.error), |it| it[probe].get(seen.step));
                let Some((own, power)) =
                    own.map(|it| (it, dot(it, it))).filter(|it| it.1.is_finite())
                else {
                    continue;
                };
                // An effect far below the noise has no direction worth the name.
                let power = if weighting == Weighting::ByError {
                    seen.power
                } else {
                    power + 0.01 * seen.noise
                };
                out.iter_mut()
                    .zip(own)
                    .for_each(|(out, value)| *out = value * (share / power).sqrt());
            }
        }
        let ridge = if weighting == Weighting::ByError { FINE_RIDGE } else { RIDGE };
        let (effects, error) = vectors.view().split_at(Axis(0), effects.len());
        Self { gram: effects.dot(&effects.t()), along: effects.dot(&error.row(0)), size, ridge }
    }

    /// The coefficients of the `chosen` effects, and the share of the error's power that they explain.
    pub fn solve(&self, chosen: &[usize]) -> (Vec<f32>, f32) {
        let length = |at: usize| f64::from(self.gram[[at, at]]).sqrt().max(1e-12);
        let cosine = |a: usize, b: usize| f64::from(self.gram[[a, b]]) / (length(a) * length(b));
        let lower = chosen.iter().enumerate().flat_map(|(row, &a)| {
            chosen[..=row].iter().map(move |&b| if a == b { 1.0 } else { cosine(a, b) })
        });
        let Ok(Some(factor)) = cholesky::factor(&Vec::from_iter(lower), chosen.len(), self.ridge)
        else {
            return (vec![0.0; chosen.len()], 0.0);
        };
        let row = |index: usize| &factor[index * (index + 1) / 2..][..=index];
        let mut values =
            Vec::from_iter(chosen.iter().map(|&at| self.along[at] / length(at) as f32));
        for index in 0..values.len() {
            values[index] =
                (values[index] - dot(&row(index)[..index], &values)) / row(index)[index];
        }
        let explained = dot(&values, &values);
        for index in (0..values.len()).rev() {
            let solved = values[index] / row(index)[index];
            values.iter_mut().zip(&row(index)[..index]).for_each(|(value, l)| *value -= l * solved);
            values[index] = solved / length(chosen[index]) as f32;
        }
        (values, explained)
    }

    /// For each group, the part of the error that it explains and no other effect can, as a
    /// cosine. `groups` has each effect's group, if it is in one.
    pub fn own_shares(&self, groups: &[Option<usize>]) -> Vec<f32> {
        let without = |group: usize| {
            self.solve(&Vec::from_iter((0..groups.len()).filter(|&at| groups[at] != Some(group)))).1
        };
        let (count, all) =
            (groups.iter().flatten().max().map_or(0, |last| last + 1), without(usize::MAX));
        (0..count).map(|group| (all - without(group)).max(0.0).sqrt()).collect()
    }
}
