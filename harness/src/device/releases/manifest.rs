//! Reads `n2-manifest.json`, in which AWS lists the packages of every SDK release.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use super::{Build, PYTHON_PACKAGES, Release, SYSTEM_PACKAGES, package_name, version};
use crate::support::{Error, Result, input};

const LARGEST: u64 = 64 << 20;
const REMEDY: &str =
    "pass src/helperscripts/n2-manifest.json from github.com/aws-neuron/aws-neuron-sdk";

#[derive(Deserialize)]
struct Manifest {
    neuron_releases: Vec<ListedRelease>,
}

#[derive(Deserialize)]
struct ListedRelease {
    neuron_version: String,
    packages: Vec<ListedPackage>,
}

#[derive(Deserialize)]
struct ListedPackage {
    name: String,
    version: String,
    #[serde(default)]
    supported_instances: Vec<String>,
    #[serde(default)]
    supported_python_versions: Vec<String>,
}

/// The manifest's releases, oldest first.
pub fn read(path: &Path) -> Result<Vec<Release>> {
    parse(&input::read_text(path, LARGEST)?).map_err(|why| {
        Error::input(format!("{} is not a Neuron release manifest: {why}", path.display()), REMEDY)
    })
}

fn parse(json: &str) -> Result<Vec<Release>, String> {
    let manifest: Manifest = serde_json::from_str(json).map_err(|e| e.to_string())?;
    let mut releases =
        manifest.neuron_releases.into_iter().map(release).collect::<Result<Vec<_>, _>>()?;
    releases.sort_by(|a, b| version::compare(&a.name, &b.name));
    releases.dedup_by(|a, b| version::same(&a.name, &b.name));
    if releases.is_empty() { Err("it lists no releases".into()) } else { Ok(releases) }
}

fn release(listed: ListedRelease) -> Result<Release, String> {
    let mut packages = BTreeMap::<_, Vec<Build>>::new();
    for package in listed.packages {
        let name = package_name(&package.name);
        let matters = PYTHON_PACKAGES.iter().chain(&SYSTEM_PACKAGES).any(|known| *known == name);
        // First-generation Inferentia has a frozen runtime of its own, listed under the same name.
        if !matters || package.supported_instances == ["inf1"] {
            continue;
        }
        let minor = |python: &String| python.strip_prefix("3.")?.parse().ok();
        let mut pythons: Vec<u8> =
            package.supported_python_versions.iter().filter_map(minor).collect();
        pythons.sort_unstable();
        let build = Build { version: checked(&package.version)?, pythons };
        packages.entry(name).or_default().push(build);
    }
    for builds in packages.values_mut() {
        builds.sort_by(|a, b| version::compare(&a.version, &b.version));
        builds.dedup_by(|a, b| a.version == b.version);
    }
    Ok(Release { name: checked(&listed.neuron_version)?, packages })
}

/// Versions become requirements and folder names, so only plain ones are taken.
fn checked(version: &str) -> Result<String, String> {
    let version = version.trim();
    let is_plain = |c: char| c.is_ascii_alphanumeric() || ".+-_".contains(c);
    if version.starts_with(|c: char| c.is_ascii_digit()) && version.chars().all(is_plain) {
        Ok(version.to_owned())
    } else {
        Err(format!("{version:?} is not a version"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::releases::to_text;

    #[test]
    fn releases_are_sorted_and_keep_only_what_matters() {
        let json = r#"{"neuron_releases": [
            {"neuron_version": "2.10.0", "packages": [
                {"name": "aws-neuronx-runtime-lib", "version": "1.0", "supported_instances": ["inf1"]},
                {"name": "aws-neuronx-runtime-lib", "version": "2.0", "supported_instances": ["inf2"]},
                {"name": "mxnet_neuron", "version": "1.5"}]},
            {"neuron_version": "2.9.0", "packages": [
                {"name": "neuronx_distributed", "version": "0.10",
                 "supported_python_versions": ["3.10", "3.9"]},
                {"name": "neuronx_distributed", "version": "0.9"}]}]}"#;
        let text = to_text(&parse(json).unwrap());
        assert_eq!(
            text.lines().filter(|line| !line.starts_with('#')).collect::<Vec<_>>(),
            [
                "2.9.0 neuronx-distributed=0.9 neuronx-distributed=0.10@9,10",
                "2.10.0 aws-neuronx-runtime-lib=2.0"
            ]
        );
    }

    #[test]
    fn other_files_are_refused() {
        let odd = r#"{"neuron_releases": [{"neuron_version": "../x", "packages": []}]}"#;
        assert_eq!(parse(odd).unwrap_err(), r#""../x" is not a version"#);
        assert_eq!(parse(r#"{"neuron_releases": []}"#).unwrap_err(), "it lists no releases");
        assert!(parse("{}").unwrap_err().contains("neuron_releases"));
    }
}
