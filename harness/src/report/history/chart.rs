//! Where the trend page's chart puts things: runs from left to right, error on a log scale.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::Entry;
use crate::data::ALLOWANCE;

/// Heights are in pixels. Horizontal positions are percentages, so that the chart fits any screen.
const TOP: f32 = 28.0;
/// The room above the scale for runs that gave NaN.
const NAN_LANE: f32 = 20.0;
const BOTTOM: f32 = 170.0;
const DATES_SHOWN: usize = 5;
const LOWEST: f32 = 1.0 / 64.0;

pub(super) fn layout(runs: &[Entry]) -> Value {
    let by_run: Vec<_> = runs.iter().map(Entry::worst_levels).collect();
    let levels = || by_run.iter().flat_map(|run| run.values().copied()).filter(|it| it.is_finite());
    let has_nan = runs.iter().any(|run| !run.nan.is_empty());
    let top = if has_nan { TOP + NAN_LANE } else { TOP };
    let low = levels().fold(0.5, f32::min).max(LOWEST).log2().floor();
    let high = levels().fold(2.0, f32::max).log2().ceil();
    let round = |value: f32| (f64::from(value) * 100.0).round() / 100.0;
    let y = |level: f32| {
        let share = (level.max(LOWEST).log2() - low) / (high - low);
        round((BOTTOM - share * (BOTTOM - top)).max(TOP))
    };
    let width = 100.0 / runs.len() as f32;
    let x = |index: usize| round((index as f32 + 0.5) * width);

    let sizes: BTreeSet<usize> = by_run.iter().flat_map(|run| run.keys().copied()).collect();
    let height = |index: usize, batch: &usize| by_run[index].get(batch).copied().map(y);
    let line = |batch: &usize| {
        let point = |index: usize| Some([x(index), height(index, batch)?]);
        let segments = (1..runs.len()).filter_map(|index| point(index - 1).zip(point(index)));
        json!({"batch": batch, "segments": segments.collect::<Vec<_>>()})
    };
    let column = |index: usize| {
        let points: Vec<_> = sizes.iter().map(|batch| height(index, batch)).collect();
        json!({"x": x(index), "left": round(index as f32 * width), "points": points})
    };
    let stride = ((high - low) / 5.0).ceil() as i32;
    let ticks = (low as i32..=high as i32).filter(|power| power % stride == 0).map(|power| {
        let level = 2f32.powi(power);
        let label = if power < 0 { format!("1/{}×", 1.0 / level) } else { format!("{level}×") };
        json!({"y": y(level), "label": label})
    });
    let ticks = ticks.chain(has_nan.then(|| json!({"y": TOP, "label": "NaN"})));
    let (last, gaps) = (runs.len() - 1, DATES_SHOWN - 1);
    let dated: BTreeSet<usize> = (0..=gaps).map(|place| place * last / gaps).collect();
    let dates = dated.into_iter().map(|index| {
        let (x, anchor) = match index {
            _ if last < gaps => (x(index), "middle"),
            0 => (0.0, "start"),
            _ if index == last => (100.0, "end"),
            _ => (x(index), "middle"),
        };
        json!({"x": x, "anchor": anchor, "label": runs[index].started.get(..10)})
    });
    json!({
        "bottom": BOTTOM, "band": y(ALLOWANCE), "stride": round(width),
        "columns": (0..runs.len()).map(column).collect::<Vec<_>>(),
        "lines": sizes.iter().map(line).collect::<Vec<_>>(),
        "ticks": ticks.collect::<Vec<_>>(),
        "dates": dates.collect::<Vec<_>>(),
    })
}
