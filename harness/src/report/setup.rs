//! The versions and settings that a run had, and which of them differ between two runs.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::data::{Change, ChangeKind, Manifest, Report};
use crate::support::words;

/// Scenario keys that change no number, or that the report states itself.
const LEFT_OUT: [&str; 15] = [
    "schema",
    "label",
    "name",
    "description",
    "model",
    "revision",
    "dtype",
    "weights",
    "kv_cache",
    "activations",
    "modules",
    "tp",
    "stochastic_rounding",
    "long_rope",
    "false_alarm_rate",
];
pub const FINGERPRINT: &str = "model fingerprint";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Setup {
    pub versions: BTreeMap<String, String>,
    pub settings: BTreeMap<String, String>,
    /// The resolved scenario's keys, where the run has one.
    pub scenario: Option<BTreeMap<String, String>>,
}

pub fn versions(report: &Report) -> BTreeMap<String, String> {
    let mut versions = report.backend.versions.clone();
    // Our decoder's version is logitdiff's own.
    let others = report.reference.versions.iter().filter(|_| report.reference.name != "candle");
    versions.extend(others.map(|(name, it)| (format!("reference {name}"), it.clone())));
    versions.insert("logitdiff".into(), report.logitdiff.clone());
    let model = &report.model;
    versions.extend(model.revision.clone().map(|commit| ("model revision".into(), commit)));
    versions.extend(model.fingerprint.clone().map(|hash| (FINGERPRINT.into(), hash)));
    versions
}

pub fn read(report: &Report, toml: Option<&str>) -> Setup {
    let mut settings = report.backend.facts.clone();
    let stated = [
        ("model", report.model.name.clone()),
        ("dtype", report.precision.to_string()),
        ("backend", report.backend.name.clone()),
        ("reference", report.reference.name.clone()),
        ("scenario", report.scenario.clone()),
        ("false_alarm_rate", report.false_alarm_rate.to_string()),
    ];
    settings.extend(stated.map(|(name, value)| (name.to_owned(), value)));
    settings.extend(report.label.clone().map(|label| ("label".into(), label)));
    settings.extend(report.baseline.map(|level| ("baseline".into(), words::level(level))));
    Setup { versions: versions(report), settings, scenario: toml.and_then(scenario) }
}

/// The set-up of a run that may not have been judged.
pub fn of_recording(manifest: &Manifest, toml: Option<&str>) -> Setup {
    let Manifest { backend, precision, .. } = manifest;
    let mut settings = backend.facts.clone();
    settings.extend([
        ("backend".into(), backend.name.clone()),
        ("dtype".into(), precision.to_string()),
    ]);
    Setup { versions: backend.versions.clone(), settings, scenario: toml.and_then(scenario) }
}

/// Read as plain TOML, so that a key which this version does not know still shows.
fn scenario(text: &str) -> Option<BTreeMap<String, String>> {
    let table: toml::Table = toml::from_str(text).ok()?;
    let mut keys = BTreeMap::new();
    for (key, value) in table.iter().filter(|(key, _)| !LEFT_OUT.contains(&key.as_str())) {
        flatten(key.clone(), value, &mut keys);
    }
    Some(keys)
}

fn flatten(key: String, value: &toml::Value, keys: &mut BTreeMap<String, String>) {
    use toml::Value;
    let shown = match value {
        Value::Table(table) => {
            return table.iter().for_each(|(k, v)| flatten(format!("{key}.{k}"), v, keys));
        }
        Value::Array(items) if items.is_empty() => return,
        Value::Array(items) if items[0].is_table() => {
            let hash = blake3::hash(value.to_string().as_bytes()).to_hex();
            format!("{} (hash {})", items.len(), &hash[..8])
        }
        Value::String(text) => text.clone(),
        // Settings are f32, whose 0.9 would otherwise read 0.8999999761581421.
        Value::Float(number) => (*number as f32).to_string(),
        other => other.to_string(),
    };
    keys.insert(key, shown);
}

pub fn changes(old: &Setup, new: &Setup) -> Vec<Change> {
    let mut pairs = vec![
        (ChangeKind::Version, &old.versions, &new.versions),
        (ChangeKind::Setting, &old.settings, &new.settings),
    ];
    if let (Some(old), Some(new)) = (&old.scenario, &new.scenario) {
        pairs.push((ChangeKind::Setting, old, new));
    }
    let mut changes = Vec::new();
    for (kind, old, new) in pairs {
        let names: BTreeSet<&String> = old.keys().chain(new.keys()).collect();
        changes.extend(names.into_iter().filter(|name| old.get(*name) != new.get(*name)).map(
            |name| Change {
                kind,
                name: name.clone(),
                old: old.get(name).cloned(),
                new: new.get(name).cloned(),
            },
        ));
    }
    changes
}
