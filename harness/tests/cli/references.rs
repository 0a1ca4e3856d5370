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
