//! Settles what to compile: the user's choices, an artifact's own shapes, and defaults.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::compiled::Compiled;
use super::host::Host;
use super::options::NeuronOptions;
use super::sizing::{self, Footprint};
use super::software::{COMPILER, Python};
use super::stack::{self, Adapter, Stack};
use crate::data::{Batching, Failure, FailureKind, Outcome, Setup, Shape};
use crate::support::{Error, Result};

pub struct Plan {
    pub adapter: Adapter,
    pub model: Footprint,
    pub tp: usize,
    /// The user's own artifact.
    pub compiled: Option<(PathBuf, Compiled)>,
    /// What the user should know before the first compile.
    pub notes: Vec<String>,
    model_type: String,
    context: usize,
    /// Whether batches above 1 are continuous.
    continuous: bool,
    options: NeuronOptions,
}

/// A known mismatch between the installed NxD Inference and this kind of instance.
pub fn host_warning(python: &Python, host: &Host) -> Option<String> {
    let dropped = !stack::is_older(python.version_of(Stack::Nxdi.package())?, "0.9");
    (dropped && matches!(host.family(), "inf2" | "trn1" | "trn1n"))
        .then(|| format!("AWS supports NxD Inference on {} only up to SDK 2.28", host.family()))
}

impl Plan {
    pub fn new(setup: &Setup, config: &Value, python: &Python, host: &Host) -> Result<Self> {
        let mut options = setup.options.read::<NeuronOptions>()?;
        let compiled = match options.compiled.clone() {
            Some(dir) => Some(adopt(dir, &mut options, setup)?),
            None => None,
        };
        compiled.iter().try_for_each(|(_, built)| built.check_model(&setup.model, config))?;
        let model_type = config["model_type"].as_str().unwrap_or_default().to_owned();
        let adapter = stack::choose(options.stack, python, &model_type)?;
        let model = Footprint::new(config, setup.weight_bytes, setup.recipe);
        let can_be_continuous = adapter.batches_continuously(&model_type);
        let mut plan = Self {
            adapter,
            tp: options.tp.unwrap_or_else(|| sizing::default_tp(host, &model)),
            model,
            compiled,
            notes: Vec::new(),
            model_type,
            context: setup.context,
            continuous: options.batching.map_or(can_be_continuous, |b| b == Batching::Continuous),
            options,
        };
        plan.check(host, can_be_continuous)?;
        plan.notes = plan.notes(python, host);
        Ok(plan)
    }

    fn check(&self, host: &Host, can_be_continuous: bool) -> Result<()> {
        let Self { options, tp, model_type, .. } = self;
        let stack = self.adapter.stack();
        let legacy = self.adapter == Adapter::OptimumLegacy;
        if *tp == 0 || options.seq_len == Some(0) || self.buckets().contains(&0) {
            return Err(Error::input("--tp, --seq-len and buckets cannot be 0", "give 1 or more"));
        }
        if !host.devices.is_empty() && *tp > host.usable_cores {
            return Err(Error::backend(
                format!("--tp {tp} needs more than the {} visible Neuron cores", host.usable_cores),
                "lower --tp, or check NEURON_RT_VISIBLE_CORES and NEURON_RT_NUM_CORES",
            ));
        }
        if options.seq_len.is_some_and(|length| self.buckets().iter().any(|&b| b > length)) {
            return Err(Error::input("a bucket is longer than --seq-len", "raise --seq-len"));
        }
        if self.continuous != can_be_continuous && (legacy || self.continuous) {
            let mode = batching_name(can_be_continuous);
            let cause = format!("this {stack} runs {model_type} only with {mode} batching");
            return Err(Error::input(cause, "leave out --batching, or choose another --stack"));
        }
        if legacy && (options.device_sampler || options.stack_options.is_some()) {
            return Err(Error::input(
                "optimum-neuron before 0.2 has no sampler on the device and takes no stack options",
                "leave them out, or use --stack transformers-neuronx",
            ));
        }
        Ok(())
    }

