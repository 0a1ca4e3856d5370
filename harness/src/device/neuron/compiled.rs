//! A user's own compiled model, and the shapes that it was built with.

use std::path::Path;

use serde_json::Value;

use super::Stack;
use super::sizing::dtype;
use crate::data::{Quant, Recipe, Scenario};
use crate::support::{Error, Result, input};

const LARGEST_CONFIG: u64 = 16 << 20;
const SIZES: [&str; 5] = ["vocab_size", "hidden_size", "num_hidden_layers", "n_embd", "n_layer"];

#[derive(Clone, Debug, PartialEq)]
pub struct Compiled {
    pub stack: Stack,
    /// transformers-neuronx saves bare graphs, so its shapes must be given again.
    pub shapes: Option<Shapes>,
    /// The version of neuronx-cc, where the stack records it.
    pub compiler: Option<String>,
    /// The Hub id or folder that it was compiled from.
    pub model: Option<String>,
    /// That model's config, where the stack saves it.
    config: Value,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Shapes {
    pub batch: usize,
    pub seq_len: usize,
    pub tp: usize,
    /// Exact in its dtype. Of the rest, only the widths count, for sizing memory.
    pub recipe: Recipe,
    pub continuous: bool,
    /// Its sampler is compiled in.
    pub samples: bool,
    pub gives_logits: bool,
}

impl Compiled {
    pub fn read(dir: &Path) -> Result<Self> {
        let entries = std::fs::read_dir(dir).map_err(|e| Error::file("read", dir, &e))?;
        let own = read_config(&dir.join("neuron_config.json"))?;
        let model = read_config(&dir.join("config.json"))?;
        let text = |value: &Value| value.as_str().filter(|s| !s.is_empty()).map(str::to_owned);
        let (stack, settings, compiler, source) = if own["neuron_config"].is_object() {
            (Stack::Nxdi, &own["neuron_config"], &Value::Null, &own["_name_or_path"])
        } else if own.is_object() {
            (Stack::OptimumNeuron, &own, &own["neuronxcc_version"], &own["checkpoint_id"])
        } else if let Some(block) = model.get("neuron") {
            (Stack::OptimumNeuron, block, &block["compiler_version"], &block["checkpoint_id"])
        } else if entries.flatten().any(|entry| entry.path().extension() == Some("neff".as_ref())) {
            let stack = Stack::TransformersNeuronx;
            return Ok(Self {
                stack,
                shapes: None,
                compiler: None,
                model: None,
                config: Value::Null,
            });
        } else {
            return Err(Error::input(
                format!("{} does not hold a compiled Neuron model", dir.display()),
                "give the folder that the stack's `compile`, `save` or `save_pretrained` wrote",
            ));
        };
        let shapes = shapes(settings, &model).ok_or_else(|| {
            Error::input(
                format!(
                    "the config in {} lacks its batch size, length, cores or dtype",
                    dir.display()
                ),
                "give the folder of a compiled text-generation model",
            )
        })?;
        let (compiler, source) = (text(compiler), text(source));
        let config = if stack == Stack::Nxdi { own } else { model };
        Ok(Self { stack, shapes: Some(shapes), compiler, model: source, config })
    }

    /// Takes the batch size and precision from the artifact, and the model unless one was chosen.
    pub fn settle(&self, scenario: &mut Scenario) {
        if let Some(Shapes { batch, recipe, .. }) = self.shapes {
            scenario.batch = vec![batch];
            // The worker states the quantisation of what it loads, scales and activations included.
            (scenario.dtype, scenario.weights, scenario.kv_cache) = (recipe.dtype, None, None);
        }
        if let Some(model) = &self.model
            && scenario.model == Scenario::default().model
        {
            scenario.model = model.clone();
        }
    }

