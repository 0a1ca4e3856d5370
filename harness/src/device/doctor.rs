//! What this machine can run, and what to do about the rest.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Serialize;

use crate::data::Options;
use crate::device::neuron::software::{self, Python};
use crate::device::neuron::{Host, Stack};
use crate::support::{Error, Result, files};

#[derive(Serialize)]
pub struct Diagnosis {
    pub schema: u32,
    pub logitdiff: &'static str,
    pub python: Option<Interpreter>,
    /// Python's packages and the system's.
    pub packages: BTreeMap<String, String>,
    /// The Neuron SDK release that those make up.
    pub sdk: Option<String>,
    #[serde(flatten)]
    pub host: Host,
    pub variables: BTreeMap<String, String>,
    pub cache: PathBuf,
    pub backends: Vec<Status>,
    pub stacks: Vec<Status>,
    pub warnings: Vec<String>,
}

#[derive(Serialize)]
pub struct Interpreter {
    pub executable: PathBuf,
    pub version: String,
}

#[derive(Serialize)]
pub struct Status {
    pub name: String,
    pub ready: bool,
    pub detail: String,
    pub remedy: Option<String>,
}

impl Status {
    fn ready(name: impl ToString, detail: impl ToString) -> Self {
        Self { name: name.to_string(), ready: true, detail: detail.to_string(), remedy: None }
    }

    fn lacking(name: impl ToString, detail: impl ToString, remedy: impl ToString) -> Self {
        Self { ready: false, remedy: Some(remedy.to_string()), ..Self::ready(name, detail) }
    }
}

pub fn examine(options: &Options) -> Result<Diagnosis> {
    let python = match Python::inspect(options) {
        Err(Error::Interrupted) => return Err(Error::Interrupted),
        found => found,
    };
    let variables = software::variables();
    let host = Host::inspect(&variables);
    Ok(diagnose(python, software::system_versions(), host, variables))
}

fn diagnose(
    found: Result<Python>,
    mut packages: BTreeMap<String, String>,
    host: Host,
    variables: BTreeMap<String, String>,
) -> Diagnosis {
    let python = found.as_ref().cloned().unwrap_or_default();
    packages.extend(python.versions());
    let sdk = software::sdk(&packages);
    let stacks: Vec<_> =
        Stack::ALL.iter().map(|&stack| stack_status(stack, &python, &host)).collect();
    let [neuron, transformers, vllm] = match &found {
        Ok(_) => [
            neuron_status(&stacks, &host),
            worker_status("transformers", &python),
            worker_status("vllm", &python),
        ],
        Err(error) => ["neuron", "transformers", "vllm"]
            .map(|name| Status::lacking(name, error, error.remedy().unwrap_or_default())),
    };
    let newest = sdk.releases.last().map_or("", String::as_str);
    let strays = sdk.strays.iter().map(|stray| {
        let crate::device::releases::Stray { package, installed, expected } = stray;
        format!("{package} is {installed}, while SDK {newest} has {expected}")
    });
    let (_, holders) = host.free_cores();
    let busy = holders.iter().map(|pid| format!("process {pid} holds Neuron cores"));
    let unsupported = Stack::ALL.into_iter().filter_map(|stack| stack.unsupported(&python, &host));
    Diagnosis {
        schema: 1,
        logitdiff: env!("CARGO_PKG_VERSION"),
        warnings: strays.chain(busy).chain(unsupported).chain(host.refused_claim()).collect(),
        python: found.ok().map(|p| Interpreter { executable: p.executable, version: p.version }),
        packages,
        sdk: software::sdk_name(&sdk),
        host,
        variables,
        cache: files::cache_dir(),
        backends: vec![
            Status::ready("sim", "built in"),
            neuron,
            transformers,
            Status::ready("openai", "give a server's address with --url"),
            Status::ready("exec", "give a worker with --command"),
            vllm,
        ],
        stacks,
    }
}

