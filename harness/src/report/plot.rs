//! A finding's plot: the error against the feature that bounds its region, such as the prompt's length.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde_json::{Value, json};

use super::packing::Measure;
use super::wording::Wording;
use crate::data::{ALLOWANCE, Feature, FeatureValue, Features, Finding, FlaggedRow, Report};
use crate::support::words;

/// The first of these that a region has is plotted. The maps already show the last two.
const AXES: [(Feature, &str); 8] = [
    (Feature::PromptLength, "Prompt length, in tokens"),
    (Feature::Position, "Position: prompt length plus step"),
    (Feature::SharedPrefix, "Tokens shared with an earlier row"),
    (Feature::Padding, "Pad tokens"),
    (Feature::Turn, "Turn of the conversation"),
    (Feature::Live, "Rows running"),
    (Feature::Slot, "Slot"),
    (Feature::Step, "Step"),
];
/// Heights are in pixels. Horizontal positions are percentages, so that the plot fits any screen.
const TOP: f32 = 22.0;
const BOTTOM: f32 = 122.0;
const NAN_LANE: f32 = 18.0;
/// Values that are closer than this share of the width, in percent, make one dot.
const DOT_SPACING: f32 = 0.4;
/// An axis whose last value is this many times its first is logarithmic.
const LOG_FROM: usize = 32;
const MOST_TICKS: usize = 7;

#[derive(Clone, Copy)]
struct Sample {
    row: usize,
    step: usize,
    value: usize,
    is_wrong: bool,
    /// The error as a multiple of the noise, and infinite for NaN.
    ratio: Option<f32>,
}

struct Axis {
    first: usize,
    last: usize,
}

impl Axis {
    fn is_log(&self) -> bool {
        self.first > 0 && self.last >= LOG_FROM * self.first
    }

    fn x(&self, value: f32) -> f32 {
        let scaled = |value: f32| if self.is_log() { value.ln() } else { value };
        let [first, last] = [self.first, self.last].map(|it| scaled(it as f32));
        3.0 + 94.0 * (scaled(value) - first) / (last - first)
    }

    fn ticks(&self) -> Vec<usize> {
        let ticks = |coarseness: u32| -> Vec<usize> {
            let next = |&tick: &usize| match self.is_log() {
                true => tick.checked_mul(2 << coarseness),
                false => tick.checked_add(1 << coarseness),
            };
            let all = std::iter::successors(Some(usize::from(self.is_log())), next);
            all.take_while(|&it| it <= self.last).filter(|&it| it >= self.first).collect()
        };
        (0..30).map(ticks).find(|ticks| ticks.len() <= MOST_TICKS).unwrap_or_default()
    }
}

