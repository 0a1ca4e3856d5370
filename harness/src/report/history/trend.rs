//! The trend page: for each series, the runs on which the error rose, and what changed then.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde_json::{Value, json};

use super::entry::{Entry, Found};
use super::links::Links;
use super::{changes, chart};
use crate::data::Verdict;
use crate::report::diff::has_moved;
use crate::report::{page, phrases};
use crate::support::words;

const RUNS_SHOWN: usize = 120;
/// Older marks are folded away, unless their failure still stands.
const MARKS_OPEN: usize = 5;
/// The usual error is the median of the first runs after its last change, so a slow climb shows too.
const RUNS_THAT_SET_THE_USUAL: usize = 7;

/// For each run, how it is worse than the runs before it, in sentences.
pub(super) fn setbacks(runs: &[Entry]) -> Vec<Vec<String>> {
    let mut settled: BTreeMap<usize, Vec<f32>> = BTreeMap::new();
    let mut all = Vec::new();
    for (index, run) in runs.iter().enumerate() {
        let mut rises = Vec::new();
        for (&batch, &level) in &run.levels {
            let since = settled.entry(batch).or_default();
            since.sort_by(f32::total_cmp);
            let usual = since.get(since.len() / 2).copied().unwrap_or(level);
            if has_moved(usual, level) {
                since.clear();
                let [from, to] = [usual, level].map(words::level);
                rises.extend(
                    (level > usual).then(|| format!("from {from} to {to} at batch {batch}")),
                );
            }
            if since.len() < RUNS_THAT_SET_THE_USUAL {
                since.push(level);
            }
        }
        let mut news = news(&runs[..index], run);
        // A new finding has a size of its own, which the median of all rows would contradict.
        if !rises.is_empty() && (news.is_empty() || run.findings.is_empty()) {
            news.insert(0, format!("The typical error rose {}", words::list(rises)));
        }
        all.push(news);
    }
    all
}

/// A fault in a few rows leaves the typical error where it was, so findings count too.
fn news(earlier: &[Entry], run: &Entry) -> Vec<String> {
    let before = earlier.iter().rfind(|run| run.has_result()).map_or(&[][..], |run| &run.findings);
    let is_new = |found: &&Found| !before.iter().any(|old| old.outline().covers(&found.outline()));
    let mut news: Vec<String> = run.findings.iter().filter(is_new).map(sentence).collect();
    if !run.has_result() && earlier.last().is_none_or(|previous| run.verdict != previous.verdict) {
        news.push(run.summary.clone());
    }
    news
}

/// The runs in which the latest run's findings and errors began.
pub(super) fn standing(runs: &[Entry]) -> BTreeSet<usize> {
    let judged = || runs.iter().enumerate().rev().filter(|(_, run)| run.has_result());
    let began = |found: &Found| {
        let has_it = |run: &Entry| {
            run.findings.iter().any(|earlier| earlier.outline().is_same_fault(&found.outline()))
        };
        judged().take_while(|(_, run)| has_it(run)).last().map(|(index, _)| index)
    };
    let unjudged = runs.iter().rev().take_while(|run| !run.has_result()).count();
    let findings = judged().take(1).flat_map(|(_, run)| &run.findings);
    findings.filter_map(began).chain((unjudged > 0).then(|| runs.len() - unjudged)).collect()
}

fn sentence(found: &Found) -> String {
    phrases::tagged(
        &found.summary,
        found.cause.as_deref(),
        found.size.as_deref(),
        found.known.as_deref(),
    )
}

pub(super) fn render(dir: &Path, entries: &[Entry], unreadable: &[String]) -> String {
    let mut all: Vec<&[Entry]> = entries.chunk_by(|a, b| a.series == b.series).collect();
    all.sort_by_key(|runs| {
        std::cmp::Reverse(runs.last().map(|it| (it.verdict, it.passes_as_known())))
    });
    let latest = || all.iter().filter_map(|runs| runs.last());
    let passing = latest().filter(|run| run.verdict == Verdict::Pass).count();
    let known = match latest().filter(|run| run.passes_as_known()).count() {
        0 => String::new(),
        known => format!(", {known} of them with known failures"),
    };
    let context = json!({
        "outcome": latest().next().map_or("inconclusive".into(), Entry::outcome),
        "headline": format!("{passing} of {} series passed their latest run{known}", all.len()),
        "series": all.iter().enumerate().map(|(number, runs)| series(dir, number, runs)).collect::<Vec<_>>(),
        "unreadable": unreadable,
    });
    page::render("trend.html", context)
}

fn series(dir: &Path, number: usize, runs: &[Entry]) -> Value {
    let (setbacks, standing) = (setbacks(runs), standing(runs));
    let first = runs.len().saturating_sub(RUNS_SHOWN);
    let is_marked = |&i: &usize| !setbacks[i].is_empty() && (i >= first || standing.contains(&i));
    let marked: Vec<usize> = (0..runs.len()).filter(is_marked).collect();
    let links = Links::new(dir, runs);
    let describe = |index: usize| {
        let (run, earlier) = (&runs[index], &runs[..index]);
        let base = earlier.iter().rfind(|run| run.has_result()).or(earlier.last());
        let changes = base.map_or(Vec::new(), |base| changes::between(base, run));
        let level = |(batch, level): (usize, f32)| match level.is_finite() {
            true => format!("batch {batch}: {}", words::level(level)),
            false => format!("batch {batch}: NaN"),
        };
        json!({
            "id": format!("run-{number}-{index}"),
            "title": run.title(),
            "base": base.map(|base| format!("{}{}", role(base), base.title())),
            "outcome": run.outcome(),
            "summary": run.summary,
            "findings": run.findings.iter().map(sentence).collect::<Vec<_>>(),
            "levels": run.worst_levels().into_iter().map(level).collect::<Vec<_>>(),
            "mark": marked.binary_search(&index).ok().map(|place| place + 1),
            "stands": standing.contains(&index),
            "setbacks": setbacks[index],
            "changes": changes.iter().map(ToString::to_string).collect::<Vec<_>>(),
            "link": links.to(run),
        })
    };
    let newest = &marked[marked.len().saturating_sub(MARKS_OPEN)..];
    let (open, folded): (Vec<usize>, Vec<usize>) =
        marked.iter().rev().partition(|index| newest.contains(index) || standing.contains(index));
    json!({
        "name": runs[0].series,
        "backend": phrases::backend(&runs[0].series.backend),
        "count": words::count(runs.len(), "run"),
        "marks": open.into_iter().map(describe).collect::<Vec<_>>(),
        "older_marks": folded.into_iter().map(describe).collect::<Vec<_>>(),
        "chart": chart::layout(&runs[first..]),
        "runs": (first..runs.len()).map(describe).collect::<Vec<_>>(),
    })
}

/// Introduces the run that a mark is compared with.
fn role(base: &Entry) -> &'static str {
    match base.verdict {
        Verdict::Pass if base.passes_as_known() => "the last run with only known failures, ",
        Verdict::Pass => "the last pass, ",
        _ => "",
    }
}
