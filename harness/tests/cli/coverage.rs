//! A pass means that the backend ran and was compared, whatever has happened to a run's files.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::bench::{Bench, copy_folder};

const SHORT: &str = "--batch 1,2 --steps 4";
const TWO_MEMBERS: &str = "[[runs]]\nscenarios = ['good.toml', 'bad.toml']\nmodels = ['model']";

fn scenario(backend: &str) -> String {
    format!(
        "batch = [1, 2]\nsteps = 4\n[backend]\n{backend}\n\
         [[prompts]]\nids = [5, 6, 7]\n[[prompts]]\nids = [9, 8, 7, 6, 5]"
    )
}

/// With a suite whose second member is wrong at batch 2 alone.
fn bench() -> Bench {
    let bench = Bench::new("llama");
    bench.write("good.toml", scenario(""));
    bench.write("bad.toml", scenario("inject = 'row-stride'"));
    bench.write("suite.toml", TWO_MEMBERS);
    bench
}

fn edit(bench: &Bench, name: &str, change: impl FnOnce(&mut Value)) {
    let mut json = serde_json::from_str(&bench.read(name)).unwrap();
    change(&mut json);
    bench.write(name, json.to_string());
}

#[test]
fn statistics_that_an_earlier_run_left_are_moved_aside_and_never_judged() {
    let bench = bench();
    bench.simulate(&format!("{SHORT} --out o")).expect(0);
    for file in files_in(&bench.path("o")).iter().filter(|it| it.parent().unwrap().ends_with("o")) {
        std::fs::remove_file(file).unwrap();
    }
    for resume in ["", "--resume"] {
        let run =
            format!("run --backend exec --command false --model model {SHORT} --out o {resume}");
        assert!(bench.run(&run).expect(3).stdout.starts_with("ERROR"));
    }
    assert!(bench.path("o/earlier/1/stats").exists());
    bench
        .run(&format!("record --backend sim --model model {SHORT} --inject row-stride --out o"))
        .expect(0);
    copy_folder(&bench.path("o/earlier/1/stats"), &bench.path("o/stats"));
    bench.run("judge o").expect(1);
}

#[test]
fn a_member_without_a_folder_or_with_another_run_is_not_judged() {
    let bench = bench();
    bench
        .write("lacking.toml", "[[runs]]\nscenarios = ['good.toml']\nmodels = ['model', './gone']");
    let refused = bench.run("record lacking.toml --backend sim --out a --json").expect(2).json();
    assert!(refused["error"]["message"].as_str().unwrap().contains("gone"));
    assert!(bench.run("judge a").expect(4).stdout.contains("1 of 2 runs passed"));

    bench.run("run suite.toml --backend sim --out b").expect(1);
    std::fs::remove_dir_all(bench.path("b/runs/model-bf16-bad")).unwrap();
    assert!(bench.run("judge b").expect(4).stdout.contains("model-bf16-bad: Not judged"));
    copy_folder(&bench.path("b/runs/model-bf16-good"), &bench.path("b/runs/model-bf16-bad"));
    bench.run("judge b").expect(4);
    assert_eq!(bench.run("report b --json").json()["verdict"], "inconclusive");
}

