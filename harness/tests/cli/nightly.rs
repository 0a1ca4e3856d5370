//! Suites, known failures, shards, merging and resuming.

use std::process::Stdio;
use std::time::{Duration, Instant};

use rand::{Rng, SeedableRng};
use serde_json::Value;

use crate::bench::Bench;

const FAULTY: &str = "--steps 8 --inject row-stride";
const SUITE: &str = "[[runs]]\nscenarios = ['quick']\nmodels = ['model']\ndtypes = ['bf16', 'f16']";

fn findings(suite: &Value) -> Vec<&Value> {
    suite["runs"].as_array().unwrap().iter().map(|run| &run["report"]["findings"]).collect()
}

#[test]
fn merged_shards_have_the_findings_and_the_budget_of_the_whole_suite() {
    let bench = Bench::new("llama");
    bench.write("suite.toml", SUITE);
    let flags = format!("suite.toml --backend sim {FAULTY} --json");
    let whole = bench.run(&format!("run {flags}")).expect(1).json();
    assert_eq!(whole["runs"][1]["report"]["false_alarm_rate"], 0.005);
    let repeat = whole["runs"][1]["report"]["command"].as_str().unwrap();
    let alone = bench.run(&format!("{} --json", &repeat["logitdiff ".len()..])).expect(1).json();
    assert_eq!(alone["precision"]["dtype"], "f16");

    bench.run(&format!("run {flags} --shard 1/4 --out s1")).expect(1);
    for shard in 2..=4 {
        bench.run(&format!("record {flags} --shard {shard}/4 --out s{shard}")).expect(0);
    }
    let merged = bench.run("merge s3 s1 s4 s2 --json").expect(1).json();
    assert_eq!(findings(&merged), findings(&whole));
    assert_eq!(merged["runs"][1]["report"]["false_alarm_rate"], 0.005);

    let screen = bench.run("merge s1 s2 s4 --out part").expect(1).stdout;
    bench.run("report part").expect(0);
    for text in [screen, bench.read("part/report.md"), bench.read("part/report.html")] {
        assert!(text.replace("&#x2f;", "/").contains("Shard 3/4 is missing"), "{text}");
    }
}

#[test]
fn a_missing_or_foreign_shard_is_never_a_pass() {
    let bench = Bench::new("llama");
    for (shard, flags) in [("1/2", "a"), ("2/2", "b"), ("2/2", "other --seed 9"), ("2/3", "third")]
    {
        bench.simulate(&format!("--steps 4 --shard {shard} --out {flags}")).expect(0);
    }
    bench.run("merge a b").expect(0);
    assert!(bench.run("merge a").expect(4).stdout.contains("Shard 2/2: it is missing"));
    for (shards, why) in [("a other", "flags differ"), ("a third", "one of 3"), ("a a", "already")]
    {
        assert!(bench.run(&format!("merge {shards}")).expect(2).stderr.contains(why), "{shards}");
    }
    bench.simulate("--shard 4/4").expect(4);
}

/// When each finished file was written.
fn finished(bench: &Bench) -> Vec<(std::path::PathBuf, std::time::SystemTime)> {
    let folders =
        ["run/traces", "run/stats", "g/states"].map(|dir| std::fs::read_dir(bench.path(dir)));
    let files = folders.into_iter().flatten().flatten().flatten();
    let whole = files.filter(|file| !file.file_name().to_string_lossy().starts_with('.'));
    whole.map(|file| (file.path(), file.metadata().unwrap().modified().unwrap())).collect()
}

#[test]
fn killed_at_random_moments_a_run_loses_nothing_and_reaches_the_same_verdict() {
    let bench = Bench::new("llama");
    let flags = "run nightly --backend sim --model model --batch 1,4 --inject row-stride --json";
    let started = Instant::now();
    let whole = bench.run(flags).expect(1).json();
    let (length, mut rng) = (started.elapsed(), rand_chacha::ChaCha8Rng::seed_from_u64(1));
    // A resumed session starts with fresh slots, which its rows' features tell.
    let findings = |mut report: serde_json::Value| {
        let rows = report["findings"][0]["rows"].as_array_mut().unwrap();
        rows.iter_mut().for_each(|row| _ = row["features"].take());
        report["findings"].take()
    };
    let resume = format!("{flags} --out run --goldens g --keep-traces --resume");
    for kill in 0..20 {
        // Every fifth time from nothing, so that kills land in every phase.
        if kill % 5 == 0 {
            _ = ["run", "g"].map(|dir| std::fs::remove_dir_all(bench.path(dir)));
        }
        // A run that has its verdict would start afresh.
        _ = std::fs::remove_file(bench.path("run/report.json"));
        let before = finished(&bench);
        let mut command = bench.command(&resume);
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        std::thread::sleep(length.mul_f64(rng.random_range(0.0..0.4)) + Duration::from_millis(1));
        child.kill().unwrap();
        child.wait().unwrap();
        let after = finished(&bench);
        assert!(before.iter().all(|file| after.contains(file)));
        if kill % 5 == 4 {
            assert_eq!(findings(bench.run(&resume).expect(1).json()), findings(whole.clone()));
            bench.run("golden verify --goldens g").expect(0);
        }
    }
    std::fs::remove_file(bench.path("run/report.json")).unwrap();
    assert!(bench.run(&format!("{resume} --seed 3")).expect(2).stderr.contains("cannot resume"));
}

#[test]
fn a_suite_overrides_keys_and_each_member_can_be_repeated() {
    let bench = Bench::new("llama");
    let table = "[[runs]]\nscenarios = ['nightly']\nmodel = 'model'\nbatch = [2]\nsteps = 6\n\
        prompts = [{ ids = [5, 6] }, { ids = [7, 8, 9] }]\nsampling.top_k = 3\n";
    bench.write("suite.toml", format!("{table}{table}backend.inject = 'row-stride'"));
    let suite =
        bench.run("run suite.toml --backend sim --history h --out night --json").expect(1).json();
    let [healthy, faulty] = [0, 1].map(|index| &suite["runs"][index]["report"]);
    assert_eq!((&healthy["verdict"], &healthy["label"]), (&"pass".into(), &Value::Null));
    assert_eq!(suite["runs"][1]["member"], "model-bf16-nightly-inject-row-stride");
    assert_eq!(faulty["history"]["last_pass"], Value::Null);
    assert!(bench.read("h/index.html").contains("1 of 2 series"));
    let saved: toml::Table =
        bench.read("night/runs/model-bf16-nightly/scenario.toml").parse().unwrap();
    assert_eq!(saved["sampling"]["top_k"], 3.into());
    assert!(saved["workloads"].as_array().unwrap().iter().all(|it| it.get("steps").is_none()));

    let repeat = &faulty["command"].as_str().unwrap()["logitdiff ".len()..];
    let alone = bench.run(&format!("{repeat} --json")).expect(1).json();
    for key in ["findings", "command", "false_alarm_rate"] {
        assert_eq!(alone[key], faulty[key]);
    }
    assert!(
        bench.simulate("suite.toml --member x").expect(2).stderr.contains("model-bf16-nightly")
    );
    for (line, shown) in [
        ("stepz = 3", "`stepz`"),
        ("backend.tpp = 2", "`tpp`"),
        ("seed = 'one'", "seed"),
        ("models = ['model']", "both"),
    ] {
        bench.write("suite.toml", format!("{table}{line}"));
        let refused = bench.simulate("suite.toml").expect(2);
        assert!(refused.stderr.contains(shown), "{}", refused.stderr);
    }
}
