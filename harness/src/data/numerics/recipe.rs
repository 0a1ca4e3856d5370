//! Where a decoder rounds, and to what.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::dtype::Dtype;
use super::quant::Quant;
use crate::support::{Result, words};

/// Goldens and baselines are found by a hash of its JSON, so a field at its default is left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Recipe {
    /// The format of activations and logits, and of weights and cache unless they are quantised.
    pub dtype: Dtype,
    /// The layers' matrices.
    pub weights: Option<Quant>,
    /// Cached keys and values.
    pub cache: Option<Quant>,
    /// What enters the layers' matrix products.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub activations: Option<Quant>,
    /// The output projections are summed over this many shards in turn.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tp: Option<usize>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stochastic_rounding: bool,
    /// Modules whose weights, or as `NAME_input` whose inputs, have a format of their own, or `none`.
    #[serde(default, skip_serializing_if = "Modules::is_empty")]
    #[schemars(with = "BTreeMap<String, String>")]
    pub modules: Modules,
    /// The reference follows this too. Without it, each row's length chooses, as in transformers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub long_rope: Option<LongRope>,
}

/// Which of its two sets of factors a model with long RoPE, such as Phi-3, runs with.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema, clap::ValueEnum,
)]
#[serde(rename_all = "kebab-case")]
pub enum LongRope {
    ByRow,
    Short,
    Long,
}

impl LongRope {
    pub fn name(self) -> &'static str {
        match self {
            Self::ByRow => "by-row",
            Self::Short => "short",
            Self::Long => "long",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Module {
    Q,
    K,
    V,
    O,
    Gate,
    Up,
    Down,
    Head,
    Embedding,
}

const MODULES: [&str; 9] = ["q", "k", "v", "o", "gate", "up", "down", "head", "embedding"];
/// After a module's name, for what enters it.
const INPUT: &str = "_input";

/// Indexed by [`Module`]: first the weights' formats, then the inputs'. `Some(None)` means
/// unquantised, and for a module's weights it applies to that module's input too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "BTreeMap<String, String>", into = "BTreeMap<String, String>")]
pub struct Modules([Option<Option<Quant>>; 2 * MODULES.len()]);

impl Recipe {
    /// The reference.
    pub const EXACT: Self = Self::plain(Dtype::F32);

    pub const fn plain(dtype: Dtype) -> Self {
        let modules = Modules([None; 2 * MODULES.len()]);
        Self {
            dtype,
            weights: None,
            cache: None,
            activations: None,
            tp: None,
            stochastic_rounding: false,
            modules,
            long_rope: None,
        }
    }

    /// Without what the reference shares with the twin.
    pub fn rounding(self) -> Self {
        Self { long_rope: None, ..self }
    }

    /// The formats of a module's weights and of its input, in `layer` of `layers`.
    pub fn of(
        &self,
        module: Module,
        (layer, layers): (usize, usize),
        width: usize,
    ) -> [Option<Quant>; 2] {
        let mut formats = match self.modules.0[module as usize] {
            Some(Some(own)) => [Some(own), self.activations],
            None if !matches!(module, Module::Head | Module::Embedding) => {
                [self.weights, self.activations]
            }
            _ => [None; 2],
        };
        formats[1] = self.modules.0[MODULES.len() + module as usize].unwrap_or(formats[1]);
        // llama.cpp's mixture: the first and last eighth of the layers, and every third between.
        let is_favoured =
            layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
        let more_bits = is_favoured && matches!(module, Module::V | Module::Down);
        formats.map(|format| format.map(|it| it.for_rows(width, more_bits)))
    }

    /// About the largest relative error that any one site makes.
    pub fn coarseness(&self) -> f32 {
        let own = self.modules.0.into_iter().map(Option::flatten);
        let formats = [self.weights, self.cache, self.activations].into_iter().chain(own);
        formats.flatten().map(Quant::coarseness).fold(0.2 * self.dtype.ulp(1.0), f32::max)
    }

    /// Whether some site rounds clearly more coarsely than in `other`.
    pub fn is_coarser_than(&self, other: &Self) -> bool {
        let sites = |it: &Self| {
            let plain = Self::plain(it.dtype).coarseness();
            [it.weights, it.cache, it.activations]
                .map(|site| site.map_or(plain, Quant::coarseness).max(plain))
        };
        sites(self).into_iter().zip(sites(other)).any(|(own, theirs)| own > 1.2 * theirs)
            || self.tp.unwrap_or(1) > other.tp.unwrap_or(1)
            || self.stochastic_rounding && !other.stochastic_rounding
    }

    pub fn is_quantised(&self) -> bool {
        Self { tp: None, stochastic_rounding: false, ..self.rounding() } != Self::plain(self.dtype)
    }

    /// Whether a token's rounding depends on which others go through the layers with it.
    pub fn spans_tokens(&self) -> bool {
        let inputs = self.modules.0[MODULES.len()..].iter().map(|it| it.flatten());
        inputs.chain([self.activations, self.cache]).flatten().any(Quant::spans_tokens)
    }

    /// Rounds the results of an operation.
    pub fn round(&self, values: &mut [f32]) {
        match self.stochastic_rounding {
            true => self.dtype.round_all_stochastically(values),
            false => self.dtype.round_all(values),
        }
    }

    /// The flags to add so that a run which declared `claimed` declares this recipe.
    pub fn flags(&self, claimed: &Self) -> Vec<String> {
        let words = |it: &Self| {
            let format = |site: Option<Quant>| site.map(|quant| quant.to_string());
            [
                ("--dtype", Some(it.dtype.to_string())),
                ("--weights", format(it.weights)),
                ("--activations", format(it.activations)),
                ("--kv-cache", format(it.cache)),
                ("--tp", it.tp.map(|tp| tp.to_string())),
                ("--modules", (!it.modules.is_empty()).then(|| it.modules.to_string())),
                ("--stochastic-rounding", it.stochastic_rounding.then(String::new)),
                ("--long-rope", it.long_rope.map(|choice| choice.name().into())),
            ]
        };
        let changed =
            words(self).into_iter().zip(words(claimed)).filter(|(own, theirs)| own != theirs);
        let flags = changed.filter_map(|((flag, value), _)| Some([flag.to_owned(), value?]));
        flags.flatten().filter(|word| !word.is_empty()).collect()
    }
}

/// "bf16", or "bf16 with int8 weights".
impl std::fmt::Display for Recipe {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let parts = [
            self.weights.map(|format| format!("{format} weights")),
            (!self.modules.is_empty()).then(|| format!("modules {}", self.modules)),
            self.activations.map(|format| format!("{format} activations")),
            self.cache.map(|format| format!("{format} KV cache")),
            self.tp.map(|shards| format!("sums over {shards} shards")),
            self.stochastic_rounding.then(|| "stochastic rounding".into()),
            self.long_rope.map(|choice| format!("{} RoPE factors", choice.name())),
        ];
        match words::list(parts.into_iter().flatten()) {
            rest if rest.is_empty() => self.dtype.fmt(f),
            rest => write!(f, "{} with {rest}", self.dtype),
        }
    }
}

impl Modules {
    fn names() -> impl Iterator<Item = String> {
        ["", INPUT].into_iter().flat_map(|part| MODULES.map(|module| format!("{module}{part}")))
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn or(self, base: Self) -> Self {
        Self(std::array::from_fn(|module| self.0[module].or(base.0[module])))
    }
}

impl TryFrom<BTreeMap<String, String>> for Modules {
    type Error = String;

