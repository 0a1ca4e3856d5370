//! AWS Neuron, through whichever stack is installed. This side decides what to build and whether
//! the host can; the worker's adapters build and run it.

mod cache;
mod compiled;
mod compiler_log;
mod host;
mod options;
mod plan;
mod preflight;
mod probe;
mod sizing;
pub mod software;
mod stack;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

pub use self::compiled::Compiled;
pub use self::host::Host;
#[cfg(test)]
pub use self::host::tests::host as test_host;
use self::options::NeuronOptions;
use self::plan::Plan;
use self::preflight::{Needs, Room};
use self::software::Python;
pub use self::stack::Stack;
use crate::data::{
    Backend, Description, Failure, FailureKind, Options, Outcome, Scenario, Session, Setup, Shape,
};
use crate::device::{BuiltIn, Kind};
use crate::model::Model;
use crate::support::{Error, Progress, Result};
use crate::worker::{Launch, Worker};

pub const KIND: Kind = Kind::of::<NeuronOptions>();
inventory::submit!(KIND);

impl BuiltIn for NeuronOptions {
    const NAME: &str = "neuron";
    const ABOUT: &str = "AWS Neuron, through the installed stack";
    const SHARED: &[&str] = &["python", "timeout", "compile_timeout"];

    fn settle(self, scenario: &mut Scenario) -> Result<()> {
        self.engine.settle(&mut scenario.backend)?;
        self.compiled.map_or(Ok(()), |dir| Compiled::read(&dir).map(|it| it.settle(scenario)))
    }

    fn precheck(self, all: &Options) -> Result<()> {
        precheck(&self, &Python::inspect(all)?)
    }

    fn connect<'m>(self, setup: &Setup, _: &'m Model) -> Result<Box<dyn Backend + 'm>> {
        connect(self, setup)
    }
}

/// Refuses a host without the SDK, which takes no model to find out.
fn precheck(options: &NeuronOptions, python: &Python) -> Result<()> {
    let compiled = options.compiled.as_deref().map(Compiled::read).transpose()?;
    let stack = compiled.map(|compiled| compiled.stack).or(options.stack);
    let host = Host::inspect(&software::variables());
    let best = stack::installed(stack, python, &host)?[0].stack();
    if options.no_preflight || stack::has_compiler(python) {
        return Ok(());
    }
    Err(Error::backend(
        format!("{best} is installed for {} without AWS's compiler", python.executable.display()),
        format!("install it with `{}` (--no-preflight tries anyway)", best.install_command(&host)),
    ))
}

fn connect(options: NeuronOptions, setup: &Setup) -> Result<Box<dyn Backend>> {
    let python = Python::inspect(&setup.options)?;
    let mut variables = software::variables();
    let mut host = Host::inspect(&variables);
    let config = compiled::read_config(&setup.model_dir.join("config.json"))?;
    let mut plan = Plan::new(setup, &config, &python, &host)?;
    // vllm-neuron has a variable of its own for what the runtime calls visible cores.
    if let Some(cores) = variables.get("NEURON_VISIBLE_DEVICES").filter(|_| plan.is_vllm()) {
        variables.insert("NEURON_RT_VISIBLE_CORES".into(), cores.clone());
        host = Host::inspect(&variables);
        plan = Plan::new(setup, &config, &python, &host)?;
    }

    let mut versions = python.versions();
    versions.extend(software::system_versions());
    versions
        .extend(software::sdk_name(&software::sdk(&versions)).map(|n| ("neuron-sdk".into(), n)));
    versions.insert("python".into(), python.version.clone());
    let mut facts = plan.facts(&python);
    facts.extend(variables.clone());
    facts.extend(host.instance_type.clone().map(|name| ("instance_type".into(), name)));
    facts.insert("neuron_devices".into(), host.devices.len().to_string());

    let mut launch = Launch::python("neuron", "logitdiff.neuron", &setup.options)?;
    launch.env.extend(environment(&python, &variables, host.cores_to_claim(plan.tp)));
    let model = json!({
        "folder": setup.model_dir.canonicalize().unwrap_or_default().to_string_lossy(),
        "revision": setup.revision,
        "config": config,
        "dtype": setup.recipe.dtype,
        "target": host.family(),
    });
    Ok(Box::new(Neuron {
        worker: Worker::start(launch, setup)?,
        description: Description { name: "neuron".into(), versions, facts, ..<_>::default() },
        run_dir: setup.run_dir.clone(),
        options,
        plan,
        python,
        variables,
        model,
        lengths: BTreeSet::new(),
        scratch: None,
    }))
}

struct Neuron {
    worker: Worker,
    description: Description,
    run_dir: PathBuf,
    options: NeuronOptions,
    plan: Plan,
    python: Python,
    variables: BTreeMap<String, String>,
    /// What identifies the model and the target in a cache key.
    model: Value,
    /// The lengths compiled for so far.
    lengths: BTreeSet<usize>,
    /// The current session's temporary files.
    scratch: Option<TempDir>,
}

impl Backend for Neuron {
    fn describe(&self) -> Description {
        let mut description = self.description.clone();
        let Description { facts, not_checked, numerics, shows, .. } = self.worker.describe();
        (description.numerics, description.shows) = (numerics, shows);
        description.facts.extend(facts);
        description.not_checked.extend(not_checked.into_iter().chain(self.plan.not_checked()));
        if !self.lengths.is_empty() {
            let lengths: Vec<_> = self.lengths.iter().map(usize::to_string).collect();
            description.facts.insert("seq_len".into(), lengths.join(","));
        }
        description
    }

