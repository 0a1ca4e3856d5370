//! The installed packages, and the SDK release that they make up.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;

use serde::Deserialize;

use super::probe;
use crate::data::Options;
use crate::device::releases::{self, Identity};
use crate::support::{Error, Result, interrupt};
use crate::worker::Launch;

pub const COMPILER: &str = "neuronx-cc";
const DRIVER: &str = "aws-neuronx-dkms";

/// Each package, and the module by which a source checkout of it is found.
const PACKAGES: [(&str, &str); 14] = [
    (COMPILER, "neuronxcc"),
    ("libneuronxla", "libneuronxla"),
    ("torch-neuronx", "torch_neuronx"),
    ("libtorch-neuronx-lite", "libtorch_neuronx_lite"),
    ("torch-xla", "torch_xla"),
    ("nki", "nki"),
    ("neuronx-distributed", "neuronx_distributed"),
    ("neuronx-distributed-inference", "neuronx_distributed_inference"),
    ("transformers-neuronx", "transformers_neuronx"),
    ("optimum-neuron", "optimum.neuron"),
    ("vllm-neuron", "vllm_neuron"),
    ("vllm", "vllm"),
    ("torch", "torch"),
    ("transformers", "transformers"),
];

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Python {
    pub executable: PathBuf,
    pub version: String,
    pub packages: BTreeMap<String, Package>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Package {
    pub version: String,
    /// False for a source checkout, whose code can change under one version.
    pub fixed: bool,
}

impl Python {
    pub fn inspect(options: &Options) -> Result<Self> {
        let launch = Launch::python("inventory", "logitdiff.inventory", options)?;
        let wanted = PACKAGES.map(|(name, module)| format!("{name}={module}"));
        let output = probe::output(launch.command().args(wanted));
        interrupt::check()?;
        let unusable = |why: String| {
            let program = launch.program.display();
            Error::backend(format!("cannot run {program}: {why}"), &launch.remedy)
        };
        let output = output.map_err(|error| unusable(error.to_string()))?;
        let answer = output.lines().find_map(|line| line.strip_prefix("@inventory "));
        answer.and_then(|json| serde_json::from_str(json).ok()).ok_or_else(|| {
            unusable(output.trim().lines().last().unwrap_or("it is not a Python").to_owned())
        })
    }

    pub fn version_of(&self, package: &str) -> Option<&str> {
        self.packages.get(package).map(|package| package.version.as_str())
    }

    pub fn versions(&self) -> BTreeMap<String, String> {
        self.packages.iter().map(|(name, found)| (name.clone(), found.version.clone())).collect()
    }

    #[cfg(test)]
    pub fn with(packages: &[(&str, &str)]) -> Self {
        let package = |version: &str| Package { version: version.into(), fixed: true };
        let packages = packages.iter().map(|&(name, version)| (name.into(), package(version)));
        Self { executable: "python3".into(), packages: packages.collect(), ..Self::default() }
    }
}

/// The runtime, collectives, driver and tools.
pub fn system_versions() -> BTreeMap<String, String> {
    let queries: [(&str, &[&str]); 2] = [
        ("dpkg-query", &["-W", "-f", "${Package} ${Version} ${db:Status-Status}\n"]),
        ("rpm", &["-qa", "--qf", "%{NAME} %{VERSION} installed\n"]),
    ];
    let mut versions = BTreeMap::new();
    for (program, arguments) in queries {
        let listing = probe::output(Command::new(program).args(arguments).arg("aws-neuronx-*"));
        versions.extend(parse_listing(&listing.unwrap_or_default()));
    }
    // The loaded driver may not be the installed one, and a container has only the loaded one.
    versions.extend(probe::system_file("/sys/module/neuron/version").map(|v| (DRIVER.into(), v)));
    versions
}

fn parse_listing(listing: &str) -> Vec<(String, String)> {
    let package = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        [name, version, "installed"] => Some((name.to_owned(), version.to_owned())),
        _ => None,
    };
    listing.lines().filter_map(package).collect()
}

pub fn sdk(versions: &BTreeMap<String, String>) -> Identity {
    releases::identify(&releases::built_in(), versions)
}

/// A name that claims an exact release only when every package agrees with it.
pub fn sdk_name(sdk: &Identity) -> Option<String> {
    let mixed = if sdk.strays.is_empty() { "" } else { " (mixed)" };
    (!sdk.releases.is_empty()).then(|| sdk.releases.join(" or ") + mixed)
}

/// The variables in our environment that change what is compiled or how it runs.
pub fn variables() -> BTreeMap<String, String> {
    const PREFIXES: [&str; 15] = [
        "NEURON_RT_",
        "NEURON_CC_",
        "NEURON_FUSE_",
        "NEURON_INTERNAL_",
        "NEURON_LOGICAL_NC_CONFIG",
        "NEURON_PLATFORM_TARGET_OVERRIDE",
        "NEURON_VISIBLE_DEVICES",
        "NXD_CPU_MODE",
        "NXD_LAYOUT_",
        "UNSAFE_FP8FNCAST",
        "VLLM_NEURON_",
        "VLLM_USE_V2_MODEL_RUNNER",
        "XLA_DOWNCAST_",
        "XLA_HANDLE_SPECIAL_SCALAR",
        "XLA_USE_",
    ];
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    std::env::vars_os()
        .map(|(name, value)| (text(name), text(value)))
        .filter(|(name, _)| PREFIXES.iter().any(|prefix| name.starts_with(prefix)))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn removed_packages_and_complaints_are_not_versions() {
        let listing = "aws-neuronx-dkms 2.17.17.0 installed\naws-neuronx-tools 2.1 config-files\n\
            dpkg-query: no packages found matching aws-neuronx-*\n";
        assert_eq!(parse_listing(listing), [("aws-neuronx-dkms".into(), "2.17.17.0".into())]);
    }

    #[test]
    fn a_release_with_a_stray_package_is_called_mixed() {
        let name = |packages| sdk_name(&sdk(&Python::with(packages).versions()));
        let compiler = (COMPILER, "2.14.213.0+013d129b");
        let (compiler_alone, mixed) = ([compiler], [compiler, ("libneuronxla", "9.9")]);
        assert_eq!(name(&compiler_alone).unwrap(), "2.19.0");
        assert_eq!(name(&mixed).unwrap(), "2.19.0 (mixed)");
        assert_eq!(name(&[]), None);
    }
}
