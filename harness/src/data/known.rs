//! The file of known failures.

use std::path::Path;

use jiff::civil::Date;
use serde::Deserialize;

use crate::data::{Dtype, Region};
use crate::support::{Error, Result, files, input};

const SCHEMA: u32 = 1;
const LARGEST_FILE: u64 = 16 << 20;
/// Stands for a finding whose `cause` is null.
pub const NO_CAUSE: &str = "unconfirmed";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default, rename = "schema")]
    _schema: u32,
    #[serde(default)]
    known: Vec<Known>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Known {
    /// A Hub id, or the end of a folder's path.
    pub model: String,
    pub scenario: String,
    pub dtype: Option<Dtype>,
    /// With none, any set-up.
    pub label: Option<String>,
    pub batch: Vec<usize>,
    /// With none, any slot.
    pub slots: Option<Vec<usize>>,
    /// With none, any step of any row.
    #[serde(default)]
    pub region: Region,
    pub cause: String,
    /// The largest error of any row, as a multiple of what rounding alone costs.
    pub max_level: Option<f32>,
    #[serde(default)]
    pub nan: bool,
    /// Beside a `max_level`: rows whose tokens are wrong, and which have no level, are covered too.
    #[serde(default)]
    pub tokens: bool,
    /// The last day, in UTC, on which a run may start and be covered.
    #[serde(default, deserialize_with = "date")]
    pub expires: Option<Date>,
    pub reason: String,
}

/// With or without quotes.
fn date<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Option<Date>, D::Error> {
    let value = toml::Value::deserialize(from)?;
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let invalid = |_| serde::de::Error::custom("expected a date such as 2027-03-31");
    text.parse().map(Some).map_err(invalid)
}

impl Known {
    /// `causes` are the names that an entry may have.
    pub fn read(path: &Path, causes: &[&str]) -> Result<Vec<Self>> {
        let (text, name) = (input::read_text(path, LARGEST_FILE)?, path.to_string_lossy());
        let remedy = "give each [[known]] table a model, scenario, batch list, cause and reason";
        let File { known, .. } = files::parse_toml(&text, SCHEMA, &name, remedy)?;
        for entry in &known {
            if entry.cause != NO_CAUSE && !causes.contains(&entry.cause.as_str()) {
                return Err(Error::input(
                    format!("{name} lists the cause {:?}, which is no kind of fault", entry.cause),
                    format!("use a name from `logitdiff faults`, or {NO_CAUSE:?}"),
                ));
            }
            if entry.reason.trim().is_empty() || entry.batch.is_empty() {
                return Err(Error::input(
                    format!("{name} has an empty reason or batch list"),
                    remedy,
                ));
            }
            if let Some(level) = entry.max_level.filter(|level| level.is_nan() || *level <= 0.0) {
                let cause = format!("{name} has max_level = {level}");
                return Err(Error::input(
                    cause,
                    "give a multiple of the rounding noise, such as 6",
                ));
            }
        }
        Ok(known)
    }
}
