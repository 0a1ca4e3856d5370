//! Configs, checkpoints and tokenizers, on tiny models with one thing changed.

use std::collections::HashMap;

use approx::assert_relative_eq;
use safetensors::SafeTensors;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::fields::Fields;
use super::*;
use crate::data::Message;
use crate::support::Silent;

fn folder(family: &str) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    tiny::write(dir.path(), family, 1).unwrap();
    dir
}

fn load(dir: &TempDir) -> Result<Model, String> {
    let model = Model::load(&dir.path().to_string_lossy(), None, &Silent);
    let checked = model.and_then(|model| model.network().map(drop).map(|()| model));
    checked.map_err(|error| error.to_string())
}

fn write(dir: &TempDir, name: &str, contents: impl AsRef<[u8]>) {
    std::fs::write(dir.path().join(name), contents).unwrap();
}

/// A Llama with heads of 128 dimensions, after `changes`.
fn config(changes: Value) -> Result<Config, String> {
    let mut fields = Fields::new("config.json".as_ref(), changes.as_object().unwrap().clone());
    fields.fill(json!({
        "model_type": "llama", "vocab_size": 99, "hidden_size": 512, "intermediate_size": 64,
        "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2,
        "max_position_embeddings": 8192,
    }));
    Config::parse(fields).map_err(|error| error.to_string())
}

#[test]
fn a_setting_that_we_lack_or_that_is_invalid_is_refused_by_name() {
    for (key, value) in [
        ("model_type", json!("mamba")),
        ("final_logit_softcapping", json!(30.0)),
        ("quantization_config", json!({"bits": 4})),
        ("hidden_act", json!("mish")),
        ("partial_rotary_factor", json!(0.5)),
        ("num_key_value_heads", json!(3)),
        ("num_hidden_layers", json!(1 << 20)),
        ("hidden_size", json!(0)),
        ("vocab_size", json!("many")),
        ("head_dim", json!(7)),
        ("layer_types", json!(["full_attention"])),
    ] {
        let error = config(json!({ key: value })).unwrap_err();
        assert!(error.contains(key), "{key}: {error}");
    }
    assert!(
        config(json!({"rope_scaling": {"rope_type": "dynamic"}})).unwrap_err().contains("dynamic")
    );
    assert!(config(json!({"final_logit_softcapping": null, "rope_interleaved": false})).is_ok());
}

#[test]
fn each_family_has_its_window_in_the_right_layers() {
    for (mut changes, expected) in [
        (json!({}), [false; 4]),
        (json!({"model_type": "mistral"}), [true; 4]),
        (json!({"model_type": "qwen2", "max_window_layers": 0}), [false; 4]),
        (
            json!({"model_type": "qwen2", "use_sliding_window": true, "max_window_layers": 3}),
            [false, false, false, true],
        ),
        (
            json!({"model_type": "gemma3_text", "sliding_window_pattern": 3}),
            [true, true, false, true],
        ),
    ] {
        changes["sliding_window"] = json!(16);
        let config = config(changes.clone()).unwrap();
        assert_eq!(
            [0, 1, 2, 3].map(|it| config.window(it)),
            expected.map(|it| it.then_some(16)),
            "{changes}"
        );
    }
}

