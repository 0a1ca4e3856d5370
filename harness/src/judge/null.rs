//! How far above its limit a healthy device's error may lie by chance, in one step and in one prompt.
//!
//! Everything here comes from the twin and from healthy engines, never from the error under test.
//! The figures were fitted to transformers on the scorecard's tuning set.

use statrs::distribution::{ContinuousCDF, FisherSnedecor, Normal};

use crate::data::{Measured, Step, TYPICAL_DRAW};
use crate::support::median;

/// The standard deviation of a step's log-ratio to the twin. Trained dense models have up to this.
const LEAST_SCATTER: f32 = 0.22;
/// A prompt's steps share the rounding of its cache, which scatters by this share of a step's.
const PROMPT_SCATTER: f32 = 0.45;
/// The share of steps that spike. The chance of a larger spike falls with the cube of its size.
const SPIKES: f64 = 0.003;
/// Without experts, spikes beyond this many limits die out far faster. None above 3 has been seen.
const LARGEST_SPIKE: f64 = 8.0;
/// The chance of another expert at a near-tie, and of its mark on the whole of some prompt.
pub const FLIP: f64 = 0.15;
/// The same, as a share of that, for a step that an earlier flip reaches through the cache,
pub const LATER_FLIP: f64 = 0.4;
/// and what a flip then typically leaves of its size in all of a prompt's steps.
const LASTING_SHARE: f32 = 0.3;
/// How many earlier tokens' flips count.
const REACH_IN_TOKENS: f32 = 30.0;
/// The standard deviation of the logarithm of a flip's size.
const FLIP_SCATTER: f64 = 0.5;

/// What a step's error is made of.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Class {
    /// The independent values that the device gave, if they are few.
    pub values: Option<usize>,
    pub is_lone: bool,
    pub is_near_tie: bool,
}

impl Class {
    pub const FULL: Self = Self { values: None, is_lone: false, is_near_tie: false };

    pub fn of(step: &Step) -> Self {
        // Taking off their mean uses up one value. Rounding down keeps the classes few.
        let values = |count: usize| 1 << (count - 1).max(1).ilog2();
        let listed = Some(step.sparse_errors.len()).filter(|&count| count > 0);
        Self { values: listed.map(values), is_lone: step.is_lone(), is_near_tie: step.is_fragile() }
    }
}

#[derive(Clone, Copy)]
pub struct Null {
    /// The standard deviations of the log-ratio, for a step and for a prompt.
    pub scatter: f32,
    pub prompt_scatter: f32,
    flips: Option<Flips>,
}

/// A healthy device sometimes picks another expert than the reference, and so does the twin.
#[derive(Clone, Copy)]
struct Flips {
    /// As a multiple of the limit.
    size: f32,
    /// The chance that some near-tie precedes a step.
    reach: f64,
}

impl Null {
    pub const PLAIN: Self = Self {
        scatter: LEAST_SCATTER,
        prompt_scatter: PROMPT_SCATTER * LEAST_SCATTER,
        flips: None,
    };

    /// `limit` is the typical one, as a multiple of the twin.
    pub fn of_twin(rows: &[Measured], limit: f32) -> Self {
        let scatter =
            scatter(rows.iter().map(|row| &row.steps[..]), |step| Some(step.errors?.head.noise));
        let steps = || rows.iter().flat_map(|row| &row.steps);
        let flips = steps().find_map(|step| step.near_tie).and_then(|tie| {
            let noise = median(steps().filter_map(|it| Some(it.errors?.head.noise / it.spread)))?;
            let margin = median(steps().filter_map(|step| Some(step.near_tie?.margin)))?;
            let reach = f64::from(REACH_IN_TOKENS * noise / margin).min(1.0);
            Some(Flips { size: tie.swing / noise / limit, reach })
        });
        // Much of the twin's scatter is the step's own sensitivity, which the device shares.
        let own = (0.75 * scatter).max(LEAST_SCATTER);
        let scatter = if flips.is_some() { scatter.max(own) } else { own };
        Self { scatter, prompt_scatter: PROMPT_SCATTER * own, flips }
    }

    /// The chance that a step of a device at the limit errs by more than `times` the limit.
    pub fn step_tail(&self, times: f32, class: Class) -> f64 {
        let times = if class.is_lone { times * TYPICAL_DRAW } else { times };
        let size = f64::from(times).max(1.0);
        let beyond = if self.flips.is_none() { (size / LARGEST_SPIKE).powi(6) } else { 0.0 };
        let spikes = SPIKES / size.powi(3) / (1.0 + beyond);
        let flips = self.flips.map_or(0.0, |Flips { size, reach }| {
            FLIP * if class.is_near_tie { 1.0 } else { LATER_FLIP * reach }
                * flip_tail(times / size)
        });
        let rounding = rounding_tail(times, self.scatter, class.values);
        rounding + (1.0 - rounding) * (spikes + flips)
    }

    /// The same for the typical step of a prompt.
    pub fn prompt_tail(&self, times: f32) -> f64 {
        let flips = self.flips.map_or(0.0, |Flips { size, reach }| {
            FLIP * reach * flip_tail(times / size / LASTING_SHARE)
        });
        (rounding_tail(times, self.prompt_scatter, None) + flips).clamp(f64::MIN_POSITIVE, 1.0)
    }
}

/// Error and noise are each a sum of squares, so the square of their ratio has an F distribution.
fn rounding_tail(times: f32, scatter: f32, values: Option<usize>) -> f64 {
    let variance = f64::from(scatter).powi(2);
    let own = variance + values.map_or(0.0, |count| 1.0 / count as f64);
    let ratio = FisherSnedecor::new(own.recip(), variance.recip());
    ratio.map_or(1.0, |it| it.sf(f64::from(times).powi(2).min(1e30)))
}

fn flip_tail(times: f32) -> f64 {
    Normal::standard().sf(f64::from(times).max(1e-30).ln().min(60.0) / FLIP_SCATTER)
}

/// The standard deviation of the logarithm of `value`, from neighbouring steps.
pub fn scatter<'s>(
    rows: impl Iterator<Item = &'s [Step]>,
    value: impl Fn(&Step) -> Option<f32>,
) -> f32 {
    /// The median size of the difference of two standard normal draws.
    const MEDIAN_DIFFERENCE: f32 = 0.954;
    let pairs = rows.flat_map(|steps| steps.windows(2));
    let jumps = pairs.filter_map(|pair| Some((value(&pair[0])? / value(&pair[1])?).ln().abs()));
    median(jumps.filter(|jump| jump.is_finite()))
        .map_or(0.0, |jump| jump / MEDIAN_DIFFERENCE)
        .min(1.0)
}
