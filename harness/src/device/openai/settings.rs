//! What a server will tell of its version and settings, so that `diff` and the history show changes.
//!
//! Only named settings are kept, since the answers also hold keys, and values that change at each start.

use std::collections::BTreeMap;

use regex::Regex;
use serde_json::Value;

use super::client::Client;

const SECONDS: u64 = 30;
/// It does not tell its cache's type, its attention kernel or its batch sizes.
const LLAMA_CPP: &str = "default_generation_settings/n_ctx total_slots model_path \
    default_generation_settings/params/speculative.types \
    default_generation_settings/params/backend_sampling";
const SGLANG: &str = "dtype quantization kv_cache_dtype attention_backend sampling_backend \
    context_length page_size chunked_prefill_size max_running_requests disable_radix_cache \
    disable_cuda_graph speculative_algorithm tp_size";
const VLLM: &str =
    "cache_dtype block_size enable_prefix_caching calculate_kv_scales sliding_window";

#[derive(Default)]
pub struct Told {
    pub versions: BTreeMap<String, String>,
    /// Each name begins with `server.`, and so is never taken for a fact that we act on.
    pub facts: BTreeMap<String, String>,
}

/// `card` is the model's entry in the server's list.
pub fn ask(client: &Client, card: &Value) -> Told {
    let json = |path| client.call(path, None, SECONDS).unwrap_or_default();
    let (package, version, settings, names) = match card["owned_by"].as_str() {
        Some("llamacpp") => {
            let props = json("/props");
            ("llama.cpp", props["build_info"].clone(), props, LLAMA_CPP)
        }
        Some("sglang") => {
            let info = json("/get_server_info");
            ("sglang", info["version"].clone(), info, SGLANG)
        }
        Some("vllm") => {
            let metrics = client.text("/metrics", SECONDS).unwrap_or_default();
            ("vllm", json("/version")["version"].clone(), cache_labels(&metrics), VLLM)
        }
        _ => return Told::default(),
    };
    let shown = |value: &Value| {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        (!value.is_null() && text != "None")
            .then(|| client.address.scrub(&text).chars().take(200).collect())
    };
    let named = names.split(' ').filter_map(|path| {
        Some((path.rsplit('/').next()?, settings.pointer(&format!("/{path}"))?))
    });
    let listed =
        [("max_model_len", &card["max_model_len"]), ("model_bytes", &card["meta"]["size"])];
    let fact = |(name, value)| Some((format!("server.{name}"), shown(value)?));
    Told {
        versions: shown(&version).map(|version| (package.into(), version)).into_iter().collect(),
        facts: named.chain(listed).filter_map(fact).collect(),
    }
}

/// vLLM tells its cache's settings as the labels of one metric.
fn cache_labels(metrics: &str) -> Value {
    let line = metrics.lines().find(|line| line.starts_with("vllm:cache_config_info{"));
    let label = Regex::new(r#"(\w+)="([^"]*)""#).expect("the pattern is fixed");
    label
        .captures_iter(line.unwrap_or_default())
        .map(|it| (it[1].to_owned(), it[2].to_owned()))
        .collect()
}
