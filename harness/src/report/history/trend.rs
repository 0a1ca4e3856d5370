//! The trend page: for each series, the runs on which the error rose, and what changed then.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::entry::{Entry, Found};
use super::{changes, chart};
use crate::data::{Manifest, Verdict};
use crate::report::diff::has_moved;
use crate::report::{HTML, page, phrases};
use crate::support::words;

const RUNS_SHOWN: usize = 120;
const MARKS_SHOWN: usize = 5;
/// The usual error is taken from the first runs since it last moved, so a slow climb shows too.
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
    let Some(previous) = earlier.last() else { return Vec::new() };
    let compared = earlier.iter().rfind(|run| run.has_result());
    let before = &compared.unwrap_or(previous).findings;
    let is_new = |found: &&Found| !before.iter().any(|old| old.outline().covers(&found.outline()));
    let mut news: Vec<String> = run.findings.iter().filter(is_new).map(sentence).collect();
    if !run.has_result() && run.verdict != previous.verdict {
        news.push(run.summary.clone());
    }
    news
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
    let latest = |runs: &[Entry]| runs[runs.len() - 1].verdict;
    all.sort_by_key(|runs| std::cmp::Reverse(latest(runs)));
    let context = json!({
        "verdict": all.first().map_or(Verdict::Inconclusive, |runs| latest(runs)),
        "passing": all.iter().filter(|runs| latest(runs) == Verdict::Pass).count(),
        "series": all.iter().enumerate().map(|(number, runs)| series(dir, number, runs)).collect::<Vec<_>>(),
        "unreadable": unreadable,
    });
    page::render("trend.html", context)
}

fn series(dir: &Path, number: usize, runs: &[Entry]) -> Value {
    let setbacks = setbacks(runs);
    let first = runs.len().saturating_sub(RUNS_SHOWN);
    let marked: Vec<usize> = (first..runs.len()).filter(|&i| !setbacks[i].is_empty()).collect();
    let describe = |index: usize| {
        let run = &runs[index];
        let earlier = &runs[..index];
        let base = earlier.iter().rfind(|run| run.has_result()).or(earlier.last()).unwrap_or(run);
        let changes = changes::between(base, run);
        let role = if base.verdict == Verdict::Pass { "the last pass, " } else { "" };
        let levels = run
            .levels
            .iter()
            .map(|(batch, &level)| format!("batch {batch}: {}", words::level(level)));
        json!({
            "id": format!("run-{number}-{index}"),
            "title": run.title(),
            "base": format!("{role}{}", base.title()),
            "verdict": run.verdict,
            "summary": run.summary,
            "findings": run.findings.iter().map(sentence).collect::<Vec<_>>(),
            "levels": levels.collect::<Vec<_>>(),
            "mark": marked.binary_search(&index).ok().map(|place| place + 1),
            "setbacks": setbacks[index],
            "changes": changes.iter().map(ToString::to_string).collect::<Vec<_>>(),
            "link": link(dir, run),
        })
    };
    let described: Vec<Value> = (first..runs.len()).map(describe).collect();
    let marks = marked.iter().rev().take(MARKS_SHOWN).map(|index| &described[index - first]);
    json!({
        "name": runs[0].series,
        "backend": phrases::backend(&runs[0].series.backend),
        "count": words::count(runs.len(), "run"),
        "marks": marks.collect::<Vec<_>>(),
        "chart": chart::layout(&runs[first..]),
        "runs": described,
    })
}

/// To the run's report, unless its folder is gone or now holds a later run.
fn link(dir: &Path, entry: &Entry) -> Option<String> {
    (Manifest::read(&dir.join(entry.run.iter().collect::<PathBuf>())).ok()?.started
        == entry.started)
        .then(|| page::link(entry.run.iter().map(String::as_str).chain([HTML])))
}
