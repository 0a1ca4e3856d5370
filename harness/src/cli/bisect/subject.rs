//! What each probe tests: the user's command, or a scenario on a backend.

use std::path::Path;

use super::Args;
use crate::backend::neuron::{Stack, software::COMPILER};
use crate::backend::{self, Kind};
use crate::bisect::{self, Test};
use crate::error::{Error, Result};
use crate::releases::PYTHON_PACKAGES;
use crate::scenario::Scenario;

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
        scenario.backend = args.options.clone().or(scenario.backend);
        let package = args.package.as_deref().map(bisect::requirement_name);
        let is_neurons = |name: &str| name.contains("neuron") || PYTHON_PACKAGES.contains(&name);
        let implied = match package {
            Some(name) if !is_neurons(&name) && scenario.backend.stack.is_none() => {
                Kind::Transformers
            }
            _ => Kind::Neuron,
        };
        let kind = args.backend.unwrap_or(implied);
        if scenario.backend.compiled.is_some() {
            return Err(Error::input(
                "a model that is already compiled would hide what each version's compiler does",
                "leave out --compiled",
            ));
        }
        // Neuron's own check is of the Python in use now, which no probe will run.
        if kind != Kind::Neuron || scenario.backend.inject.is_some() {
            backend::precheck(kind, &scenario.backend)?;
        }
        // The scenario is saved in the search's folder, from where a relative path leads nowhere.
        if let Some(folder) =
            Path::new(&scenario.model).canonicalize().ok().filter(|it| it.is_dir())
        {
            scenario.model = folder.to_string_lossy().into_owned();
        }
        scenario.backend.recompile = kind == Kind::Neuron;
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
            Self::Command(_) => args.options.stack,
            Self::Scenario(scenario, _) => scenario.backend.stack,
        }
    }

    /// Left to itself, each probe would take the best stack that its release has.
    pub fn hold_stack(&mut self, stack: Stack) {
        if let Self::Scenario(scenario, Kind::Neuron) = self {
            scenario.backend.stack = Some(stack);
        }
    }

    /// What the backend needs beside the package under search.
    pub fn needs(&self, args: &Args, package: &str) -> Vec<&'static str> {
        let own_stack = Stack::ALL.into_iter().find(|stack| stack.package() == package);
        let mut needs = match self.kind() {
            Some(Kind::Transformers) => vec!["torch", "transformers"],
            Some(Kind::Neuron) => match self.stack(args).or(own_stack).unwrap_or(Stack::Nxdi) {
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
        arguments.extend(scenario.backend.url.iter().map(|url| format!("--url={url}")));
        arguments.extend(args.goldens.iter().map(|dir| format!("--goldens={}", dir.display())));
        arguments.extend(args.max_memory.map(|bytes| format!("--max-memory={bytes}B")));
        Ok(Test::Scenario { text: scenario.to_toml()?, arguments })
    }
}
