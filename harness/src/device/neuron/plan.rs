//! Settles what to compile: the user's choices, an artifact's own shapes, and defaults.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::{Map, Value, json};

use super::compiled::Compiled;
use super::host::Host;
use super::options::NeuronOptions;
use super::sizing::{self, Footprint};
use super::software::{COMPILER, Python};
use super::stack::{self, Adapter};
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
    engine_options: Map<String, Value>,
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
        let adapter = stack::choose(options.stack, python, host, &model_type)?;
        let engine_options = options.engine.table()?;
        adopt_engine_options(&engine_options, adapter, &mut options)?;
        let shapes = compiled.as_ref().and_then(|(_, built)| built.shapes.as_ref());
        let stored = shapes.map_or(setup.recipe, |shapes| shapes.recipe);
        let model = Footprint::new(config, setup.weight_bytes, stored);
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
            engine_options,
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
        let given = options.seq_len.iter().chain(self.buckets()).min();
        if let Some((window, given)) = self.window().zip(given).filter(|&(w, &given)| given < w) {
            return Err(Error::input(
                format!(
                    "{stack} cannot compile a length of {given}, below this model's sliding \
                     window of {window}"
                ),
                format!("make --seq-len and every bucket at least {window}"),
            ));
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
            .map(|why| format!("{stack} may not work, as {why}: {}", stack.install_command(host)))
            .into_iter()
            .chain(stack.unsupported(python, host))
            .chain(host.refused_claim())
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

    /// vLLM fits its own length, picks its own sampler and keeps its own graphs.
    pub fn is_vllm(&self) -> bool {
        self.adapter == Adapter::VllmPlugin
    }

    pub fn not_checked(&self) -> Option<String> {
        let gap = "The length that you serve: kernels and chunked prefill are chosen by length, and \
            ours is fitted to the scenario unless --seq-len gives it";
        (self.options.seq_len.is_none() && !self.is_vllm()).then(|| gap.to_owned())
    }

    fn buckets(&self) -> &[usize] {
        self.options.buckets.as_deref().unwrap_or_default()
    }

    /// NxD Inference fills its cache with a whole window from each prefill, whatever the prompt.
    /// Its Qwen models ignore the window that their configs name.
    fn window(&self) -> Option<usize> {
        let applies = self.adapter == Adapter::Nxdi && !self.model_type.starts_with("qwen");
        self.model.sliding_window.filter(|_| applies && self.compiled.is_none())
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
        let at_least: Vec<_> = self.buckets().iter().copied().chain(self.window()).collect();
        let default = || sizing::default_seq_len(shape, &at_least, pads_left, self.context);
        let seq_len = self.options.seq_len.unwrap_or_else(default);
        // A row's last token is never fed, and so needs no place.
        if shape.longest_row > seq_len + 1 {
            let message =
                format!("a row of {} tokens outgrows the length {seq_len}", shape.longest_row);
            return refuse(message, "lower --steps, or compile with a larger --seq-len");
        }
        let largest =
            self.buckets().iter().max().filter(|_| !self.adapter.uses_tnx() && !self.is_vllm());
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
            "seq_len": if self.is_vllm() { options.seq_len.unwrap_or(0) } else { seq_len },
            "buckets": options.buckets,
            "continuous": self.continuous && (shape.batch > 1 || self.is_vllm()),
            "device_sampler": options.device_sampler,
            "compiler_flags": options.compiler_flags.as_deref().unwrap_or_default(),
            "stack_options": options.stack_options.clone().unwrap_or_default(),
            "engine_options": self.engine_options,
        })
    }

    /// The flags that would ask for this plan, with the defaults among them marked.
    pub fn summary(&self, shape: &Shape, seq_len: usize) -> String {
        let Self { options, tp, .. } = self;
        let mark = |given: bool| if given { "" } else { " (default)" };
        let length = match options.seq_len {
            None if self.is_vllm() => "a length that fits".into(),
            given => format!("--seq-len {seq_len}{}", mark(given.is_some())),
        };
        format!(
            "Batch {} on Neuron: --stack {}{}, --tp {tp}{}, {length}, {} batching",
            shape.batch,
            self.adapter.stack(),
            mark(options.stack.is_some()),
            mark(options.tp.is_some()),
            batching_name(self.continuous && shape.batch > 1),
        )
    }

    pub fn facts(&self, python: &Python) -> BTreeMap<String, String> {
        let Self { options, .. } = self;
        let compiler = match &self.compiled {
            Some((_, compiled)) => compiled.compiler.as_deref(),
            None => python.version_of(COMPILER),
        };
        let sampler = if options.device_sampler { "device" } else { "host" };
        let facts = [
            ("stack", Some(self.adapter.stack().to_string())),
            ("tp", Some(self.tp.to_string())),
            ("batching", Some(batching_name(self.continuous).into())),
            ("sampler", (!self.is_vllm()).then(|| sampler.into())),
            ("compiled_by", Some(format!("{COMPILER} {}", compiler.unwrap_or("unknown")))),
            ("artifact", self.compiled.as_ref().map(|(dir, _)| dir.display().to_string())),
            ("compiler_flags", options.compiler_flags.clone()),
            ("stack_options", options.stack_options.as_ref().map(|table| json!(table).to_string())),
        ];
        facts.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect()
    }
}

