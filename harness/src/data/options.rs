//! A scenario's `[backend]` table. Each backend says which keys it reads.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::support::{Error, Result, http, secrets};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Options(#[serde(serialize_with = "without_url_credentials")] Map<String, Value>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Batching {
    Static,
    Continuous,
}

/// Options are stored with each run, so credentials must not be written out.
fn without_url_credentials<S: serde::Serializer>(
    table: &Map<String, Value>,
    to: S,
) -> Result<S::Ok, S::Error> {
    let mut table = table.clone();
    if let Some(Value::String(url)) = table.get_mut("url") {
        *url = http::without_credentials(url);
    }
    table.serialize(to)
}

impl Options {
    /// The seconds of silence that count as a hang.
    pub const DEFAULT_TIMEOUT: u64 = 300;

    /// The fields of `values` that are set.
    pub fn of(values: impl Serialize) -> Self {
        let Ok(Value::Object(mut table)) = serde_json::to_value(values) else {
            return Self::default();
        };
        table.retain(|_, value| !value.is_null() && *value != false);
        Self(table)
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        T::deserialize(self.0.get(key)?).ok()
    }

    /// The URL or the command, as it is stored: without secrets.
    pub fn address(&self) -> Option<String> {
        let stored = self.without_secrets();
        let url = stored.get::<String>("url").map(|url| url.trim_end_matches('/').to_owned());
        url.or_else(|| stored.get("command"))
    }

    /// A value of `None` or false removes the key.
    pub fn set(&mut self, key: &str, value: impl Serialize) {
        self.0.shift_remove(key);
        self.0.extend(Self::of(serde_json::json!({ key: value })).0);
    }

    /// One backend's view of the table.
    pub fn read<T: DeserializeOwned>(&self) -> Result<T> {
        let invalid = |(key, value): (&String, &Value)| {
            let error = T::deserialize(serde_json::json!({ key: value })).err()?;
            Some(format!("the backend option `{key}` is not valid: {error}"))
        };
        T::deserialize(Value::Object(self.0.clone())).map_err(|error| {
            let cause = self.0.iter().find_map(invalid).unwrap_or_else(|| error.to_string());
            Error::input(cause, "correct it in the scenario's [backend] table")
        })
    }

    /// These options, with `base` filling in what they leave unset.
    pub fn or(self, mut base: Self) -> Self {
        base.0.extend(self.0);
        base
    }

    /// With placeholders for secrets, whose values are hidden in all output from then on.
    pub fn without_secrets(&self) -> Self {
        let mut table = serde_json::json!(self);
        secrets::redact_table("", &mut table);
        Self::deserialize(table).unwrap_or_default()
    }

    /// With the placeholders of saved options filled from the environment.
    pub fn with_secrets(&self) -> Result<Self> {
        let mut table = Value::Object(self.0.clone());
        secrets::restore_table(&mut table)?;
        let options = Self::deserialize(table).unwrap_or_default();
        // Registers the secrets before the backend starts, since it may print them.
        options.without_secrets();
        Ok(options)
    }
}
