//! One recording against another.

use crate::bench::Bench;

const RECORD: &str = "record --backend sim --model model --batch 1,4 --steps 16";

fn record(bench: &Bench, out: &str, flags: &str) {
    bench.run(&format!("{RECORD} --out {out} {flags}")).expect(0);
}

#[test]
fn without_weights_equal_recordings_pass_and_a_fault_is_placed() {
    let bench = Bench::new("llama");
    record(&bench, "old", "");
    record(&bench, "same", "");
    record(&bench, "bad", "--inject row-stride:slot=3");
    record(&bench, "nan", "--inject masked-row-nan");
    std::fs::remove_file(bench.path("model/model.safetensors")).unwrap();

    let same = bench.run("judge same --against old --json").expect(0).json();
    assert_eq!(same["comparison"]["identical"], true);
    assert!(same["summary"].as_str().unwrap().contains("neither was checked against a reference"));
    let bad = bench.run("judge bad --against old --json").expect(1);
    assert_eq!(bad.flagged(["batch", "slot", "step"]), [[4, 3, 1]].into());
    let batches = &bad.json()["comparison"]["batches"];
    assert!(batches[0]["first"].is_null() && batches[1]["first"]["step"] == 1);
    bench.run("judge nan --against nan").expect(1);
    bench.run("golden accept same --goldens g").expect(2);
    assert!(bench.run("judge same").expect(2).stderr.contains("has no weights"));
}

#[test]
fn a_uniform_difference_takes_the_weights_or_a_limit_to_settle() {
    let bench = Bench::new("llama");
    record(&bench, "old", "--dtype f32");
    record(&bench, "new", "");
    record(&bench, "bad", "--inject rope-config");
    bench.run("judge new --against old").expect(0);
    bench.run("judge bad --against old").expect(1);

    std::fs::remove_file(bench.path("model/model.safetensors")).unwrap();
    let open = bench.run("judge new --against old --json").expect(4).json();
    let kl = open["comparison"]["batches"][1]["kl"].as_f64().unwrap();
    assert!(kl > 0.0 && open["notes"].to_string().contains("KL"), "{open}");
    assert_eq!(open["findings"], serde_json::json!([]));
    bench.run(&format!("judge new --against old --max-kl {}", 3.0 * kl)).expect(0);
    bench.run(&format!("judge new --against old --max-kl {}", kl / 3.0)).expect(1);
    bench.run(&format!("judge bad --against old --max-kl {}", 3.0 * kl)).expect(1);
}

#[test]
fn other_scenarios_and_runs_without_their_logits_are_refused() {
    let bench = Bench::new("llama");
    record(&bench, "old", "");
    bench.run("record --backend sim --model model --batch 4 --steps 8 --out short").expect(0);
    assert!(
        bench.run("judge short --against old").expect(2).stderr.contains("different scenarios")
    );
    bench.simulate("--batch 1 --steps 16 --against old --out judged").expect(0);
    assert!(bench.run("judge judged --against old").expect(2).stderr.contains("--keep-traces"));
}

#[test]
fn bisect_can_hold_each_version_to_its_good_end() {
    let bench = Bench::new("llama");
    // Version c and later load other weights under the same name.
    let setup = format!(
        "case {{version}} in a|b) s=1;; *) s=2;; esac; {} tiny-model {} --seed $s",
        env!("CARGO_BIN_EXE_logitdiff"),
        bench.path("model").display()
    );
    let search = "bisect --versions a,b,c,d --backend sim --model model --batch 1 --steps 8";
    let answer = bench.run(&format!("{search} --against-good --setup '{setup}' --json")).expect(0);
    assert_eq!(answer.json()["first_bad"], "c", "{}", answer.stdout);
}

#[test]
fn a_run_is_never_passed_by_comparing_it_with_itself() {
    let bench = Bench::new("llama");
    record(&bench, "night", "");
    for old in ["night", "./night/run.json"] {
        let again =
            format!("--batch 1,4 --steps 16 --inject row-stride --out night --against {old}");
        assert!(bench.simulate(&again).expect(2).stdout.contains("folder of its own"));
    }
    assert!(!bench.path("night/earlier").exists());
    assert!(!bench.run("judge night --against night").expect(4).stdout.contains("Bit-identical"));
}

#[test]
fn bit_identical_means_every_bit_of_every_row_of_both() {
    let bench = Bench::new("llama");
    record(&bench, "old", "");
    record(&bench, "same", "");
    record(&bench, "near", "--inject kv-scale:values,strength=0.001");
    record(&bench, "nan", "--inject masked-row-nan");
    bench.run("record --backend sim --model model --batch 1 --steps 16 --out one").expect(0);
    bench.run("judge same --against old --bit-identical").expect(0);
    for (pair, codes, words) in [
        ("near --against old", [0, 1], "first differs"),
        ("same --against nan", [4, 1], "nan has NaN"),
        ("one --against old", [0, 4], "Rows at batch 4: only old has them"),
    ] {
        for (flag, code) in ["", "--bit-identical"].into_iter().zip(codes) {
            let judged = bench.run(&format!("judge {pair} {flag} --json")).expect(code);
            assert_eq!(judged.json()["comparison"]["identical"], false);
            assert!(judged.stdout.contains(words) && !judged.stdout.contains("Bit-identical"));
        }
    }
}
