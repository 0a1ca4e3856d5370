//! The libraries that run a model on Neuron, and the choice of one.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::host::Host;
use super::software::{COMPILER, Python};
use crate::device::releases::{self, version};
use crate::support::{Error, Result};

const INDEX: &str = "--extra-index-url https://pip.repos.neuron.amazonaws.com";
/// The one Python that every stack's last release supports. With another, pip falls back in
/// silence to some old release.
const PIP: &str = "python3.11 -m pip";
/// The newest that the adapter is tested against.
const OPTIMUM: &str = "0.4.5";
const PLUGIN_SOURCE: &str = "https://github.com/vllm-project/vllm-neuron";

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
    /// AWS's plugin for vLLM, 0.21 or newer
    #[serde(alias = "vllm")]
    #[value(alias = "vllm")]
    VllmNeuron,
}

impl Stack {
    pub const ALL: [Self; 4] =
        [Self::Nxdi, Self::OptimumNeuron, Self::TransformersNeuronx, Self::VllmNeuron];

    pub fn package(self) -> &'static str {
        match self {
            Self::Nxdi => "neuronx-distributed-inference",
            Self::OptimumNeuron => "optimum-neuron",
            Self::TransformersNeuronx => "transformers-neuronx",
            Self::VllmNeuron => "vllm-neuron",
        }
    }

    /// What pip takes for one version. AWS has vllm-neuron installed from its release's branch.
    pub fn requirement(self, version: &str) -> String {
        match self {
            Self::VllmNeuron => format!("vllm-neuron @ git+{PLUGIN_SOURCE}@release-{version}"),
            _ => format!("{}=={version}", self.package()),
        }
    }

    /// Installs the last release of the stack that AWS supports on `host`, or if that is not
    /// known, on any.
    pub fn install_command(self, host: &Host) -> String {
        if self == Self::OptimumNeuron {
            return format!("{PIP} install {INDEX} 'optimum-neuron[neuronx]=={OPTIMUM}'");
        }
        let keeps_older_devices = self == Self::Nxdi && !host.is_trn2_or_newer();
        let pins = releases::built_in().into_iter().rev().find_map(|release| {
            let newest = |name| release.builds(name).last().map(|build| &build.version);
            let compiler = newest(COMPILER)?;
            let pins =
                format!("'{COMPILER}=={compiler}' '{}'", self.requirement(newest(self.package())?));
            (!keeps_older_devices || is_older(&release.name, "2.29")).then_some(pins)
        });
        format!("{PIP} install {INDEX} {}", pins.unwrap_or_else(|| self.package().into()))
    }

    /// Why AWS does not support the installed stack on this kind of instance.
    pub fn unsupported(self, python: &Python, host: &Host) -> Option<String> {
        let (installed, family) = (python.version_of(self.package())?, host.family());
        // No package holds the SDK's number, and 2.33's plugin is 0.29.
        let plugin = python.version_of(Self::VllmNeuron.package());
        let after_2_33 = plugin.is_some_and(|plugin| version::compare(plugin, "0.30").is_ge());
        let has_trn3 = host.is_trn2_or_newer() && !family.starts_with("trn2");
        let last_sdk = match self {
            Self::Nxdi if host.is_inf2_or_trn1() && !is_older(installed, "0.9") => "2.28",
            Self::Nxdi if host.is_trn2_or_newer() && after_2_33 => "2.33",
            Self::OptimumNeuron | Self::TransformersNeuronx if has_trn3 => {
                return Some(format!("{self} does not support {family}"));
            }
            Self::VllmNeuron if host.is_inf2_or_trn1() && !is_older(installed, "0.21") => {
                return Some(format!("{self} from 0.21 does not support {family}"));
            }
            _ => return None,
        };
        Some(format!("AWS supports NxD Inference on {family} only up to SDK {last_sdk}"))
    }

    /// The adapter for the installed version, if there is one.
    pub fn adapter(self, python: &Python) -> Option<Adapter> {
        let installed = python.version_of(self.package())?;
        Some(match self {
            Self::Nxdi => Adapter::Nxdi,
            Self::TransformersNeuronx => Adapter::Tnx,
            Self::VllmNeuron => Adapter::VllmPlugin,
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
        if adapter == Adapter::VllmPlugin && is_older(installed, "0.21.dev0") {
            return Some(format!("version {installed} is only a front end to NxD Inference"));
        }
        if python.version_of(COMPILER).is_some() && !has_compiler(python) {
            return Some(format!("{COMPILER} is PyPI's empty placeholder, not AWS's compiler"));
        }
        let base = match adapter {
            Adapter::Nxdi | Adapter::OptimumCurrent => "neuronx-distributed",
            Adapter::OptimumLegacy => "transformers-neuronx",
            Adapter::Tnx => "torch-neuronx",
            Adapter::VllmPlugin => "vllm",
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
    VllmPlugin,
}

impl Adapter {
    pub fn stack(self) -> Stack {
        match self {
            Self::Nxdi => Stack::Nxdi,
            Self::OptimumCurrent | Self::OptimumLegacy => Stack::OptimumNeuron,
            Self::Tnx => Stack::TransformersNeuronx,
            Self::VllmPlugin => Stack::VllmNeuron,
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
            Self::VllmPlugin => &["llama", "qwen3", "gpt_oss"],
        }
    }

    pub fn batches_continuously(self, model_type: &str) -> bool {
        !self.uses_tnx() || matches!(model_type, "llama" | "mistral")
    }
}

/// The adapters that could serve, best first. Never empty.
pub fn installed(asked: Option<Stack>, python: &Python, host: &Host) -> Result<Vec<Adapter>> {
    let candidates = Stack::ALL.into_iter().filter(|&stack| asked.is_none_or(|a| a == stack));
    let mut installed: Vec<_> = candidates.filter_map(|stack| stack.adapter(python)).collect();
    if installed.is_empty() {
        let current = if host.is_trn2_or_newer() { Stack::VllmNeuron } else { Stack::Nxdi };
        let what = asked.map_or("no Neuron stack is".into(), |s| format!("{} is not", s.package()));
        return Err(Error::backend(
            format!("{what} installed for {}", python.executable.display()),
            format!(
                "install it with `{}`, or name another environment with --python; \
                 `logitdiff doctor` lists every stack and what it lacks",
                asked.unwrap_or(current).install_command(host)
            ),
        ));
    }
    // Only vllm-neuron takes an unsupported stack's place, so that no other host loses its baseline.
    let is_supported = |stack: Stack| stack.unsupported(python, host).is_none();
    let has_successor = installed.contains(&Adapter::VllmPlugin) && is_supported(Stack::VllmNeuron);
    installed.sort_by_key(|adapter| {
        let stack = adapter.stack();
        (stack.defect(python).is_some(), has_successor && !is_supported(stack))
    });
    Ok(installed)
}

/// The adapter for the stack that was asked for, or else the best installed one.
pub fn choose(
    asked: Option<Stack>,
    python: &Python,
    host: &Host,
    model_type: &str,
) -> Result<Adapter> {
    let installed = installed(asked, python, host)?;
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
    use super::super::host::tests::host;
    use super::*;

    fn choose(asked: Option<Stack>, python: &Python, model_type: &str) -> Result<Adapter> {
        super::choose(asked, python, &Host::default(), model_type)
    }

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
        assert!(error.remedy().unwrap().contains("'optimum-neuron[neuronx]==0.4.5'"));
    }

    #[test]
    fn the_advice_names_a_python_and_a_release_that_supports_the_instance() {
        let advice = |instance| Stack::Nxdi.install_command(&host(instance, 1, &[], &[]));
        for older in ["inf2.xlarge", "trn1.2xlarge", "trn1n.32xlarge", ""] {
            let pins = "'neuronx-cc==2.23.6484.0' 'neuronx-distributed-inference==0.8.16251'";
            assert!(advice(older).starts_with("python3.11 ") && advice(older).ends_with(pins));
        }
        assert!(advice("trn2.3xlarge").ends_with("neuronx-distributed-inference==0.10.18399'"));
        let none = installed(None, &Python::with(&[]), &host("trn2.3xlarge", 1, &[], &[]));
        let remedy = none.unwrap_err().remedy().unwrap().to_owned();
        assert!(remedy.contains("==2.28.7631.0'") && remedy.contains("@release-0.29.0.1.2.0"));
    }

    #[test]
    fn vllm_neuron_comes_last_unless_the_others_are_missing_or_unsupported() {
        let chosen = |instance, others: &[(&str, &str)], plugin| {
            let own = [SDK[0], SDK[2], ("vllm", "0.29.0"), ("vllm-neuron", plugin)];
            let python = Python::with(&[others, &own].concat());
            super::choose(None, &python, &host(instance, 1, &[], &[]), "llama").unwrap()
        };
        let nxdi = ("neuronx-distributed-inference", "0.10.18399");
        let optimum = ("optimum-neuron", "0.4.5");
        assert_eq!(chosen("trn2.3xlarge", &[nxdi], "0.29.0.1.2.0"), Adapter::Nxdi);
        assert_eq!(chosen("trn2.3xlarge", &[nxdi], "0.32.0.1.3.0"), Adapter::VllmPlugin);
        assert_eq!(chosen("trn2.3xlarge", &[], "0.21.0.1.0.0"), Adapter::VllmPlugin);
        assert_eq!(chosen("trn3.48xlarge", &[optimum], "0.29.0.1.2.0"), Adapter::VllmPlugin);
        assert_eq!(chosen("inf2.xlarge", &[nxdi, optimum], "0.29.0.1.2.0"), Adapter::Nxdi);
    }

    #[test]
    fn the_placeholder_on_pypi_is_no_compiler() {
        let python = Python::with(&[(COMPILER, "1.0.post1"), SDK[1], SDK[4]]);
        assert!(Stack::TransformersNeuronx.defect(&python).unwrap().contains("placeholder"));
    }
}
