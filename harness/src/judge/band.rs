//! Each step's log-ratio of error to noise, and how much of it a healthy device shows.

use statrs::distribution::{ContinuousCDF, StudentsT};

use crate::data::{ALLOWANCE, Errors, Gauge, Measured};
use crate::support::median;

/// A control can tighten the band, but never below the twin itself by more than chance.
const TIGHTEST_ALLOWANCE: f32 = 1.1;
/// A row's steps share the rounding of its cache. This is the scatter that they share, as a
/// part of the scatter between them.
const ROW_SHARE: f32 = 0.4;
/// Healthy scatter has heavier tails than a normal distribution's.
const TAIL_FREEDOM: f64 = 30.0;
/// Errors far below the noise are all equally good, and must not offset bad steps.
const LOWEST: f32 = -1.0;

pub type Channel = fn(&Errors) -> Gauge;
pub const CHANNELS: [Channel; 3] = [|e| e.head, |e| e.plain, |e| e.peak];

/// One channel's log-ratios for every row.
pub struct Band {
    /// By row, then step. None where a step says nothing.
    pub signals: Vec<Vec<Option<f32>>>,
    /// The standard deviation of a healthy step about its row's level.
    scatter: f32,
    /// By row: the highest level that is still healthy.
    pub ceilings: Vec<f32>,
}

/// How many standard deviations a test may reach by chance, if `tests` share `budget` (Bonferroni).
pub fn critical_value(budget: f64, tests: usize) -> f32 {
    let each = (budget / tests.max(1) as f64).clamp(1e-15, 0.25);
    StudentsT::new(0.0, 1.0, TAIL_FREEDOM).map_or(f32::MAX, |t| -t.inverse_cdf(each) as f32)
}

impl Band {
    pub fn new(rows: &[Measured], channel: Channel, accepted_level: Option<f32>) -> Self {
        let signals: Vec<_> = rows.iter().map(|row| signal(row, channel)).collect();
        let mut band = Self { scatter: scatter(&signals), signals, ceilings: Vec::new() };
        let tighten = |control: Option<f32>| {
            let allowed = control.map_or(ALLOWANCE, |level| level * ALLOWANCE);
            allowed.clamp(TIGHTEST_ALLOWANCE, ALLOWANCE).ln()
        };
        let alone = rows.iter().zip(&band.signals).filter(|(row, _)| row.row.batch == 1);
        let alone: Vec<f32> =
            alone.flat_map(|(_, signal)| signal.iter().flatten().copied()).collect();
        let alone = median(alone.iter().copied()).filter(|_| alone.len() >= 64).map(f32::exp);
        let ceiling = |row: &Measured| {
            tighten(accepted_level).min(tighten(alone.filter(|_| row.row.batch > 1)))
        };
        band.ceilings = rows.iter().map(ceiling).collect();
        band
    }

    /// The standard deviation of a healthy row's mean over `steps` steps.
    pub fn deviation(&self, steps: usize) -> f32 {
        self.scatter * (ROW_SHARE * ROW_SHARE + 1.0 / steps as f32).sqrt()
    }
}

fn signal(row: &Measured, channel: Channel) -> Vec<Option<f32>> {
    let gauges = || row.steps.iter().map(|s| s.errors.as_ref().map(channel));
    // The twin is one draw of the noise. Where it was lucky, the row's usual noise is the better guess.
    let usual = median(gauges().flatten().map(|gauge| gauge.noise)).unwrap_or(0.0);
    let log_ratio = |gauge: Gauge| (gauge.error / gauge.noise.max(0.8 * usual)).ln().max(LOWEST);
    gauges().map(|gauge| gauge.map(log_ratio)).collect()
}

/// From differences between neighbouring steps, which a lasting fault hardly changes.
fn scatter(signals: &[Vec<Option<f32>>]) -> f32 {
    /// The median size of the difference of two standard normal draws.
    const MEDIAN_DIFFERENCE: f32 = 0.954;
    const WITHOUT_DATA: f32 = 0.4;
    let pairs = signals.iter().flat_map(|signal| signal.windows(2));
    let mut jumps: Vec<f32> = pairs.filter_map(|pair| Some((pair[0]? - pair[1]?).abs())).collect();
    // Rows that repeat each other add no knowledge.
    jumps.sort_by(f32::total_cmp);
    jumps.dedup();
    let trust = jumps.len() as f32 / (jumps.len() as f32 + 20.0);
    let measured = median(jumps).map_or(0.0, |jump| jump / MEDIAN_DIFFERENCE);
    (trust * measured + (1.0 - trust) * measured.max(WITHOUT_DATA)).clamp(0.08, 0.7)
}
