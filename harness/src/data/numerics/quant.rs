//! A format and the values that share a scale in it, written `F[:SCALE]`.

use std::borrow::Cow;
use std::fmt;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Serialize};

use super::format::{FORMATS, Format, Scaling};
use crate::support::{Result, simd};

/// ggml's K-quants need rows of whole blocks of this size.
const SUPER_BLOCK: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Quant {
    /// An index into [`FORMATS`].
    format: u8,
    pub scale: Scale,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scale {
    /// An output channel of a matrix, or a token.
    Row,
    Tensor,
    Group(u16),
    /// Rows and columns. Tokens never share a block.
    Block(u16, u16),
    None,
}

/// The range of values that share a scale. It always holds 0.
#[derive(Clone, Copy, Default)]
pub struct Extent {
    least: f32,
    most: f32,
}

impl Extent {
    #[inline(always)]
    pub fn with(self, values: &[f32]) -> Self {
        // Non-negative floats sort as their bits do, and an integer maximum vectorises.
        let most =
            |sign: i32| values.iter().fold(0, |most, it| most.max(it.to_bits() as i32 ^ sign));
        let [most, least] = [most(0), most(i32::MIN)].map(|bits| f32::from_bits(bits as u32));
        Self { least: self.least.min(-least), most: self.most.max(most) }
    }
}

#[inline(always)]
fn power_of_two(value: f32) -> f32 {
    f32::from_bits(value.to_bits() & 0x7f80_0000)
}

#[inline(always)]
fn nearest(value: f32, format: &Format) -> f32 {
    let gap = (power_of_two(value) * format.relative_gap).max(format.least_gap);
    (value / gap).round_ties_even() * gap
}

impl Quant {
    pub const INT8: Self = Self { format: 0, scale: Scale::Row };
    pub const FP8: Self = Self { format: 1, scale: Scale::Row };

    /// Only for names in our own code, which are known to be valid.
    pub fn named(name: &str) -> Self {
        name.parse().expect("a built-in format is valid")
    }

    pub const fn unscaled(self) -> Self {
        Self { scale: Scale::None, ..self }
    }

    fn format(self) -> &'static Format {
        &FORMATS[usize::from(self.format)]
    }

    fn default_scale(format: &Format) -> Scale {
        let ungrouped = if format.scaling == Scaling::Unscaled { Scale::None } else { Scale::Row };
        format.group.map_or(ungrouped, Scale::Group)
    }

    /// The format that llama.cpp really uses for a K-quant in rows of this width. Its mixed formats
    /// give some matrices `more_bits`.
    pub fn for_rows(self, width: usize, more_bits: bool) -> Self {
        let name = match self.format().name {
            "q4_k_m" if more_bits => "q6_k",
            "q4_k_m" => "q4_k",
            name => name,
        };
        match (name, width.is_multiple_of(SUPER_BLOCK)) {
            ("q4_k", false) => Self::named("q5_0"),
            ("q6_k" | "q8_k", false) => Self::named("int8:32"),
            _ if name == self.format().name => self,
            _ => Self::named(name),
        }
    }

    /// A float's error does not depend on its scale, so only an integer needs the whole tensor.
    pub fn spans_tokens(self) -> bool {
        self.scale == Scale::Tensor && self.format().relative_gap == 0.0
    }

    /// How many of a row's values share a scale.
    pub fn columns(self, width: usize) -> usize {
        match self.scale {
            Scale::Group(size) | Scale::Block(_, size) => width.min(size.into()),
            Scale::Row | Scale::Tensor | Scale::None => width,
        }
    }

    /// Rounds one token, or one row of a matrix, by its own scales.
    pub fn round_row(self, row: &mut [f32]) {
        simd::widest(
            #[inline(always)]
            || {
                for group in row.chunks_mut(self.columns(row.len()).max(1)) {
                    self.round_inline(Extent::default().with(group), group);
                }
            },
        );
    }

    /// Rounds values that share a scale with others.
    pub fn round_within(self, extent: Extent, values: &mut [f32]) {
        simd::widest(
            #[inline(always)]
            || self.round_inline(extent, values),
        );
    }

    #[inline(always)]
    fn round_inline(self, Extent { least, most }: Extent, values: &mut [f32]) {
        let (format, peak) = (self.format(), most.max(-least));
        let (mut low, mut high) = (-format.largest, format.largest);
        let scale = match format.scaling {
            _ if self.scale == Scale::None => 1.0,
            Scaling::Unscaled => 1.0,
            Scaling::Symmetric => peak / high,
            Scaling::ZeroPoint => (most - least) / high,
            Scaling::Signed => (if most > -least { most } else { least }) / (low - 1.0),
            Scaling::PowerOfTwo => power_of_two(peak) / power_of_two(high),
            Scaling::Fp8Scale => {
                nearest(peak / high, &Format { least_gap: f32::MIN_POSITIVE, ..FORMATS[1] })
            }
        };
        match format.scaling {
            Scaling::Signed => low -= 1.0,
            Scaling::ZeroPoint => {
                low =
                    if self.scale == Scale::None { 0.0 } else { (least / scale).round_ties_even() };
                high += low;
            }
            _ => {}
        }
        if scale.abs() > 0.0 {
            for value in values {
                // Not `clamp`, which would panic on NaN bounds. NaN values stay NaN.
                let scaled = *value / scale;
                let held = if scaled < low {
                    low
                } else if scaled > high {
                    high
                } else {
                    scaled
                };
                *value = nearest(held, format) * scale;
            }
        }
    }

    /// The approximate relative error that the format adds to normally distributed values.
    pub fn coarseness(self) -> f32 {
        let format = self.format();
        let peak = match self.scale {
            Scale::Group(size) => (2.0 * f32::from(size).ln()).sqrt().max(1.0),
            Scale::Row => 4.0,
            Scale::Block(..) => 6.0,
            Scale::Tensor => 12.0,
            Scale::None => format.largest,
        };
        let steps = format.largest / if format.scaling == Scaling::ZeroPoint { 2.0 } else { 1.0 };
        (0.2 * format.relative_gap).max(0.29 * format.least_gap * (peak / steps))
    }
}

