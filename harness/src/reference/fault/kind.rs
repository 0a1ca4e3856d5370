//! What a kind of fault consists of, and `--inject KIND:key=value,...`.

use std::sync::LazyLock;

use serde::Serialize;

use super::change::AttentionFault;
use super::lineup::Lineup;
use crate::model::Config;
use crate::support::{Error, Result};

/// Findings and `--inject` share its name.
#[derive(Clone, Copy, Serialize)]
pub struct Kind {
    pub name: &'static str,
    pub what: &'static str,
    pub signature: &'static str,
    pub advice: &'static str,
    #[serde(flatten)]
    pub settings: Settings,
    /// What it does to one row's attention. None where it spares the row, or acts elsewhere.
    #[serde(skip)]
    pub plant: fn(Injection, &Arrival) -> Option<AttentionFault>,
    #[serde(skip)]
    pub search: Search,
}

/// What `--inject` takes, and what each setting means.
#[derive(Clone, Copy, Serialize)]
pub struct Settings {
    /// False for a fault in a part of a server that the simulator does not have.
    pub can_inject: bool,
    /// The first is the default.
    pub variants: &'static [&'static str],
    pub strength: Option<&'static str>,
    pub at: Option<&'static str>,
    pub slot: Option<&'static str>,
    /// The feature that a variant acts on, if the model does not have it.
    #[serde(skip)]
    pub lacks: fn(&Config, &str) -> Option<&'static str>,
}

impl Settings {
    pub const NONE: Self = Self {
        can_inject: true,
        variants: &[],
        strength: None,
        at: None,
        slot: None,
        lacks: |_, _| None,
    };
    pub const OF_A_SERVER: Self = Self { can_inject: false, ..Self::NONE };
}

/// How a kind puts forward hypotheses to replay.
#[derive(Clone, Copy)]
pub enum Search {
    /// No replay can show it, so only its pattern over rows confirms it.
    ByPattern,
    /// It hits short prompts as it does long ones.
    AtAnyLength(fn(&mut Lineup)),
    /// It can spare short prompts. The costly second search runs once all else has failed.
    ByLength(fn(&mut Lineup), fn(&mut Lineup)),
}

inventory::collect!(Kind);

/// By name.
pub static KINDS: LazyLock<Vec<Kind>> = LazyLock::new(|| {
    let mut kinds: Vec<Kind> = inventory::iter::<Kind>.into_iter().copied().collect();
    kinds.sort_by_key(|kind| kind.name);
    kinds
});

impl Kind {
    pub fn named(name: &str) -> Result<Self> {
        KINDS.iter().copied().find(|kind| kind.name == name).ok_or_else(|| {
            Error::input(
                format!("there is no fault named {name:?}"),
                "`logitdiff faults` lists them",
            )
        })
    }
}

impl PartialEq for Kind {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

#[derive(Clone, Copy)]
pub struct Injection {
    pub kind: Kind,
    /// Empty for a kind without variants.
    pub variant: &'static str,
    pub strength: f32,
    pub at: Option<usize>,
    pub slot: Option<usize>,
}

/// What a fault can depend on when a row is admitted.
pub struct Arrival {
    pub slot: usize,
    pub prompt_len: usize,
    pub longest_live_prompt: usize,
    /// How many leading tokens an earlier prompt had too.
    pub cached_prefix: usize,
    /// The slot still holds cells past this prompt's end.
    pub has_leftovers: bool,
    /// The position from which this slot's addresses wrap.
    pub wraps_from: Option<usize>,
    pub score_limit: Option<f32>,
}

impl Injection {
    pub fn parse(spec: &str) -> Result<Self> {
        let (name, settings) = spec.split_once(':').unwrap_or((spec, ""));
        let kind = Kind::named(name.trim())?;
        if !kind.settings.can_inject {
            let cause = format!("only a server can have the fault {}", kind.name);
            return Err(Error::input(cause, "`logitdiff run chat --backend openai` looks for it"));
        }
        let variant = kind.settings.variants.first().unwrap_or(&"");
        let mut injection = Self { kind, variant, strength: 1.0, at: None, slot: None };
        for setting in settings.split(',').filter(|setting| !setting.trim().is_empty()) {
            let (key, value) = setting.split_once('=').unwrap_or(("variant", setting));
            injection.set(key.trim(), value.trim()).ok_or_else(|| {
                Error::input(
                    format!("{name} cannot take the setting {setting:?}"),
                    format!(
                        "`logitdiff faults {name}` lists its settings; numbers must be above 0"
                    ),
                )
            })?;
        }
        Ok(injection)
    }

    fn set(&mut self, key: &str, value: &str) -> Option<()> {
        let about = self.kind.settings;
        let count = || value.parse::<usize>().ok().filter(|&count| count < 1 << 24);
        match key {
            "variant" => self.variant = about.variants.iter().find(|known| **known == value)?,
            "strength" if about.strength.is_some() => {
                self.strength = value.parse().ok().filter(|s: &f32| *s > 0.0 && s.is_finite())?;
            }
            "at" if about.at.is_some() => self.at = Some(count().filter(|&at| at > 0)?),
            "slot" if about.slot.is_some() => self.slot = Some(count()?),
            _ => return None,
        }
        Some(())
    }

    /// A fault in a feature that the model lacks would change nothing, and look like a miss.
    pub fn check_model(&self, config: &Config) -> Result<()> {
        let Some(feature) = (self.kind.settings.lacks)(config, self.variant) else { return Ok(()) };
        let cause = format!("{} needs a model with {feature}", self.kind.name);
        Err(Error::input(cause, "choose another fault, or another --model"))
    }

    /// The mantissa bits of a rounding of this strength, where 1 is bf16's.
    pub fn bits(&self) -> u32 {
        (7.0 - self.strength.log2()).round().clamp(1.0, 22.0) as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_are_read() {
        let parsed = Injection::parse("row-stride:prefill,strength=0.5,slot=2").unwrap();
        assert_eq!((parsed.variant, parsed.strength, parsed.slot), ("prefill", 0.5, Some(2)));
    }

    #[test]
    fn a_setting_that_would_do_nothing_is_refused() {
        for spec in
            ["row-strid", "rope-layout:strength=2", "tile-edge:at=0", "pad-leak:strength=nan"]
        {
            assert!(Injection::parse(spec).is_err(), "{spec}");
        }
    }
}