fn batching_name(continuous: bool) -> &'static str {
    if continuous { "continuous" } else { "static" }
}

/// The engine's names for the degree and the length serve as ours do.
fn adopt_engine_options(
    engine_options: &Map<String, Value>,
    adapter: Adapter,
    options: &mut NeuronOptions,
) -> Result<()> {
    if adapter != Adapter::VllmPlugin && !engine_options.is_empty() {
        return Err(Error::input(
            format!("engine options are for vLLM, and the stack here is {}", adapter.stack()),
            "add --stack vllm-neuron, or use [backend.stack_options]",
        ));
    }
    for (name, flag, own) in [
        ("tensor_parallel_size", "--tp", &mut options.tp),
        ("max_model_len", "--seq-len", &mut options.seq_len),
    ] {
        let Some(given) = engine_options.get(name) else { continue };
        let number = given.as_u64().map(|number| number as usize);
        if number.is_none() || own.is_some() && *own != number {
            let cause = format!("the engine option {name} is {given}");
            return Err(Error::input(cause, format!("make it a number, the same as any {flag}")));
        }
        *own = number;
    }
    Ok(())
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
        serving: crate::data::Serving::PLAIN,
    };

    fn plan(package: (&str, &str), model_type: &str, options: NeuronOptions) -> Result<Plan> {
        let setup = Setup {
            has_chat: false,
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
        let window = matches!(model_type, "mistral" | "qwen2").then_some(512);
        let config =
            json!({"model_type": model_type, "num_attention_heads": 4, "sliding_window": window});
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
    fn nxdi_compiles_no_length_below_a_sliding_window() {
        let length = |package, model_type, options| {
            plan(package, model_type, options).map(|plan| plan.seq_len(&SHAPE).unwrap()).ok()
        };
        assert_eq!(length(NXDI, "mistral", NeuronOptions::default()), Some(512));
        assert_eq!(length(NXDI, "qwen2", NeuronOptions::default()), Some(128));
        assert_eq!(
            length(("optimum-neuron", "0.0.24"), "mistral", NeuronOptions::default()),
            Some(128)
        );
        let short = NeuronOptions { seq_len: Some(256), ..NeuronOptions::default() };
        assert_eq!(length(NXDI, "mistral", short), None);
        let short_bucket =
            NeuronOptions { buckets: Some(vec![128, 512]), ..NeuronOptions::default() };
        assert_eq!(length(NXDI, "mistral", short_bucket), None);
    }

    #[test]
    fn engine_options_give_the_degree_and_are_for_vllm_alone() {
        let with = |package, tp: Option<usize>| {
            let options = json!({"engine_options": {"tensor_parallel_size": 1}, "tp": tp});
            plan(package, "llama", serde_json::from_value(options).unwrap()).map(|it| it.tp).ok()
        };
        let plugin = ("vllm-neuron", "0.29.0.1.2.0");
        assert_eq!([with(plugin, None), with(plugin, Some(2))], [Some(1), None]);
        assert_eq!(with(NXDI, None), None);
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