impl std::str::FromStr for Quant {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().to_lowercase();
        let (name, scale) =
            text.split_once(':').map_or((&*text, None), |(a, b)| (a.trim(), Some(b.trim())));
        let Some(index) = FORMATS.iter().position(|format| format.name == name) else {
            let names = FORMATS.map(|format| format.name).join(", ");
            return Err(format!("there is no format named {name:?}; use one of {names}"));
        };
        let size = |text: &str| text.parse::<u16>().ok().filter(|&size| size > 0);
        let scale = match scale {
            None => Some(Self::default_scale(&FORMATS[index])),
            Some("row") => Some(Scale::Row),
            Some("tensor") => Some(Scale::Tensor),
            Some("none") => Some(Scale::None),
            Some(sizes) => match sizes.split_once('x') {
                Some((rows, columns)) => {
                    size(rows).zip(size(columns)).map(|(r, c)| Scale::Block(r, c))
                }
                None => size(sizes).map(Scale::Group),
            },
        };
        let unknown = || {
            format!(
                "{text:?} has no valid scale; use row, tensor, none, a group such as 32 or a block such as 128x128"
            )
        };
        Ok(Self { format: index as u8, scale: scale.ok_or_else(unknown)? })
    }
}

/// Without the default scale, so that `int8` and `fp8` hash as they always have.
impl fmt::Display for Quant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.format().name)?;
        match self.scale {
            scale if scale == Self::default_scale(self.format()) => Ok(()),
            Scale::Row => f.write_str(":row"),
            Scale::Tensor => f.write_str(":tensor"),
            Scale::Group(size) => write!(f, ":{size}"),
            Scale::Block(rows, columns) => write!(f, ":{rows}x{columns}"),
            Scale::None => f.write_str(":none"),
        }
    }
}

impl TryFrom<String> for Quant {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Quant> for String {
    fn from(quant: Quant) -> Self {
        quant.to_string()
    }
}

impl JsonSchema for Quant {
    fn schema_name() -> Cow<'static, str> {
        "Quant".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        schemars::json_schema!({"type": "string", "description": "FORMAT[:SCALE], such as int8 or fp8:tensor"})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_format_rounds_as_its_definition_says() {
        let cases: [(&str, [f32; 4], [f32; 4]); 10] = [
            ("int8", [254.0, 3.1, -5.0, 0.9], [254.0, 4.0, -4.0, 0.0]),
            ("int4:2", [7.0, 2.4, -14.0, 3.2], [7.0, 2.0, -14.0, 4.0]),
            ("uint4", [-1.0, 14.0, 6.6, 0.2], [-1.0, 14.0, 7.0, 0.0]),
            ("fp8:none", [500.0, 17.0, -0.0009, 1.07], [448.0, 16.0, 0.0, 1.125]),
            ("fp8-240:none", [300.0, -300.0, 19.0, 0.0], [240.0, -240.0, 20.0, 0.0]),
            ("fp8-e5m2:none", [1.1, 1.2, 900.0, -7.4], [1.0, 1.25, 896.0, -7.0]),
            ("bfp4", [5.3, 1.4, -7.9, 0.4], [5.0, 1.0, -7.0, 0.0]),
            ("mxfp4", [14.0, 5.2, 0.6, -6.9], [12.0, 6.0, 1.0, -6.0]),
            ("nvfp4", [6.3, 2.6, 0.2, -4.9], [6.0, 3.0, 0.0, -4.0]),
            ("q4_0", [16.0, -16.0 + 0.5, 3.1, 0.0], [16.0, -14.0, 4.0, 0.0]),
        ];
        for (name, mut values, expected) in cases {
            Quant::named(name).round_row(&mut values);
            assert_eq!(values, expected, "{name}");
        }
    }

    #[test]
    fn names_survive_being_stored_and_odd_values_do_not_panic() {
        for format in FORMATS {
            for scale in ["", ":row", ":tensor", ":none", ":3", ":128x64"] {
                let quant = Quant::named(&format!("{}{scale}", format.name));
                assert_eq!(Quant::named(&quant.to_string()), quant);
                let (mut zeros, mut odd) = ([0.0; 4], [f32::NAN, f32::INFINITY, 1.0, 0.0]);
                [&mut zeros, &mut odd].into_iter().for_each(|row| quant.round_row(row));
                assert!(zeros == [0.0; 4] && odd[0].is_nan(), "{quant}");
            }
        }
        for wrong in ["int7", "int8:0", "int8:", "fp8:2x", "fp8:channel"] {
            assert!(wrong.parse::<Quant>().is_err(), "{wrong}");
        }
    }
}
