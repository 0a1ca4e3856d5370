//! Models that the candle reference lacks, and references that cannot run.

use crate::bench::Bench;

const SHORT: &str = "--batch 4 --steps 8";

#[test]
fn a_missing_reference_is_bad_input_and_is_found_before_the_device_runs() {
    let bench = Bench::new("llama");
    for (flags, cause) in [
        ("--reference transformers --reference-python ./none", "pip install torch transformers"),
        ("--reference transformers --kv-cache fp8", "no twin for --kv-cache fp8"),
        ("--reference exec", "needs --reference-command"),
        ("--reference-command false", "the exec reference cannot run"),
        ("--reference candle --adapter lora", "cannot apply --adapter"),
    ] {
        let refused = bench.simulate(&format!("{SHORT} {flags} --out run")).expect(2);
        assert!(refused.stdout.contains(cause), "{}", refused.stdout);
        assert!(!bench.path("run").exists());
    }
}

#[test]
fn a_family_that_candle_lacks_is_named_with_what_to_install() {
    let bench = Bench::new("llama");
    bench.write("model/config.json", bench.read("model/config.json").replace("llama", "mamba"));
    let refused = bench.simulate(&format!("{SHORT} --reference-python ./none")).expect(2).stdout;
    assert!(refused.contains("mamba") && refused.contains("pip install"), "{refused}");
}

#[test]
fn an_unused_adapter_gets_a_note() {
    let bench = Bench::new("llama");
    bench.write("model/adapter_config.json", "{}");
    let report = bench.simulate(SHORT).expect(0).json();
    assert!(report["notes"].to_string().contains("--adapter"));
    assert_eq!(report["reference"]["name"], "candle");
}

#[test]
fn a_vision_tower_is_listed_as_not_checked() {
    let bench = Bench::new("mistral");
    let gaps = || bench.simulate(SHORT).expect(0).json()["not_checked"].to_string();
    assert!(!gaps().contains("tower"));
    let text = bench.read("model/config.json");
    let whole = format!(
        r#"{{"model_type": "mistral3", "text_config": {text}, "audio_config": null,
            "vision_config": {{"model_type": "pixtral"}}}}"#
    );
    bench.write("model/config.json", whole);
    assert!(gaps().contains("vision tower") && !gaps().contains("audio"), "{}", gaps());
}

#[test]
fn an_embedding_model_is_told_that_it_is_no_text_generator() {
    let bench = Bench::new("llama");
    let original = bench.read("model/config.json");
    let name = |kind: &str, class: &str| {
        let keys = format!(r#""{kind}", "architectures": ["{class}"]"#);
        bench.write("model/config.json", original.replace(r#""llama""#, &keys));
    };
    for (kind, class) in [
        ("bert", "BertModel"),
        ("xlm-roberta", "XLMRobertaForMaskedLM"),
        ("llama", "LlamaForSequenceClassification"),
    ] {
        name(kind, class);
        for command in ["run", "record", "conformance"] {
            let refused = bench.run(&format!("{command} --backend transformers --model model"));
            assert!(refused.expect(2).stderr.contains("is no text generator"));
        }
    }
    name("llama", "LlamaForCausalLM");
    bench.simulate(SHORT).expect(0);
}
