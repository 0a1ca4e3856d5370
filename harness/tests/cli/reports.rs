//! `report`, `diff`, `schema` and the history, on saved runs.

use std::path::Path;
use std::process::Stdio;

use serde_json::{Value, json};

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
    assert_eq!(worse["runs"][0]["broke"][0]["batches"], json!([4]));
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
fn a_pass_prints_little_and_a_failure_leads_with_its_finding() {
    let bench = Bench::new("llama");
    let screen = |flags: &str, code| {
        bench.simulate(&format!("{SHORT} {flags} --out run")).expect(code);
        bench.run("report run").expect(0).stdout
    };
    let pass = screen("", 0);
    assert!(pass.lines().count() <= 14 && pass.contains("Not checked"), "{pass}");
    assert!(["Terms", "Repeat", "Quality"].iter().all(|it| !pass.contains(it)), "{pass}");
    let fail = screen("--inject row-stride", 1);
    let parts =
        ["FAIL", "\nSlots 1-3 go wrong", "\n  cause", "\n  try", "\nbatch  slots", "\nReport"];
    assert!(parts.map(|part| fail.find(part).expect(part)).is_sorted(), "{fail}");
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

/// The example is of a real model, which this test does without. A tiny model's run of the same
/// command gives today's sentences, and lends its rows for rendering the example's own JSON again.
#[test]
fn the_committed_example_is_current() {
    const STALE: &str = "reports/example is stale: run `cargo xtask reports`";
    let bench = Bench::new("llama");
    let example = Path::new(env!("CARGO_MANIFEST_DIR")).join("../reports/example");
    let committed = |name: &str| std::fs::read_to_string(example.join(name)).unwrap();
    let numbers = regex::Regex::new(r"[0-9][0-9.]*").unwrap();

    let fresh = bench.simulate("--inject row-stride --out run").expect(1).json();
    let sentences = |report: &Value| {
        let finding = &report["findings"][0];
        let parts = ["summary", "meaning", "advice"].map(|key| &finding[key]);
        let text = json!([report["summary"], report["notes"], report["not_checked"], parts]);
        numbers.replace_all(&text.to_string(), "N").into_owned()
    };
    let saved: Value = serde_json::from_str(&committed("report.json")).unwrap();
    assert_eq!(sentences(&saved), sentences(&fresh), "{STALE}");

    bench.write("run/report.json", committed("report.json"));
    assert!(bench.run("report run --json").expect(0).stdout == committed("report.json"), "{STALE}");
    for name in ["report.md", "junit.xml"] {
        assert_eq!(committed(name), bench.read(&format!("run/{name}")), "{STALE}");
    }
    // The rows decide the packed data, the plot's dots and ticks, and the step that is linked to.
    let outline = |page: &str| {
        let of_rows = [
            "<script id=\"data\"",
            "<circle",
            "class=\"grid\"",
            "class=\"band\"",
            "class=\"jump\"",
        ];
        let is_of_rows = |line: &str| of_rows.iter().any(|part| line.contains(part));
        Vec::from_iter(page.lines().filter(|line| !is_of_rows(line)).map(str::to_owned))
    };
    let (old, new) = (outline(&committed("report.html")), outline(&bench.read("run/report.html")));
    assert_eq!(old.iter().zip(&new).find(|(old, new)| old != new), None, "{STALE}");
    assert_eq!(old.len(), new.len(), "{STALE}");
}
