//! Upgrades the files that hold rows: traces, statistics and goldens.

use serde_json::{Value, json};

use crate::data::Description;
use crate::support::Result;

/// The id of a run from logitdiff 0.1, which gave none.
pub(super) const UNRECORDED: &str = "unrecorded";

/// The reference version of a mixture of experts whose noise held every near-tie reversed.
const WITH_CONTRARY_TWIN: u32 = 0;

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
    trace(json)?;
    let rows = json["rows"].as_array().into_iter().flatten();
    if rows.filter_map(|row| row["steps"].as_array()).flatten().any(|it| it["fragile"] == true) {
        json["origin"]["reference"] = WITH_CONTRARY_TWIN.into();
    }
    Ok(())
}

pub fn golden(header: &mut Value, has_routers: bool) -> Result<()> {
    if has_routers {
        header["reference"] = WITH_CONTRARY_TWIN.into();
    }
    Ok(())
}
