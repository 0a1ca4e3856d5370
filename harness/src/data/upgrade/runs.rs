//! Upgrades what describes a run, a suite or a baseline, often from the files beside it.

use std::collections::BTreeSet;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, json};

use super::cells::{UNRECORDED, fill};
use crate::data::{CellId, PlannedCell, Scenario, plan, stats_file};
use crate::support::{Result, input};

fn neighbour(path: &Path) -> Option<Value> {
    serde_json::from_slice(&std::fs::read(path).ok()?).ok()
}

/// `dir` is the run's folder.
pub fn manifest(json: &mut Value, dir: &Path) -> Result<()> {
    let path = dir.join("scenario.toml");
    let read = || Scenario::parse(&input::read_text(&path, u64::MAX)?, &path.to_string_lossy());
    if json["plan"].as_array().is_none_or(Vec::is_empty) && json["id"].is_null() {
        json["plan"] = json!(match path.exists().then(read).transpose()? {
            Some(scenario) => {
                scenario.validate().map_err(|error| error.within(path.display()))?;
                plan::outline(&scenario)
            }
            None => plan_of_capture(json, dir)?,
        });
    }
    fill(json, "address", read().ok().and_then(|scenario| scenario.backend.address()));

    // A suite without an id takes any run in a member's folder as its own.
    let dir = dir.canonicalize().unwrap_or_default();
    let suite = dir.parent().filter(|it| it.ends_with("runs")).and_then(Path::parent);
    let suite = suite.and_then(|it| neighbour(&it.join("suite.json")));
    let mut ids = json["merged_from"].as_array().cloned().unwrap_or_default();
    if suite.is_some_and(|suite| suite["id"].is_null() || suite["id"] == UNRECORDED) {
        ids.push(json["id"].take());
        json["id"] =
            format!("{UNRECORDED}/{}", dir.file_name().unwrap_or_default().display()).into();
    }
    fill(json, "id", UNRECORDED);
    json["merged_from"] = ids.iter().map(|id| id.as_str().unwrap_or(UNRECORDED)).collect();
    Ok(())
}

/// An old capture had no plan, so the rows that it holds become its plan.
fn plan_of_capture(json: &Value, dir: &Path) -> Result<Vec<PlannedCell>> {
    let planned = |cell: CellId| {
        let path = dir.join("stats").join(cell.file_stem() + ".safetensors");
        let stored = path.exists().then(|| stats_file::read(&path)).transpose()?;
        let rows = stored.into_iter().flat_map(|it| it.rows);
        Ok(PlannedCell::new(cell, rows.map(|it| it.row.steps()).collect()))
    };
    Vec::deserialize(&json["cells"]).unwrap_or_default().into_iter().map(planned).collect()
}

/// `dir` is the suite's folder.
pub fn suite(json: &mut Value, dir: &Path) -> Result<()> {
    if json["id"].is_null() {
        // An old shard recorded its members only as the folders that it made.
        let is_whole = json["shard"]["count"].as_u64() <= Some(1);
        let mut own = Vec::<String>::deserialize(&json["members"]).unwrap_or_default();
        own.retain(|name| is_whole || dir.join("runs").join(name).is_dir());
        (json["id"], json["own_members"]) = (UNRECORDED.into(), own.into());
    }
    Ok(())
}

/// Programs read reports, so their schema stays 1, and any report may be an old one.
pub fn report(json: &mut Value) {
    let Some(findings) = json.get("findings").and_then(Value::as_array).cloned() else { return };
    let uniform = findings.iter().find(|it| it["uniform"] == true);
    for (index, mut finding) in findings.iter().cloned().enumerate() {
        // Levels were multiples of the accepted error, or of the device's own uniform one.
        let accepted =
            json["baseline"].as_f64().filter(|_| json["acceptance"]["reason"].is_string());
        let own = uniform.filter(|it| **it != finding).and_then(|it| it["level"].as_f64());
        let unit = accepted.unwrap_or(1.0) * own.unwrap_or(1.0);
        let unit = if finding["unit"].is_string() { unit } else { 1.0 };
        let convert = |level: &mut Value| *level = json!(level.as_f64().map(|it| it * unit));
        finding.get_mut("level").map(convert);
        let rows = finding.get_mut("rows").and_then(Value::as_array_mut).into_iter().flatten();
        rows.filter_map(|row| row.get_mut("ratio")).for_each(convert);

        let values = |key: &str| -> BTreeSet<u64> {
            finding["rows"]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(|it| it[key].as_u64())
                .collect()
        };
        let region = json!({
            "batch": {"in": values("batch")},
            "slot": {"in": values("slot")},
            "step": {"from": values("step").first()},
        });
        fill(&mut finding, "region", region);
        json["findings"][index] = finding;
    }
}

pub fn baseline(json: &mut Value) -> Result<()> {
    json["has_outputs"] = (!json["numerics"].is_null()).into();
    fill(json, "levels", json!({}));
    Ok(())
}

/// The `layers.json` of a run that has none: logitdiff 0.1 kept those results only in the report.
pub fn layers(report: &Path) -> Option<Value> {
    let report = neighbour(report)?;
    let with_rows = |layers: &Value| {
        let finding = report["findings"].get(usize::try_from(layers["finding"].as_u64()?).ok()?)?;
        let place = |row: &Value| json!([row["batch"], row["row"], row["step"]]);
        Some(json!([Vec::from_iter(finding["rows"].as_array()?.iter().map(place)), layers]))
    };
    let found: Vec<Value> = report["layers"].as_array()?.iter().filter_map(with_rows).collect();
    Some(json!({"schema": 1, "found": found}))
}
