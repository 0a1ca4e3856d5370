//! What to install for each Neuron SDK release.

use std::collections::BTreeMap;

use super::Candidate;
use super::environment::Spec;
use crate::device::neuron::Stack;
use crate::device::neuron::software::COMPILER;
use crate::device::releases::{Build, Release, SYSTEM_PACKAGES, version};
use crate::support::{Error, Result};

pub const INDEX: &str = "https://pip.repos.neuron.amazonaws.com";

/// Each row has the first SDK release that it applies to, the newest optimum-neuron made for that
/// release (by its `neuronx` extra), and the transformers and torch that it requires.
const OPTIMUM: [(&str, &str, &str, &str); 10] = [
    // Made for 2.18.0, but the oldest that the Neuron backend runs.
    ("2.10.0", "0.0.21", "4.36.2", "1.13"),
    ("2.18.0", "0.0.23", "4.41.1", "2.1"),
    // Made for 2.19.1; 2.19.0 differs from it only in the compiler.
    ("2.19.0", "0.0.24", "4.41.1", "2.1"),
    ("2.20.0", "0.0.25", "4.43.2", "2.1"),
    ("2.20.2", "0.0.28", "4.48.3", "2.1"),
    ("2.21.0", "0.1.0", "4.48.3", "2.5"),
    ("2.22.0", "0.2.2", "4.51.3", "2.5"),
    ("2.24.0", "0.3.0", "4.51.3", "2.7"),
    ("2.26.0", "0.4.2", "4.57.6", "2.8"),
    ("2.26.1", "0.4.5", "4.57.6", "2.8"),
];

/// Each row has the first SDK release that it applies to, and the transformers that NxD Inference
/// requires.
const NXDI_TRANSFORMERS: [(&str, &str); 5] = [
    ("2.21.0", "4.45.2"),
    ("2.22.0", "4.48.3"),
    ("2.24.0", "4.51.3"),
    ("2.27.0", "4.56.2"),
    ("2.28.0", "4.57.6"),
];

/// transformers-neuronx takes any transformers from 4.36 to 4.47, so one serves every release.
const TNX_TRANSFORMERS: &str = "4.41.1";

/// The releases from `oldest` to `newest`.
pub fn range<'a>(releases: &'a [Release], [oldest, newest]: [&str; 2]) -> Result<&'a [Release]> {
    Ok(&releases[position(releases, oldest)?..=position(releases, newest)?])
}

pub fn knows_all(names: &[String]) -> bool {
    let releases = crate::device::releases::built_in();
    names.iter().all(|name| position(&releases, name).is_ok())
}

pub fn position(releases: &[Release], name: &str) -> Result<usize> {
    releases.iter().position(|release| version::same(&release.name, name)).ok_or_else(|| {
        Error::input(
            format!("{name} is not a known Neuron SDK release"),
            "see `logitdiff releases`, pass a newer --manifest, or name a PyPI package with --package",
        )
    })
}

/// The torch version of each vLLM that the plugin supports. It selects among a release's builds.
const PLUGIN_TORCH: [(&str, &str); 3] = [("0.21", "2.11"), ("0.24", "2.11"), ("0.29", "2.13")];

/// A stack for each release. If both ends share a stack, all use it. Otherwise releases use the
/// oldest one's stack while they have it, and then the newest one's.
pub fn stacks(releases: &[Release]) -> Result<Vec<Stack>> {
    let order = [Stack::Nxdi, Stack::TransformersNeuronx, Stack::OptimumNeuron, Stack::VllmNeuron];
    let shared_by = |ends: &[Option<&Release>]| {
        order.into_iter().find(|&stack| ends.iter().flatten().all(|it| pins(it, stack).is_ok()))
    };
    let (first, last) = (releases.first(), releases.last());
    let common = shared_by(&[first, last]);
    let ends = common.or(shared_by(&[first])).zip(common.or(shared_by(&[last])));
    let (older, newer) = ends.ok_or_else(|| {
        Error::input(
            "the good or the bad release has no stack that logitdiff runs",
            "choose other releases; `logitdiff releases` shows what each one holds",
        )
    })?;
    let own = |release| {
        let mut usable =
            [older, newer].into_iter().chain(order.into_iter().filter(|_| common.is_none()));
        usable.find(|&stack| pins(release, stack).is_ok()).unwrap_or(newer)
    };
    Ok(releases.iter().map(own).collect())
}

