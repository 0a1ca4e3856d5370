//! Neuron SDK releases, and the package versions that make up each one.

mod manifest;
mod release;
mod table;
pub mod version;

pub use release::{Build, PYTHON_PACKAGES, Release, SYSTEM_PACKAGES, package_name};
use std::collections::BTreeMap;
use std::path::Path;

use crate::support::Result;

pub use table::{built_in, to_text};

/// The releases in AWS's manifest if one is given, else the built-in ones; oldest first.
pub fn load(manifest: Option<&Path>) -> Result<Vec<Release>> {
    manifest.map_or_else(|| Ok(built_in()), manifest::read)
}

/// Which release a machine has. No package holds the SDK's own number.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Identity {
    /// The releases that fit best, oldest first; several if they share all that is installed.
    /// Empty if no installed version belongs to any release.
    pub releases: Vec<String>,
    /// Installed packages that differ from the newest of `releases`. Empty for an exact match.
    pub strays: Vec<Stray>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Stray {
    pub package: String,
    pub installed: String,
    pub expected: String,
}

/// Names the release behind `installed`, a map from pip, dpkg or rpm names to versions.
///
/// Python packages decide and system packages break ties, since a container usually runs on a
/// host with another release's driver.
pub fn identify(releases: &[Release], installed: &BTreeMap<String, String>) -> Identity {
    let installed: BTreeMap<_, _> =
        installed.iter().map(|(name, version)| (package_name(name), version)).collect();
    let compare = |release: &Release, packages: &[&str]| {
        let (mut agreeing, mut strays) = (0i32, Vec::new());
        for &package in packages {
            let builds = release.builds(package);
            let (Some(&found), Some(newest)) = (installed.get(package), builds.last()) else {
                continue;
            };
            // To pip, a deb's revision would be a post-release.
            let own =
                if SYSTEM_PACKAGES.contains(&package) { version::public(found) } else { found };
            if builds.iter().any(|build| version::same(&build.version, own)) {
                agreeing += 1;
            } else {
                strays.push(Stray {
                    package: package.to_owned(),
                    installed: found.clone(),
                    expected: newest.version.clone(),
                });
            }
        }
        (agreeing, strays)
    };
    let mut best = (0, 0);
    let mut identity = Identity::default();
    for release in releases {
        let (python, python_strays) = compare(release, &PYTHON_PACKAGES);
        let (system, system_strays) = compare(release, &SYSTEM_PACKAGES);
        if (python, system) > best {
            best = (python, system);
            identity.releases.clear();
        }
        if (python, system) == best && best != (0, 0) {
            identity.releases.push(release.name.clone());
            identity.strays = [python_strays, system_strays].concat();
        }
    }
    identity
}

#[cfg(test)]
mod tests {
    use super::*;

    fn identity(installed: &[(&str, &str)]) -> Identity {
        let installed = installed.iter().map(|&(name, version)| (name.into(), version.into()));
        identify(&built_in(), &installed.collect())
    }

    #[test]
    fn versions_match_as_pip_and_dpkg_spell_them() {
        let found = identity(&[
            ("neuronx-cc", "2.14.213.0+013d129b"),
            ("neuronx_distributed", "0.8"),
            ("aws-neuronx-runtime-lib", "2.21.41.0-fb1705f5f"),
            ("numpy", "1.25.2"),
        ]);
        assert_eq!(found, Identity { releases: vec!["2.19.0".into()], strays: vec![] });
    }

    #[test]
    fn releases_that_share_a_compiler_are_all_named() {
        assert_eq!(identity(&[("neuronx-cc", "2.26.6360.0")]).releases, ["2.31.0", "2.31.1"]);
    }

    #[test]
    fn the_driver_only_breaks_ties() {
        let compiler = ("neuronx-cc", "2.23.6484.0");
        assert_eq!(identity(&[compiler, ("aws-neuronx-dkms", "2.26.5.0")]).releases, ["2.28.0"]);
        let old_host = identity(&[compiler, ("aws-neuronx-dkms", "2.16.7.0")]);
        assert_eq!(old_host.releases, ["2.28.0", "2.28.1"]);
        assert_eq!(old_host.strays[0].package, "aws-neuronx-dkms");
    }

    #[test]
    fn a_release_after_the_manifest_is_known_without_its_plugin() {
        let compiler = ("neuronx-cc", "2.28.7631.0+8f7b0cf5");
        assert_eq!(identity(&[compiler]).releases, ["2.33.0", "2.33.1"]);
        let found = identity(&[compiler, ("aws-neuronx-runtime-lib", "2.35.33.0-d2725ccb8")]);
        assert_eq!(found, Identity { releases: vec!["2.33.1".into()], strays: vec![] });
    }

    #[test]
    fn unknown_versions_name_no_release() {
        assert_eq!(identity(&[("neuronx-cc", "9.9")]), Identity::default());
        assert_eq!(identity(&[]), Identity::default());
    }
}
