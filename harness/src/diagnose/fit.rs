//! How well a replay's effect matches the device's error. Numbers in, numbers out.

use crate::data::{Measured, Step};
use crate::reference::fault::Stretch;
use crate::support::{kernels::dot, median};

/// What a right replay leaves: this much of the twin's noise power, as any healthy device may,
const NOISE_LEFT: f32 = 1.6;
/// and this share of the error's, since a fault also magnifies rounding.
const ERROR_LEFT: f32 = 0.03;
/// An edit leaves the noise of the twin under it, and this share of the error for a fitted size.
const FIT_LEFT: f32 = 0.002;
/// Damage makes rounding chaotic, so the twin under it errs within this factor of a device's power.
const MAGNIFIED: f32 = 2.0;
/// Errors of unrelated origin share less of their direction than this.
const LEAST_COSINE: f32 = 0.45;
/// The cosine from which a replay is worth following further.
pub const RELATED: f32 = 0.15;
/// A replay that leaves this share of the error is only like it.
pub const MOST: f32 = 0.7;

/// A vector for each step: head coordinates, or the logits of the ids that the device listed.
pub type Effect = Vec<Vec<f32>>;

/// One step's error, with powers as sums of squares.
#[derive(Clone)]
pub struct Seen {
    pub step: usize,
    pub error: Vec<f32>,
    pub power: f32,
    pub noise: f32,
}

/// A row's first steps, to be explained.
#[derive(Clone)]
pub struct Probe {
    pub row: usize,
    pub onset: usize,
    pub steps: usize,
    pub seen: Vec<Seen>,
    /// The explanation was chosen on the steps before this one, so they say nothing for it.
    pub held_out: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Fit {
    /// The mean log of the share of the error's power that is left. 0 is no better than no fault.
    pub loss: f32,
    /// From the onset on, typically: what is left over what a right replay may leave,
    pub excess: f32,
    /// the cosine of error and effect,
    pub cosine: f32,
    /// the largest such cosine of any one step,
    pub closest: f32,
    /// the effect's size over the error's,
    pub size: f32,
    /// and the error before and after, as multiples of the twin's.
    pub ratios: [f32; 2],
}

pub fn centred(mut values: Vec<f32>) -> Vec<f32> {
    let mean = values.iter().sum::<f32>() / values.len() as f32;
    values.iter_mut().for_each(|value| *value -= mean);
    values
}

/// What a `change` of some ids' logits does to the few values that the device gave at this step.
pub fn sparse_effect(step: &Step, change: impl FnOnce(&[u32]) -> Vec<f32>) -> Vec<f32> {
    let listed = if step.is_lone() { &step.gradient } else { &step.sparse_errors };
    let (ids, slopes): (Vec<u32>, Vec<f32>) = listed.iter().copied().unzip();
    if step.is_lone() { vec![dot(&slopes, &change(&ids))] } else { centred(change(&ids)) }
}

fn difference(a: &[f32], b: &[f32]) -> Vec<f32> {
    a.iter().zip(b).map(|(a, b)| a - b).collect()
}

fn cosine([error, effect, left, _]: [f32; 4]) -> f32 {
    (error + effect - left) / (2.0 * (error * effect).sqrt()).max(f32::MIN_POSITIVE)
}

impl Probe {
    /// Leaves out steps without finite logits to compare.
    pub fn new(
        rows: &[Measured],
        row: usize,
        onset: usize,
        steps: usize,
        vocabulary: usize,
    ) -> Self {
        let measured = &rows[row];
        let steps = steps.min(measured.steps.len());
        let see = |step: usize| {
            let stats = &measured.steps[step];
            let noise = stats.errors.filter(|_| !stats.is_lone())?.head.noise;
            let (error, count): (Vec<f32>, _) = match &stats.sparse_errors[..] {
                [] if step >= measured.residuals.nrows() => return None,
                [] => {
                    (measured.residuals.row(step).iter().map(|x| x.to_f32()).collect(), vocabulary)
                }
                sparse => (centred(sparse.iter().map(|pair| pair.1).collect()), sparse.len()),
            };
            Some(Seen {
                step,
                power: dot(&error, &error),
                error,
                noise: noise * noise * count as f32,
            })
        };
        Self { row, onset, steps, seen: (0..steps).filter_map(see).collect(), held_out: 0 }
    }

    pub fn faulty(&self) -> impl Iterator<Item = &Seen> {
        self.seen.iter().filter(|seen| seen.step >= self.onset.max(self.held_out))
    }

    pub fn up_to(&self, steps: usize) -> Self {
        let seen = self.seen.iter().filter(|seen| seen.step < steps).cloned().collect();
        Self { steps, seen, held_out: self.held_out_of(steps), ..*self }
    }