pub fn candidates(releases: &[Release], stacks: &[Stack]) -> Vec<Candidate> {
    let pins: Vec<_> = releases.iter().zip(stacks).map(|(it, &stack)| pins(it, stack)).collect();
    let shared = pins.iter().flatten().fold(ANY_PYTHON, |both, pins| overlap(both, pins.pythons));
    let candidate = |(release, pins): (&Release, Result<Pins, String>)| {
        let newest =
            |name: &&str| Some(((*name).to_owned(), release.builds(name).last()?.version.clone()));
        let system: BTreeMap<_, _> = SYSTEM_PACKAGES.iter().filter_map(newest).collect();
        let mut candidate = Candidate { system, ..Candidate::plain(&release.name) };
        match pins {
            Ok(Pins { requirements, pythons }) => {
                // Using one Python version for all releases rules Python out as the cause.
                let (low, high) = if shared.0 <= shared.1 { shared } else { pythons };
                let python = format!(">=3.{low},<3.{}", u16::from(high) + 1);
                candidate.environment = Some(Spec { python, requirements, ..Spec::default() });
            }
            Err(why) => candidate.untestable = Some(why),
        }
        candidate
    };
    let mut candidates: Vec<_> = releases.iter().zip(pins).map(candidate).collect();
    let changes = stacks.windows(2).any(|pair| pair[0] != pair[1]);
    for (index, candidate) in candidates.iter_mut().enumerate().filter(|_| changes) {
        let (before, own) = (stacks[index.saturating_sub(1)], stacks[index]);
        candidate.stack = Some(own);
        if before != own {
            let at = &candidate.version;
            candidate.notes.push(format!("The stack changes from {before} to {own} at {at}."));
        }
    }
    candidates
}

/// The lowest and highest minor version of Python 3.
type Pythons = (u8, u8);

/// The workers need 3.8.
const ANY_PYTHON: Pythons = (8, 99);

fn overlap(a: Pythons, b: Pythons) -> Pythons {
    (a.0.max(b.0), a.1.min(b.1))
}

struct Pins {
    requirements: Vec<String>,
    pythons: Pythons,
}

impl Pins {
    fn add(&mut self, package: &str, build: &Build) {
        self.requirements.push(format!("{package}=={}", build.version));
        if let (Some(&low), Some(&high)) = (build.pythons.first(), build.pythons.last()) {
            self.pythons = overlap(self.pythons, (low, high));
        }
    }
}

/// The plugin itself pins vLLM, which pins torch and bounds transformers.
fn plugin_pins(release: &Release) -> Option<Pins> {
    let plugin = &release.builds(Stack::VllmNeuron.package()).last()?.version;
    let starts = |whole: &str, line| version::numbers(whole).starts_with(&version::numbers(line));
    let mut pins = Pins { requirements: Vec::new(), pythons: (11, ANY_PYTHON.1) };
    for package in [COMPILER, "nki"] {
        pins.add(package, release.builds(package).last()?);
    }
    let torch = PLUGIN_TORCH.iter().find(|(vllm, _)| starts(plugin, vllm));
    let on_line = |build: &&Build| torch.is_some_and(|(_, torch)| starts(&build.version, torch));
    if let Some(build) = release.builds("libtorch-neuronx-lite").iter().find(on_line) {
        pins.add("libtorch-neuronx-lite", build);
    }
    pins.requirements.push(Stack::VllmNeuron.requirement(plugin));
    Some(pins)
}

