//! Each family's tensor names, resolved into the parts of the one decoder.

use std::cell::RefCell;
use std::ops::Range;

use super::checkpoint::Checkpoint;
use super::config::{Config, Experts, NormKind};
use super::family::Family;
use super::matrix::Matrix;
use super::rewrite;
use crate::data::{Edit, Weight};
use crate::support::Result;

/// Where checkpoints keep the language model, and its output head.
const BODIES: [&str; 6] = [
    "model.",
    "transformer.",
    "language_model.model.",
    "model.language_model.",
    "model.text_model.",
    "",
];
const HEADS: [&str; 2] = ["lm_head", "language_model.lm_head"];

/// The output head of any architecture, where it has a usual name.
pub(super) fn any_head(checkpoint: &Checkpoint, shape: [usize; 2]) -> Option<Matrix> {
    let tables =
        ["embed_tokens", "wte", "word_embeddings", "decoder.embed_tokens", "backbone.embeddings"];
    let tied = BODIES.iter().flat_map(|body| tables.map(|table| format!("{body}{table}")));
    let own = HEADS.into_iter().chain(["embed_out"]).map(str::to_owned);
    let mut names = own.chain(tied).map(|name| name + ".weight");
    checkpoint.matrix(&names.find(|name| checkpoint.contains(name))?, &shape, 0).ok()
}

pub struct Weights {
    pub embedding: Matrix,
    /// Learned position embeddings.
    pub positions: Option<Matrix>,
    pub layers: Vec<Layer>,
    pub norm: Norm,
    pub head: Matrix,
}

pub struct Layer {
    pub before_attention: Norm,
    pub qkv: [Linear; 3],
    /// Applied to each head of the queries and of the keys.
    pub qk_norms: Option<[Norm; 2]>,
    pub(super) sinks: Option<Matrix>,
    pub output: Linear,
    pub after_attention: Option<Norm>,
    pub before_mlp: Norm,
    pub feed_forward: FeedForward,
    pub after_mlp: Option<Norm>,
}

pub enum FeedForward {
    Dense(Box<Mlp>),
    Sparse { router: Linear, experts: Vec<Mlp> },
}

pub struct Mlp {
    pub gate: Option<Linear>,
    pub up: Linear,
    pub down: Linear,
}

pub struct Linear {
    /// One row for each output.
    pub matrix: Matrix,
    pub bias: Option<Vec<f32>>,
}

pub struct Norm {
    pub gain: Matrix,
    pub bias: Option<Matrix>,
}

impl Weights {
    /// Checks that every tensor is there with the shape that the configuration implies, and lists
    /// those before the head in running order.
    pub(super) fn find(
        checkpoint: &Checkpoint,
        config: &Config,
        edit: &Edit,
    ) -> Result<(Self, Vec<Weight>)> {
        let is_gpt2 = config.family == Family::Gpt2;
        let (table, blocks, norm) =
            if is_gpt2 { ("wte", "h", "ln_f") } else { ("embed_tokens", "layers", "norm") };
        let prefix = (BODIES.into_iter())
            .find(|prefix| checkpoint.contains(&format!("{prefix}{table}.weight")))
            .unwrap_or(if is_gpt2 { "transformer." } else { "model." });
        let read = &RefCell::default();
        let root = Scope { checkpoint, config, edit, read, prefix: String::new() };
        let body = Scope { prefix: prefix.to_owned(), ..root };
        let shape = [config.vocabulary, config.hidden];
        let embedding = body.weight(table, &shape)?;
        let own_head =
            HEADS.into_iter().find(|name| checkpoint.contains(&format!("{name}.weight")));
        let layers = (0..config.layers).map(|index| {
            let scope = body.child(&format!("{blocks}.{index}"));
            if is_gpt2 { scope.gpt2_layer() } else { scope.layer(index) }
        });
        let (positions, layers, norm) = (
            is_gpt2.then(|| body.weight("wpe", &[config.context, config.hidden])).transpose()?,
            layers.collect::<Result<_>>()?,
            body.norm(norm, config.hidden)?,
        );
        let listed = read.take();
        let head = match own_head {
            None if config.tied_head => embedding.clone(),
            name => root.weight(name.unwrap_or("lm_head"), &shape)?,
        };
        Ok((Self { embedding, positions, layers, norm, head }, listed))
    }
}

impl Linear {
    fn slice(&self, rows: Range<usize>) -> Self {
        let bias = self.bias.as_ref().map(|bias| bias[rows.clone()].to_vec());
        Self { matrix: self.matrix.slice(rows), bias }
    }

    fn split<const N: usize>(&self, sizes: [usize; N]) -> [Self; N] {
        let mut end = 0;
        sizes.map(|size| {
            end += size;
            self.slice(end - size..end)
        })
    }
}