#[test]
fn a_second_job_cannot_enter_a_suite_that_is_running() {
    let bench = bench();
    bench.write("healthy.toml", "[[runs]]\nscenarios = ['good.toml']\nmodels = ['model']");
    let waits = "--backend exec --command 'sh -c \": >started; cat >/dev/null\"'";
    let mut first = bench.command(&format!("run healthy.toml {waits} --out o"));
    let mut first = first.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    while !bench.path("started").exists() {
        assert!(first.try_wait().unwrap().is_none());
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    for second in ["run healthy.toml --backend sim --out o", "judge o"] {
        assert!(bench.run(second).expect(2).stderr.contains("another run is writing"));
    }
    first.kill().unwrap();
    first.wait().unwrap();
    bench.run("run healthy.toml --backend sim --out o").expect(0);
    assert!(bench.path("o/earlier/1/suite.json").exists());
}

#[test]
fn resuming_meets_a_damaged_golden_again() {
    let bench = bench();
    let run = "run good.toml --backend sim --model model --goldens g --out o";
    bench.run(run).expect(0);
    std::fs::write(&files_in(&bench.path("g"))[0], "damaged").unwrap();
    bench.run(run).expect(4);
    assert!(bench.run(&format!("{run} --resume")).expect(4).stdout.contains("is damaged"));
    bench.run("golden build good.toml --model model --goldens g").expect(0);
    bench.run(&format!("{run} --resume")).expect(0);
}

#[test]
fn resuming_records_a_cut_or_damaged_trace_again() {
    let bench = bench();
    let record = "record good.toml --backend sim --model model --out o --resume";
    bench.run(record).expect(0);
    let traces = files_in(&bench.path("o/traces"));
    let whole = std::fs::read(&traces[0]).unwrap();
    std::fs::write(&traces[0], &whole[..whole.len() / 2]).unwrap();
    let mut flipped = std::fs::read(&traces[1]).unwrap();
    flipped[100] ^= 1;
    std::fs::write(&traces[1], flipped).unwrap();
    bench.run("judge o").expect(2);
    bench.run(record).expect(0);
    bench.run("judge o").expect(0);
}

#[test]
fn versions_of_logitdiff_are_not_mixed_and_a_refusal_names_what_differs() {
    let bench = bench();
    let record =
        |flags: &str| bench.run(&format!("record good.toml --backend sim --model model {flags}"));
    record("--shard 1/2 --out a").expect(0);
    record("--shard 2/2 --out b").expect(0);
    std::fs::remove_file(&files_in(&bench.path("a/traces"))[0]).unwrap();
    for (flags, named) in [
        ("--shard 2/2", "--shard was 1/2"),
        ("--shard 1/2 --seed 3", "--seed was 0, not 3"),
        ("--shard 1/2 --top-p 0.9", "--temperature was 0, not 1"),
        ("--shard 1/2 --inject pad-leak", "--inject was not given"),
    ] {
        let refusal = record(&format!("{flags} --out a --resume")).expect(2).stderr;
        assert!(refusal.contains(named), "{refusal}");
    }
    edit(&bench, "a/run.json", |run| run["logitdiff"] = json!("0.0.9"));
    assert!(bench.run("merge a b").expect(2).stderr.contains("0.0.9"));
    assert!(record("--shard 1/2 --out a --resume").expect(2).stderr.contains("0.0.9"));
}

#[test]
fn a_manifest_that_no_run_could_have_written_is_refused() {
    let bench = bench();
    bench.run("run good.toml --backend sim --model model --out o").expect(0);
    let sound = bench.read("o/run.json");
    let huge = json!(10u64.pow(15));
    let shard = json!({"index": 1, "count": huge});
    for (place, value) in [("/cells/0/batch", &huge), ("/plan/0/rows", &huge), ("/shard", &shard)] {
        bench.write("o/run.json", &sound);
        edit(&bench, "o/run.json", |run| *run.pointer_mut(place).unwrap() = value.clone());
        for command in ["judge o", "merge o", "report o"] {
            assert!(bench.run(command).expect(2).stderr.contains("is damaged"), "{place}");
        }
    }
}

fn files_in(dir: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<PathBuf> =
        paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect();
    files.sort();
    files
}

/// Deletes, cuts or swaps something in `dir`, or leaves over a file of the run in `healthy`.
fn damage(dir: &Path, healthy: &Path, rng: &mut ChaCha8Rng) {
    let mut files = files_in(dir);
    files.retain(|file| !file.file_name().unwrap().to_string_lossy().starts_with("report"));
    let Some(file) = files.choose(rng) else { return };
    let inside = file.strip_prefix(dir).unwrap();
    let folder = Some(file.parent().unwrap()).filter(|folder| *folder != dir);
    match (rng.random_range(0..7), folder) {
        (0, Some(folder)) => std::fs::remove_dir_all(folder).unwrap(),
        (0 | 1, _) => std::fs::remove_file(file).unwrap(),
        (2, _) => {
            let bytes = std::fs::read(file).unwrap();
            std::fs::write(file, &bytes[..rng.random_range(0..=bytes.len())]).unwrap();
        }
        (3, _) => {
            let alike: Vec<_> =
                files.iter().filter(|it| it.extension() == file.extension()).collect();
            std::fs::write(file, std::fs::read(alike.choose(rng).unwrap()).unwrap()).unwrap();
        }
        (4, Some(folder)) => copy_folder(healthy.join(inside).parent().unwrap(), folder),
        _ => _ = std::fs::copy(healthy.join(inside), file).unwrap(),
    }
}

#[test]
fn whatever_befalls_the_files_of_a_failing_run_it_never_passes() {
    let bench = bench();
    let jobs = ["bad.toml --model model", "suite.toml"];
    let mut rng = ChaCha8Rng::seed_from_u64(1);
    let parts = [("whole", ""), ("first", "--shard 1/2"), ("second", "--shard 2/2")];
    for (job, half) in jobs.iter().flat_map(|job| [(job, "record"), (job, "run --keep-traces")]) {
        let start =
            |part: &str, shard: &str| format!("{half} {job} --backend sim {shard} --out {part}");
        for (name, options) in [("healthy", ""), ("failing", "inject = 'row-stride'")] {
            _ = std::fs::remove_dir_all(bench.path(name));
            bench.write("bad.toml", scenario(options));
            for (part, shard) in parts {
                assert!(bench.run(&start(&format!("{name}/{part}"), shard)).code < 2);
            }
        }
        bench.run("merge healthy/first healthy/second").expect(0);
        for case in 0..30 {
            _ = std::fs::remove_dir_all(bench.path("case"));
            copy_folder(&bench.path("failing"), &bench.path("case"));
            let (command, part) = match case % 3 {
                0 => ("judge case/whole".to_owned(), "whole"),
                1 => ("merge case/first case/second".to_owned(), ["first", "second"][case % 2]),
                _ => (format!("run {job} --backend sim --out case/whole --resume"), "whole"),
            };
            let [dir, healthy] = ["case", "healthy"].map(|name| bench.path(name).join(part));
            (0..rng.random_range(1..4)).for_each(|_| damage(&dir, &healthy, &mut rng));
            // With the healthy run's manifest too, enough leftovers simply are that run.
            let is_healthy = |file: &PathBuf| {
                std::fs::read(healthy.join(file.strip_prefix(&dir).unwrap())).ok()
                    == std::fs::read(file).ok()
            };
            let own = files_in(&dir);
            let mut traces = own.iter().filter(|it| it.extension().is_some_and(|it| it == "trace"));
            if own.iter().any(|it| it.ends_with("run.json") && is_healthy(it))
                && traces.all(is_healthy)
            {
                continue;
            }
            let outcome = bench.run(&command);
            assert!([1, 2, 4].contains(&outcome.code), "{job}, {half}, {case}: {}", outcome.stderr);
        }
    }
}
