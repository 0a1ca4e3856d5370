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

pub fn render(report: &Report, setup: &Setup, rows: &[Measured], pieces: &Pieces) -> String {
    let findings = phrases::by_urgency(report).map(|(index, own)| finding(report, index, own));
    let errors = phrases::errors(report).map(|(batches, failure)| {
        let tail = phrases::log_tail(failure, LOG_LINES_SHOWN).join("\n");
        let message = words::capitalised(&failure.message);
        json!({"batches": batches, "message": message, "failure": failure, "tail": tail})
    });
    let batches = report.batches.iter().map(|batch| {
        json!({
            "size": batch.batch, "verdict": batch.verdict, "rows": batch.rows,
            "wrong": batch.slots.iter().map(|slot| slot.flagged).sum::<usize>(),
            "level": batch.level.map(words::times), "note": phrases::batch_note(batch),
        })
    });
    let settings = setup.settings.iter().chain(setup.scenario.iter().flatten());
    let data = (!rows.is_empty()).then(|| page::embedded_json(packing::pack(report, rows, pieces)));
    let context = json!({
        "report": report,
        "outcome": phrases::outcome(report.verdict, report.passes_as_known()).to_lowercase(),
        "subject": phrases::subject(report),
        "started": phrases::moment(&report.started),
        "findings": findings.collect::<Vec<_>>(),
        "errors": errors.collect::<Vec<_>>(),
        "batches": batches.collect::<Vec<_>>(),
        "could_miss": phrases::could_miss(report),
        "versions": setup.versions.iter().collect::<Vec<_>>(),
        "settings": settings.collect::<Vec<_>>(),
        "data": data,
    });
    page::render("report.html", context)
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
    json!({
        "finding": finding,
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