#[test]
fn the_old_and_the_new_spelling_of_rope_agree() {
    let old = json!({"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 4.0}});
    let new = json!({"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 5e5}});
    let expected = Rope { theta: 5e5, scaling: Scaling::Linear { factor: 4.0 }, dims: 128 };
    for spelling in [old, new] {
        assert_eq!(config(spelling).unwrap().rope(0), Some(&expected));
    }
}

#[test]
fn scaled_rope_keeps_its_fastest_frequency_and_divides_its_slowest() {
    let frequencies = |scaling| {
        config(json!({ "rope_scaling": scaling })).unwrap().rope(0).unwrap().frequencies(1)
    };
    let plain = frequencies(Value::Null).inverse;
    assert_relative_eq!(plain[32], 0.01);
    for (kind, amplitude) in [("llama3", 1.0), ("yarn", 1.0 + 0.1 * 8f32.ln())] {
        let scaled = frequencies(json!({
            "rope_type": kind, "factor": 8.0, "original_max_position_embeddings": 1024,
            "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        }));
        let ratios: Vec<f32> = plain.iter().zip(&scaled.inverse).map(|(a, b)| a / b).collect();
        assert_eq!((ratios[0], ratios[63]), (1.0, 8.0), "{kind}");
        assert!(ratios.is_sorted() && ratios.iter().any(|ratio| (1.1..7.9).contains(ratio)));
        assert_relative_eq!(scaled.amplitude, amplitude);
    }
}

#[test]
fn long_rope_switches_just_past_the_trained_length() {
    let config = load(&folder("phi3")).unwrap().architecture().unwrap();
    let [at, past] = [64, 65].map(|length| config.rope(0).unwrap().frequencies(length).inverse[7]);
    assert_relative_eq!(at / past, 32.0 / 2.0);
}

#[test]
fn end_of_text_ids_come_from_both_files_and_lie_in_the_vocabulary() {
    let dir = folder("llama");
    write(&dir, "generation_config.json", "\u{feff}{\"eos_token_id\": [0, 2, -1, 512]}");
    assert_eq!(load(&dir).unwrap().config.eos, [0, 2]);
}

#[test]
fn shards_give_the_same_weights_as_one_file() {
    let dir = folder("gpt2");
    let whole = load(&dir).unwrap();
    let bytes = std::fs::read(dir.path().join("model.safetensors")).unwrap();
    let (tensors, mut places) =
        (SafeTensors::deserialize(&bytes).unwrap().tensors(), HashMap::new());
    for (number, part) in tensors.chunks(10).enumerate() {
        let shard = format!("part-{number}.safetensors");
        write(&dir, &shard, safetensors::serialize(part.iter().cloned(), None).unwrap());
        places.extend(part.iter().map(|(name, _)| (name.clone(), shard.clone())));
    }
    std::fs::remove_file(dir.path().join("model.safetensors")).unwrap();
    let index = |places| json!({ "weight_map": places }).to_string();
    write(&dir, "model.safetensors.index.json", index(&places));
    let sample = |model: &Model| {
        let weights = &model.network().unwrap().weights;
        [weights.head.row(511), weights.layers[2].qkv[2].matrix.row(3)]
    };
    assert_eq!(sample(&load(&dir).unwrap()), sample(&whole));

    let outside = HashMap::from([("a".to_owned(), "../elsewhere".to_owned())]);
    write(&dir, "model.safetensors.index.json", index(&outside));
    assert!(load(&dir).err().unwrap().contains("outside the folder"));
}

#[test]
fn a_damaged_folder_is_refused_with_the_cause() {
    let original = |name| std::fs::read(folder("llama").path().join(name)).unwrap();
    let (weights, config) = (original("model.safetensors"), original("config.json"));
    let changed = |from, to| String::from_utf8_lossy(&config).replace(from, to).into_bytes();
    for (name, contents, cause) in [
        ("model.safetensors", weights[..weights.len() - 1].to_vec(), "cut short or damaged"),
        ("model.safetensors", b"version https://git-lfs.github.com".into(), "Git LFS pointer"),
        ("config.json", changed(": 128", ": 96"), "is [128, 64], not [96, 64]"),
        (
            "config.json",
            changed("layers\": 3", "layers\": 4"),
            "layers.3.input_layernorm.weight is missing",
        ),
        ("config.json", config[..40].to_vec(), "not a JSON object"),
        ("tokenizer.json", b"{".into(), "cut short or damaged"),
    ] {
        let dir = folder("llama");
        write(&dir, name, contents);
        let error = load(&dir).err().unwrap();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_fingerprint_follows_the_weights_and_the_config_but_not_their_place_or_layout() {
    let fingerprint = |dir: &TempDir| load(dir).unwrap().fingerprint().unwrap();
    let (first, other) = (fingerprint(&folder("llama")), folder("llama"));
    let mut config = Value::Object(Fields::read(&other.path().join("config.json")).unwrap().values);
    config.sort_all_objects();
    write(&other, "config.json", config.to_string());
    assert_eq!(fingerprint(&other), first);
    config["rope_theta"] = json!(1e4);
    write(&other, "config.json", config.to_string());
    assert_ne!(fingerprint(&other), first);

    let reseeded = tempfile::tempdir().unwrap();
    tiny::write(reseeded.path(), "llama", 2).unwrap();
    assert_ne!(fingerprint(&reseeded), first);
}

#[test]
fn tokens_spell_a_text_byte_for_byte() {
    let tokenizer = load(&folder("llama")).unwrap().tokenizer.unwrap();
    let text: String = ('\0'..='\u{ff}').chain("the 駅 😀<|im_end|>".chars()).collect();
    let ids = tokenizer.encode(&text, false).unwrap();
    assert_eq!(ids.iter().flat_map(|&id| tokenizer.bytes(id)).collect::<Vec<_>>(), text.as_bytes());
}

#[test]
fn a_chat_template_renders_as_in_transformers() {
    let dir = folder("llama");
    let rendered = |template: &str| {
        write(&dir, "chat_template.jinja", template);
        let tokenizer = load(&dir).unwrap().tokenizer.unwrap();
        let messages = [Message::of_user(" a<b ")];
        tokenizer
            .encode_chat(&messages)
            .map(|ids| tokenizer.decode(&ids))
            .map_err(|e| e.to_string())
    };
    for (template, expected) in [
        (
            "  {% for m in messages %}\r\n{{ m.content.strip() }}{% endfor %}{{ eos_token }}",
            "a<b<|endoftext|>",
        ),
        ("{{ messages | tojson }}", r#"[{"role": "user", "content": " a<b "}]"#),
        ("{% generation %}{{ strftime_now('%d %b %Y') }}{% endgeneration %}", "01 Jan 2025"),
    ] {
        assert_eq!(rendered(template).unwrap(), expected);
    }
    assert!(rendered("{{ raise_exception('no users') }}").unwrap_err().contains("no users"));
}

#[test]
fn any_architecture_opens_without_weights() {
    let dir = tempfile::tempdir().unwrap();
    let text = json!({"model_type": "mamba", "vocab_size": 99, "d_model": 8, "eos_token_id": 3});
    write(&dir, "config.json", json!({"model_type": "seeing", "text_config": text}).to_string());
    let model = Model::load(&dir.path().to_string_lossy(), None, &Silent).unwrap();
    let CommonConfig { vocabulary, hidden, ref eos, .. } = model.config;
    assert_eq!((vocabulary, hidden, &eos[..]), (99, 8, &[3][..]));
    assert!(model.architecture().unwrap_err().to_string().contains("mamba"));
    assert!(model.require_weights().is_err());
}
