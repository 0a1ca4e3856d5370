//! Devices that round otherwise than their dtype: declared, recognised or accepted.

use serde_json::{Value, json};

use crate::bench::{Bench, Outcome};

const SHORT: &str = "--batch 1,4 --steps 16";

/// Runs the simulator with `numerics`, and judges it as if only bf16 had been declared.
fn undeclared(bench: &Bench, numerics: &str, flags: &str, out: &str) -> Outcome {
    bench
        .run(&format!("record --backend sim --model model {numerics} {flags} --out {out}"))
        .expect(0);
    edit(bench, out, |run| run["precision"] = json!({"dtype": "bf16"}));
    bench.run(&format!("judge {out} --json"))
}

fn edit(bench: &Bench, out: &str, change: impl FnOnce(&mut Value)) {
    let name = format!("{out}/run.json");
    let mut run = serde_json::from_str(&bench.read(&name)).unwrap();
    change(&mut run);
    bench.write(&name, run.to_string());
}

fn places(finding: &Value) -> Vec<[u64; 2]> {
    let rows = finding["rows"].as_array().unwrap().iter();
    let mut places: Vec<_> =
        rows.map(|row| ["slot", "step"].map(|key| row[key].as_u64().unwrap())).collect();
    places.sort_unstable();
    places.dedup();
    places
}

#[test]
fn every_preset_prints_as_a_file_that_declares_the_same_and_passes_on_the_simulator() {
    let bench = Bench::new("llama");
    let listed = bench.run("numerics").expect(0).stdout;
    let names: Vec<&str> = listed
        .lines()
        .map_while(|line| line.split(' ').next().filter(|it| !it.is_empty()))
        .collect();
    assert!(names.len() >= 8, "{listed}");
    for name in names {
        bench.write("copy.toml", bench.run(&format!("numerics {name}")).expect(0).stdout);
        bench.write(
            "s.toml",
            format!("numerics = '{name}'\nprompts = [{{ids = [5]}}]\nbatch = [1]\nsteps = 1"),
        );
        let report = bench.simulate("--numerics copy.toml --batch 4 --steps 8").expect(0).json();
        assert_eq!(
            bench.simulate("s.toml").expect(0).json()["precision"],
            report["precision"],
            "{name}"
        );
    }
    let flags = "--numerics vllm-fp8 --weights int8 --tp 4 --batch 1 --steps 2";
    let declared =
        json!({"dtype": "bf16", "weights": "int8", "cache": null, "activations": "fp8", "tp": 4});
    assert_eq!(bench.simulate(flags).expect(0).json()["precision"], declared);
    assert!(bench.simulate("--weights int7").expect(2).stderr.contains("use one of int8"));
}

#[test]
fn undeclared_weights_are_recognised_and_a_broken_slot_is_a_finding_of_its_own() {
    let bench = Bench::new("llama");
    let report = undeclared(&bench, "--weights fp8", SHORT, "o").expect(1).json();
    let [uniform] = &report["findings"].as_array().unwrap()[..] else { panic!("{report}") };
    assert_eq!([&uniform["uniform"], &uniform["cause"]], [&json!(true), &json!("rounding")]);
    assert_eq!(uniform["declare"], json!(["--weights", "fp8"]));

    let report =
        undeclared(&bench, "--weights fp8", &format!("{SHORT} --inject row-stride:slot=3"), "o")
            .expect(1)
            .json();
    let [own, uniform] = &report["findings"].as_array().unwrap()[..] else { panic!("{report}") };
    assert_eq!((places(own), &own["cause"]), (vec![[3, 1]], &json!("row-stride")));
    assert_eq!(uniform["cause"], "rounding");
    assert!(bench.run("golden accept o --reason fine").expect(2).stderr.contains("row-stride"));
}

#[test]
fn the_one_good_slot_of_32_is_the_measure_of_the_others() {
    let bench = Bench::new("llama");
    let report =
        undeclared(&bench, "--weights fp8", "--batch 32 --steps 12 --inject row-stride", "o")
            .expect(1)
            .json();
    assert_eq!(places(&report["findings"][0]), Vec::from_iter((1..32).map(|slot| [slot, 1])));
    assert_eq!(report["findings"][1]["uniform"], true);
}

