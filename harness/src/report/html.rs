//! `report.html`. The verdict and findings are plain HTML; a script draws the rows.

use std::cell::LazyCell;

use serde_json::{Value, json};

use super::setup::Setup;
use super::wording::Wording;
use super::{exhibit, location, packing, page, phrases, plot};
use crate::data::{
    Features, Finding, Layers, Measured, Pieces, Report, layers, layers::Block, layers::BlockError,
};
use crate::support::words;

const COLUMNS_OF_SHARED_TEXT: usize = 64;
const LOG_LINES_SHOWN: usize = 40;
const ROWS_LISTED: usize = 200;

pub fn render(
    report: &Report,
    setup: &Setup,
    is_member: bool,
    rows: &[Measured],
    pieces: &Pieces,
) -> String {
    let features = LazyCell::new(|| Features::new(rows, &[]));
    let findings =
        phrases::by_urgency(report).map(|(index, own)| finding(report, index, own, &features));
    let errors = phrases::errors(report).map(|crash| {
        let logs = crash.logs(LOG_LINES_SHOWN).into_iter().map(|log| {
            let link = log.path.map(|path| page::link(["."].into_iter().chain(path.split('/'))));
            json!({"label": log.label, "path": log.path, "link": link, "tail": log.tail.join("\n")})
        });
        json!({
            "batches": crash.batches, "message": words::capitalised(&crash.failure.message),
            "failure": crash.failure, "logs": Vec::from_iter(logs),
        })
    });
    let batches = report.batches.iter().map(|batch| {
        json!({
            "size": batch.batch, "verdict": batch.verdict, "rows": batch.rows,
            "wrong": batch.flagged(), "count": words::count(batch.rows, "row"),
            "has_level": batch.level.is_some(), "note": phrases::batch_note(report, batch),
        })
    });
    let settings = setup.settings.iter().chain(setup.scenario.iter().flatten());
    let data = (!rows.is_empty()).then(|| page::embedded_json(packing::pack(report, rows, pieces)));
    let suite = is_member.then(|| ("Suite", page::link(["..", "..", page::HTML])));
    let has_logits = report.has_logits() || report.findings.iter().any(Finding::has_nan);
    let context = json!({
        "report": report,
        "parents": suite.into_iter().chain(trend_link(report, &[])).collect::<Vec<_>>(),
        "terms": phrases::terms(report),
        "last_pass": last_pass(report),
        "has_logits": has_logits,
        "is_unsettled": report.batches.iter().any(|it| report.is_unsettled(it.batch)),
        "words": Wording::of(report),
        "recordings": phrases::recordings(report),
        "outcome": phrases::outcome(report.verdict, report.passes_as_known()).to_lowercase(),
        "subject": phrases::subject(report),
        "started": phrases::moment(&report.started),
        "findings": findings.collect::<Vec<_>>(),
        "errors": errors.collect::<Vec<_>>(),
        "batches": batches.collect::<Vec<_>>(),
        "quality": phrases::quality(report),
        "near_ties": phrases::near_ties(report),
        "could_miss": phrases::could_miss(report),
        "versions": setup.versions.iter().collect::<Vec<_>>(),
        "settings": settings.collect::<Vec<_>>(),
        "data": data,
    });
    page::render("report.html", context)
}

/// A link to the trend page of the run's history. `to_run` leads from the linking page to the run.
pub fn trend_link(report: &Report, to_run: &[&str]) -> Option<(&'static str, String)> {
    let to_history = report.history.as_ref()?.path.iter().map(String::as_str);
    Some(("Trend", page::link(to_run.iter().copied().chain(to_history).chain([page::TREND]))))
}

pub fn last_pass(report: &Report) -> Option<Value> {
    let (sentence, changes) = phrases::last_pass(report)?;
    Some(json!({"sentence": sentence, "changes": changes}))
}

fn finding(report: &Report, index: usize, finding: &Finding, features: &Features) -> Value {
    let example = phrases::example(report, index);
    let clearest = exhibit::clearest(finding, example.as_ref().map(|it| it.1), features.rows);
    let texts = example.as_ref().map(|(contrast, _)| {
        let shared = words::ending(&contrast.shared, COLUMNS_OF_SHARED_TEXT);
        json!({"shared": shared, "endings": contrast.endings, "note": contrast.note})
    });
    let plot = clearest.and_then(|(flag, row, _)| {
        plot::layout(report, finding, features, packing::clearest_measure(row, Some(flag.step)))
    });
    let rows = finding.rows.iter().take(ROWS_LISTED).map(|row| {
        json!({
            "place": words::capitalised(&phrases::seat(row)), "row": row.row,
            "prompt": row.prompt, "step": row.step, "position": row.position,
            "ratio": row.ratio.map(words::times), "symptom": row.symptom,
        })
    });
    let cut =
        (finding.rows.len() > ROWS_LISTED).then(|| format!(", the first {ROWS_LISTED} listed"));
    let noun = format!("{} row", Wording::of(report).wrong);
    json!({
        "finding": finding,
        "size": phrases::size(report, finding),
        "count": words::count(finding.rows.len(), &noun) + &cut.unwrap_or_default(),
        "rows": rows.collect::<Vec<_>>(),
        "meaning": finding.meaning.as_deref(),
        "jump": clearest.map(|(row, _, step)| json!({"row": row, "step": step})),
        "plot": plot,
        "picture": finding.location.as_ref().and_then(location::picture),
        "no_cause": words::capitalised(location::no_cause(finding)),
        "example": texts,
        "layers": report.layers_of(index).map(layers),
    })
}

fn layers(layers: &Layers) -> Value {
    let cell = |block: &BlockError| {
        json!({
            "layer": block.layer, "own": layers::times(block.own), "total": layers::times(block.total),
            "outside": block.own > layers.limit, "first": Some(*block) == layers.first_bad,
        })
    };
    let line = |kind: Block| {
        let cells: Vec<_> = layers.blocks.iter().filter(|it| it.block == kind).map(cell).collect();
        json!({"name": words::capitalised(kind.name()), "cells": cells})
    };
    let lines = (!layers.blocks.is_empty()).then(|| [Block::Attention, Block::Mlp].map(line));
    json!({"summary": layers.summary, "method": layers.method(), "lines": lines})
}
