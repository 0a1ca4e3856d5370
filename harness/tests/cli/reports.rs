//! `report`, `diff`, `schema` and the history, on saved runs.

use std::path::Path;
use std::process::Stdio;

use crate::bench::Bench;

const SHORT: &str = "--batch 1,4 --steps 8";
const RENDERINGS: [&str; 3] = ["report.html", "report.md", "junit.xml"];

#[test]
fn report_writes_the_same_files_again_without_the_model() {
    let bench = Bench::new("llama");
    let first = bench.simulate(&format!("{SHORT} --inject row-stride --out run")).expect(1);
    let written = RENDERINGS.map(|name| bench.read(&format!("run/{name}")));
    std::fs::remove_dir_all(bench.path("model")).unwrap();
    std::fs::rename(bench.path("run"), bench.path("moved")).unwrap();
    RENDERINGS.iter().for_each(|name| bench.write(&format!("moved/{name}"), ""));
    assert_eq!(bench.run("report moved --json").expect(0).stdout, first.stdout);
    assert_eq!(RENDERINGS.map(|name| bench.read(&format!("moved/{name}"))), written);

    std::fs::remove_file(bench.path("moved/stats/batch1-ragged-free.safetensors")).unwrap();
    assert!(bench.run("report moved").expect(2).stderr.contains("copy the whole folder"));
    assert_eq!(bench.read("moved/report.html"), written[0]);
}

#[test]
fn diff_exits_1_only_when_new_is_worse() {
    let bench = Bench::new("llama");
    bench.simulate(&format!("{SHORT} --out good")).expect(0);
    bench.simulate(&format!("{SHORT} --seed 5 --out reseeded")).expect(0);
    bench.simulate(&format!("{SHORT} --inject row-stride --out bad")).expect(1);
    bench.simulate("--batch 1 --steps 7 --out small").expect(0);
    let worse = bench.run("diff good bad --json").expect(1).json();
    assert_eq!(worse["runs"][0]["broke"][0]["batches"], serde_json::json!([4]));
    assert_eq!(worse["runs"][0]["changed"][0]["name"], "backend.inject");
    assert!(bench.run("diff bad good").expect(0).stdout.contains("Fixed"));
    for pair in ["good good", "bad bad", "good reseeded", "reseeded good", "small good"] {
        bench.run(&format!("diff {pair}")).expect(0);
    }
    let lost = bench.run("diff good small").expect(1).stdout;
    assert!(lost.contains("Batch 4: not checked") && lost.contains("down from 8"), "{lost}");

    bench.write("kept.json", format!("\u{feff}{}", bench.read("good/report.json")));
    bench.run("diff kept.json bad/report.json").expect(1);
    bench.run("diff kept.json good").expect(0);
    bench.run(&format!("record --backend sim --model model {SHORT} --out raw")).expect(0);
    for other in ["raw", "absent", "model", "model/config.json"] {
        assert!(bench.run(&format!("diff good {other}")).expect(2).stderr.contains("help:"));
    }
}

#[test]
fn suites_are_compared_and_rendered_member_by_member() {
    let bench = Bench::new("llama");
    for name in ["a", "b"] {
        bench.write(&format!("{name}.toml"), "model = 'model'\n[[prompts]]\nids = [5, 6]");
    }
    for (out, scenarios) in [("old", "'a.toml', 'b.toml'"), ("new", "'a.toml'")] {
        bench.write("suite.toml", format!("[[runs]]\nscenarios = [{scenarios}]"));
        bench.simulate(&format!("suite.toml --batch 1 --steps 8 --out {out}")).expect(0);
    }
    let diff = bench.run("diff old new --json").expect(1).json();
    assert_eq!(diff["runs"][1]["member"], "model-bf16-b");
    assert_eq!(diff["runs"][1]["lost_coverage"].as_array().unwrap().len(), 1);
    bench.run("diff new old").expect(0);
    assert!(bench.run("diff old new/runs/model-bf16-a").expect(2).stderr.contains("is a suite"));

    std::fs::remove_file(bench.path("old/runs/model-bf16-b/report.json")).unwrap();
    assert_eq!(bench.run("report old --json").expect(0).json()["verdict"], "inconclusive");
    assert!(bench.read("old/junit.xml").contains("errors=\"1\""));
    assert!(bench.read("old/report.md").contains("1 of 2 runs passed"));
}

#[test]
fn jobs_that_add_to_a_history_at_once_lose_nothing() {
    let bench = Bench::new("llama");
    let jobs = 0..6;
    for job in jobs.clone() {
        bench.simulate(&format!("--batch 1 --steps 2 --out job-{job}")).expect(0);
    }
    let add = |job| {
        let mut command = bench.command(&format!("report job-{job} --history history"));
        command.stdout(Stdio::null()).spawn().unwrap()
    };
    let adding: Vec<_> = jobs.clone().chain(jobs).map(add).collect();
    adding.into_iter().for_each(|mut job| assert!(job.wait().unwrap().success()));
    let page = bench.read("history/index.html");
    assert!(page.contains("<summary>6 runs</summary>") && page.contains("job-5"), "{page}");
}

#[test]
fn the_committed_history_of_format_1_still_opens() {
    let bench = Bench::new("llama");
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("../golden/history-1/series");
    let list = |dir: &Path| std::fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    std::fs::create_dir_all(bench.path("history/series/copied")).unwrap();
    for entry in list(&fixture).flat_map(|series| list(&series)) {
        let copy = bench.path("history/series/copied").join(entry.file_name().unwrap());
        std::fs::copy(entry, copy).unwrap();
    }
    bench.run("report history").expect(0);
    let page = bench.read("history/index.html");
    assert!(page.contains("<summary>4 runs</summary>") && !page.contains("Runs left out"));
    assert_eq!(page.matches("class=\"setback\"").count(), 1);
    assert!(page.contains("backend.inject: (none) -&gt; decode-position"));
}

#[test]
fn the_committed_schemas_are_current() {
    let bench = Bench::new("llama");
    let reports = Path::new(env!("CARGO_MANIFEST_DIR")).join("../reports");
    for document in ["report", "diff"] {
        let committed = std::fs::read_to_string(reports.join(format!("{document}.schema.json")));
        let current = bench.run(&format!("schema {document}")).expect(0).stdout;
        assert!(committed.unwrap() == current, "stale: run `cargo xtask reports`");
    }
}