#[test]
fn a_uniform_fault_is_never_declared_away() {
    let bench = Bench::new("llama");
    for fault in ["rope-config:strength=0.2", "kv-scale:values,strength=0.2"] {
        let report = bench.simulate(&format!("{SHORT} --inject {fault} --out o")).expect(1).json();
        let [finding] = &report["findings"].as_array().unwrap()[..] else { panic!("{report}") };
        assert!(
            fault.starts_with(finding["cause"].as_str().unwrap()) && finding["declare"].is_null()
        );
        bench.run("golden accept o --reason fine").expect(2);
    }
    let cache = bench.simulate(&format!("{SHORT} --inject kv-scale:fp8")).expect(1).json();
    assert_eq!(
        [&cache["findings"][0]["cause"], &cache["findings"][0]["declare"][0]],
        ["kv-scale", "--kv-cache"]
    );
}

#[test]
fn an_accepted_device_passes_and_is_then_held_to_its_own_outputs() {
    let bench = Bench::new("llama");
    let night =
        |flags: &str| undeclared(&bench, "--weights int4:32", &format!("{SHORT} {flags}"), "o");
    night("").expect(1);
    assert!(bench.run("golden accept o").expect(2).stderr.contains("--reason"));
    assert!(
        bench.run("golden accept o --reason 'int4 weights'").expect(0).stdout.contains("top-1")
    );
    let same = night("").expect(0).json();
    assert_eq!(same["acceptance"]["reason"], "int4 weights");
    assert_eq!(
        [&same["acceptance"]["bit_identical"], &same["acceptance"]["rows_held_to_level"]],
        [&json!(true), &json!(0)]
    );
    let limit = same["batches"][0]["limit"].as_f64().unwrap();
    assert!(limit > same["batches"][0]["level"].as_f64().unwrap());
    assert!(bench.run("report o").stdout.contains("int4 weights"));
    assert_ne!(night("--seed 7").expect(0).json()["acceptance"]["rows_held_to_level"], 0);

    let faint = night("--inject kv-scale:values,strength=0.15").expect(1).json();
    assert!(faint["batches"][0]["level"].as_f64().unwrap() < limit);
    night("--inject kv-scale:values,strength=0.001").expect(0);
    let changed = bench.run("judge o --bit-identical --json").expect(1).json();
    assert_eq!(changed["acceptance"]["bit_identical"], false);
}

#[test]
fn a_backend_s_own_numerics_widen_the_twin_and_must_not_grow_coarser_in_silence() {
    let bench = Bench::new("llama");
    let night = |weights: &str| {
        bench
            .run(&format!("record --backend sim --model model --weights {weights} {SHORT} --out o"))
            .expect(0);
        edit(&bench, "o", |run| {
            (run["precision"], run["backend"]["numerics"]) =
                (json!({"dtype": "bf16"}), json!({"weights": weights}));
        });
        bench.run("judge o --json")
    };
    assert_eq!(night("int8").expect(0).json()["numerics"]["weights"], "int8");
    bench.run("golden accept o").expect(0);
    assert_eq!(night("fp8").expect(1).json()["findings"][0]["cause"], "rounding");
}

#[test]
fn numerics_that_are_too_coarse_for_the_device_or_the_model_get_a_warning() {
    let bench = Bench::new("llama");
    bench.run(&format!("record --backend sim --model model {SHORT} --out o")).expect(0);
    edit(&bench, "o", |run| {
        run["precision"] =
            json!({"dtype": "bf16", "weights": "int4:tensor", "activations": "int4:tensor"})
    });
    let notes = bench.run("judge o --json").expect(0).json()["notes"].to_string();
    assert!(notes.contains("finer than declared") && notes.contains("ruins this model"), "{notes}");
}