fn pins(release: &Release, stack: Stack) -> Result<Pins, String> {
    let since = |first: &str| version::compare(&release.name, first).is_ge();
    let lacks = |package: &str| format!("this release has no {package}");
    let mut pins = Pins { requirements: Vec::new(), pythons: ANY_PYTHON };
    let (libraries, optimum, transformers, torch_line): (&[&str], _, _, _) = match stack {
        Stack::Nxdi => {
            let row = NXDI_TRANSFORMERS.iter().rfind(|row| since(row.0));
            let (_, transformers) = row.unwrap_or(&NXDI_TRANSFORMERS[0]);
            (&["neuronx-distributed", "neuronx-distributed-inference"], None, *transformers, None)
        }
        Stack::VllmNeuron => return plugin_pins(release).ok_or_else(|| lacks("vllm-neuron")),
        Stack::TransformersNeuronx => (&["transformers-neuronx"], None, TNX_TRANSFORMERS, None),
        Stack::OptimumNeuron => {
            let row = OPTIMUM.iter().rfind(|row| since(row.0));
            let &(_, optimum, transformers, torch) = row.ok_or_else(|| lacks("optimum-neuron"))?;
            if version::compare(optimum, "0.3").is_ge() {
                pins.pythons = (10, 11);
            }
            let libraries: &[&str] = if version::compare(optimum, "0.2").is_lt() {
                &["neuronx-distributed", "transformers-neuronx"]
            } else {
                &["neuronx-distributed"]
            };
            (libraries, Some(optimum), transformers, Some(torch))
        }
    };
    let newest = |package: &str| release.builds(package).last().ok_or_else(|| lacks(package));
    pins.add("neuronx-cc", newest("neuronx-cc")?);

    // torch-neuronx's version begins with that of its torch.
    let on_line = |build: &&Build| {
        torch_line.is_some_and(|line| {
            version::numbers(&build.version).starts_with(&version::numbers(line))
        })
    };
    let torch_neuronx = release.builds("torch-neuronx").iter().rfind(on_line);
    let torch_neuronx = torch_neuronx.map_or_else(|| newest("torch-neuronx"), Ok)?;
    pins.add("torch-neuronx", torch_neuronx);
    let torch: Vec<_> = version::numbers(&torch_neuronx.version).into_iter().take(3).collect();

    // libneuronxla 0.5 serves torch 1, 1.0 serves torch 2.0, and 2 the later ones; 3 serves
    // neither, but the stacks without torch-neuronx.
    let major = match torch[..] {
        [1, ..] => 0,
        [2, 0, ..] => 1,
        _ => 2,
    };
    let fits = |build: &&Build| version::numbers(&build.version).first() == Some(&major);
    let builds = release.builds("libneuronxla");
    if let Some(build) = builds.iter().rfind(fits).or(builds.last()) {
        pins.add("libneuronxla", build);
    }
    if let Ok(build) = newest("nki") {
        pins.add("nki", build);
    }
    for library in libraries {
        pins.add(library, newest(library)?);
    }
    let torch = torch.iter().map(u64::to_string).collect::<Vec<_>>().join(".");
    pins.requirements.extend(optimum.map(|optimum| format!("optimum-neuron=={optimum}")));
    pins.requirements.extend([format!("transformers=={transformers}"), format!("torch=={torch}")]);
    Ok(pins)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::releases::built_in;

    fn plan(ends: [&str; 2], stack: Stack) -> Vec<Candidate> {
        let releases = range(&built_in(), ends).unwrap().to_vec();
        candidates(&releases, &vec![stack; releases.len()])
    }

    #[test]
    fn optimum_neuron_is_pinned_for_a_release_that_it_skipped() {
        let plan = plan(["2.18", "2.19.1"], Stack::OptimumNeuron);
        let names: Vec<_> = plan.iter().map(|candidate| &candidate.version).collect();
        assert_eq!(names, ["2.18.0", "2.18.1", "2.18.2", "2.19.0", "2.19.1"]);
        let spec = plan[3].environment.as_ref().unwrap();
        assert_eq!(spec.python, ">=3.8,<3.11");
        assert_eq!(
            spec.requirements.join(" "),
            "neuronx-cc==2.14.213.0 torch-neuronx==2.1.2.2.2.0 libneuronxla==2.0.2335 \
             neuronx-distributed==0.8.0 transformers-neuronx==0.11.351 optimum-neuron==0.0.24 \
             transformers==4.41.1 torch==2.1.2"
        );
        assert_eq!(plan[3].system["aws-neuronx-runtime-lib"], "2.21.41.0");
    }

    #[test]
    fn one_python_serves_every_release_where_one_can() {
        let pythons = |ends| {
            let plan = plan(ends, Stack::Nxdi);
            [0, plan.len() - 1].map(|end| plan[end].environment.clone().unwrap().python)
        };
        assert_eq!(pythons(["2.24.0", "2.31.1"]), [">=3.11,<3.12"; 2]);
        let apart = plan(["2.12.0", "2.26.1"], Stack::TransformersNeuronx);
        assert_eq!(apart[0].environment.as_ref().unwrap().python, ">=3.8,<3.10");
    }

    #[test]
    fn libneuronxla_follows_torch_neuronx_and_not_the_newest_build() {
        let spec = plan(["2.31.1"; 2], Stack::Nxdi).remove(0).environment.unwrap();
        assert!(spec.requirements.contains(&"libneuronxla==2.2.17544.0".into()));
    }

    #[test]
    fn a_search_across_the_end_of_a_stack_says_where_that_is() {
        let releases = range(&built_in(), ["2.30.0", "2.33.0"]).unwrap().to_vec();
        let plan = candidates(&releases, &stacks(&releases).unwrap());
        let [.., last_nxdi, listed, unlisted] = &plan[..] else { panic!() };
        assert_eq!(last_nxdi.stack, Some(Stack::Nxdi));
        assert_eq!(listed.notes, ["The stack changes from nxdi to vllm-neuron at 2.32.0."]);
        assert_eq!(
            listed.environment.as_ref().unwrap().requirements.join(" "),
            "neuronx-cc==2.27.5334.0 nki==0.6.0 libtorch-neuronx-lite==2.11.0.1.0.1284 vllm-neuron \
             @ git+https://github.com/vllm-project/vllm-neuron@release-0.24.0.1.1.0"
        );
        let pins = unlisted.environment.as_ref().unwrap().requirements.join(" ");
        assert!(
            pins.starts_with("neuronx-cc==2.28.7631.0 nki==0.7.0 libtorch-neuronx-lite==2.13.")
        );
    }

    #[test]
    fn the_stack_is_one_that_both_ends_have() {
        let releases = built_in();
        let stack = |ends| {
            let mut stacks = stacks(range(&releases, ends).unwrap()).unwrap();
            stacks.dedup();
            stacks
        };
        assert_eq!(stack(["2.24.0", "2.28.0"]), [Stack::Nxdi]);
        assert_eq!(stack(["2.18.0", "2.24.0"]), [Stack::TransformersNeuronx]);
        assert_eq!(stack(["2.31.1", "2.33.0"]), [Stack::VllmNeuron]);
        let lacking = plan(["2.20.2", "2.21.0"], Stack::Nxdi).remove(0).untestable;
        assert_eq!(lacking.unwrap(), "this release has no neuronx-distributed-inference");
    }
}
