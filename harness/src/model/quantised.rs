//! Quantised safetensors checkpoints: codes of 4 or 8 bits, and a scale for each block of them.

use serde_json::Value;

use super::fields::Fields;
use super::matrix::{Bytes, Encoded, Matrix};
use super::modelopt;
use crate::data::{Declared, Quant};
use crate::support::Result;

const KEY: &str = "quantization_config";

/// What `quantization_config` says of the weights. Each tensor's own type and scales say the rest.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Scheme {
    /// The rows and columns that share a scale, where they need not divide the matrix.
    pub block: Option<[usize; 2]>,
    /// What else a device quantises when it runs these weights.
    pub numerics: Declared,
}

impl Scheme {
    /// None for a model that is not quantised.
    pub fn parse(config: &Fields) -> Result<Option<Self>> {
        let Some(own) = config.object(KEY)? else { return Ok(None) };
        let remedy =
            "use fp8, int8 or MXFP4 weights, or leave the model to --reference transformers";
        let mut block: Option<[usize; 2]> = own.optional("weight_block_size")?;
        let mut numerics = Declared::default();
        match own.or("quant_method", String::new())?.as_str() {
            "modelopt" => numerics = modelopt::numerics(&own, config, remedy)?,
            "mxfp4" => {}
            // Our GGUF reader writes this method into the config that it makes.
            "gguf" => numerics = own.required("numerics")?,
            "fp8" | "fbgemm_fp8" => {
                let is_static = own.or("activation_scheme", String::new())? == "static";
                let scale = match block {
                    _ if is_static => "tensor".to_owned(),
                    Some([_, columns]) => format!("{columns}"),
                    None => "row".to_owned(),
                };
                numerics.activations = format!("fp8:{scale}").parse().ok();
            }
            "compressed-tensors" => {
                let formats =
                    ["float-quantized", "int-quantized", "naive-quantized", "mxfp4-pack-quantized"];
                if !formats.contains(&own.or("format", String::new())?.as_str()) {
                    return Err(own.unimplemented("format", remedy));
                }
                if own.object("transform_config")?.is_some_and(|it| !it.values.is_empty()) {
                    return Err(own.unimplemented("transform_config", remedy));
                }
                numerics.activations = groups(&own).find_map(|it| format(&it["input_activations"]));
                numerics.kv_cache = own.values.get("kv_cache_scheme").and_then(format);
                for weights in groups(&own).filter_map(|group| group["weights"].as_object()) {
                    let weights = own.with_values(weights.clone());
                    if weights.values.get("actorder").is_some_and(|it| it == "group" || it == true)
                    {
                        return Err(weights.unimplemented("actorder", remedy));
                    }
                    block = block.or(weights.optional("block_structure")?);
                }
            }
            "" => return Err(config.unimplemented(KEY, remedy)),
            _ => return Err(own.unimplemented("quant_method", remedy)),
        }
        if block.is_some_and(|sizes: [usize; 2]| sizes.contains(&0)) {
            return Err(config.invalid(KEY, "its blocks are empty"));
        }
        Ok(Some(Self { block, numerics }))
    }

    /// The block of each of `scales` in a matrix of this `shape`, if they fit it.
    pub fn block_of(self, shape: [usize; 2], scales: [usize; 2]) -> Option<[usize; 2]> {
        let fits = |block: &[usize; 2]| {
            (0..2).all(|axis| shape[axis].div_ceil(block[axis]) == scales[axis])
        };
        let even = || [0, 1].map(|axis| (shape[axis] / scales[axis].max(1)).max(1));
        let divides =
            |block: &[usize; 2]| (0..2).all(|axis| block[axis] * scales[axis] == shape[axis]);
        self.block.filter(fits).or(Some(even()).filter(divides))
    }
}

/// One of compressed-tensors' descriptions of a format.
fn format(arguments: &Value) -> Option<Quant> {
    let name = match (arguments["type"].as_str()?, arguments["num_bits"].as_u64()?) {
        ("float", 8) => "fp8".to_owned(),
        ("float", _) => "mxfp4".to_owned(),
        (_, bits) if arguments["symmetric"] == false => format!("uint{bits}"),
        (_, bits) => format!("int{bits}"),
    };
    let scale = match arguments["group_size"].as_u64() {
        Some(size) => size.to_string(),
        None if arguments["strategy"] == "tensor" => "tensor".to_owned(),
        None => "row".to_owned(),
    };
    format!("{name}:{scale}").parse().ok()
}

fn groups(settings: &Fields) -> impl Iterator<Item = &Value> {
    settings
        .values
        .get("config_groups")
        .and_then(Value::as_object)
        .into_iter()
        .flat_map(|it| it.values())
}

/// How a byte, or half of one, stands for a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    Int8,
    E4M3,
    /// Two to a byte, the low half first.
    E2M1,
    /// A power of two, as the scale of a microscaling format.
    E8M0,
}

impl Code {
    /// By safetensors' name for the type, in which plain bytes mean `bytes`.
    pub fn named(name: &str, bytes: Self) -> Option<Self> {
        match name {
            "I8" => Some(Self::Int8),
            "F8_E4M3" => Some(Self::E4M3),
            "F8_E8M0" => Some(Self::E8M0),
            "U8" => Some(bytes),
            _ => None,
        }
    }

    pub fn in_a_byte(self) -> usize {
        if self == Self::E2M1 { 2 } else { 1 }
    }

