//! vLLM's offline engine, in an embedded worker.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::data::{Backend, Options, Scenario, Setup};
use crate::device::{BuiltIn, Kind};
use crate::model::Model;
use crate::support::{Error, Result};
use crate::worker::{Launch, Worker};

pub const KIND: Kind = Kind::of::<Vllm>();
inventory::submit!(KIND);

#[derive(Default, Serialize, Deserialize, clap::Args)]
#[serde(default)]
struct Vllm {
    #[command(flatten)]
    #[serde(flatten)]
    engine: EngineOptions,

    #[arg(skip)]
    lora: Option<Lora>,
}

/// Arguments for vLLM's engine, which `neuron` takes too, and `transformers` for `generate`.
#[derive(Clone, Default, Serialize, Deserialize, clap::Args)]
#[serde(default)]
pub struct EngineOptions {
    /// vllm, vllm-neuron, transformers: an argument of the engine or of `generate`, such as max_model_len=4096; repeatable
    #[arg(long, value_name = "NAME=VALUE")]
    engine_option: Option<Vec<String>>,

    #[arg(skip)]
    engine_options: Option<Map<String, Value>>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Lora {
    base: Option<String>,
    adapter: Option<String>,
    neighbours: Vec<String>,
}

impl EngineOptions {
    /// The scenario's table with the flags over it, and names as the engine spells them.
    pub fn table(&self) -> Result<Map<String, Value>> {
        let flag = |text: &String| {
            let (name, value) = text.split_once('=').ok_or_else(|| {
                let remedy = "write NAME=VALUE, as in enforce_eager=true";
                Error::input(format!("--engine-option {text} has no value"), remedy)
            })?;
            let value = match value {
                "True" | "False" => json!(value == "True"),
                _ => serde_json::from_str(value).unwrap_or_else(|_| json!(value)),
            };
            Ok((name.to_owned(), value))
        };
        let flags = self.engine_option.iter().flatten().map(flag).collect::<Result<Vec<_>>>()?;
        let all = self.engine_options.clone().into_iter().flatten().chain(flags);
        let spelt = |name: String| name.trim().trim_start_matches('-').replace('-', "_");
        Ok(all.map(|(name, value)| (spelt(name), value)).collect())
    }

    /// Moves the flags into the table, where secrets are known by their names.
    pub fn settle(&self, options: &mut Options) -> Result<()> {
        let table = self.table()?;
        if let Some((name, _)) = table.iter().find(|(_, value)| holds_null(value)) {
            return Err(Error::input(
                format!("the engine option {name} holds a null, which a scenario cannot store"),
                "leave it out; false turns off vllm-neuron's on_device_sampling_config",
            ));
        }
        options.set("engine_option", Value::Null);
        options.set("engine_options", (!table.is_empty()).then_some(table));
        Ok(())
    }
}

fn holds_null(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(holds_null),
        Value::Object(table) => table.values().any(holds_null),
        other => other.is_null(),
    }
}

impl BuiltIn for Vllm {
    const NAME: &str = "vllm";
    const ABOUT: &str = "vLLM's offline engine, on any platform that it has";
    const SHARED: &[&str] = &["python", "timeout", "compile_timeout", "seq_len", "batching"];

    fn settle(self, scenario: &mut Scenario) -> Result<()> {
        if self.lora.is_some_and(|lora| lora.base.is_some() != lora.adapter.is_some()) {
            return Err(Error::input(
                "[backend.lora] has only one of `base` and `adapter`",
                "give both, and make the scenario's model the two merged",
            ));
        }
        self.engine.settle(&mut scenario.backend)
    }

    fn connect<'m>(self, setup: &Setup, _: &'m Model) -> Result<Box<dyn Backend + 'm>> {
        let mut launch = Launch::python(Self::NAME, "logitdiff.vllm", &setup.options)?;
        let shared = |key: &str| (key.to_owned(), setup.options.get(key).unwrap_or(Value::Null));
        launch.options.extend([
            ("engine_options".into(), self.engine.table()?.into()),
            ("lora".into(), json!(self.lora)),
            shared("seq_len"),
            shared("batching"),
        ]);
        Ok(Box::new(Worker::start(launch, setup)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settled(flags: &[&str]) -> Result<Value> {
        let table = json!({"max_model_len": 64, "block-size": 32});
        let mut options = Options::of(json!({"engine_options": table, "engine_option": flags}));
        options.read::<Vllm>()?.engine.settle(&mut options)?;
        Ok(json!(options))
    }

    #[test]
    fn flags_are_added_to_the_scenarios_table() {
        let flags = ["--max-model-len=128", "kv_cache_dtype=fp8", "enforce_eager=False"];
        let table = json!({
            "max_model_len": 128, "block_size": 32, "kv_cache_dtype": "fp8", "enforce_eager": false,
        });
        assert_eq!(settled(&flags).unwrap(), json!({ "engine_options": table }));
    }

    #[test]
    fn a_flag_that_could_not_be_stored_is_refused() {
        assert!(settled(&["enforce_eager"]).is_err());
        assert!(settled(&[r#"additional_config={"a": [null]}"#]).is_err());
    }
}