    fn notes(&self, python: &Python, host: &Host) -> Vec<String> {
        let stack = self.adapter.stack();
        let mut notes: Vec<_> = stack
            .defect(python)
            .map(|why| format!("{stack} may not work, as {why}: {}", stack.install_command()))
            .into_iter()
            .chain(host_warning(python, host).filter(|_| self.adapter == Adapter::Nxdi))
            .collect();
        if host.devices.is_empty() {
            notes.push(
                "No Neuron device is visible, so loading may fail: see `logitdiff doctor`".into(),
            );
        }
        let buckets_ignored = self.adapter == Adapter::OptimumLegacy || self.model_type == "gpt2";
        if buckets_ignored && !self.buckets().is_empty() {
            notes.push(format!("{stack} sets its own buckets here, and ignores the scenario's"));
        } else if self.adapter == Adapter::OptimumCurrent && self.buckets().len() > 1 {
            notes.push(format!("{stack} has one prompt length, and takes the largest bucket"));
        }
        if let Some((dir, compiled)) = &self.compiled {
            let installed = python.version_of(COMPILER).unwrap_or("none");
            let (dir, built) = (dir.display(), compiled.compiler.as_deref());
            notes.push(match built {
                Some(built) if built == installed => {
                    format!("{dir} was built by {COMPILER} {built}")
                }
                Some(built) => format!(
                    "{dir} was built by {COMPILER} {built}, so this run says nothing of the \
                     installed {installed}"
                ),
                None => format!("{stack} does not record which compiler built {dir}"),
            });
        }
        if !self.gives_logits() {
            notes.push("This model gives no logits, so its tokens alone are judged".into());
        }
        notes
    }

    fn buckets(&self) -> &[usize] {
        self.options.buckets.as_deref().unwrap_or_default()
    }

    fn gives_logits(&self) -> bool {
        match self.compiled.as_ref().and_then(|(_, compiled)| compiled.shapes.as_ref()) {
            Some(shapes) => shapes.gives_logits,
            None => !(self.adapter == Adapter::Tnx && self.options.device_sampler),
        }
    }

    /// The length to compile `shape` for, if it can be run at all.
    pub fn seq_len(&self, shape: &Shape) -> Outcome<usize> {
        let refuse = |message: String, remedy: &str| {
            Err(Failure {
                remedy: Some(remedy.into()),
                ..Failure::new(FailureKind::Missing, message)
            })
        };
        let shapes = self.compiled.as_ref().and_then(|(_, compiled)| compiled.shapes.as_ref());
        if let Some(batch) = shapes.map(|shapes| shapes.batch).filter(|&b| b != shape.batch) {
            let message = format!("the compiled model has batch {batch}, not {}", shape.batch);
            return refuse(message, "leave out --batch");
        }
        let pads_left = self.adapter.uses_tnx() && !self.continuous;
        let default = || sizing::default_seq_len(shape, self.buckets(), pads_left, self.context);
        let seq_len = self.options.seq_len.unwrap_or_else(default);
        // A row's last token is never fed, and so needs no place.
        if shape.longest_row > seq_len + 1 {
            let message =
                format!("a row of {} tokens outgrows the length {seq_len}", shape.longest_row);
            return refuse(message, "lower --steps, or compile with a larger --seq-len");
        }
        let largest = self.buckets().iter().max().filter(|_| !self.adapter.uses_tnx());
        if let Some(bucket) = largest.filter(|&&bucket| bucket < shape.longest_prompt) {
            let prompt = shape.longest_prompt;
            let message = format!("a prompt has {prompt} tokens, and the largest bucket {bucket}");
            return refuse(message, "add a larger bucket to the scenario");
        }
        Ok(seq_len)
    }

    /// The worker's options, but for the artifact's place.
    pub fn job(&self, shape: &Shape, seq_len: usize) -> Value {
        let options = &self.options;
        json!({
            "stack": self.adapter.stack(),
            "adapter": self.adapter,
            "model_type": self.model_type,
            "tp": self.tp,
            "seq_len": seq_len,
            "buckets": options.buckets,
            "continuous": self.continuous && shape.batch > 1,
            "device_sampler": options.device_sampler,
            "compiler_flags": options.compiler_flags.as_deref().unwrap_or_default(),
            "stack_options": options.stack_options.clone().unwrap_or_default(),
        })
    }

    /// The flags that would ask for this plan, with the defaults among them marked.
    pub fn summary(&self, shape: &Shape, seq_len: usize) -> String {
        let Self { options, tp, .. } = self;
        let mark = |given: bool| if given { "" } else { " (default)" };
        format!(
            "Batch {} on Neuron: --stack {}{}, --tp {tp}{}, --seq-len {seq_len}{}, {} batching",
            shape.batch,
            self.adapter.stack(),
            mark(options.stack.is_some()),
            mark(options.tp.is_some()),
            mark(options.seq_len.is_some()),
            batching_name(self.continuous && shape.batch > 1),
        )
    }

    pub fn facts(&self, python: &Python) -> BTreeMap<String, String> {
        let Self { options, .. } = self;
        let compiler = match &self.compiled {
            Some((_, compiled)) => compiled.compiler.as_deref(),
            None => python.version_of(COMPILER),
        };
        let facts = [
            ("stack", Some(self.adapter.stack().to_string())),
            ("tp", Some(self.tp.to_string())),
            ("batching", Some(batching_name(self.continuous).into())),
            ("sampler", Some(if options.device_sampler { "device" } else { "host" }.into())),
            ("compiled_by", Some(format!("{COMPILER} {}", compiler.unwrap_or("unknown")))),
            ("artifact", self.compiled.as_ref().map(|(dir, _)| dir.display().to_string())),
            ("buckets", options.buckets.as_ref().map(|buckets| json!(buckets).to_string())),
            ("compiler_flags", options.compiler_flags.clone()),
            ("stack_options", options.stack_options.as_ref().map(|table| json!(table).to_string())),
        ];
        facts.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect()
    }
}

