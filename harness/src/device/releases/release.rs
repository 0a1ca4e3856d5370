//! One Neuron SDK release, and its packages.

use std::collections::BTreeMap;

/// The packages that can change a model's numbers and are installed with pip.
pub const PYTHON_PACKAGES: [&str; 9] = [
    "neuronx-cc",
    "libneuronxla",
    "torch-neuronx",
    "libtorch-neuronx-lite",
    "nki",
    "transformers-neuronx",
    "neuronx-distributed",
    "neuronx-distributed-inference",
    "vllm-neuron",
];

/// The runtime, its collectives and the driver.
pub const SYSTEM_PACKAGES: [&str; 3] =
    ["aws-neuronx-runtime-lib", "aws-neuronx-collectives", "aws-neuronx-dkms"];

#[derive(Clone, Debug, PartialEq)]
pub struct Release {
    pub name: String,
    /// Each package's builds, oldest first. There can be one for each line of torch.
    pub packages: BTreeMap<String, Vec<Build>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Build {
    pub version: String,
    /// The minor versions of Python 3 that it supports; empty where none are stated.
    pub pythons: Vec<u8>,
}

impl Release {
    pub fn builds(&self, package: &str) -> &[Build] {
        self.packages.get(package).map_or(&[], Vec::as_slice)
    }
}

/// A package's name as pip compares it.
pub fn package_name(name: &str) -> String {
    name.to_ascii_lowercase().replace(['_', '.'], "-")
}
