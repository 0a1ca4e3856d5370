//! Where the trend page's chart puts things: runs from left to right, error on a log scale.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::Entry;
use crate::data::ALLOWANCE;

/// The plot's edges, inside the view box of `trend.html`.
const LEFT: f32 = 48.0;
const RIGHT: f32 = 990.0;
const TOP: f32 = 28.0;
const BOTTOM: f32 = 170.0;
const DATES_SHOWN: usize = 7;
const LOWEST: f32 = 1.0 / 64.0;

pub(super) fn layout(runs: &[Entry]) -> Value {
    let levels = || runs.iter().flat_map(|run| run.levels.values().copied());
    let low = levels().fold(0.5, f32::min).max(LOWEST).log2().floor();
    let high = levels().fold(2.0, f32::max).log2().ceil();
    let round = |value: f32| (f64::from(value) * 10.0).round() / 10.0;
    let y = |level: f32| {
        round(BOTTOM - (level.max(LOWEST).log2() - low) / (high - low) * (BOTTOM - TOP))
    };
    let x = |index: usize| round(LEFT + (index as f32 + 0.5) / runs.len() as f32 * (RIGHT - LEFT));

    let sizes: BTreeSet<usize> = runs.iter().flat_map(|run| run.levels.keys().copied()).collect();
    let line = |batch: &usize| {
        let point = |(index, run): (usize, &Entry)| Some([x(index), y(*run.levels.get(batch)?)]);
        json!({"batch": batch, "points": runs.iter().enumerate().filter_map(point).collect::<Vec<_>>()})
    };
    let stride = ((high - low) / 5.0).ceil() as i32;
    let ticks = (low as i32..=high as i32).filter(|power| power % stride == 0).map(|power| {
        let level = 2f32.powi(power);
        json!({"y": y(level), "label": if power < 0 { format!("1/{}", 1.0 / level) } else { level.to_string() }})
    });
    let dates = runs.iter().enumerate().step_by(runs.len().div_ceil(DATES_SHOWN));
    let dates = dates.map(|(index, run)| json!({"x": x(index), "label": run.started.get(..10)}));
    json!({
        "left": LEFT, "right": RIGHT, "top": TOP, "bottom": BOTTOM, "band": y(ALLOWANCE),
        "xs": (0..runs.len()).map(x).collect::<Vec<_>>(),
        "lines": sizes.iter().map(line).collect::<Vec<_>>(),
        "ticks": ticks.collect::<Vec<_>>(),
        "dates": dates.collect::<Vec<_>>(),
    })
}
