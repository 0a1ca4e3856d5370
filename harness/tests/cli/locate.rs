//! From logits alone, a wrong tensor or config key is named, and other damage is placed.

use half::bf16;
use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::bench::{Bench, copy_folder};

/// A copy of the model, which the simulator then runs in its place.
struct Device(Bench);

impl Device {
    fn new(family: &str) -> Self {
        let bench = Bench::new(family);
        copy_folder(&bench.path("model"), &bench.path("device"));
        Self(bench)
    }

    fn with_key(self, key: &str, value: Value) -> Self {
        let mut config: Value = serde_json::from_str(&self.0.read("device/config.json")).unwrap();
        config[key] = value;
        self.0.write("device/config.json", config.to_string());
        self
    }

    /// `change` takes an index into the flat tensor, and all its values.
    fn with_tensor(self, name: &str, change: impl Fn(usize, &[f32]) -> f32) -> Self {
        let mut file = std::fs::read(self.0.path("device/model.safetensors")).unwrap();
        let (header, metadata) = SafeTensors::read_metadata(&file).unwrap();
        let (start, end) = metadata.info(name).unwrap().data_offsets;
        let stored = file[8 + header..][start..end].as_chunks_mut().0;
        let values = Vec::from_iter(stored.iter().map(|it| bf16::from_le_bytes(*it).to_f32()));
        for (at, bytes) in stored.iter_mut().enumerate() {
            *bytes = bf16::from_f32(change(at, &values)).to_le_bytes();
        }
        self.0.write("device/model.safetensors", file);
        self
    }

    fn times(self, name: &str, factor: f32) -> Self {
        self.with_tensor(name, |at, values| factor * values[at])
    }

    fn finding(&self, flags: &str) -> Value {
        let bench = &self.0;
        for model in ["device", "model"] {
            bench
                .run(&format!("record --backend sim --model {model} --batch 4 --out {model}-run"))
                .expect(0);
        }
        let manifest = |run: &str| {
            serde_json::from_str::<Value>(&bench.read(&format!("{run}/run.json"))).unwrap()
        };
        let mut claimed = manifest("device-run");
        claimed["model"] = manifest("model-run")["model"].take();
        bench.write("device-run/run.json", claimed.to_string());
        let mut report = bench.run(&format!("judge device-run --json {flags}")).expect(1).json();
        assert_eq!(report["findings"].as_array().unwrap().len(), 1, "{}", report["summary"]);
        report["findings"][0].take()
    }
}

#[test]
fn a_misread_key_is_named_with_its_kind() {
    for (family, key, value, cause) in [
        ("llama", "hidden_act", json!("relu"), None),
        ("granite", "attention_multiplier", json!(0.4), None),
        ("mistral", "sliding_window", json!(null), Some("window")),
    ] {
        let finding = Device::new(family).with_key(key, value).finding("");
        assert_eq!(finding["location"]["config"], key, "{finding}");
        assert_eq!(finding["cause"].as_str(), cause);
    }
}

#[test]
fn of_two_keys_that_act_alike_neither_is_the_location() {
    let finding = Device::new("granite").with_key("residual_multiplier", json!(0.9)).finding("");
    let summary = finding["location"]["summary"].as_str().unwrap();
    assert!(summary.contains("residual_multiplier") && summary.contains("embedding_multiplier"));
    assert!(finding["location"]["config"].is_null());
}

#[test]
fn a_tensor_that_was_never_loaded_is_named() {
    let name = "model.layers.1.post_attention_layernorm.weight";
    let finding = Device::new("llama").with_tensor(name, |_, _| 1.0).finding("");
    assert_eq!([&finding["location"]["tensor"], &finding["cause"]], [name, "weight-mapping"]);
    assert_eq!(finding["location"]["layer"], 1);
}

#[test]
fn modules_that_the_logits_cannot_tell_apart_share_a_location() {
    let finding =
        Device::new("llama").times("model.layers.2.self_attn.v_proj.weight", 1.5).finding("");
    assert_eq!(finding["location"]["module"], "model.layers.2.self_attn", "{finding}");
    assert!(finding["cause"].is_null() && finding["location"]["tensor"].is_null());
}

#[test]
fn damage_that_is_no_edit_is_placed_in_its_block_and_gets_no_cause() {
    let shifted = |at: usize, values: &[f32]| values[(at + 7) % values.len()];
    let device = Device::new("llama").with_tensor("model.layers.1.mlp.up_proj.weight", shifted);
    let finding = device.finding("");
    assert_eq!(finding["location"]["module"], "model.layers.1.mlp", "{finding}");
    assert!(finding["cause"].is_null() && finding["suspected"].is_null());
    let unsearched = device.finding("--search-budget 0");
    assert!(unsearched["location"].is_null());
    assert!(unsearched["evidence"].to_string().contains("gains on modules"), "{unsearched}");
}

#[test]
fn one_scale_for_two_fused_matrices_is_found_in_several_layers() {
    let scaled = [("0.mlp.up", 1.15), ("1.mlp.gate", 1.97), ("2.mlp.up", 1.87)];
    let divide = |device: Device, (name, by): (&str, f32)| {
        device.times(&format!("model.layers.{name}_proj.weight"), 1.0 / by)
    };
    let finding = scaled.into_iter().fold(Device::new("llama"), divide).finding("");
    let summary = finding["location"]["summary"].as_str().unwrap_or_default();
    assert!(summary.contains("`model.layers.1.mlp.gate_proj` by 0.5"), "{finding}");
}