    fn open(&mut self, shape: &Shape, progress: &dyn Progress) -> Outcome<Box<dyn Session + '_>> {
        self.plan.notes.drain(..).for_each(|note| progress.note(&note));
        let seq_len = self.plan.seq_len(shape)?;
        self.lengths.extend((!self.plan.is_vllm()).then_some(seq_len));
        progress.note(&self.plan.summary(shape, seq_len));

        let cache = cache::dir()?;
        let scratch = self.scratch.insert(cache::scratch(&cache)?).path().to_owned();
        let mut job = self.plan.job(shape, seq_len);
        let artifact = self.artifact(shape, &job, &cache).unwrap_or_else(|| {
            if !self.options.recompile {
                progress.note("A package is a source checkout, so the compiled model is not kept");
            }
            scratch.join("artifact")
        });
        let must_compile = !artifact.exists();
        let is_cached = !must_compile && self.plan.compiled.is_none() && !self.plan.is_vllm();
        if is_cached {
            progress.note(&format!("Reusing the compiled model in {}", artifact.display()));
        }
        if !self.options.no_preflight {
            self.preflight(shape, seq_len, must_compile.then_some(&cache))?;
        }

        job["artifact"] = json!(artifact.to_string_lossy());
        job["scratch"] = json!(scratch.to_string_lossy());
        job["staging"] = json!(must_compile.then(|| scratch.join("staging").display().to_string()));
        let launch = &mut self.worker.launch;
        launch.options = job.as_object().cloned().unwrap_or_default();
        // NxD empties the first folder when it starts. The second, if shared, replays old failures.
        for name in ["BASE_COMPILE_WORK_DIR", "NEURON_COMPILE_CACHE_URL"] {
            launch.env.retain(|(set, _)| set != name);
            launch.env.push((name.into(), scratch.join(name.to_lowercase()).into()));
        }
        let run_dir = &self.run_dir;
        self.worker.open(shape, progress).map_err(|failure| {
            let stale = is_cached && failure.kind == FailureKind::Crash;
            let recompile = || format!("to compile afresh, delete {}", artifact.display());
            let remedy = failure.remedy.clone().or_else(|| stale.then(recompile));
            compiler_log::explain(Failure { remedy, ..failure }, run_dir)
        })
    }
}

impl Neuron {
    /// Where the compiled model is, or will be kept.
    fn artifact(&self, shape: &Shape, job: &Value, cache: &Path) -> Option<PathBuf> {
        if let Some((dir, _)) = &self.plan.compiled {
            return Some(dir.clone());
        }
        let stack = self.plan.adapter.stack();
        // vLLM tells its own graphs apart, and batch sizes share those of the prefill.
        let (name, build) = match self.plan.is_vllm() {
            true => (stack.to_string(), json!([self.model, job["compiler_flags"]])),
            false => (
                format!("{stack}-batch-{}", shape.batch),
                json!([self.model, job, shape.batch, shape.hidden_states]),
            ),
        };
        let key = cache::key(&build, &self.python, &self.variables);
        key.filter(|_| !self.options.recompile).map(|key| cache.join(format!("{name}-{key}")))
    }

    fn preflight(&self, shape: &Shape, seq_len: usize, compile_in: Option<&Path>) -> Outcome<()> {
        let Plan { model, adapter, tp, .. } = &self.plan;
        let needs = Needs {
            cores: *tp,
            device_bytes: model.device_bytes(shape.batch, seq_len),
            weight_bytes: model.weight_bytes,
            holds_weights: !adapter.uses_tnx(),
        };
        let room = Room {
            memory_bytes: preflight::free_memory(),
            disk_bytes: compile_in.and_then(preflight::free_disk),
        };
        // Another process may have taken the cores since the last batch size.
        preflight::check(&needs, &Host::inspect(&self.variables), &room)
    }
}

/// What the worker needs beside the user's own variables, which always win.
fn environment(
    python: &Python,
    variables: &BTreeMap<String, String>,
    cores: Option<usize>,
) -> Vec<(OsString, OsString)> {
    let mut environment = Vec::new();
    // The stacks run the compiler by name, and --python does not activate its environment.
    let inherited = std::env::var_os("PATH").unwrap_or_default();
    let own = python.executable.parent().map(Path::to_owned);
    let path = own.into_iter().chain(std::env::split_paths(&inherited));
    if let Ok(path) = std::env::join_paths(path.chain([host::TOOLS_DIR.into()])) {
        environment.push(("PATH".into(), path));
    }
    let is_set = |name: &str| variables.contains_key(name);
    if !is_set("NEURON_RT_STOCHASTIC_ROUNDING_EN") {
        environment.push(("NEURON_RT_STOCHASTIC_ROUNDING_EN".into(), "0".into()));
    }
    // Left alone, the runtime claims every core, and fails if any is busy.
    let is_chosen = is_set("NEURON_RT_NUM_CORES") || is_set("NEURON_RT_VISIBLE_CORES");
    if let Some(cores) = cores.filter(|_| !is_chosen) {
        environment.push(("NEURON_RT_NUM_CORES".into(), cores.to_string().into()));
    }
    environment
}
