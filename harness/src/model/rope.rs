//! Rotary position embeddings and their scalings.

use std::f64::consts::TAU;

use serde_json::{Map, Value, json};

use super::family::Family;
use super::fields::Fields;
use crate::data::{Dtype, LongRope};
use crate::support::Result;

#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    pub theta: f64,
    pub scaling: Scaling,
    /// How many of a head's leading dimensions turn.
    pub dims: usize,
}

/// `trained` is the context length before scaling.
#[derive(Clone, Debug, PartialEq)]
pub enum Scaling {
    None,
    Linear { factor: f64 },
    Llama3 { factor: f64, trained: usize, low: f64, high: f64 },
    Yarn { factor: f64, trained: usize, fast: f64, slow: f64, truncate: bool, amplitude: f64 },
    Long { trained: usize, short: Vec<f64>, long: Vec<f64>, amplitude: f64, choice: LongRope },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Frequencies {
    /// Radians a position, for each pair of dimensions.
    pub inverse: Vec<f32>,
    /// Multiplies both cosine and sine.
    pub amplitude: f32,
}

impl Rope {
    /// The frequencies in force once a sequence holds `length` tokens.
    pub fn frequencies(&self, length: usize) -> Frequencies {
        let inverse = (0..self.dims / 2).map(|pair| {
            // Rounded where transformers rounds: one ulp here is 1e-3 radians by position 10,000.
            let exponent = (2 * pair) as f32 / self.dims as f32;
            let period = self.theta.powf(exponent.into()) as f32;
            self.scaled(period, pair, length)
        });
        let amplitude = match self.scaling {
            Scaling::Yarn { amplitude, .. } | Scaling::Long { amplitude, .. } => amplitude as f32,
            _ => 1.0,
        };
        Frequencies { inverse: inverse.collect(), amplitude }
    }

    /// Whether a sequence of this length has left the frequencies that it began with.
    pub fn has_switched(&self, length: usize) -> bool {
        matches!(self.scaling, Scaling::Long { trained, choice: LongRope::ByRow, .. } if length > trained)
    }

    /// Any other scaling stays as it is.
    pub fn choose(&mut self, factors: LongRope) {
        if let Scaling::Long { choice, .. } = &mut self.scaling {
            *choice = factors;
        }
    }

    fn scaled(&self, period: f32, pair: usize, length: usize) -> f32 {
        let plain = period.recip();
        let blend = |factor: f64, kept: f64| {
            let kept = kept.clamp(0.0, 1.0) as f32;
            plain / factor as f32 * (1.0 - kept) + plain * kept
        };
        match self.scaling {
            Scaling::None => plain,
            Scaling::Linear { factor } => plain / factor as f32,
            Scaling::Llama3 { factor, trained, low, high } => {
                let turns = trained as f64 * f64::from(plain) / TAU;
                blend(factor, (turns - low) / (high - low).max(f64::EPSILON))
            }
            Scaling::Yarn { factor, trained, fast, slow, truncate, .. } => {
                let dims = self.dims as f64;
                let pair_that_turns =
                    |turns: f64| dims * (trained as f64 / (turns * TAU)).log(self.theta) / 2.0;
                let (mut first, mut last) = (pair_that_turns(fast), pair_that_turns(slow));
                if truncate {
                    (first, last) = (first.floor(), last.ceil());
                }
                let (first, last) = (first.max(0.0), last.min(dims - 1.0));
                let width = if first == last { 0.001 } else { last - first };
                blend(factor, 1.0 - (pair as f64 - first) / width)
            }
            Scaling::Long { ref short, ref long, choice, .. } => {
                let is_long = choice == LongRope::Long || self.has_switched(length);
                let factors = if is_long { long } else { short };
                (factors[pair] as f32 * period).recip()
            }
        }
    }

    /// Qwen's instructions for YaRN leave `max_position_embeddings` as it was.
    pub(super) fn extended_context(&self) -> usize {
        match self.scaling {
            Scaling::Yarn { factor, trained, .. } => (factor * trained as f64) as usize,
            _ => 0,
        }
    }

    /// The model's RoPE, and that of its windowed layers if they have their own.
    pub(super) fn parse(
        config: &Fields,
        family: Family,
        head_dim: usize,
    ) -> Result<(Option<Self>, Option<Self>)> {
        let empty = || config.with_values(Map::new());
        let old = config.object("rope_scaling")?.filter(|old| !old.values.is_empty());
        let new = config.object("rope_parameters")?.unwrap_or_else(empty);
        let parse = |own: Option<Fields>, theta_key| {
            let mut own = own.unwrap_or_else(empty);
            own.fill(json!({"rope_theta": config.or(theta_key, 1e4)?}));
            Self::parse_one(own, config, family, head_dim).map(Some)
        };
        match family {
            Family::Gpt2 => Ok((None, None)),
            Family::Gemma3 => {
                let mut global = new.object("full_attention")?.unwrap_or_else(empty);
                global.values.extend(old.into_iter().flat_map(|old| old.values));
                let local = new.object("sliding_attention")?;
                Ok((parse(Some(global), "rope_theta")?, parse(local, "rope_local_base_freq")?))
            }
            _ if new.values.values().any(Value::is_object) => {
                Err(config.unimplemented("rope_parameters", "use one RoPE for all layers"))
            }
            _ => Ok((parse(old.or(Some(new)), "rope_theta")?, None)),
        }
    }

