//! A GGUF file's tensors under transformers' names, decoded a block at a time by candle.

use std::collections::HashMap;
use std::marker::PhantomData;
use std::path::Path;
use std::sync::Arc;

use candle_core::quantized::gguf_file::{Content, TensorInfo};
use candle_core::quantized::{GgmlDType, GgmlType, k_quants};
use memmap2::Mmap;
use serde_json::json;

use crate::data::Dtype;
use crate::model::checkpoint::damaged;
use crate::model::fields::Fields;
use crate::model::matrix::{Encoded, Matrix};
use crate::support::{Error, Result};

const LARGEST_BLOCK: usize = 256;
const NAMES: [(&str, &str); 14] = [
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_output", "self_attn.o_proj"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
];

/// Gives `config` back with the RoPE scaling that a tensor may hold.
pub fn read(
    content: &Content,
    file: &Arc<Mmap>,
    mut config: Fields,
    path: &Path,
) -> Result<(Fields, HashMap<String, Matrix>)> {
    let (is_llama, head_dim) = (config.values["model_type"] == "llama", config.size("head_dim")?);
    let mut matrices = HashMap::new();
    for (name, info) in &content.tensor_infos {
        let mut matrix = matrix(file, content.tensor_data_offset, info)
            .ok_or_else(|| damaged(path, format!("{name} does not fit the file or its type")))?;
        if name == "rope_freqs.weight" {
            let factors = matrix.row(0);
            config.values["rope_scaling"] = json!({
                "rope_type": "longrope", "short_factor": factors, "long_factor": factors, "attention_factor": 1,
            });
            continue;
        }
        let is_rotated = is_llama && (name.contains(".attn_q.") || name.contains(".attn_k."));
        let fits = !is_rotated || head_dim % 2 == 0 && matrix.rows % head_dim == 0;
        let renamed = renamed(name).filter(|_| fits).ok_or_else(|| {
            Error::input(
                format!(
                    "{} has the tensor {name:?}, which the reference cannot use",
                    path.display()
                ),
                "give the model that it was made from",
            )
        })?;
        if is_rotated {
            let shape = [matrix.rows, matrix.columns];
            matrix = Matrix::encoded(Halves { pairs: matrix, head_dim }, shape);
        }
        matrices.insert(renamed, matrix);
    }
    Ok((config, matrices))
}

fn renamed(name: &str) -> Option<String> {
    let ours = |theirs: &str| NAMES.iter().find(|it| it.0 == theirs).map(|it| it.1);
    match name.split('.').collect::<Vec<_>>()[..] {
        ["blk", layer, part, kind] => Some(format!("model.layers.{layer}.{}.{kind}", ours(part)?)),
        [part, "weight"] => Some(format!("{}.weight", ours(part)?)),
        _ => None,
    }
}

fn matrix(file: &Arc<Mmap>, data: u64, info: &TensorInfo) -> Option<Matrix> {
    let shape @ [rows, columns] = match *info.shape.dims() {
        [columns] => [1, columns],
        [rows, columns] => [rows, columns],
        _ => return None,
    };
    let (kind, offset) = (info.ggml_dtype, usize::try_from(data.checked_add(info.offset)?).ok()?);
    let size = (rows.checked_mul(columns)? / kind.block_size()).checked_mul(kind.type_size())?;
    if size == 0 || columns % kind.block_size() != 0 || offset.checked_add(size)? > file.len() {
        return None;
    }
    let plain = |dtype| Matrix::view(file.clone(), offset, dtype, shape, [columns, 1]);
    let blocks = match kind {
        GgmlDType::F32 => return Some(plain(Dtype::F32)),
        GgmlDType::F16 => return Some(plain(Dtype::F16)),
        GgmlDType::BF16 => return Some(plain(Dtype::Bf16)),
        GgmlDType::Q4_0 => Blocks::<k_quants::BlockQ4_0>::matrix,
        GgmlDType::Q4_1 => Blocks::<k_quants::BlockQ4_1>::matrix,
        GgmlDType::Q5_0 => Blocks::<k_quants::BlockQ5_0>::matrix,
        GgmlDType::Q5_1 => Blocks::<k_quants::BlockQ5_1>::matrix,
        GgmlDType::Q8_0 => Blocks::<k_quants::BlockQ8_0>::matrix,
        GgmlDType::Q2K => Blocks::<k_quants::BlockQ2K>::matrix,
        GgmlDType::Q3K => Blocks::<k_quants::BlockQ3K>::matrix,
        GgmlDType::Q4K => Blocks::<k_quants::BlockQ4K>::matrix,
        GgmlDType::Q5K => Blocks::<k_quants::BlockQ5K>::matrix,
        GgmlDType::Q6K => Blocks::<k_quants::BlockQ6K>::matrix,
        GgmlDType::Q8_1 | GgmlDType::Q8K => return None,
    };
    Some(blocks(file.clone(), offset, shape))
}

struct Blocks<T> {
    file: Arc<Mmap>,
    offset: usize,
    columns: usize,
    kind: PhantomData<T>,
}

impl<T: GgmlType + 'static> Blocks<T> {
    fn matrix(file: Arc<Mmap>, offset: usize, shape: [usize; 2]) -> Matrix {
        Matrix::encoded(Self { file, offset, columns: shape[1], kind: PhantomData }, shape)
    }
}

impl<T: GgmlType> Encoded for Blocks<T> {
    fn decode(&self, row: usize, column: usize, mut out: &mut [f32]) {
        let (mut at, mut values) = (row * self.columns + column, [0.0; LARGEST_BLOCK]);
        while !out.is_empty() {
            let bytes =
                &self.file[self.offset + at / T::BLCK_SIZE * size_of::<T>()..][..size_of::<T>()];
            // SAFETY: `bytes` is as long as a block, which holds only integers and floats.
            let block = unsafe { bytes.as_ptr().cast::<T>().read_unaligned() };
            T::to_float(&[block], &mut values[..T::BLCK_SIZE]);
            let values = &values[at % T::BLCK_SIZE..T::BLCK_SIZE];
            let (part, rest) = out.split_at_mut(values.len().min(out.len()));
            part.copy_from_slice(&values[..part.len()]);
            (at, out) = (at + part.len(), rest);
        }
    }
}

/// llama.cpp rotates neighbouring pairs of a head's rows, and our decoder its two halves.
struct Halves {
    pairs: Matrix,
    head_dim: usize,
}

impl Encoded for Halves {
    fn decode(&self, row: usize, column: usize, out: &mut [f32]) {
        let (within, half) = (row % self.head_dim, self.head_dim / 2);
        self.pairs.widen(row - within + within % half * 2 + within / half, column, out);
    }
}
