//! Numerics as someone states them: in flags, a preset, a file or a worker's description.

use std::path::Path;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::dtype::Dtype;
use super::quant::Quant;
use super::recipe::{LongRope, Modules, Recipe};
use crate::support::{Error, Result, files, input};

const SCHEMA: u32 = 1;
const LARGEST_FILE: u64 = 1 << 20;

macro_rules! presets {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("presets/", $name, ".toml")))),*] };
}

/// Names and TOML. The first line of each says what it is.
pub const PRESETS: &[(&str, &str)] = presets!(
    "neuron",
    "neuron-int8",
    "neuron-fp8",
    "tenstorrent-accuracy",
    "tenstorrent-performance",
    "vllm-fp8",
    "llama-cpp-q8_0",
    "llama-cpp-q4_k_m"
);

/// Anything that is unset falls back to the next source: flags, then a preset, then the backend.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, clap::Args,
)]
#[serde(default, deny_unknown_fields)]
#[command(about = None, long_about = None)]
pub struct Declared {
    #[arg(skip)]
    #[serde(skip_serializing)]
    #[schemars(skip)]
    pub schema: u32,

    /// The precision that the device claims
    #[arg(long, value_enum)]
    pub dtype: Option<Dtype>,

    /// Declare that the device quantises its weights, such as int8 or fp8:tensor (see `logitdiff numerics`)
    #[arg(long, value_name = "FORMAT[:SCALE]")]
    pub weights: Option<Quant>,

    /// Declare that it quantises what enters the layers' matrix products
    #[arg(long, value_name = "FORMAT[:SCALE]")]
    pub activations: Option<Quant>,

    /// Declare that it quantises its KV cache
    #[arg(long, value_name = "FORMAT[:SCALE]")]
    pub kv_cache: Option<Quant>,

    /// Declare modules with another format, such as head=int8,up=none,down_input=bfp8
    #[arg(long, value_name = "NAME=FORMAT,...")]
    #[schemars(with = "Option<std::collections::BTreeMap<String, String>>")]
    pub modules: Option<Modules>,

    /// Declare that it sums over this many shards. For neuron, also the degree to compile for
    #[arg(long, value_name = "N")]
    pub tp: Option<usize>,

    /// Declare that it rounds stochastically
    #[arg(long)]
    pub stochastic_rounding: bool,

    /// Declare which factors it takes for long RoPE, as in Phi-3 [default: as it states, or by-row]
    #[arg(long, value_enum, value_name = "FACTORS")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub long_rope: Option<LongRope>,
}

impl Declared {
    /// A preset's name, or the path of a TOML file.
    pub fn load(source: &str) -> Result<Self> {
        let toml = match PRESETS.iter().find(|(name, _)| *name == source) {
            Some((_, toml)) => (*toml).to_owned(),
            None if Path::new(source).exists() => input::read_text(source.as_ref(), LARGEST_FILE)?,
            None => {
                let cause = format!("there is no preset of numerics or file named {source:?}");
                return Err(Error::input(cause, "`logitdiff numerics` lists the presets"));
            }
        };
        let remedy = "`logitdiff numerics vllm-fp8` prints a file to copy";
        let declared: Self = files::parse_toml(&toml, SCHEMA, source, remedy)?;
        match declared.or(Self::default()) == Self::default().or(Self::default()) {
            true => Err(Error::input(format!("{source} declares no numerics"), remedy)),
            false => Ok(declared),
        }
    }

    pub fn or(self, base: Self) -> Self {
        Self {
            schema: 0,
            dtype: self.dtype.or(base.dtype),
            weights: self.weights.or(base.weights),
            activations: self.activations.or(base.activations),
            kv_cache: self.kv_cache.or(base.kv_cache),
            modules: Some(self.modules.unwrap_or_default().or(base.modules.unwrap_or_default())),
            tp: self.tp.or(base.tp),
            stochastic_rounding: self.stochastic_rounding || base.stochastic_rounding,
            long_rope: self.long_rope.or(base.long_rope),
        }
    }

    pub fn over(self, base: Recipe) -> Recipe {
        let Self {
            weights,
            activations,
            kv_cache: cache,
            modules,
            tp,
            stochastic_rounding,
            long_rope,
            ..
        } = self.or(base.into());
        let (dtype, modules) = (self.dtype.unwrap_or(base.dtype), modules.unwrap_or_default());
        // A degree of 1 changes no rounding, and must share its goldens with runs that give no
        // degree.
        let tp = tp.filter(|&shards| shards > 1);
        Recipe { dtype, weights, cache, activations, tp, stochastic_rounding, modules, long_rope }
    }
}

impl From<Recipe> for Declared {
    fn from(recipe: Recipe) -> Self {
        let Recipe {
            dtype,
            weights,
            cache: kv_cache,
            activations,
            tp,
            stochastic_rounding,
            modules,
            long_rope,
        } = recipe;
        let (dtype, modules) = (Some(dtype), Some(modules));
        Self {
            schema: 0,
            dtype,
            weights,
            activations,
            kv_cache,
            modules,
            tp,
            stochastic_rounding,
            long_rope,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_declares_nothing_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let load = |text: &str| {
            std::fs::write(file.path(), text).unwrap();
            Declared::load(file.path().to_str().unwrap())
        };
        for empty in ["", "\u{feff}\r\n", "# weights = 'int8'", "schema = 1\n[modules]", "```\n```"]
        {
            let error = load(empty).unwrap_err().to_string();
            assert!(error.contains("declares no numerics"), "{empty}: {error}");
        }
        assert_eq!(load("tp = 2").unwrap().tp, Some(2));
    }
}