    /// Some replays hold only for their first steps, and have no size that was fitted to those.
    fn held_out_of(&self, steps: usize) -> usize {
        if self.faulty().any(|seen| seen.step < steps) { self.held_out } else { 0 }
    }

    /// What is left of the error once `effect` is taken off.
    pub fn minus(&self, effect: &Effect) -> Self {
        let less = |seen: &Seen| {
            let error = difference(&seen.error, &effect[seen.step]);
            Seen { power: dot(&error, &error), error, ..*seen }
        };
        Self { seen: self.seen.iter().map(less).collect(), ..*self }
    }

    /// With the noise of an edited model, whose effect is `exact` in f32 and `twin` when it rounds.
    pub fn with_noise_between(&self, exact: &Effect, twin: &Effect) -> Self {
        let noisier = |seen: &Seen| {
            let noise = difference(&twin[seen.step], &exact[seen.step]);
            Seen { noise: seen.noise.max(MAGNIFIED * dot(&noise, &noise)), ..seen.clone() }
        };
        Self { seen: self.seen.iter().map(noisier).collect(), ..*self }
    }

    /// The steps before the onset are within the noise, and those after it are not.
    pub fn starts_clean(&self) -> bool {
        self.powers_around_onset().is_some_and(|[before, after]| {
            before < 3.0 && after > 2.5 * before || after > 100.0 * before
        })
    }

    /// Typical powers of the error, as multiples of the noise.
    fn powers_around_onset(&self) -> Option<[f32; 2]> {
        let typical = |is_before: bool| {
            let own = self.seen.iter().filter(move |seen| (seen.step < self.onset) == is_before);
            median(own.map(|seen| seen.power / seen.noise))
        };
        Some([typical(true)?, typical(false)?])
    }

    /// A random head's own logits are white noise, of which `share` falls in the true head's
    /// space. What lies outside that space tells how much that is.
    pub fn with_random_head(&self, row: &Measured, share: f32) -> Self {
        let noisier = |seen: &Seen| {
            let errors = row.steps[seen.step].errors?;
            let outside = (errors.plain.error / errors.head.error).powi(2) - 1.0;
            let noise = seen.noise + seen.power * outside * share / (1.0 - share).max(0.01);
            // Logits that are only flattened lie inside the space, and are no random head's.
            (seen.power * outside > 4.0 * seen.noise).then(|| Seen {
                noise,
                error: seen.error.clone(),
                ..*seen
            })
        };
        Self { seen: self.seen.iter().filter_map(noisier).collect(), ..*self }
    }

    /// Step 0 is far off, which no fault of decoding can explain.
    pub fn shows_in_prefill(&self) -> bool {
        self.seen.first().is_some_and(|seen| seen.step == 0 && seen.power > 9.0 * seen.noise)
    }

    pub fn stretch(&self) -> Stretch {
        Stretch { row: self.row, onset: self.onset }
    }

    pub fn shows_fault(&self) -> bool {
        self.seen.last().is_some_and(|seen| seen.step >= self.onset)
    }

    /// The steps before the onset are within the noise, or next to nothing beside those after it.
    pub fn has_sudden_onset(&self) -> bool {
        let Some([before, after]) = self.powers_around_onset() else { return false };
        self.onset > 2 && after > if before < 2.0 { 9.0 } else { 100.0 * before }
    }

    /// Where the error jumps at the onset, so must the effect of what caused it.
    pub fn starts_like(&self, effect: &Effect) -> bool {
        let (before, after) = effect.split_at(self.onset.min(effect.len()));
        let largest = |steps: &[Vec<f32>]| steps.iter().map(|it| dot(it, it)).fold(0.0, f32::max);
        !self.has_sudden_onset() || largest(after) > 9.0 * largest(before)
    }

    /// The best cosine of a replay's first steps where the device is wrong, or 0 if it is far off
    /// where the device is right. None if they tell nothing.
    pub fn likeness(&self, effect: &Effect) -> Option<f32> {
        let (is_sudden, mut best) = (self.has_sudden_onset(), None);
        for (seen, effect) in self.seen.iter().filter_map(|it| Some((it, effect.get(it.step)?))) {
            let power = dot(effect, effect);
            if seen.step < self.onset && is_sudden && power > 16.0 * (seen.power + seen.noise) {
                return Some(0.0);
            } else if seen.step >= self.onset && seen.power > 9.0 * seen.noise {
                let cosine = dot(effect, &seen.error).abs() / (power * seen.power).sqrt();
                best = Some(cosine.max(best.unwrap_or(0.0)));
            }
        }
        best
    }

