//! Upgrades the files of one cell: its trace and its statistics.

use serde_json::{Value, json};

use crate::data::Description;
use crate::support::Result;

/// The id of a run from logitdiff 0.1, which gave none.
pub(super) const UNRECORDED: &str = "unrecorded";

pub(super) fn fill(json: &mut Value, key: &str, value: impl serde::Serialize) {
    if let Some(fields) = json.as_object_mut().filter(|it| it.get(key).is_none_or(Value::is_null)) {
        fields.insert(key.into(), json!(value));
    }
}

pub fn trace(json: &mut Value) -> Result<()> {
    fill(json, "origin", json!({}));
    fill(&mut json["origin"], "run", UNRECORDED);
    fill(&mut json["origin"], "reference", 1);
    Ok(())
}

/// `checksum` is that of the file's residuals.
pub fn statistics(json: &mut Value, checksum: &str) -> Result<()> {
    fill(json, "measured_by", Description::of_candle());
    fill(json, "residuals_checksum", checksum);
    // logitdiff 0.1 lost the bytes of a token that is part of a character.
    if let Some(pieces) = json["pieces"].as_object_mut() {
        pieces.retain(|_, it| !it.to_string().contains(char::REPLACEMENT_CHARACTER));
    }
    trace(json)
}
