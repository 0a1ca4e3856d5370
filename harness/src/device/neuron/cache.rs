//! Compiled models, kept under a key that changes with anything that could change the graphs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::software::Python;
use crate::support::{Error, Result, files};

/// Raised when an adapter builds something else from the same settings.
const FORMAT: u32 = 3;

pub fn dir() -> Result<PathBuf> {
    let dir = files::cache_dir().join("neuron");
    files::create_dir(&dir)?;
    std::path::absolute(&dir).map_err(|e| Error::file("find", &dir, &e))
}

/// A folder for one worker's files, on the cache's disk so that an artifact can be renamed out.
pub fn scratch(dir: &Path) -> Result<TempDir> {
    let scratch = tempfile::Builder::new().prefix(files::PARTIAL_PREFIX).tempdir_in(dir);
    scratch.map_err(|e| Error::file("write", dir, &e))
}

/// The name of the artifact that `build` describes, or `None` if a source checkout is in use,
/// since no version then says whether the code has changed.
pub fn key(build: &Value, python: &Python, variables: &BTreeMap<String, String>) -> Option<String> {
    // The runtime's variables act only once a model is loaded.
    let variables = variables.iter().filter(|(name, _)| !name.starts_with("NEURON_RT_"));
    let identity = json!([FORMAT, build, python.versions(), variables.collect::<Vec<_>>()]);
    let hash = blake3::hash(identity.to_string().as_bytes());
    python.packages.values().all(|package| package.fixed).then(|| hash.to_hex()[..24].to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key_of(batch: usize, compiler: &str, variable: &str) -> String {
        let variables = BTreeMap::from([(variable.into(), "1".into())]);
        let python = Python::with(&[("neuronx-cc", compiler)]);
        key(&json!({"batch": batch}), &python, &variables).unwrap()
    }

    #[test]
    fn another_build_of_the_compiler_gets_another_artifact() {
        let base = key_of(4, "2.14.213.0+a", "NEURON_RT_NUM_CORES");
        assert_eq!(base, key_of(4, "2.14.213.0+a", "NEURON_RT_LOG_LEVEL"));
        assert_ne!(base, key_of(4, "2.14.213.0+b", "NEURON_RT_NUM_CORES"));
        assert_ne!(base, key_of(4, "2.14.213.0+a", "NEURON_CC_FLAGS"));
        assert_ne!(base, key_of(1, "2.14.213.0+a", "NEURON_RT_NUM_CORES"));
    }

    #[test]
    fn a_source_checkout_is_never_cached() {
        let mut python = Python::with(&[("optimum-neuron", "0.4.6.dev0")]);
        python.packages.values_mut().for_each(|package| package.fixed = false);
        assert_eq!(key(&json!({}), &python, &BTreeMap::new()), None);
    }
}
