//! What each probe tests: the user's command, or a scenario on a backend.

use std::path::{Path, PathBuf};

use super::Args;
use crate::data::Scenario;
use crate::device::neuron::software::COMPILER;
use crate::device::neuron::{self, Stack};
use crate::device::releases::PYTHON_PACKAGES;
use crate::device::{Kind, transformers, vllm};
use crate::reference::source::Choice;
use crate::support::{Error, Result};
use crate::tools::bisect::{self, Test};

pub enum Subject {
    Command(String),
    Scenario(Box<Scenario>, Kind),
}

impl Subject {
    pub fn new(args: &Args) -> Result<Self> {
        if let Some(test) = &args.test {
            return Ok(Self::Command(test.clone()));
        }
        let mut scenario = args.scenario.over(args.scenario.load()?)?;
        scenario.backend = args.options.0.clone().or(scenario.backend);
        let has = |key: &str| scenario.backend.keys().any(|it| it == key);
        let package = args.package.as_deref().map(bisect::requirement_name);
        let is_neurons = |name: &str| name.contains("neuron") || PYTHON_PACKAGES.contains(&name);
        let implied = match package {
            Some(name) if name == "vllm" && !has("stack") => vllm::KIND,
            Some(name) if !is_neurons(&name) && !has("stack") => transformers::KIND,
            _ => neuron::KIND,
        };
        let kind = args.backend.unwrap_or(implied);
        if has("compiled") {
            return Err(Error::input(
                "a model that is already compiled would hide what each version's compiler does",
                "leave out --compiled",
            ));
        }
        // Neuron's precheck looks at the current Python, which no probe will use.
        if kind != neuron::KIND || has("inject") {
            kind.precheck(&scenario.backend)?;
        }
        kind.settle(&args.options, &mut scenario)?;
        // The scenario is saved in the search's folder, where a relative path to the model would
        // break.
        if let Ok(folder) = Path::new(&scenario.model).canonicalize() {
            scenario.model = folder.to_string_lossy().into_owned();
        }
        scenario.backend.set("recompile", kind == neuron::KIND);
        Ok(Self::Scenario(Box::new(scenario), kind))
    }

    pub fn kind(&self) -> Option<Kind> {
        match self {
            Self::Command(_) => None,
            Self::Scenario(_, kind) => Some(*kind),
        }
    }

    pub fn stack(&self, args: &Args) -> Option<Stack> {
        match self {
            Self::Command(_) => args.options.0.get("stack"),
            Self::Scenario(scenario, _) => scenario.backend.get("stack"),
        }
    }

    /// Pins the stack. Otherwise each probe would take the best stack that its release has.
    pub fn hold_stack(&mut self, stack: Stack) {
        if let Self::Scenario(scenario, kind) = self
            && *kind == neuron::KIND
        {
            scenario.backend.set("stack", stack);
        }
    }

    /// What the backend needs beside the package under search.
    pub fn needs(&self, args: &Args, package: &str) -> Vec<&'static str> {
        let own_stack = Stack::ALL.into_iter().find(|stack| stack.package() == package);
        let mut needs = match self.kind().map(|kind| kind.name) {
            Some("transformers") => vec!["torch", "transformers"],
            Some("vllm") => vec!["vllm"],
            Some("neuron") => match self.stack(args).or(own_stack).unwrap_or(Stack::Nxdi) {
                Stack::OptimumNeuron => vec!["optimum-neuron[neuronx]"],
                stack => vec![COMPILER, stack.package()],
            },
            _ => Vec::new(),
        };
        needs.retain(|&need| need != package);
        needs
    }

    pub fn into_test(self, args: &Args) -> Result<Test> {
        let (scenario, kind) = match self {
            Self::Command(command) => return Ok(Test::Command(command)),
            Self::Scenario(scenario, kind) => (scenario, kind),
        };
        let mut arguments = vec![format!("--backend={kind}")];
        // The saved scenario lacks the URL's credentials.
        arguments.extend(scenario.backend.get::<String>("url").map(|url| format!("--url={url}")));
        arguments.extend(args.goldens.iter().map(|dir| format!("--goldens={}", dir.display())));
        arguments.extend(args.max_memory.map(|bytes| format!("--max-memory={bytes}B")));
        arguments.extend(args.bit_identical.then(|| "--bit-identical".into()));
        arguments.extend(args.max_kl.map(|kl| format!("--max-kl={kl}")));
        // A probe's environment comes first on its PATH, so the reference's Python is resolved
        // here.
        let python = || args.container.is_none().then(|| on_path("python3")).flatten();
        let given = args.reference.reference_python.as_ref();
        let reference_python = given.map_or_else(python, |it| on_path(it).or(Some(it.clone())));
        arguments.extend(Choice { reference_python, ..args.reference.clone() }.flags());
        Ok(Test::Scenario { text: scenario.to_toml()?, arguments })
    }
}

/// Where a bare `program` is found now.
fn on_path(program: impl AsRef<Path>) -> Option<PathBuf> {
    let program = Some(program.as_ref()).filter(|it| it.components().count() == 1)?;
    std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|dir| dir.join(program))
        .find(|it| it.is_file())
}
