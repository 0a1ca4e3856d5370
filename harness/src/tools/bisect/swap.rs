//! Which packages differ between two adjacent versions, and which of them is to blame.

use std::collections::BTreeSet;

use serde::Serialize;

use super::Candidate;
use super::environment::{Environment, Spec, requirement_name};
use crate::device::releases::package_name;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Change {
    pub name: String,
    /// Null where the package is absent.
    pub from: Option<String>,
    pub to: Option<String>,
    pub swap: Swap,
}

/// What came of changing this package alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Swap {
    Flips,
    /// The older version cannot run with the newer package, but the newer can with the older.
    FlipsBack,
    NotAlone,
    Untestable,
    NotTried,
    /// A system package, or Python itself.
    System,
}

/// The Python packages that differ: those asked for by name first, in that order, and then
/// their dependencies.
pub fn python_changes(before: &Environment, after: &Environment, asked: &[String]) -> Vec<Change> {
    let names: BTreeSet<_> = before.installed.keys().chain(after.installed.keys()).collect();
    let change = |name: &String| {
        let version = |environment: &Environment| {
            let requirement = environment.installed.get(name)?;
            let spelled = requirement.split_once("==").or(requirement.split_once(" @ "));
            Some(spelled.map_or(requirement.as_str(), |(_, version)| version).to_owned())
        };
        Change {
            name: name.clone(),
            from: version(before),
            to: version(after),
            swap: Swap::NotTried,
        }
    };
    let mut changes: Vec<_> = names.into_iter().map(change).filter(|it| it.from != it.to).collect();
    changes.sort_by_key(|change| {
        asked.iter().position(|it| requirement_name(it) == change.name).unwrap_or(usize::MAX)
    });
    changes
}

pub fn interpreter_change(before: &Environment, after: &Environment) -> Option<Change> {
    (before.python_version != after.python_version).then(|| Change {
        name: "python".into(),
        from: Some(before.python_version.clone()),
        to: Some(after.python_version.clone()),
        swap: Swap::System,
    })
}

/// The system packages that the manifest lists differently for the two releases.
pub fn system_changes(before: &Candidate, after: &Candidate) -> Vec<Change> {
    let change = |(name, to): (&String, &String)| Change {
        name: package_name(name),
        from: before.system.get(name).cloned(),
        to: Some(to.clone()),
        swap: Swap::System,
    };
    after.system.iter().map(change).filter(|change| change.from != change.to).collect()
}

/// The exact packages of `host`, except that `package` comes from `donor`.
pub fn swapped(host: &Environment, donor: &Environment, package: &str, python: &str) -> Spec {
    let mut installed = host.installed.clone();
    installed.remove(package);
    let requirements = installed.into_values().chain(donor.installed.get(package).cloned());
    Spec {
        python: python.to_owned(),
        requirements: requirements.collect(),
        overrides: Vec::new(),
        complete: true,
    }
}