    fn try_from(table: BTreeMap<String, String>) -> Result<Self, String> {
        let mut modules = Self::default();
        for (name, format) in table {
            let index = Self::names().position(|known| known == name.trim()).ok_or_else(|| {
                let known = MODULES.join(", ");
                format!("there is no module named {name:?}; use {known}, or one with {INPUT}")
            })?;
            modules.0[index] = Some((format.trim() != "none").then(|| format.parse()).transpose()?);
        }
        Ok(modules)
    }
}

impl From<Modules> for BTreeMap<String, String> {
    fn from(modules: Modules) -> Self {
        let name = |format: Option<Quant>| format.map_or("none".into(), String::from);
        Modules::names().zip(modules.0).filter_map(|(key, it)| Some((key, name(it?)))).collect()
    }
}

impl std::str::FromStr for Modules {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let pair = |pair: &str| pair.split_once('=').map(|(a, b)| (a.to_owned(), b.to_owned()));
        let table: Option<BTreeMap<_, _>> = text.split(',').map(pair).collect();
        table.ok_or("give pairs such as head=int8,down=none")?.try_into()
    }
}

impl std::fmt::Display for Modules {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let pairs =
            BTreeMap::from(*self).into_iter().map(|(name, format)| format!("{name}={format}"));
        f.write_str(&pairs.collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recipe_of_the_first_release_has_the_json_that_keys_its_goldens() {
        let json = r#"{"dtype":"bf16","weights":"int8","cache":null}"#;
        assert_eq!(
            serde_json::to_string(&serde_json::from_str::<Recipe>(json).unwrap()).unwrap(),
            json
        );
    }

    #[test]
    fn the_head_is_left_out_unless_it_is_named() {
        let base =
            Recipe { weights: Some(Quant::INT8), activations: Some(Quant::FP8), ..Recipe::EXACT };
        let recipe = Recipe { modules: "head=int4,down=none".parse().unwrap(), ..base };
        let of = |recipe: Recipe, module| recipe.of(module, (0, 4), 64);
        assert_eq!([of(base, Module::Head), of(recipe, Module::Down)], [[None; 2]; 2]);
        assert_eq!(of(recipe, Module::Head), [Some(Quant::named("int4")), Some(Quant::FP8)]);
        assert_eq!(recipe.flags(&base), ["--modules", "down=none,head=int4"]);
    }

    #[test]
    fn one_module_can_round_its_input() {
        let tenstorrent = crate::data::Declared::load("tenstorrent-accuracy").unwrap();
        let of = |module| tenstorrent.over(Recipe::EXACT).of(module, (0, 4), 64);
        let bfp8 = Some(Quant::named("bfp8"));
        assert_eq!([of(Module::Down), of(Module::Up)], [[bfp8, bfp8], [bfp8, None]]);
    }
}