    /// Judged against another model, a healthy artifact would fail in every row.
    pub fn check_model(&self, name: &str, config: &Value) -> Result<()> {
        let pair = |key| Some((key, self.config[key].as_u64()?, config[key].as_u64()?));
        match SIZES.into_iter().filter_map(pair).find(|(_, built, given)| built != given) {
            Some((key, built, given)) => Err(Error::input(
                format!("the compiled model has {key} {built}, and {name} has {given}"),
                "name the model that it was compiled from with --model",
            )),
            None => Ok(()),
        }
    }
}

/// Null if the file is absent.
pub fn read_config(path: &Path) -> Result<Value> {
    if !path.exists() {
        return Ok(Value::Null);
    }
    serde_json::from_str(&input::read_text(path, LARGEST_CONFIG)?).map_err(|e| {
        Error::input(format!("{} is not valid JSON: {e}", path.display()), "copy it again")
    })
}

/// Each stack has its own names for the same settings.
fn shapes(settings: &Value, model: &Value) -> Option<Shapes> {
    let get = |names: &[&str]| names.iter().map(|name| &settings[name]).find(|v| !v.is_null());
    let count = |names: &[&str]| get(names)?.as_u64().filter(|&n| n > 0).map(|n| n as usize);
    let is_on = |names: &[&str]| get(names).is_some_and(|value| *value != false);
    let batch = count(&["batch_size"])?;
    let samples = is_on(&["on_device_sampling_config", "on_device_sampling"]);
    let weights = if settings["quantization_dtype"] == "f8e4m3" { Quant::FP8 } else { Quant::INT8 };
    let continuous = match get(&["is_continuous_batching", "continuous_batching"]) {
        Some(stated) => *stated == true,
        None => {
            let model_type = model["model_type"].as_str().unwrap_or_default();
            batch > 1 && super::stack::Adapter::OptimumLegacy.batches_continuously(model_type)
        }
    };
    Some(Shapes {
        batch,
        seq_len: count(&["seq_len", "sequence_length"])?,
        tp: count(&["tp_degree", "num_cores"])?,
        recipe: Recipe {
            dtype: dtype(get(&["torch_dtype", "auto_cast_type"])?)?,
            weights: is_on(&["quantized"]).then_some(weights),
            cache: is_on(&["kv_quant_config", "kv_cache_quant"]).then_some(Quant::FP8),
            ..Recipe::EXACT
        },
        continuous,
        samples,
        gives_logits: !samples || is_on(&["output_logits"]),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::data::Dtype;

    fn read(name: &str, content: &Value) -> Result<Compiled> {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join(name), content.to_string()).unwrap();
        Compiled::read(dir.path())
    }

    #[test]
    fn nxdi_with_a_sampler_and_a_quantised_cache() {
        let config = json!({"_name_or_path": "/models/a", "neuron_config": {
            "batch_size": 4, "seq_len": 512, "tp_degree": 8, "torch_dtype": "bfloat16",
            "is_continuous_batching": true, "on_device_sampling_config": {"dynamic": true},
            "output_logits": false, "quantized": false, "kv_cache_quant": true,
        }});
        let found = read("neuron_config.json", &config).unwrap();
        assert_eq!((found.stack, found.compiler), (Stack::Nxdi, None));
        let recipe = Recipe { cache: Some(Quant::FP8), ..Recipe::plain(Dtype::Bf16) };
        let (continuous, samples, gives_logits) = (true, true, false);
        let expected =
            Shapes { batch: 4, seq_len: 512, tp: 8, recipe, continuous, samples, gives_logits };
        assert_eq!(found.shapes, Some(expected));
    }

    #[test]
    fn old_optimum_neuron_names_its_compiler() {
        let config = json!({"model_type": "llama", "neuron": {
            "batch_size": 4, "sequence_length": 4096, "num_cores": 2, "auto_cast_type": "fp16",
            "compiler_version": "2.14.213.0+013d129b", "checkpoint_id": "org/model",
        }});
        let found = read("config.json", &config).unwrap();
        assert_eq!(found.compiler.unwrap(), "2.14.213.0+013d129b");
        assert_eq!(found.model.unwrap(), "org/model");
        let shapes = found.shapes.unwrap();
        assert!(shapes.continuous && shapes.gives_logits && shapes.recipe.dtype == Dtype::F16);
    }

    #[test]
    fn bare_graphs_have_no_shapes_and_other_folders_are_refused() {
        assert_eq!(read("0a1b.neff", &json!(0)).unwrap().shapes, None);
        assert!(read("config.json", &json!({"model_type": "llama"})).is_err());
        assert!(read("neuron_config.json", &json!({"batch_size": 0})).is_err());
    }
}