fn stack_status(stack: Stack, python: &Python, host: &Host) -> Status {
    match (python.version_of(stack.package()), stack.defect(python)) {
        (Some(version), None) => Status::ready(stack, version),
        (Some(_), Some(defect)) => Status::lacking(stack, defect, stack.install_command(host)),
        (None, _) => Status::lacking(stack, "not installed", stack.install_command(host)),
    }
}

fn neuron_status(stacks: &[Status], host: &Host) -> Status {
    let lacking = |detail, remedy| Status::lacking("neuron", detail, remedy);
    let usable: Vec<_> = stacks.iter().filter(|stack| stack.ready).map(|s| &s.name[..]).collect();
    let (free, holders) = host.free_cores();
    match (usable.is_empty(), host.devices.is_empty()) {
        (true, true) => lacking(
            "no device and no stack",
            "use an Inferentia2 or Trainium instance, and install one of the stacks there",
        ),
        (true, false) => lacking("no stack", "install one of the stacks, or give its --python"),
        (false, true) => lacking(
            "no device",
            "use an Inferentia2 or Trainium instance with aws-neuronx-dkms; \
             give a container --device /dev/neuron0",
        ),
        _ if free == 0 && !holders.is_empty() => {
            lacking("every core is busy", "stop what holds them")
        }
        _ if host.usable_cores == 0 => {
            lacking("no core is visible", "check NEURON_RT_VISIBLE_CORES and NEURON_RT_NUM_CORES")
        }
        _ => Status::ready("neuron", format!("with {}", usable.join(" or "))),
    }
}

/// Of a backend that is named after the package that it runs.
fn worker_status(name: &str, python: &Python) -> Status {
    match ["torch", name].map(|package| python.version_of(package)) {
        [Some(torch), Some(own)] => Status::ready(name, format!("{own}, torch {torch}")),
        _ => Status::lacking(name, "not installed", format!("pip install torch {name}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::neuron::test_host;

    const SDK_2_19: [(&str, &str); 3] = [
        ("neuronx-cc", "2.14.213.0+013d129b"),
        ("torch-neuronx", "2.1.2.2.2.0"),
        ("transformers-neuronx", "0.11.351"),
    ];

    fn diagnosis(devices: usize, busy: &[usize]) -> Diagnosis {
        let system = BTreeMap::from([("aws-neuronx-dkms".into(), "2.16.7.0".into())]);
        let host = test_host("inf2.xlarge", devices, busy, &[]);
        diagnose(Ok(Python::with(&SDK_2_19)), system, host, BTreeMap::new())
    }

    #[test]
    fn a_working_host_with_an_old_driver() {
        let found = diagnosis(1, &[]);
        assert_eq!(found.sdk.unwrap(), "2.19.0 (mixed)");
        assert_eq!(
            found.warnings,
            ["aws-neuronx-dkms is 2.16.7.0, while SDK 2.19.0 has 2.17.17.0"]
        );
        assert_eq!(found.backends[1].detail, "with transformers-neuronx");
    }

    #[test]
    fn the_current_sdk_is_named_and_ready_on_trainium2_alone() {
        let packages =
            [("neuronx-cc", "2.28.7631.0"), ("vllm-neuron", "0.29.0.1.2.0"), ("vllm", "0.29.0")];
        let on = |instance| {
            let host = test_host(instance, 1, &[], &[]);
            diagnose(Ok(Python::with(&packages)), BTreeMap::new(), host, BTreeMap::new())
        };
        let found = on("trn2.3xlarge");
        assert_eq!((found.sdk.as_deref(), found.warnings.len()), (Some("2.33.0 or 2.33.1"), 0));
        assert_eq!(found.backends[1].detail, "with vllm-neuron");
        assert_eq!(on("inf2.xlarge").warnings, ["vllm-neuron from 0.21 does not support inf2"]);
    }

    #[test]
    fn a_stack_is_not_ready_without_a_free_device() {
        assert_eq!(diagnosis(0, &[]).backends[1].detail, "no device");
        assert_eq!(diagnosis(1, &[0]).backends[1].detail, "every core is busy");
    }
}
