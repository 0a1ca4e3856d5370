//! The libraries that run a model on Neuron, and the choice of one.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::software::{COMPILER, Python};
use crate::device::releases::version;
use crate::support::{Error, Result};

const INDEX: &str = "--extra-index-url https://pip.repos.neuron.amazonaws.com";

/// In order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Stack {
    /// NxD Inference
    #[serde(alias = "neuronx-distributed-inference")]
    #[value(alias = "neuronx-distributed-inference")]
    Nxdi,
    /// Hugging Face's optimum-neuron, 0.0.21 or newer
    #[serde(alias = "optimum")]
    #[value(alias = "optimum")]
    OptimumNeuron,
    /// transformers-neuronx, for Llama and GPT-2
    #[serde(alias = "tnx")]
    #[value(alias = "tnx")]
    TransformersNeuronx,
}

impl Stack {
    pub const ALL: [Self; 3] = [Self::Nxdi, Self::OptimumNeuron, Self::TransformersNeuronx];

    pub fn package(self) -> &'static str {
        match self {
            Self::Nxdi => "neuronx-distributed-inference",
            Self::OptimumNeuron => "optimum-neuron",
            Self::TransformersNeuronx => "transformers-neuronx",
        }
    }

    pub fn install_command(self) -> String {
        match self {
            Self::OptimumNeuron => format!("pip install {INDEX} 'optimum-neuron[neuronx]'"),
            _ => format!("pip install {INDEX} '{COMPILER}==2.*' {}", self.package()),
        }
    }

    /// The adapter for the installed version, if there is one.
    pub fn adapter(self, python: &Python) -> Option<Adapter> {
        let installed = python.version_of(self.package())?;
        Some(match self {
            Self::Nxdi => Adapter::Nxdi,
            Self::TransformersNeuronx => Adapter::Tnx,
            Self::OptimumNeuron if is_older(installed, "0.2.0.dev0") => Adapter::OptimumLegacy,
            Self::OptimumNeuron => Adapter::OptimumCurrent,
        })
    }

    /// Why an installed stack will not work.
    pub fn defect(self, python: &Python) -> Option<String> {
        let adapter = self.adapter(python)?;
        let installed = python.version_of(self.package())?;
        if adapter == Adapter::OptimumLegacy && is_older(installed, "0.0.21.dev0") {
            return Some(format!("version {installed} is older than 0.0.21"));
        }
        if python.version_of(COMPILER).is_some() && !has_compiler(python) {
            return Some(format!("{COMPILER} is PyPI's empty placeholder, not AWS's compiler"));
        }
        let base = match adapter {
            Adapter::Nxdi | Adapter::OptimumCurrent => "neuronx-distributed",
            Adapter::OptimumLegacy => "transformers-neuronx",
            Adapter::Tnx => "torch-neuronx",
        };
        let absent = [COMPILER, base].into_iter().filter(|name| python.version_of(name).is_none());
        let absent: Vec<_> = absent.collect();
        (!absent.is_empty()).then(|| format!("it needs {}", absent.join(" and ")))
    }
}

impl fmt::Display for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Nxdi { "nxdi" } else { self.package() })
    }
}

/// PyPI's package of that name is an empty placeholder.
pub fn has_compiler(python: &Python) -> bool {
    python.version_of(COMPILER).is_some_and(|compiler| !is_older(compiler, "2"))
}

/// A source checkout has no version, and counts as new.
pub fn is_older(installed: &str, than: &str) -> bool {
    !version::numbers(installed).is_empty() && version::compare(installed, than).is_lt()
}

/// Named as the worker's modules are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Adapter {
    Nxdi,
    OptimumCurrent,
    OptimumLegacy,
    Tnx,
}

impl Adapter {
    pub fn stack(self) -> Stack {
        match self {
            Self::Nxdi => Stack::Nxdi,
            Self::OptimumCurrent | Self::OptimumLegacy => Stack::OptimumNeuron,
            Self::Tnx => Stack::TransformersNeuronx,
        }
    }

    /// These two stream weights to the device layer by layer, and pad a static batch on the left.
    pub fn uses_tnx(self) -> bool {
        matches!(self, Self::OptimumLegacy | Self::Tnx)
    }

    fn model_types(self) -> &'static [&'static str] {
        match self {
            Self::Nxdi => &["llama", "mistral", "qwen2", "qwen3", "gemma3", "gemma3_text"],
            Self::OptimumCurrent => &["llama", "qwen2", "qwen3", "granite", "phi3", "smollm3"],
            Self::OptimumLegacy => &["llama", "mistral", "gpt2"],
            Self::Tnx => &["llama", "gpt2"],
        }
    }

    pub fn batches_continuously(self, model_type: &str) -> bool {
        !self.uses_tnx() || matches!(model_type, "llama" | "mistral")
    }
}

