//! The model's size on the device, and the defaults that follow from it.

use serde_json::Value;

use super::host::Host;
use crate::data::{Dtype, Recipe, Shape};

/// The shortest bucket that the stacks make by themselves.
const SHORTEST_LENGTH: usize = 128;

#[derive(Clone, Debug)]
pub struct Footprint {
    pub heads: usize,
    pub sliding_window: Option<usize>,
    pub weight_bytes: u64,
    pub cache_bytes_per_token: u64,
}

impl Footprint {
    /// `checkpoint_bytes` is the size of the weights as `config` says that they are stored.
    pub fn new(config: &Value, checkpoint_bytes: u64, recipe: Recipe) -> Self {
        let config = config.get("text_config").filter(|text| text.is_object()).unwrap_or(config);
        let number = |names: &[&str]| names.iter().find_map(|name| config[name].as_u64());
        let heads = number(&["num_attention_heads", "n_head"]).unwrap_or(1).max(1);
        let hidden = number(&["hidden_size", "n_embd"]).unwrap_or(0);
        let layers = number(&["num_hidden_layers", "n_layer"]).unwrap_or(0);
        let cached_heads = number(&["num_key_value_heads"]).unwrap_or(heads);
        let head_size = number(&["head_dim"]).unwrap_or(hidden / heads);
        let stored = ["dtype", "torch_dtype"].iter().find_map(|name| dtype(&config[name]));
        let width = |dtype| if dtype == Dtype::F32 { 4 } else { 2 };
        let on_device = |quantised: bool| if quantised { 1 } else { width(recipe.dtype) };
        let parameters = checkpoint_bytes / width(stored.unwrap_or(Dtype::F32));
        let cached = [2, layers, cached_heads, head_size, on_device(recipe.cache.is_some())];
        Self {
            heads: heads as usize,
            sliding_window: number(&["sliding_window"]).map(|window| window as usize),
            weight_bytes: parameters * on_device(recipe.weights.is_some()),
            cache_bytes_per_token: cached.into_iter().fold(1, u64::saturating_mul),
        }
    }

    /// A lower bound: the graphs and their scratch space come on top.
    pub fn device_bytes(&self, batch: usize, seq_len: usize) -> u64 {
        let tokens = (batch as u64).saturating_mul(seq_len as u64);
        self.cache_bytes_per_token.saturating_mul(tokens).saturating_add(self.weight_bytes)
    }
}

/// Reads any of the spellings in Hugging Face and Neuron configs.
pub fn dtype(name: &Value) -> Option<Dtype> {
    serde_json::from_value(name.as_str()?.trim_start_matches("torch.").into()).ok()
}

/// The largest degree that the host can connect and that divides the attention heads. If the
/// weights would fill over half of those cores' memory, the largest that it can connect, for which
/// the stacks pad the heads.
pub fn default_tp(host: &Host, model: &Footprint) -> usize {
    // From NxD Inference's feature guide.
    let degrees: &[usize] = match host.family() {
        "inf2" => &[1, 2, 4, 8, 24],
        "trn1" | "trn1n" => &[1, 2, 8, 16, 32],
        _ => &[1, 2, 4, 8, 16, 32, 64],
    };
    let possible = || degrees.iter().copied().filter(|&degree| degree <= host.usable_cores);
    let even = possible().rfind(|&degree| model.heads.is_multiple_of(degree)).unwrap_or(1);
    let room = host.memory_per_core().unwrap_or(16 << 30).saturating_mul(even as u64);
    if model.weight_bytes <= room / 2 { even } else { possible().max().unwrap_or(1) }
}

/// A power of two, so that similar scenarios share an artifact.
pub fn default_seq_len(
    shape: &Shape,
    at_least: &[usize],
    pads_left: bool,
    context: usize,
) -> usize {
    // With left padding, the row with the most steps starts where the longest prompt ends.
    let padding = if pads_left && shape.batch > 1 { shape.longest_prompt } else { 0 };
    let needed = (shape.longest_row + padding).max(SHORTEST_LENGTH).next_power_of_two();
    at_least.iter().copied().fold(needed.min(context), usize::max)
}

#[cfg(test)]
pub mod tests {
    use serde_json::json;

    use super::*;
    use crate::device::neuron::host::tests::host;

    pub fn llama(billions: u64, heads: u64, layers: u64) -> Footprint {
        let config = json!({
            "num_attention_heads": heads, "num_key_value_heads": 8, "hidden_size": heads * 128,
            "num_hidden_layers": layers, "torch_dtype": "bfloat16",
        });
        Footprint::new(&config, billions * 2_000_000_000, Recipe::plain(Dtype::Bf16))
    }

    #[test]
    fn an_8b_model_takes_what_each_instance_offers() {
        let tp =
            |instance, devices| default_tp(&host(instance, devices, &[], &[]), &llama(8, 32, 32));
        assert_eq!(tp("inf2.xlarge", 1), 2);
        assert_eq!(tp("inf2.48xlarge", 12), 8);
        assert_eq!(tp("trn1.32xlarge", 16), 32);
        assert_eq!(tp("m5.large", 0), 1);
    }

    #[test]
    fn a_degree_is_one_that_the_runtime_supports() {
        let tp = |instance, devices, heads| {
            default_tp(&host(instance, devices, &[], &[]), &llama(1, heads, 16))
        };
        assert_eq!(tp("inf2.24xlarge", 6, 12), 4);
        assert_eq!(tp("inf2.48xlarge", 12, 24), 24);
        assert_eq!(tp("trn1.32xlarge", 16, 16), 16);
        assert_eq!(tp("trn1.32xlarge", 16, 12), 2);
    }

    #[test]
    fn heads_are_padded_only_when_the_weights_need_more_cores() {
        let inf2 = host("inf2.48xlarge", 12, &[], &[]);
        assert_eq!(default_tp(&inf2, &llama(1, 9, 30)), 1);
        assert_eq!(default_tp(&inf2, &llama(70, 64, 80)), 24);
    }

    #[test]
    fn sizes_follow_the_devices_dtype() {
        assert_eq!(llama(8, 32, 32).cache_bytes_per_token, 128 << 10);
        let gpt2 = json!({"n_head": 12, "n_embd": 768, "n_layer": 12});
        assert_eq!(Footprint::new(&gpt2, 400, Recipe::plain(Dtype::F16)).weight_bytes, 200);
    }

    #[test]
    fn the_length_covers_padding_and_buckets() {
        let shape = Shape {
            batch: 4,
            longest_prompt: 100,
            longest_row: 200,
            hidden_states: false,
            forced: false,
            serving: crate::data::Serving::PLAIN,
        };
        assert_eq!(default_seq_len(&shape, &[], false, 8192), 256);
        assert_eq!(default_seq_len(&shape, &[], true, 8192), 512);
        assert_eq!(default_seq_len(&shape, &[], true, 300), 300);
        assert_eq!(default_seq_len(&shape, &[64, 1024], false, 8192), 1024);
    }
}
