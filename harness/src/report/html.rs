//! `report.html`. The verdict and findings are plain HTML; a script draws the rows.

use serde_json::{Value, json};

use super::setup::Setup;
use super::{packing, page, phrases};
use crate::data::{
    Finding, Layers, Measured, Pieces, Report, layers, layers::Block, layers::BlockError,
};
use crate::support::{escape::terminal_line, words};

const COLUMNS_BEFORE_ONSET: usize = 64;
const LOG_LINES_SHOWN: usize = 40;
const ROWS_LISTED: usize = 200;

pub fn render(
    report: &Report,
    setup: &Setup,
    is_member: bool,
    rows: &[Measured],
    pieces: &Pieces,
) -> String {
    let findings = phrases::by_urgency(report).map(|(index, own)| finding(report, index, own));
    let errors = phrases::errors(report).map(|(batches, failure)| {
        let tail = phrases::log_tail(failure, LOG_LINES_SHOWN).join("\n");
        let message = words::capitalised(&failure.message);
        let link = failure.log.as_ref().map(|log| page::link(["."].into_iter().chain(log.split('/'))));
        json!({"batches": batches, "message": message, "failure": failure, "tail": tail, "link": link})
    });
    let batches = report.batches.iter().map(|batch| {
        json!({
            "size": batch.batch, "verdict": batch.verdict, "rows": batch.rows,
            "wrong": batch.flagged(), "count": words::count(batch.rows, "row"),
            "has_level": batch.level.is_some(), "note": phrases::batch_note(batch),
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
        "outcome": phrases::outcome(report.verdict, report.passes_as_known()).to_lowercase(),
        "subject": phrases::subject(report),
        "started": phrases::moment(&report.started),
        "findings": findings.collect::<Vec<_>>(),
        "errors": errors.collect::<Vec<_>>(),
        "batches": batches.collect::<Vec<_>>(),
        "quality": phrases::quality(report),
        "could_miss": phrases::could_miss(report),
        "versions": setup.versions.iter().collect::<Vec<_>>(),
        "settings": settings.collect::<Vec<_>>(),
        "data": data,
    });
    page::render("report.html", context)
}

/// To the trend page of the run's history, by way of the folders that lead to the run's.
pub fn trend_link(report: &Report, to_run: &[&str]) -> Option<(&'static str, String)> {
    let to_history = report.history.as_ref()?.path.iter().map(String::as_str);
    Some(("Trend", page::link(to_run.iter().copied().chain(to_history).chain([page::TREND]))))
}

pub fn last_pass(report: &Report) -> Option<Value> {
    let (sentence, changes) = phrases::last_pass(report)?;
    Some(json!({"sentence": sentence, "changes": changes}))
}

fn finding(report: &Report, index: usize, finding: &Finding) -> Value {
    let example = phrases::example(report, index);
    let earliest =
        || finding.rows.iter().filter(|row| row.row.is_some()).min_by_key(|row| row.step);
    let texts = example.map(|(example, row)| {
        json!({
            "before": words::ending(&terminal_line(&example.before), COLUMNS_BEFORE_ONSET),
            "device": terminal_line(&example.device),
            "reference": terminal_line(&example.reference),
            "note": phrases::example_note(example, row),
        })
    });
    let rows = finding.rows.iter().take(ROWS_LISTED).map(|row| {
        json!({
            "place": format!("Batch {}, slot {}", row.batch, row.slot), "row": row.row,
            "prompt": row.prompt, "step": row.step, "position": row.position,
            "ratio": row.ratio.map(words::times), "symptom": row.symptom,
        })
    });
    let cut =
        (finding.rows.len() > ROWS_LISTED).then(|| format!(", the first {ROWS_LISTED} listed"));
    json!({
        "finding": finding,
        "size": phrases::size(finding),
        "count": words::count(finding.rows.len(), "wrong row") + &cut.unwrap_or_default(),
        "rows": rows.collect::<Vec<_>>(),
        "meaning": finding.meaning.as_deref(),
        "row": example.map(|(_, row)| row).or_else(earliest),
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
