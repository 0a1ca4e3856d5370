//! The first steps of a few rows, beside the reference's. That is enough to detect a mistake in
//! capturing, which affects every row from its start.

use super::logits::is_masked;
use super::{Draft, Reading};
use crate::data::Row;
use crate::reference::decoder::Sequence;
use crate::support::Result;
pub use crate::support::kernels::largest;

const ROWS: usize = 4;
pub const STEPS: usize = 12;

pub struct Probe {
    pub row: Row,
    pub expected: Vec<Vec<f32>>,
    /// Empty in a capture of tokens alone.
    pub captured: Vec<Vec<f32>>,
}

impl Probe {
    /// Each step's captured logits, its expected logits, and the tokens that came before it.
    pub fn steps(&self) -> impl Iterator<Item = (&[f32], &[f32], Vec<u32>)> {
        self.captured.iter().zip(&self.expected).enumerate().map(|(step, (captured, expected))| {
            let before = [&self.row.prompt_tokens[..], &self.row.fed()[..step]].concat();
            (&captured[..], &expected[..], before)
        })
    }
}

/// The rows are spread evenly from the first to the last.
pub fn take(draft: &Draft, reading: &Reading) -> Result<Vec<Probe>> {
    let count = draft.rows.len().min(ROWS);
    let indices = || (0..count).map(|n| n * (draft.rows.len() - 1) / (count - 1).max(1));
    let rows = || indices().map(|index| &draft.rows[index]);
    let contexts: Vec<Vec<u32>> = rows().map(Row::context).collect();
    let asked: Vec<Sequence> = (rows().zip(&contexts))
        .map(|(row, context)| {
            let prompt_len = row.prompt_tokens.len();
            Sequence { tokens: &context[..context.len().min(prompt_len + STEPS - 1)], prompt_len }
        })
        .collect();
    let probe = |(index, expected): (usize, Vec<Vec<f32>>)| {
        let steps = expected.len();
        let captured = draft.logits.iter().flat_map(|l| (0..steps).map(|s| l.read(index, s)));
        Ok(Probe {
            captured: captured.collect::<Result<_>>()?,
            expected,
            row: draft.rows[index].clone(),
        })
    };
    indices().zip((reading.reference)(&asked)?).map(probe).collect()
}

/// The straight line that best maps expected logits to captured ones, over usable values.
pub struct Fit {
    pub slope: f32,
    /// The standard deviation of the expected logits.
    pub spread: f32,
    /// The residual after removing a constant offset, as a share of `spread`.
    pub distance: f32,
    /// The residual after removing the fitted slope too.
    pub scaled_distance: f32,
}

pub fn fit(captured: &[f32], expected: &[f32]) -> Fit {
    let pairs = || {
        let usable =
            captured.iter().zip(expected).filter(|(a, _)| a.is_finite() && !is_masked(**a));
        usable.map(|(&a, &e)| (f64::from(a), f64::from(e)))
    };
    let (count, sum_a, sum_e) =
        pairs().fold((0.0, 0.0, 0.0), |s, (a, e)| (s.0 + 1.0, s.1 + a, s.2 + e));
    let centred = pairs().map(|(a, e)| (a - sum_a / count, e - sum_e / count));
    let (aa, ae, ee) =
        centred.fold((0.0, 0.0, 0.0), |s, (a, e)| (s.0 + a * a, s.1 + a * e, s.2 + e * e));
    let root =
        |share: f64| if share.is_nan() { f32::INFINITY } else { share.max(0.0).sqrt() as f32 };
    Fit {
        slope: (ae / ee) as f32,
        spread: root(ee / count),
        distance: root((aa - 2.0 * ae + ee) / ee),
        scaled_distance: root(aa * ee / (ae * ae) - 1.0),
    }
}

/// About 0.05 for a healthy 16-bit device, and 0.5 or more for the logits of another step.
pub fn distance(captured: &[f32], expected: &[f32]) -> f32 {
    fit(captured, expected).distance
}

/// NaN if there are no values.
pub fn median(values: impl Iterator<Item = f32>) -> f32 {
    crate::support::median(values).unwrap_or(f32::NAN)
}
