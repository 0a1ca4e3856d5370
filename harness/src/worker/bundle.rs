//! The Python workers, embedded in the binary and unpacked to the cache.

use std::path::{Path, PathBuf};

use crate::support::{Result, files};

macro_rules! embed {
    ($($path:literal,)*) => {
        &[$(($path, include_str!(concat!("../../workers/", $path))),)*]
    };
}

const FILES: &[(&str, &str)] = embed![
    "launch.py",
    "logitdiff/__init__.py",
    "logitdiff/adapt.py",
    "logitdiff/arrays.py",
    "logitdiff/binary.py",
    "logitdiff/capture.py",
    "logitdiff/description.py",
    "logitdiff/engine.py",
    "logitdiff/errors.py",
    "logitdiff/hf/__init__.py",
    "logitdiff/hf/__main__.py",
    "logitdiff/hf/cache.py",
    "logitdiff/hf/engine.py",
    "logitdiff/hf/reference.py",
    "logitdiff/hf/rounding.py",
    "logitdiff/hf/routers.py",
    "logitdiff/hf/scoring.py",
    "logitdiff/in_process.py",
    "logitdiff/inventory.py",
    "logitdiff/neuron/__init__.py",
    "logitdiff/neuron/__main__.py",
    "logitdiff/neuron/host.py",
    "logitdiff/neuron/job.py",
    "logitdiff/neuron/model.py",
    "logitdiff/neuron/nxdi.py",
    "logitdiff/neuron/nxdi_config.py",
    "logitdiff/neuron/optimum_current.py",
    "logitdiff/neuron/optimum_legacy.py",
    "logitdiff/neuron/session.py",
    "logitdiff/neuron/tnx.py",
    "logitdiff/neuron/vllm_plugin.py",
    "logitdiff/pytest_plugin.py",
    "logitdiff/relay.py",
    "logitdiff/report.py",
    "logitdiff/runs.py",
    "logitdiff/server.py",
    "logitdiff/versions.py",
    "logitdiff/vllm/__init__.py",
    "logitdiff/vllm/__main__.py",
    "logitdiff/vllm/description.py",
    "logitdiff/vllm/engine.py",
    "logitdiff/vllm/forcing.py",
    "logitdiff/vllm/job.py",
    "logitdiff/vllm/neuron.py",
    "logitdiff/vllm/neuron_options.py",
    "logitdiff/vllm/numerics.py",
    "logitdiff/vllm/platform.py",
    "logitdiff/vllm/processor.py",
    "logitdiff/vllm/startup.py",
    "logitdiff/wire.py",
    "logitdiff/worker.py",
];

/// The script that runs a module of the bundle.
pub fn launcher() -> Result<PathBuf> {
    let mut hasher = blake3::Hasher::new();
    for (name, text) in FILES {
        hasher.update(name.as_bytes()).update(text.as_bytes());
    }
    let dir = files::cache_dir().join("workers").join(&hasher.finalize().to_hex()[..16]);
    unpack(&dir)?;
    Ok(dir.join("launch.py"))
}

/// Each file is checked and replaced atomically, so concurrent runs and damaged copies are safe.
fn unpack(dir: &Path) -> Result<()> {
    for (name, text) in FILES {
        let path = dir.join(name);
        if !std::fs::read(&path).is_ok_and(|found| found == text.as_bytes()) {
            files::write(&path, text.as_bytes())?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_module_is_embedded() {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("workers");
        let mut pending = vec![root.join("logitdiff")];
        while let Some(path) = pending.pop() {
            if path.is_dir() {
                pending.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
            } else if path.extension().is_some_and(|extension| extension == "py") {
                assert!(FILES.iter().any(|(name, _)| root.join(name) == path), "{path:?}");
            }
        }
    }

    #[test]
    fn a_damaged_copy_is_repaired() {
        let dir = tempfile::tempdir().unwrap();
        let (name, text) = FILES[0];
        std::fs::write(dir.path().join(name), "cut").unwrap();
        unpack(dir.path()).unwrap();
        assert_eq!(std::fs::read_to_string(dir.path().join(name)).unwrap(), text);
    }
}
