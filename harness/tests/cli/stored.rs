//! What earlier releases stored must open whole.

use std::path::Path;

use serde_json::Value;

use crate::bench::{Bench, copy_folder};

#[test]
fn goldens_runs_and_suites_of_format_1_open_whole() {
    let bench = Bench::new("llama");
    copy_folder(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join("../golden/format-1"),
        &bench.path("old"),
    );
    let listed = bench.run("golden list --goldens old/goldens --json").expect(0).json();
    let kinds: Vec<_> = listed["entries"].as_array().unwrap().iter().map(|e| &e["kind"]).collect();
    assert_eq!(kinds, ["golden", "golden", "baseline"]);
    // A later reference outdates these goldens, and must then say just that of them.
    let verified = bench.run("golden verify --goldens old/goldens --model model --json");
    let problems = verified.json()["entries"].as_array().unwrap().clone();
    assert!(problems.iter().all(|it| it["problem"].to_string().contains("an earlier reference")));
    verified.expect(if problems.is_empty() { 0 } else { 4 });

    let saved: serde_json::Value =
        serde_json::from_str(&bench.read("old/run/report.json")).unwrap();
    assert_eq!(saved["findings"][0]["cause"], "row-stride");
    assert!(bench.run("report old/run").stdout.contains("row-stride"));
    std::fs::remove_dir_all(bench.path("old/run/stats")).unwrap();
    let judged = bench.run("judge old/run --model model --goldens old/goldens --json").expect(1);
    assert_eq!(judged.flagged(["batch", "slot", "step"]), [[2, 1, 1]].into());
    bench.run("run old/run/scenario.toml --backend sim --model model").expect(1);
    let merged = bench.run("merge old/shard --model model --json").expect(0).json();
    assert_eq!(merged["runs"][0]["report"]["batches"][0]["steps"], 16);
}

/// With the files of release 0.2 in `old`, and their models under their Hub ids.
fn with_release_0_2() -> Bench {
    let bench = Bench::new("llama");
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../golden/release-0.2");
    copy_folder(&fixtures, &bench.path("old"));
    for (name, family) in [("tiny", "llama"), ("experts", "mixtral")] {
        let (repository, commit) = (format!("hub/hub/models--example--{name}"), "0".repeat(40));
        let write =
            format!("tiny-model {repository}/snapshots/{commit} --seed 1 --family {family}");
        bench.run(&write).expect(0);
        std::fs::create_dir(bench.path(&format!("{repository}/refs"))).unwrap();
        bench.write(&format!("{repository}/refs/main"), commit);
    }
    bench
}

#[test]
fn runs_suites_goldens_and_the_history_of_release_0_2_open_whole() {
    let bench = with_release_0_2();
    let judge = |run: &str| bench.run(&format!("judge old/{run} --goldens old/goldens --json"));
    let saved: Value = serde_json::from_str(&bench.read("old/run/report.json")).unwrap();
    assert!(bench.run("report old/run").stdout.contains("row-stride"));
    bench.run("diff old/suite/runs/tiny-bf16-pair old/run").expect(1);
    copy_folder(&bench.path("old/run"), &bench.path("before"));
    let failed = judge("run").expect(1);
    assert_eq!(failed.flagged(["batch", "slot", "step"]), [[2, 1, 1]].into());
    assert_eq!(failed.json()["layers"][0]["first_bad"], saved["layers"][0]["first_bad"]);
    assert!(saved["layers"][0]["first_bad"].is_object());
    bench.run("diff before old/run").expect(0);

    assert_eq!(judge("recording").expect(0).json()["acceptance"]["bit_identical"], true);
    assert_eq!(judge("suite").expect(0).json()["runs"][0]["report"]["batches"][0]["steps"], 16);
    bench.run("judge old/experts").expect(0);
    bench.run("report old/history").expect(0);
    let page = bench.read("old/history/index.html");
    assert!(page.contains("<summary>2 runs</summary>") && !page.contains("Runs left out"));
}

#[test]
fn a_stored_acceptance_of_an_unnamed_server_holds_once_it_is_attached() {
    let bench = with_release_0_2();
    let judge = || bench.run("judge old/server --goldens old/goldens --json");
    let notes = judge().expect(1).json()["notes"].to_string();
    let (_, advice) = notes.split_once("attach it: logitdiff ").expect(&notes);
    bench.run(&advice.split('"').next().unwrap().replace("RUN", "old/server")).expect(0);
    assert_eq!(judge().expect(0).json()["acceptance"]["reason"], "fp8");
}