    fn parse_one(own: Fields, config: &Fields, family: Family, head_dim: usize) -> Result<Self> {
        const SHARE: &str = "partial_rotary_factor";
        let share_holder = if own.values.contains_key(SHARE) { &own } else { config };
        let share = share_holder.optional_positive(SHARE)?.unwrap_or(1.0);
        if share > 1.0 || share < 1.0 && family != Family::Phi3 {
            return Err(share_holder.unimplemented(SHARE, "use a model that turns whole heads"));
        }
        let dims = (head_dim as f64 * share) as usize;
        if dims == 0 || dims % 2 == 1 {
            return Err(config.invalid("head_dim", "RoPE needs an even number of dimensions"));
        }
        let scaling = parse_scaling(&own, config, family, dims)?;
        Ok(Self { theta: own.positive("rope_theta")?, scaling, dims })
    }
}

fn parse_scaling(own: &Fields, config: &Fields, family: Family, dims: usize) -> Result<Scaling> {
    const TRAINED: &str = "original_max_position_embeddings";
    let context = config.size("max_position_embeddings")?;
    let trained = config.optional_size(TRAINED)?.or(own.optional_size(TRAINED)?).unwrap_or(context);
    let factor = own.optional_positive("factor")?.unwrap_or(context as f64 / trained as f64);
    let amplitude = own.optional_positive("attention_factor")?;
    let key = if own.values.contains_key("rope_type") { "rope_type" } else { "type" };
    let kind = own.or(key, "default".to_owned())?;
    let is_old_phi3_name = family == Family::Phi3 && matches!(kind.as_str(), "su" | "yarn");
    Ok(match if is_old_phi3_name { "longrope" } else { &kind } {
        "default" => Scaling::None,
        "linear" => Scaling::Linear { factor: own.positive("factor")? },
        "llama3" => Scaling::Llama3 {
            factor: own.positive("factor")?,
            trained,
            low: own.positive("low_freq_factor")?,
            high: own.positive("high_freq_factor")?,
        },
        "yarn" => {
            let gain = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
            let (top, bottom) = (own.or("mscale", 0.0)?, own.or("mscale_all_dim", 0.0)?);
            let usual = if top * bottom == 0.0 { gain(1.0) } else { gain(top) / gain(bottom) };
            Scaling::Yarn {
                factor,
                trained,
                fast: own.optional_positive("beta_fast")?.unwrap_or(32.0),
                slow: own.optional_positive("beta_slow")?.unwrap_or(1.0),
                truncate: own.or("truncate", true)?,
                amplitude: amplitude.unwrap_or(usual),
            }
        }
        "longrope" => {
            let factors = |key| match own.required::<Vec<f64>>(key)? {
                list if list.len() == dims / 2 && list.iter().all(|&f| f > 0.0) => Ok(list),
                _ => Err(own.invalid(key, format!("it must hold {} positive numbers", dims / 2))),
            };
            let usual = (1.0 + factor.max(1.0).log(trained as f64)).sqrt();
            Scaling::Long {
                trained,
                short: factors("short_factor")?,
                long: factors("long_factor")?,
                choice: LongRope::ByRow,
                amplitude: amplitude.unwrap_or(usual),
            }
        }
        _ => {
            let remedy = "use a model with default, linear, llama3, yarn or longrope scaling";
            return Err(own.unimplemented(key, remedy));
        }
    })
}

impl Frequencies {
    /// Writes a position's cosines, then its sines.
    pub fn turn(&self, position: f32, dtype: Dtype, turn: &mut [f32]) {
        let (cosines, sines) = turn.split_at_mut(self.inverse.len());
        for ((cos, sin), inverse) in cosines.iter_mut().zip(sines).zip(&self.inverse) {
            let angle = position * inverse;
            *cos = dtype.round(angle.cos() * self.amplitude);
            *sin = dtype.round(angle.sin() * self.amplitude);
        }
    }

    /// Rotates heads by what [`Frequencies::turn`] wrote.
    pub fn apply(turn: &[f32], heads: &mut [f32], head_dim: usize, dtype: Dtype) {
        let (cosines, sines) = turn.split_at(turn.len() / 2);
        dtype.vectorised(
            #[inline(always)]
            |dtype| {
                for head in heads.chunks_exact_mut(head_dim) {
                    let (xs, ys) = head.split_at_mut(cosines.len());
                    for ((x, y), (cos, sin)) in xs.iter_mut().zip(ys).zip(cosines.iter().zip(sines))
                    {
                        (*x, *y) = (
                            dtype.round(dtype.round(*x * cos) - dtype.round(*y * sin)),
                            dtype.round(dtype.round(*y * cos) + dtype.round(*x * sin)),
                        );
                    }
                }
            },
        );
    }
}
