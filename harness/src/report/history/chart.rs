//! Where the trend page's chart puts things: runs from left to right, error on a log scale.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::Entry;
use crate::data::ALLOWANCE;

/// In pixels. Across the chart, places are percentages, so that every run fits any screen.
const TOP: f32 = 28.0;
const BOTTOM: f32 = 170.0;
const DATES_SHOWN: usize = 5;
const LOWEST: f32 = 1.0 / 64.0;

pub(super) fn layout(runs: &[Entry]) -> Value {
    let levels = || runs.iter().flat_map(|run| run.levels.values().copied());
    let low = levels().fold(0.5, f32::min).max(LOWEST).log2().floor();
    let high = levels().fold(2.0, f32::max).log2().ceil();
    let round = |value: f32| (f64::from(value) * 100.0).round() / 100.0;
    let y = |level: f32| {
        round(BOTTOM - (level.max(LOWEST).log2() - low) / (high - low) * (BOTTOM - TOP))
    };
    let width = 100.0 / runs.len() as f32;
    let x = |index: usize| round((index as f32 + 0.5) * width);

    let sizes: BTreeSet<usize> = runs.iter().flat_map(|run| run.levels.keys().copied()).collect();
    let height = |index: usize, batch: &usize| runs[index].levels.get(batch).copied().map(y);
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
        json!({"y": y(level), "label": if power < 0 { format!("1/{}", 1.0 / level) } else { level.to_string() }})
    });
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