/// The tensors whose names start with `prefix`.
struct Scope<'a> {
    checkpoint: &'a Checkpoint,
    config: &'a Config,
    edit: &'a Edit,
    read: &'a RefCell<Vec<Weight>>,
    prefix: String,
}

impl Scope<'_> {
    fn child(&self, name: &str) -> Self {
        Self { prefix: format!("{}{name}.", self.prefix), ..*self }
    }

    fn contains(&self, name: &str) -> bool {
        self.checkpoint.contains(&format!("{}{name}", self.prefix))
    }

    /// Every tensor is read through here. `stored` takes a whole name.
    fn edited(
        &self,
        name: &str,
        shape: &[usize],
        stored: impl Fn(&str) -> Result<Matrix>,
    ) -> Result<Matrix> {
        let name = format!("{}{name}", self.prefix);
        let matrix = rewrite::read(self.edit, &name, stored)?;
        let mut read = self.read.borrow_mut();
        // Each expert reads its own matrix from one stack.
        if read.iter().rev().take(4).all(|it| it.name != name) {
            let is_offset = self.config.norm == NormKind::RmsPlusOne
                && shape.len() == 1
                && name.ends_with("weight");
            read.push(Weight { name, shape: shape.into(), offset: f32::from(is_offset) });
        }
        Ok(matrix)
    }

    fn tensor(&self, name: &str, shape: &[usize], index: usize) -> Result<Matrix> {
        self.edited(name, shape, |name| {
            self.checkpoint.dequantised(name, shape, index, self.config.scheme)
        })
    }

    /// As [`Self::tensor`], for one that is stored with its last two axes the other way round.
    fn transposed(&self, name: &str, shape: &[usize], index: usize) -> Result<Matrix> {
        let mut stored = shape.to_vec();
        stored.swap(shape.len() - 2, shape.len() - 1);
        self.edited(name, shape, |name| {
            Ok(self.checkpoint.matrix(name, &stored, index)?.transposed())
        })
    }

    fn weight(&self, name: &str, shape: &[usize]) -> Result<Matrix> {
        self.tensor(&format!("{name}.weight"), shape, 0)
    }

    fn bias(&self, name: &str, size: usize, present: bool) -> Result<Option<Matrix>> {
        let stored = |name: &str| self.checkpoint.matrix(name, &[size], 0);
        present.then(|| self.edited(&format!("{name}.bias"), &[size], stored)).transpose()
    }

    fn norm(&self, name: &str, size: usize) -> Result<Norm> {
        let gain = self.weight(name, &[size])?;
        Ok(Norm { gain, bias: self.bias(name, size, self.config.family == Family::Gpt2)? })
    }

    fn linear(&self, name: &str, outputs: usize, inputs: usize, bias: bool) -> Result<Linear> {
        let matrix = match self.config.family {
            Family::Gpt2 => self.transposed(&format!("{name}.weight"), &[outputs, inputs], 0)?,
            _ => self.weight(name, &[outputs, inputs])?,
        };
        Ok(Linear { matrix, bias: self.bias(name, outputs, bias)?.map(|bias| bias.row(0)) })
    }

    fn gpt2_layer(&self) -> Result<Layer> {
        let Config { hidden, intermediate, heads, kv_heads, head_dim, .. } = *self.config;
        let sizes = [heads, kv_heads, kv_heads].map(|heads| heads * head_dim);
        Ok(Layer {
            before_attention: self.norm("ln_1", hidden)?,
            qkv: self.linear("attn.c_attn", sizes.iter().sum(), hidden, true)?.split(sizes),
            qk_norms: None,
            sinks: None,
            output: self.linear("attn.c_proj", hidden, sizes[0], true)?,
            after_attention: None,
            before_mlp: self.norm("ln_2", hidden)?,
            feed_forward: FeedForward::Dense(Box::new(Mlp {
                gate: None,
                up: self.linear("mlp.c_fc", intermediate, hidden, true)?,
                down: self.linear("mlp.c_proj", hidden, intermediate, true)?,
            })),
            after_mlp: None,
        })
    }

    fn layer(&self, index: usize) -> Result<Layer> {
        let Config { family, hidden, heads, kv_heads, head_dim, .. } = *self.config;
        let attention = self.child("self_attn");
        let (wide, narrow) = (heads * head_dim, kv_heads * head_dim);
        let project = |name, size| attention.linear(name, size, hidden, self.config.qkv_bias);
        let is_gemma = family == Family::Gemma3;
        let gemma_norm = |name| is_gemma.then(|| self.norm(name, hidden)).transpose();
        let before_mlp =
            if is_gemma { "pre_feedforward_layernorm" } else { "post_attention_layernorm" };
        Ok(Layer {
            before_attention: self.norm("input_layernorm", hidden)?,
            qkv: match family {
                Family::Phi3 => {
                    project("qkv_proj", wide + 2 * narrow)?.split([wide, narrow, narrow])
                }
                _ => [
                    project("q_proj", wide)?,
                    project("k_proj", narrow)?,
                    project("v_proj", narrow)?,
                ],
            },
            qk_norms: match family {
                Family::Qwen3 | Family::Qwen3Moe | Family::Gemma3 => {
                    Some([attention.norm("q_norm", head_dim)?, attention.norm("k_norm", head_dim)?])
                }
                _ => None,
            },
            sinks: (family == Family::GptOss)
                .then(|| attention.tensor("sinks", &[heads], 0))
                .transpose()?,
            output: attention.linear("o_proj", hidden, wide, self.config.output_bias)?,
            after_attention: gemma_norm("post_attention_layernorm")?,
            before_mlp: self.norm(before_mlp, hidden)?,
            feed_forward: match &self.config.experts {
                Some(experts) if family == Family::GptOss => {
                    self.child("mlp").gpt_oss_experts(experts)?
                }
                Some(experts) if experts.sparse[index] => self.sparse(experts)?,
                _ => FeedForward::Dense(Box::new(self.child("mlp").mlp(self.config.intermediate)?)),
            },
            after_mlp: gemma_norm("post_feedforward_layernorm")?,
        })
    }

    fn mlp(&self, width: usize) -> Result<Mlp> {
        let Config { family, hidden, mlp_bias, .. } = *self.config;
        let [gate, up, down] = match self.contains("w1.weight") {
            true => ["w1", "w3", "w2"],
            false => ["gate_proj", "up_proj", "down_proj"],
        };
        let widen = |name, size| self.linear(name, size, hidden, mlp_bias);
        let [gate, up] = match family {
            Family::Phi3 => widen("gate_up_proj", 2 * width)?.split([width; 2]),
            _ => [widen(gate, width)?, widen(up, width)?],
        };
        Ok(Mlp { gate: Some(gate), up, down: self.linear(down, hidden, width, mlp_bias)? })
    }

    /// Stacked, with biases, and with the rows of the gate and the other projection in turn.
    fn gpt_oss_experts(&self, experts: &Experts) -> Result<FeedForward> {
        let (hidden, count, width) = (self.config.hidden, experts.count, experts.intermediate);
        let expert = |index| {
            let stacked = |name: &str, outputs, inputs| -> Result<_> {
                let matrix = match self.contains(&format!("{name}_blocks")) {
                    true => self.tensor(name, &[count, outputs, inputs], index)?,
                    false => self.transposed(name, &[count, outputs, inputs], index)?,
                };
                Ok((matrix, self.tensor(&format!("{name}_bias"), &[count, outputs], 0)?.row(index)))
            };
            let (both, biases) = stacked("experts.gate_up_proj", 2 * width, hidden)?;
            let [gate, up] = [0, 1].map(|first| Linear {
                matrix: both.every(2, first..2 * width),
                bias: Some(biases[first..].iter().step_by(2).copied().collect()),
            });
            let (matrix, bias) = stacked("experts.down_proj", hidden, width)?;
            Ok(Mlp { gate: Some(gate), up, down: Linear { matrix, bias: Some(bias) } })
        };
        Ok(FeedForward::Sparse {
            router: self.linear("router", count, hidden, true)?,
            experts: (0..count).map(expert).collect::<Result<_>>()?,
        })
    }

    fn sparse(&self, experts: &Experts) -> Result<FeedForward> {
        let (hidden, count, width) = (self.config.hidden, experts.count, experts.intermediate);
        // Published checkpoints and transformers' own layout name these differently.
        let names = [
            ["block_sparse_moe", "router.layer", "input_linear.weight", "output_linear.weight"],
            ["block_sparse_moe", "router", "experts.gate_up_proj", "experts.down_proj"],
            ["block_sparse_moe", "gate", "experts.gate_up_proj", "experts.down_proj"],
            ["mlp", "gate", "experts.gate_up_proj", "experts.down_proj"],
        ];
        let has_router =
            |[block, router, ..]: &[&str; 4]| self.contains(&format!("{block}.{router}.weight"));
        let [block, router, gate_up, down] = names.into_iter().find(has_router).unwrap_or(names[3]);
        let block = self.child(block);
        let expert = |index| {
            if !block.contains(gate_up) {
                return block.child(&format!("experts.{index}")).mlp(width);
            }
            let stacked = |name, rows, columns| {
                let matrix = block.tensor(name, &[count, rows, columns], index);
                matrix.map(|matrix| Linear { matrix, bias: None })
            };
            let [gate, up] = stacked(gate_up, 2 * width, hidden)?.split([width; 2]);
            Ok(Mlp { gate: Some(gate), up, down: stacked(down, hidden, width)? })
        };
        Ok(FeedForward::Sparse {
            router: block.linear(router, count, hidden, false)?,
            experts: (0..count).map(expert).collect::<Result<_>>()?,
        })
    }
}
