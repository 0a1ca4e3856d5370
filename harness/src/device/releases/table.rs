//! The built-in table: one line for each release.

use std::collections::BTreeMap;
use std::fmt::Write;

use super::{Build, Release};

const TABLE: &str = include_str!("table.txt");
const HEADER: &str = "\
# Neuron SDK releases, format 1: RELEASE PACKAGE=VERSION[@MINOR VERSIONS OF PYTHON 3]...
# Made from AWS's release manifest by `cargo xtask releases MANIFEST`.
";

/// Releases that the manifest lacked. 2.33.0 is from AWS's component release notes. What 2.33.1
/// changed, and libtorch-neuronx-lite, are from public projects that pin them.
const LATER: &str = "\
2.33.0 aws-neuronx-collectives=2.35.43.0 aws-neuronx-dkms=2.31.7.0 aws-neuronx-runtime-lib=2.35.30.0 \
    libtorch-neuronx-lite=2.13.0.1.0.3112 neuronx-cc=2.28.7631.0 nki=0.7.0 vllm-neuron=0.29.0.1.2.0
2.33.1 aws-neuronx-collectives=2.35.49.0 aws-neuronx-dkms=2.31.7.0 aws-neuronx-runtime-lib=2.35.33.0 \
    libtorch-neuronx-lite=2.13.0.1.0.4089 neuronx-cc=2.28.7631.0 nki=0.7.0 vllm-neuron=0.29.0.1.2.0";

/// The releases known when this binary was built, oldest first.
pub fn built_in() -> Vec<Release> {
    let mut releases = parse(TABLE);
    let mut later = parse(LATER);
    later.retain(|release| releases.iter().all(|listed| listed.name != release.name));
    releases.extend(later);
    releases
}

fn parse(text: &str) -> Vec<Release> {
    text.lines().filter(|line| !line.starts_with('#')).filter_map(parse_line).collect()
}

fn parse_line(line: &str) -> Option<Release> {
    let mut words = line.split_whitespace();
    let name = words.next()?.to_owned();
    let mut packages = BTreeMap::<_, Vec<Build>>::new();
    for word in words {
        let (package, build) = word.split_once('=')?;
        let (version, pythons) = build.split_once('@').unwrap_or((build, ""));
        let pythons = pythons.split(',').filter_map(|minor| minor.parse().ok()).collect();
        let build = Build { version: version.to_owned(), pythons };
        packages.entry(package.to_owned()).or_default().push(build);
    }
    Some(Release { name, packages })
}

pub fn to_text(releases: &[Release]) -> String {
    let mut text = HEADER.to_owned();
    for release in releases {
        text += &release.name;
        for (package, builds) in &release.packages {
            for Build { version, pythons } in builds {
                let _ = write!(text, " {package}={version}");
                for (index, minor) in pythons.iter().enumerate() {
                    let _ = write!(text, "{}{minor}", if index == 0 { '@' } else { ',' });
                }
            }
        }
        text.push('\n');
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_is_read_without_loss() {
        assert_eq!(to_text(&parse(TABLE)), TABLE);
    }
}