/// None if the region has no such feature, or the run had only one value of it.
pub fn layout(
    report: &Report,
    finding: &Finding,
    features: &Features,
    measure: Measure,
) -> Option<Value> {
    let &(feature, name) = AXES.iter().find(|(it, _)| finding.region.contains_key(it))?;
    let has_levels = finding.rows.iter().any(FlaggedRow::has_wrong_logits);
    let mut samples = samples(report, finding, feature, features, measure);
    samples.retain(|it| it.ratio.is_some() || !has_levels);
    let values = || samples.iter().map(|it| it.value);
    let axis = Axis { first: values().min()?, last: values().max()? };
    let mut groups: BTreeMap<(bool, u32), Vec<Sample>> = BTreeMap::new();
    for sample in samples.iter().filter(|_| axis.first < axis.last) {
        let column = (axis.x(sample.value as f32) / DOT_SPACING) as u32;
        groups.entry((sample.is_wrong && has_levels, column)).or_default().push(*sample);
    }
    let dots: Vec<(Sample, f32)> = groups.into_values().map(|it| dot(it, has_levels)).collect();
    dots.first()?;

    let heights = || dots.iter().map(|dot| dot.1).filter(|it| it.is_finite());
    let has_nan = heights().count() < dots.len();
    let top = if has_nan { TOP + NAN_LANE } else { TOP };
    let high = heights().fold(4.0, f32::max).log2().ceil();
    let y = |height: f32| {
        let share =
            if has_levels { (height.log2().max(-1.0) + 1.0) / (high + 1.0) } else { height };
        (BOTTOM - share * (BOTTOM - top)).max(TOP).round()
    };
    let mut levels = vec![(0.0, "0%".to_owned()), (0.5, "50%".into()), (1.0, "100%".into())];
    if has_levels {
        let powers = (0..=high as i32).step_by((high / 4.0).ceil() as usize);
        levels = powers.map(|power| 2f32.powi(power)).map(|it| (it, format!("{it}×"))).collect();
        levels.extend(has_nan.then(|| (f32::INFINITY, "NaN".into())));
    }
    let x = |value: f32| format!("{:.1}%", axis.x(value));
    let term = &finding.region[&feature];
    let edges = [(term.from, "from", -0.5), (term.to, "up to", 0.5)].into_iter().filter_map(
        |(value, word, side)| {
            let at = value
                .map(|it| it as f32 + side)
                .filter(|at| (axis.first as f32..axis.last as f32).contains(at))?;
            let is_left =
                if term.from.and(term.to).is_some() { side < 0.0 } else { axis.x(at) > 50.0 };
            Some(json!({"x": x(at), "label": format!("{word} {}", value?), "is_left": is_left}))
        },
    );
    let wording = Wording::of(report);
    let described = |&(Sample { row, step, value, is_wrong, .. }, height): &(Sample, f32)| json!({"x": x(value as f32), "y": y(height), "wrong": is_wrong, "value": value, "row": row, "step": step});
    Some(json!({
        "title": match has_levels {
            true => format!("{} / rounding noise", words::capitalised(wording.error)),
            false => format!("Share of {} rows", wording.wrong),
        },
        "axis": name, "bottom": BOTTOM, "band": has_levels.then(|| y(ALLOWANCE)),
        "levels": Vec::from_iter(levels.into_iter().map(|(height, label)| (y(height), label))),
        "ticks": Vec::from_iter(axis.ticks().into_iter().map(|tick| (x(tick as f32), tick))),
        "edges": Vec::from_iter(edges),
        "dots": Vec::from_iter(dots.iter().map(described)),
    }))
}

/// The steps that meet the region's other terms, so that only `feature` sets right and wrong apart.
fn samples(
    report: &Report,
    finding: &Finding,
    feature: Feature,
    features: &Features,
    measure: Measure,
) -> Vec<Sample> {
    let onsets =
        HashMap::<_, _>::from_iter(finding.rows.iter().filter_map(|it| Some((it.row?, it.step))));
    let local = report.findings.iter().filter(|it| !it.uniform).flat_map(|it| &it.rows);
    let flagged =
        HashSet::<_>::from_iter(local.filter(|it| it.has_wrong_logits()).filter_map(|it| it.row));
    let mut others = finding.region.clone();
    // A saved run does not say which ids are special.
    others.retain(|&other, _| other != feature && other != Feature::SpecialTokens);
    let mut samples = Vec::new();
    for (row, measured) in features.rows.iter().enumerate() {
        let is_control = !flagged.contains(&row) && !report.is_unsettled(measured.row.batch);
        if !onsets.contains_key(&row) && !is_control {
            continue;
        }
        for step in features.steps_in(&others, row) {
            let Some(own) = measured.steps.get(step) else { continue };
            let value = features.number(feature, row, step);
            let is_inside = !feature.changes_along_a_row()
                || finding.region[&feature].holds(&FeatureValue::Number(value));
            let is_wrong = is_inside && onsets.get(&row).is_some_and(|&onset| step >= onset);
            let ratio = own.errors.map(|errors| measure.1(&errors).ratio());
            let ratio = ratio.or(own.non_finite.then_some(f32::INFINITY));
            samples.push(Sample { row, step, value, is_wrong, ratio });
        }
    }
    samples
}

/// A step that stands for the group, and the dot's height: the median error, or else the share of wrong rows.
fn dot(mut group: Vec<Sample>, has_levels: bool) -> (Sample, f32) {
    if has_levels {
        group.sort_by(|a, b| a.ratio.partial_cmp(&b.ratio).unwrap_or(std::cmp::Ordering::Equal));
        let median = group[group.len() / 2];
        return (median, median.ratio.unwrap_or_default());
    }
    let rows = |only_wrong: bool| {
        HashSet::<_>::from_iter(
            group.iter().filter(|it| it.is_wrong || !only_wrong).map(|it| it.row),
        )
        .len() as f32
    };
    (*group.iter().find(|it| it.is_wrong).unwrap_or(&group[0]), rows(true) / rows(false))
}