/// The adapters that could serve, best first. Never empty.
pub fn installed(asked: Option<Stack>, python: &Python) -> Result<Vec<Adapter>> {
    let candidates = Stack::ALL.into_iter().filter(|&stack| asked.is_none_or(|a| a == stack));
    let mut installed: Vec<_> = candidates.filter_map(|stack| stack.adapter(python)).collect();
    if installed.is_empty() {
        let what = asked.map_or("no Neuron stack is".into(), |s| format!("{} is not", s.package()));
        return Err(Error::backend(
            format!("{what} installed for {}", python.executable.display()),
            format!(
                "install it with `{}`, or name another environment with --python; \
                 `logitdiff doctor` lists every stack and what it lacks",
                asked.unwrap_or(Stack::Nxdi).install_command()
            ),
        ));
    }
    installed.sort_by_key(|adapter| adapter.stack().defect(python).is_some());
    Ok(installed)
}

/// The adapter for the stack that was asked for, or else the best installed one.
pub fn choose(asked: Option<Stack>, python: &Python, model_type: &str) -> Result<Adapter> {
    let installed = installed(asked, python)?;
    // A stack that the user names may have gained models since these lists were made.
    let may_run = |adapter: &Adapter| {
        adapter.model_types().contains(&model_type) || (asked.is_some() && *adapter != Adapter::Tnx)
    };
    installed.iter().copied().find(may_run).ok_or_else(|| {
        let has = |a: &Adapter| format!("{} has {}", a.stack(), a.model_types().join(", "));
        let known: Vec<_> = installed.iter().map(has).collect();
        Error::input(
            format!("no Neuron stack here is known to run {model_type}: {}", known.join("; ")),
            "choose another --model, or name a stack that has it with --stack",
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const SDK: [(&str, &str); 5] = [
        (COMPILER, "2.16.345.0"),
        ("torch-neuronx", "2.5.1"),
        ("neuronx-distributed", "0.10.0"),
        ("neuronx-distributed-inference", "0.1.0"),
        ("transformers-neuronx", "0.13.322"),
    ];

    #[test]
    fn the_first_stack_with_the_model_is_chosen() {
        let python = Python::with(&SDK);
        assert_eq!(choose(None, &python, "llama").unwrap(), Adapter::Nxdi);
        assert_eq!(choose(None, &python, "gpt2").unwrap(), Adapter::Tnx);
        let tnx = Some(Stack::TransformersNeuronx);
        assert_eq!(choose(tnx, &python, "llama").unwrap(), Adapter::Tnx);
        assert!(matches!(choose(tnx, &python, "qwen2"), Err(Error::Input { .. })));
    }

    #[test]
    fn a_whole_stack_is_preferred_to_a_broken_one() {
        let python = Python::with(&[SDK[0], SDK[1], SDK[3], SDK[4]]);
        assert_eq!(Stack::Nxdi.defect(&python).unwrap(), "it needs neuronx-distributed");
        assert_eq!(choose(None, &python, "llama").unwrap(), Adapter::Tnx);
    }

    #[test]
    fn the_version_picks_optimum_neurons_adapter() {
        let adapter = |v| Stack::OptimumNeuron.adapter(&Python::with(&[("optimum-neuron", v)]));
        for legacy in ["0.0.21", "0.0.24.dev0", "0.1.0"] {
            assert_eq!(adapter(legacy), Some(Adapter::OptimumLegacy));
        }
        for current in ["0.2.0.dev4", "0.4.5", "unknown"] {
            assert_eq!(adapter(current), Some(Adapter::OptimumCurrent));
        }
    }

    #[test]
    fn a_missing_stack_comes_with_its_install_command() {
        let error = choose(Some(Stack::OptimumNeuron), &Python::with(&SDK), "llama").unwrap_err();
        assert!(matches!(error, Error::Backend { .. }));
        assert!(error.remedy().unwrap().contains("'optimum-neuron[neuronx]'"));
    }

    #[test]
    fn the_placeholder_on_pypi_is_no_compiler() {
        let python = Python::with(&[(COMPILER, "1.0.post1"), SDK[1], SDK[4]]);
        assert!(Stack::TransformersNeuronx.defect(&python).unwrap().contains("placeholder"));
    }
}