    fn value(self, code: u8) -> f32 {
        let float = |exponent_bits: u32, mantissa_bits: u32| {
            let (code, bias) = (i32::from(code), (1 << (exponent_bits - 1)) - 1);
            let exponent = (code >> mantissa_bits) & ((1 << exponent_bits) - 1);
            let fraction = (code & ((1 << mantissa_bits) - 1)) as f32 / (1 << mantissa_bits) as f32;
            let size = (fraction + f32::from(exponent > 0)) * 2f32.powi(exponent.max(1) - bias);
            if (code >> (exponent_bits + mantissa_bits)) & 1 == 1 { -size } else { size }
        };
        match self {
            Self::Int8 => f32::from(code.cast_signed()),
            Self::E4M3 if code & 0x7f == 0x7f => f32::NAN,
            Self::E4M3 => float(4, 3),
            Self::E2M1 => float(2, 1),
            Self::E8M0 => 2f64.powi(i32::from(code) - 127) as f32,
        }
    }
}

/// A row-major matrix of codes.
pub struct Codes {
    bytes: Bytes,
    offset: usize,
    columns: usize,
    code: Code,
    values: [f32; 256],
}

impl Codes {
    /// The caller has checked that they lie within `bytes`.
    pub fn matrix(bytes: Bytes, offset: usize, code: Code, shape: [usize; 2]) -> Matrix {
        let values = std::array::from_fn(|byte| code.value(byte as u8));
        Matrix::encoded(Self { bytes, offset, columns: shape[1], code, values }, shape)
    }
}

impl Encoded for Codes {
    fn decode(&self, row: usize, column: usize, out: &mut [f32]) {
        let (bytes, start) = (&(*self.bytes).as_ref()[self.offset..], row * self.columns + column);
        if self.code == Code::E2M1 {
            for (index, out) in (start..).zip(out) {
                *out = self.values[usize::from((bytes[index / 2] >> (index % 2 * 4)) & 0xf)];
            }
        } else {
            out.iter_mut()
                .zip(&bytes[start..])
                .for_each(|(out, &code)| *out = self.values[usize::from(code)]);
        }
    }
}

/// `(code - zero point) * scale`.
pub struct Scaled {
    pub codes: Matrix,
    pub scales: Matrix,
    pub zero_points: Option<Matrix>,
    pub block: [usize; 2],
}

impl Encoded for Scaled {
    fn decode(&self, row: usize, mut column: usize, mut out: &mut [f32]) {
        self.codes.widen(row, column, out);
        let [height, width] = self.block;
        while let Some(part) =
            out.split_off_mut(..out.len().min(width - column % width)).filter(|it| !it.is_empty())
        {
            let [mut scale, mut zero] = [[0.0]; 2];
            self.scales.widen(row / height, column / width, &mut scale);
            self.zero_points
                .iter()
                .for_each(|it| it.widen(row / height, column / width, &mut zero));
            part.iter_mut().for_each(|value| *value = (*value - zero[0]) * scale[0]);
            column += part.len();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::data::Dtype;

    #[test]
    fn codes_have_the_values_of_their_standards() {
        assert_eq!([0x7e, 0xb8, 0x01].map(|it| Code::E4M3.value(it)), [448.0, -1.0, 1.0 / 512.0]);
        assert_eq!([1, 2, 5, 7, 15].map(|it| Code::E2M1.value(it)), [0.5, 1.0, 3.0, 6.0, -6.0]);
        assert_eq!([Code::E8M0.value(126), Code::Int8.value(0x80)], [0.5, -128.0]);
    }

    #[test]
    fn a_config_says_what_else_is_quantised() {
        let numerics = |settings: Value| {
            let config = serde_json::Map::from_iter([(KEY.to_owned(), settings)]);
            let scheme = Scheme::parse(&Fields::new("config.json".as_ref(), config));
            scheme.unwrap().unwrap().numerics.over(crate::data::Recipe::EXACT).to_string()
        };
        let by_block = serde_json::json!({"quant_method": "fp8", "weight_block_size": [128, 128]});
        assert_eq!(numerics(by_block), "f32 with fp8:128 activations");
        let modelopt = serde_json::json!({"quant_method": "modelopt", "quantization": {
            "quant_algo": "FP8", "kv_cache_quant_algo": "FP8",
            "exclude_modules": ["lm_head", "model.layers.*.mlp*"],
        }});
        assert_eq!(
            numerics(modelopt),
            "f32 with modules down=none,gate=none,up=none, fp8:tensor activations and fp8:tensor KV cache"
        );
        let compressed = serde_json::json!({
            "quant_method": "compressed-tensors", "format": "int-quantized",
            "config_groups": {"all": {"input_activations": {"type": "int", "num_bits": 8, "strategy": "token"}}},
            "kv_cache_scheme": {"type": "float", "num_bits": 8, "strategy": "tensor"},
        });
        assert_eq!(numerics(compressed), "f32 with int8 activations and fp8:tensor KV cache");
    }

    #[test]
    fn blocks_at_the_edges_may_be_partial_and_any_piece_of_a_row_decodes() {
        let scheme = Scheme { block: Some([2, 2]), ..Scheme::default() };
        assert_eq!(Scheme::default().block_of([3, 5], [2, 3]), None);
        let block = scheme.block_of([3, 5], [2, 3]).unwrap();
        let codes = Codes::matrix(Arc::new([1u8; 15]), 0, Code::Int8, [3, 5]);
        let scales = Matrix::collect(Dtype::F32, [2, 3], |row, out| {
            out.copy_from_slice(&[1.0, 2.0, 3.0].map(|it| it + 10.0 * row as f32));
        });
        let matrix = Matrix::encoded(Scaled { codes, scales, zero_points: None, block }, [3, 5]);
        let mut piece = [0.0; 4];
        matrix.slice(1..3).widen(1, 1, &mut piece);
        assert_eq!(piece, [11.0, 12.0, 12.0, 13.0]);
    }
}