    /// The onset is far off and most later steps are clean, as under a router that is wrong for some tokens.
    fn comes_and_goes(&self) -> bool {
        let later =
            || self.seen.iter().filter(|it| it.step >= self.onset).map(|it| it.power / it.noise);
        later().next() > Some(100.0) && median(later()) < Some(4.0)
    }

    /// Judges the steps that `effect` covers.
    pub fn fit(&self, effect: &Effect) -> Fit {
        // Each step's [error, effect, left over, noise] powers.
        let powers = |seen: &Seen| {
            let effect = effect.get(seen.step)?;
            let own = dot(effect, effect);
            let left = (seen.power - 2.0 * dot(&seen.error, effect) + own).max(0.0);
            let left = if left.is_finite() && own.is_finite() { left } else { f32::MAX };
            Some((seen.step, [seen.power, own, left, seen.noise]))
        };
        let first = self.held_out_of(effect.len());
        let steps: Vec<_> =
            self.seen.iter().filter(|seen| seen.step >= first).filter_map(powers).collect();
        let mut faulty =
            Vec::from_iter(steps.iter().filter(|it| it.0 >= self.onset).map(|it| it.1));
        if self.comes_and_goes() {
            // A step at which neither the device nor the replay errs says nothing.
            faulty.retain(|&[error, own, _, noise]| error.max(own) > 9.0 * noise);
        }
        let typical =
            |of: fn([f32; 4]) -> f32| median(faulty.iter().copied().map(of)).unwrap_or(f32::NAN);
        let gain = |&(_, [error, _, left, noise]): &(usize, [f32; 4])| {
            let floor = 0.1 * noise + 1e-5 * error;
            ((left + floor) / (error + floor)).ln().min(20.0)
        };
        Fit {
            loss: steps.iter().map(gain).sum::<f32>() / steps.len().max(1) as f32,
            excess: typical(|[error, _, left, noise]| {
                left / (NOISE_LEFT * noise + ERROR_LEFT * error)
            }),
            cosine: typical(cosine),
            closest: (faulty.iter().map(|powers| cosine(*powers).abs()))
                .filter(|cosine| *cosine <= 1.001)
                .fold(0.0, f32::max),
            size: typical(|[error, own, ..]| (own / error).sqrt()),
            ratios: [
                typical(|[error, .., noise]| (error / noise).sqrt()),
                typical(|[.., left, noise]| (left / noise).sqrt()),
            ],
        }
    }

    /// Sums whose quotient says how far from `near` towards `far` the error lies.
    pub fn interpolation(&self, near: &Effect, far: Option<&Effect>) -> [f32; 2] {
        let mut sums = [0.0; 2];
        for seen in &self.seen {
            let Some(near) = near.get(seen.step) else { continue };
            let far = far.and_then(|far| far.get(seen.step));
            let weight = 1.0 / (seen.power + seen.noise);
            for (index, (error, near)) in seen.error.iter().zip(near).enumerate() {
                let along = far.map_or(0.0, |far| far[index]) - near;
                sums[0] += weight * (error - near) * along;
                sums[1] += weight * along * along;
            }
        }
        sums
    }
}

impl Fit {
    /// The effect takes away nearly all of a large error.
    pub fn is_striking(&self) -> bool {
        self.ratios[0] > 8.0 * self.ratios[1]
    }

    /// The effect takes away most of the error, and leaves no room for undeclared rounding.
    pub fn leaves_no_doubt(&self) -> bool {
        self.is_striking() || self.is_exact() && self.ratios[0] > 3.0 * self.ratios[1]
    }

    /// The effect has nearly the error's direction and size, whatever it leaves.
    pub fn is_close(&self) -> bool {
        self.cosine >= 0.85 && (0.85..1.15).contains(&self.size)
    }

    /// The effect has the error's direction and size, and leaves about what a right replay may.
    pub fn is_whole(&self) -> bool {
        let is_aligned = self.cosine >= LEAST_COSINE && self.loss < 0.0;
        is_aligned && self.excess <= 1.0 && (0.75..1.35).contains(&(self.cosine / self.size))
    }

    /// As [`Self::is_whole`], with nothing allowed for magnified rounding.
    pub fn is_exact(&self) -> bool {
        let [before, after] = self.ratios.map(|ratio| ratio * ratio);
        self.is_whole() && after <= NOISE_LEFT + FIT_LEFT * before
    }

    /// The device's own rounding tips many values the other way, unless the fault is far coarser.
    pub fn is_alike(&self) -> bool {
        let least = if self.ratios[0] < 5.0 { 0.3 } else { 0.7 };
        self.cosine >= least && (0.6..1.5).contains(&self.size)
    }
}
