//! Typed access to a model's JSON files, with errors that name the key.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::support::{Error, Result};

/// No dimension of a real model comes near this, and products of two cannot overflow.
const LARGEST_SIZE: usize = 1 << 26;
const TIED: &str = "tie_word_embeddings";

#[derive(Clone)]
pub struct Fields {
    path: PathBuf,
    pub values: Map<String, Value>,
}

impl Fields {
    pub fn new(path: &Path, values: Map<String, Value>) -> Self {
        Self { path: path.to_owned(), values }
    }

    pub fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).map_err(|e| Error::file("read", path, &e))?;
        let json = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes);
        // Python writes a bare Infinity, as in Mamba 2's `time_step_limit`.
        let words = regex::bytes::Regex::new(r#"([\[:,]\s*-?)Infinity\b"#).expect("it is valid");
        let values =
            serde_json::from_slice(&words.replace_all(json, &b"${1}3e38"[..])).map_err(|e| {
                Error::input(
                    format!("{} is not a JSON object: {e}", path.display()),
                    "fix the file, or download the model again",
                )
            })?;
        Ok(Self::new(path, values))
    }

    pub fn read_if_present(path: &Path) -> Result<Option<Self>> {
        path.exists().then(|| Self::read(path)).transpose()
    }

    pub fn with_values(&self, values: Map<String, Value>) -> Self {
        Self { path: self.path.clone(), values }
    }

    /// Fills in the keys that are absent. An explicit null stays.
    pub fn fill(&mut self, defaults: Value) {
        for (key, value) in defaults.as_object().into_iter().flatten() {
            self.values.entry(key).or_insert_with(|| value.clone());
        }
    }

    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.values.get(key).unwrap_or(&Value::Null);
        serde::Deserialize::deserialize(value).map_err(|e| self.invalid(key, e))
    }

    pub fn or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.optional(key)?.unwrap_or(default))
    }

    pub fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| self.invalid(key, "it is missing"))
    }

    pub fn object(&self, key: &str) -> Result<Option<Self>> {
        Ok(self.optional(key)?.map(|values| self.with_values(values)))
    }

    /// The language model's settings, which a multimodal model keeps apart from its own.
    pub fn text_model(&self) -> Result<Self> {
        for key in ["text_config", "llm_config", "language_config", "thinker_config"] {
            if let Some(mut inner) = self.object(key)? {
                let mut outer = self.values.clone();
                outer.shift_remove(key);
                // The head belongs to the outer model.
                if outer.get(TIED).is_some_and(|tied| tied == true) {
                    inner.values.insert(TIED.into(), true.into());
                }
                inner.fill(Value::Object(outer));
                return inner.text_model();
            }
        }
        Ok(self.clone())
    }

    /// One id or a list. Some files say -1 for none.
    pub fn token_ids(&self, key: &str) -> Vec<u32> {
        let value = self.values.get(key).unwrap_or(&Value::Null);
        let list = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        list.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
    }

    pub fn optional_size(&self, key: &str) -> Result<Option<usize>> {
        match self.optional(key)? {
            Some(size) if !(1..=LARGEST_SIZE).contains(&size) => {
                Err(self.invalid(key, format!("{size} is not between 1 and {LARGEST_SIZE}")))
            }
            size => Ok(size),
        }
    }

    pub fn size(&self, key: &str) -> Result<usize> {
        self.optional_size(key)?.ok_or_else(|| self.invalid(key, "it is missing"))
    }

    pub fn optional_positive(&self, key: &str) -> Result<Option<f64>> {
        match self.optional::<f64>(key)? {
            Some(value) if value <= 0.0 => Err(self.invalid(key, "it must be above 0")),
            value => Ok(value),
        }
    }

    pub fn positive(&self, key: &str) -> Result<f64> {
        self.optional_positive(key)?.ok_or_else(|| self.invalid(key, "it is missing"))
    }

    pub fn invalid(&self, key: &str, why: impl Display) -> Error {
        Error::input(
            format!("cannot use {key} in {}: {why}", self.path.display()),
            "fix the file, or download the model again",
        )
    }

    pub fn unimplemented(&self, key: &str, remedy: impl Display) -> Error {
        let value = self.values.get(key).unwrap_or(&Value::Null).to_string();
        let value: String = value.chars().take(80).collect();
        let path = self.path.display();
        Error::input(
            format!("{path} sets {key} to {value}, which the candle reference does not implement"),
            remedy,
        )
    }
}
