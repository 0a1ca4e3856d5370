//! What the reference and the twin say of one position, whichever rows reach it.

use crate::data::{Dtype, Harm};
use crate::support::{
    Quadrature, kernels, kernels::dot, kernels::log_total_and_entropy, simd, vectors,
    vectors::centre_errors, vectors::peak, vectors::rms_about,
};

/// How many of the best tokens are kept: as many as servers give log-probabilities for.
const TOP: usize = 20;
/// An f32 twin is the reference itself, so the order of sums needs a floor, as a share of the
/// logits' spread. It is several times what independent f32 engines differ by.
const SUMMATION_FLOOR: f32 = 1e-4;
/// The position at which rounding RoPE's angles in f32 has doubled the floor.
const FLOOR_DOUBLES_AT: f32 = 1024.0;
/// Stands in for a twin that overflowed: about what bf16 costs, as a share of the spread.
const NOISE_WITHOUT_TWIN: f32 = 0.03;
/// The largest of a vocabulary's worth of errors, as a multiple of their root mean square.
pub const PEAK_TO_RMS: f32 = 4.5;

pub struct Expected<'a> {
    pub logits: &'a [f32],
    pub top: Vec<(u32, f32)>,
    pub spread: f32,
    pub log_total: f32,
    pub entropy: f32,
    /// The twin's error at each id. Empty without a twin.
    pub twin_errors: &'a [f32],
    floor: f32,
    pub plain_noise: f32,
    pub head_noise: f32,
    pub peak_noise: f32,
    /// The twin's noise among the best tokens, whose order decides picks.
    pub top_noise: f32,
    /// Much of the twin's error arose in the head, so `head_noise` needs an exact projection.
    pub needs_projection: bool,
    /// The share of white noise's power that falls in the head's column space.
    pub head_share: f32,
    /// What [`Self::divergence`] gives for the twin.
    twin_divergence: [f32; 2],
}

/// The twin's logits, and its hidden state's error in the head's coordinates.
pub struct Twin<'a> {
    /// Overwritten in place with the twin's errors.
    pub logits: &'a mut [f32],
    pub drift: &'a [f32],
}

impl<'a> Expected<'a> {
    pub fn new(logits: &'a [f32], twin: Option<Twin<'a>>, hidden: usize, position: usize) -> Self {
        let spread = rms_about(logits, vectors::mean(logits));
        let (log_total, entropy) = log_total_and_entropy(logits);

        let mut floor = SUMMATION_FLOOR * spread * (1.0 + position as f32 / FLOOR_DOUBLES_AT)
            + 4.0 * Dtype::F32.ulp(peak(logits))
            + 1e-9;
        let (mut drift_power, mut twin_errors) = (0.0, &[][..]);
        match twin {
            Some(twin) if vectors::all_finite(twin.logits) => {
                centre_errors(twin.logits, logits);
                twin_errors = twin.logits;
                drift_power = dot(twin.drift, twin.drift) / logits.len() as f32;
            }
            Some(_) => floor += NOISE_WITHOUT_TWIN * spread,
            None => {}
        }
        // What the hidden state does not explain is the head's own rounding, taken here as white.
        let plain = rms_about(twin_errors, 0.0);
        let head_share = (hidden as f32 / logits.len() as f32).min(1.0);
        let head_power = drift_power + (plain * plain - drift_power).max(0.0) * head_share;
        let mut expected = Self {
            logits,
            top: vectors::top(logits, TOP),
            spread,
            log_total,
            entropy,
            floor,
            plain_noise: plain.in_quadrature(floor),
            head_noise: head_power.sqrt().in_quadrature(floor),
            peak_noise: peak(twin_errors).in_quadrature(floor * PEAK_TO_RMS),
            top_noise: 0.0,
            head_share,
            needs_projection: plain * plain > 1.4 * drift_power,
            twin_errors,
            twin_divergence: [0.0; 2],
        };
        expected.twin_divergence = expected.divergence(twin_errors);
        expected.top_noise = expected.noise_among(expected.top.iter().map(|&(id, _)| id));
        expected
    }

    /// `coordinates` are those of `twin_errors` in the head's column space.
    pub fn set_projection(&mut self, coordinates: &[f32]) {
        let power = dot(coordinates, coordinates) / self.logits.len() as f32;
        self.head_noise = power.sqrt().in_quadrature(self.floor);
    }

    /// The twin's error over just these ids.
    pub fn noise_among(&self, ids: impl Iterator<Item = u32>) -> f32 {
        let errors: Vec<f32> =
            ids.filter_map(|id| self.twin_errors.get(id as usize)).copied().collect();
        rms_about(&errors, vectors::mean(&errors)).in_quadrature(self.floor)
    }

    /// The KL divergence that these errors make, and how far they raise the log of the softmax's sum.
    fn divergence(&self, errors: &[f32]) -> [f32; 2] {
        let total = self.log_total;
        let [mean, sum] = simd::widest(
            #[inline(always)]
            || {
                [
                    kernels::sum_pairs(
                        self.logits,
                        errors,
                        #[inline(always)]
                        |logit, error| kernels::exp(logit - total) * error,
                    ),
                    kernels::sum_pairs(
                        self.logits,
                        errors,
                        #[inline(always)]
                        |logit, error| kernels::exp((logit - total + error).min(60.0)),
                    ),
                ]
            },
        );
        let rise = if errors.is_empty() { 0.0 } else { sum.max(f32::MIN_POSITIVE).ln() };
        [(rise - mean).max(0.0), rise]
    }

    /// The effect of `errors` on the model's output, or of the twin's errors if there are none.
    /// `forced` is the next token fed.
    pub fn harm(&self, errors: Option<(&[f32], u32)>, forced: Option<u32>) -> Harm {
        let error = |errors: &[f32], id: u32| errors.get(id as usize).copied().unwrap_or(0.0);
        let ([kl, rise], errors, best) = match errors {
            Some((errors, best)) => (self.divergence(errors), errors, best),
            None => {
                let own = |&(id, logit): &(u32, f32)| logit + error(self.twin_errors, id);
                let best = self.top.iter().rev().max_by(|a, b| own(a).total_cmp(&own(b)));
                (self.twin_divergence, self.twin_errors, best.map_or(0, |it| it.0))
            }
        };
        let agrees = self.logits.get(best as usize) == Some(&self.best_logit());
        Harm { kl, loss: forced.map_or(kl, |id| rise - error(errors, id)), agrees }
    }

    pub fn best_logit(&self) -> f32 {
        self.top.first().map_or(0.0, |&(_, logit)| logit)
    }
}