#[test]
fn an_acceptance_that_loosens_the_limit_holds_only_for_its_own_device() {
    let bench = Bench::new("llama");
    let night = |backend: &str, flags: &str| {
        let record = format!("record --backend sim --model model --weights fp8 {SHORT} {flags}");
        bench.run(&format!("{record} --out o")).expect(0);
        edit(&bench, "o", |run| {
            (run["precision"], run["backend"]["name"]) = (json!({"dtype": "bf16"}), backend.into());
        });
        bench.run("judge o --search-budget 0 --json")
    };
    for (backend, own, other) in [
        ("openai", "--url http://one/", "--url http://two"),
        ("exec", "--command one", "--command two"),
        ("capture", "--label one", ""),
    ] {
        night(backend, own).expect(1);
        bench.run("golden accept o --reason fp8").expect(0);
        night(backend, own).expect(0);
        assert!(night(backend, other).expect(1).json()["acceptance"].is_null());
    }
    assert!(bench.run("golden accept o --reason fp8").expect(2).stderr.contains("--label"));
}

#[test]
fn a_wrong_tensor_or_config_key_is_offered_no_flags() {
    let bench = Bench::new("llama");
    let config = bench.read("model/config.json");
    for (key, value) in [("rms_norm_eps", json!(0.02)), ("hidden_act", json!("gelu"))] {
        let mut wrong: Value = serde_json::from_str(&config).unwrap();
        wrong[key] = value;
        bench.write("model/config.json", wrong.to_string());
        bench.run(&format!("record --backend sim --model model {SHORT} --out o")).expect(0);
        bench.write("model/config.json", &config);
        let right = bench.simulate("--batch 1 --steps 1").expect(0).json()["model"].clone();
        edit(&bench, "o", |run| run["model"] = right);
        for finding in bench.run("judge o --json").expect(1).json()["findings"].as_array().unwrap()
        {
            assert!(finding["declare"].is_null() && finding.get("guess") == Some(&Value::Null));
            assert!(!finding["advice"].to_string().contains("declare it"), "{finding}");
        }
    }
}

#[test]
fn an_accepted_device_passes_once_mended_and_on_part_of_its_run() {
    let bench = Bench::new("llama");
    let night = |numerics: &str, flags: &str| undeclared(&bench, numerics, flags, "o");
    night("--kv-cache fp8:none", SHORT).expect(1);
    bench.run("golden accept o --reason 'an fp8 cache'").expect(0);
    for flags in ["--batch 1 --steps 16", "--batch 4 --steps 16", "--batch 1,4 --steps 9"] {
        night("--kv-cache fp8:none", flags).expect(0);
    }
    for mended in ["", "--dtype f32"] {
        night(mended, SHORT).expect(0);
    }
}

#[test]
fn a_gross_slot_beside_a_known_uniform_error_has_its_own_level_and_is_not_covered() {
    let bench = Bench::new("llama");
    let night = |fault: &str, out: &str| {
        undeclared(&bench, "--weights fp8", &format!("{SHORT} {fault}"), out).expect(1);
        bench.run(&format!("judge {out} --search-budget 0 --known-failures known.toml --json"))
    };
    bench.write("known.toml", "");
    let uniform = night("", "old").expect(1).json();
    bench.write("known.toml", uniform["findings"][0]["known_failure_entry"].as_str().unwrap());
    night("", "old").expect(0);
    let both = night("--inject row-stride:slot=3", "new").expect(1).json();
    let alone = bench.simulate(&format!("{SHORT} --inject row-stride:slot=3")).expect(1).json();
    let [beside, alone] = [&both, &alone].map(|it| it["findings"][0]["level"].as_f64().unwrap());
    assert!((0.8..1.25).contains(&(beside / alone)), "{beside} and {alone}");
    assert!(both["findings"][0]["known"].is_null() && both["findings"][1]["known"].is_string());
    bench.run("diff old new").expect(1);
}

#[test]
fn long_ropes_factors_are_a_setting_of_the_reference_and_of_its_goldens() {
    let bench = Bench::new("phi3");
    let flags = "--batch 1 --steps 8";
    for declared in ["--long-rope long", "", "--long-rope long --dtype f32"] {
        bench.simulate(&format!("{flags} {declared}")).expect(0);
    }
    let output = undeclared(&bench, "--long-rope long", flags, "long").expect(1);
    assert!(output.stdout.contains("declare it: --long-rope long"), "{}", output.stdout);
    undeclared(&bench, "--long-rope short", "--batch 1 --steps 70", "short").expect(1);
}
