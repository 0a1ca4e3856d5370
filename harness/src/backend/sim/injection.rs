//! `--inject KIND:key=value,...`, and what it does to each row's attention.

use crate::error::{Error, Result};
use crate::fault::{Change, KINDS, Kind, PadQueries, Rounded, Twist};
use crate::model::{Config, Scaling};
use crate::precision::Quant;

#[derive(Clone, Copy, Debug, PartialEq)]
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
        let about =
            KINDS.iter().find(|about| about.name.to_string() == name.trim()).ok_or_else(|| {
                Error::input(
                    format!("there is no fault named {name:?}"),
                    "`logitdiff faults` lists them",
                )
            })?;
        let variant = about.variants.first().map_or("", String::as_str);
        let mut injection = Self { kind: about.name, variant, strength: 1.0, at: None, slot: None };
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
        let about = self.kind.about();
        let count = || value.parse::<usize>().ok().filter(|&count| count < 1 << 24);
        match key {
            "variant" => self.variant = about.variants.iter().find(|known| *known == value)?,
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
        let ropes = || (0..config.layers).filter_map(|layer| config.rope(layer));
        let lacking = match (self.kind, self.variant) {
            (Kind::RopeConfig | Kind::RopeLayout | Kind::RopePrecision | Kind::RopeSwitch, _)
                if ropes().next().is_none() =>
            {
                "rotary positions"
            }
            (Kind::RopeConfig, "unscaled")
                if ropes().all(|r| matches!(r.scaling, Scaling::None)) =>
            {
                "RoPE scaling"
            }
            (Kind::Window, _) if (0..config.layers).all(|layer| config.window(layer).is_none()) => {
                "a sliding window"
            }
            (Kind::WeightMapping, "kv-heads") if [1, config.heads].contains(&config.kv_heads) => {
                "grouped-query attention"
            }
            _ => return Ok(()),
        };
        Err(Error::input(
            format!("{} needs a model with {lacking}", self.kind),
            "choose another fault, or another --model",
        ))
    }

    pub fn twist(&self, config: &Config, row: &Arrival) -> Option<Twist> {
        let strength = self.strength;
        let bits = (7.0 - strength.log2()).round().clamp(1.0, 22.0) as u32;
        let strays = Change::Strays { weight: strength, pads: PadQueries::default() };
        let rounded = |what| Change::RopeRounded { what, bits }.everywhere();
        let unit_scale = |format| Change::CacheBits { format, scaled: false }.in_decode();
        let misread = |keys, values| Change::CacheScale { keys, values }.in_decode();
        Some(match (self.kind, self.variant) {
            (Kind::PadLeak, variant) => strays.in_prefill_if(variant == "always"),
            (Kind::MaskedRowNan, _) => Change::MaskedNan.everywhere(),
            (Kind::RowStride, variant) if row.slot >= self.slot.unwrap_or(1) => {
                Change::RotatedScale(1.0 - strength).in_prefill_if(variant == "prefill")
            }
            (Kind::PadWrite, "own") => Change::PadWrite.in_decode(),
            (Kind::StaleSlot, "length") if row.has_leftovers => strays.in_decode(),
            (Kind::StaleSlot, "nan") if row.has_leftovers => Change::MaskedNan.in_decode(),
            (Kind::TileEdge, variant) => {
                let (keys, unscaled) = (self.at.unwrap_or(32), variant == "unscaled");
                Change::Tiles { keys, skipped: 0, unscaled }.in_decode()
            }
            (Kind::Window, "wider") => Change::WindowWider(strength.ceil() as i32).everywhere(),
            (Kind::Window, "ignored") => Change::WindowWider(i32::MAX).in_decode(),
            (Kind::Window, _) => Change::WindowWider(-1).in_decode(),
            (Kind::PrefixResume, "chunk") => {
                Change::Restart { at: self.at.unwrap_or(64), repeats: false }.everywhere()
            }
            (Kind::PrefixResume, _) => {
                let block = self.at.unwrap_or(16);
                let at = row.cached_prefix.min(row.prompt_len - 1) / block * block;
                Change::Restart { at, repeats: false }.everywhere()
            }
            (Kind::IndexWrap, _) => Change::Spill { from: row.wraps_from? }.in_decode(),
            (Kind::KvScale, "values") => misread(1.0, 1.0 + strength / 2.0),
            (Kind::KvScale, "keys") => misread(1.0 + strength / 2.0, 1.0),
            (Kind::KvScale, "fp8") => unit_scale(Quant::Fp8),
            (Kind::KvScale, _) => unit_scale(Quant::Int8),
            (Kind::DecodePosition, "plus-one") => Change::PositionShift(strength).in_decode(),
            (Kind::DecodePosition, "zero") => Change::PositionStuck(0).in_decode(),
            (Kind::DecodePosition, _) => {
                Change::PositionShift((row.longest_live_prompt - row.prompt_len) as f32).in_decode()
            }
            (Kind::RopeConfig, "theta") => {
                let right = (0..config.layers).find_map(|layer| config.rope(layer))?.theta;
                let wrong = if right == 10_000.0 { 1_000_000.0 } else { 10_000.0 };
                Change::Theta(right * (wrong / right).powf(f64::from(strength))).everywhere()
            }
            (Kind::RopeConfig, _) => Change::RopeUnscaled.everywhere(),
            (Kind::RopeLayout, _) => Change::Interleaved.everywhere(),
            (Kind::RopePrecision, "positions") => rounded(Rounded::Positions),
            (Kind::RopePrecision, "frequencies") => rounded(Rounded::Frequencies),
            (Kind::RopePrecision, _) => rounded(Rounded::Angles),
            (Kind::RopeSwitch, _) => {
                Change::RopeSwitch { at: self.at.unwrap_or(64), factor: 1.0 + strength }.in_decode()
            }
            (Kind::Fp16Overflow, _) => Change::ScoreLimit(row.score_limit?).everywhere(),
            (Kind::AttnPrecision, _) => Change::CoarseSums { bits }.everywhere(),
            (Kind::WeightMapping, "kv-heads") => Change::HeadModulo.everywhere(),
            _ => return None,
        })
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
