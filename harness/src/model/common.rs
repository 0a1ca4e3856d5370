//! What every `config.json` says, whatever the architecture. It is enough to drive a device.

use serde_json::Value;

use super::config::Config;
use super::fields::Fields;
use crate::support::Result;

/// For recurrent models, which state no limit.
const UNLIMITED_CONTEXT: usize = 1 << 20;

#[derive(Clone, Debug)]
pub struct CommonConfig {
    pub vocabulary: usize,
    pub context: usize,
    /// This and `layers` are 0 where the file has a name of its own for them.
    pub hidden: usize,
    pub layers: usize,
    /// 0 without attention.
    pub kv_heads: usize,
    pub eos: Vec<u32>,
    pub pad: Option<u32>,
}

impl CommonConfig {
    pub(super) fn parse(config: &Fields, generation: Option<&Fields>) -> Result<Self> {
        let mut common = match Config::parse(config.clone()) {
            Ok(Config { vocabulary, context, hidden, layers, kv_heads, eos, pad, .. }) => {
                Self { vocabulary, context, hidden, layers, kv_heads, eos, pad }
            }
            Err(_) => Self::of_any_family(&config.text_model()?)?,
        };
        let mut more = generation.map_or(Vec::new(), |it| it.token_ids("eos_token_id"));
        more.retain(|id| !common.eos.contains(id));
        common.eos.extend(more);
        common.eos.retain(|&id| (id as usize) < common.vocabulary);
        common.pad = common.pad.filter(|&id| (id as usize) < common.vocabulary);
        Ok(common)
    }

    fn of_any_family(text: &Fields) -> Result<Self> {
        let size = |names: &[&str]| {
            // Some files say -1 or 0 for no limit.
            let is_set = |name: &&&str| text.values.get(**name).and_then(Value::as_i64) > Some(0);
            names.iter().find(is_set).map(|name| text.size(name)).transpose()
        };
        let context = [
            "max_position_embeddings",
            "n_positions",
            "max_seq_len",
            "seq_length",
            "context_length",
        ];
        Ok(Self {
            vocabulary: size(&["unpadded_vocab_size", "padded_vocab_size"])?
                .map_or_else(|| text.size("vocab_size"), Ok)?,
            context: size(&context)?.unwrap_or(UNLIMITED_CONTEXT),
            hidden: size(&["hidden_size", "n_embd", "n_embed", "d_model"])?.unwrap_or(0),
            layers: size(&["num_hidden_layers", "n_layer", "n_layers", "num_layers"])?.unwrap_or(0),
            kv_heads: size(&["num_key_value_heads", "num_attention_heads", "n_head"])?.unwrap_or(0),
            eos: text.token_ids("eos_token_id"),
            pad: text.token_ids("pad_token_id").first().copied(),
        })
    }
}