fn batching_name(continuous: bool) -> &'static str {
    if continuous { "continuous" } else { "static" }
}

/// Replaces the options that a compiled model has already settled.
fn adopt(dir: PathBuf, options: &mut NeuronOptions, setup: &Setup) -> Result<(PathBuf, Compiled)> {
    let compiled = Compiled::read(&dir)?;
    options.stack = Some(compiled.stack);
    if let Some(shapes) = &compiled.shapes {
        if shapes.recipe.dtype != setup.recipe.dtype {
            let (built, claimed) = (shapes.recipe.dtype, setup.recipe.dtype);
            let cause = format!("{} was compiled for {built}, not {claimed}", dir.display());
            return Err(Error::input(cause, "leave out --dtype"));
        }
        let batching = if shapes.continuous { Batching::Continuous } else { Batching::Static };
        options.batching = (shapes.batch > 1).then_some(batching);
        (options.tp, options.seq_len) = (Some(shapes.tp), Some(shapes.seq_len));
        options.device_sampler = shapes.samples;
        (options.buckets, options.compiler_flags, options.stack_options) = (None, None, None);
    } else if options.tp.is_none() || options.seq_len.is_none() {
        return Err(Error::input(
            format!("transformers-neuronx saved no shapes in {}", dir.display()),
            "give the --batch, --dtype, --tp, --seq-len and --batching that it was compiled with",
        ));
    }
    Ok((std::path::absolute(&dir).map_err(|e| Error::file("find", &dir, &e))?, compiled))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::{Options, Recipe};
    use crate::device::neuron::host::tests::host;

    const SHAPE: Shape = Shape {
        batch: 4,
        longest_prompt: 40,
        longest_row: 65,
        hidden_states: false,
        forced: false,
    };

    fn plan(package: (&str, &str), model_type: &str, options: NeuronOptions) -> Result<Plan> {
        let setup = Setup {
            model: "model".into(),
            revision: None,
            model_dir: PathBuf::new(),
            vocabulary: 100,
            context: 1024,
            weight_bytes: 1000,
            recipe: Recipe::EXACT,
            run_dir: PathBuf::new(),
            memory: None,
            options: Options::of(options),
        };
        let config = json!({"model_type": model_type, "num_attention_heads": 4});
        Plan::new(&setup, &config, &Python::with(&[package]), &host("inf2.xlarge", 1, &[], &[]))
    }

    const NXDI: (&str, &str) = ("neuronx-distributed-inference", "0.8");

    #[test]
    fn defaults_are_marked_as_such() {
        let plan =
            plan(NXDI, "llama", NeuronOptions { tp: Some(1), ..NeuronOptions::default() }).unwrap();
        assert_eq!(
            plan.summary(&SHAPE, plan.seq_len(&SHAPE).unwrap()),
            "Batch 4 on Neuron: --stack nxdi (default), --tp 1, --seq-len 128 (default), \
             continuous batching"
        );
    }

    #[test]
    fn a_batching_mode_that_the_stack_lacks_is_refused() {
        let with =
            |batching| NeuronOptions { batching: Some(batching), ..NeuronOptions::default() };
        let (tnx, legacy) = (("transformers-neuronx", "0.11"), ("optimum-neuron", "0.0.24"));
        assert!(plan(tnx, "llama", with(Batching::Static)).is_ok());
        assert!(plan(tnx, "gpt2", with(Batching::Continuous)).is_err());
        assert!(plan(legacy, "llama", with(Batching::Continuous)).is_ok());
        assert!(plan(legacy, "llama", with(Batching::Static)).is_err());
    }

    #[test]
    fn shapes_that_cannot_run_are_refused_before_compiling() {
        let fits = |seq_len, buckets| {
            let options =
                NeuronOptions { seq_len: Some(seq_len), buckets, ..NeuronOptions::default() };
            plan(NXDI, "llama", options).unwrap().seq_len(&SHAPE).is_ok()
        };
        assert!(fits(64, None) && !fits(63, None));
        assert!(fits(64, Some(vec![16, 40])) && !fits(64, Some(vec![16, 39])));
        assert!(
            plan(NXDI, "llama", NeuronOptions { tp: Some(4), ..NeuronOptions::default() }).is_err()
        );
    }
}
