//! Goldens and baselines.

use std::path::PathBuf;

use crate::bench::Bench;

const SHORT: &str = "--batch 4 --steps 8 --goldens g";

fn goldens(bench: &Bench) -> Vec<(PathBuf, Vec<u8>)> {
    let paths = std::fs::read_dir(bench.path("g/states")).unwrap().map(|e| e.unwrap().path());
    let mut files: Vec<_> =
        paths.map(|path| (path.clone(), std::fs::read(path).unwrap())).collect();
    files.sort();
    files
}

#[test]
fn goldens_give_the_same_report_and_concurrent_runs_the_same_bytes() {
    let bench = Bench::new("mixtral");
    let run = format!("run --backend sim --model model --json {SHORT} --inject row-stride");
    std::thread::scope(|scope| {
        (0..3).for_each(|_| _ = scope.spawn(|| bench.run(&run).expect(1)));
    });
    let (written, warm) = (goldens(&bench), bench.run(&run).expect(1).json());
    std::fs::remove_dir_all(bench.path("g")).unwrap();
    assert_eq!(bench.run(&run).expect(1).json()["findings"], warm["findings"]);
    std::fs::remove_dir_all(bench.path("g")).unwrap();
    bench.run(&format!("golden build --model model {SHORT}")).expect(0);
    assert_eq!((written.len(), goldens(&bench)), (8, written));
    bench.run("golden verify --goldens g --model model").expect(0);
}

#[test]
fn shards_build_the_same_goldens_with_about_the_same_work() {
    let bench = Bench::new("llama");
    let prompt = |n: usize| format!("{n} {}\n", "the cat sat. ".repeat(1 + n * n % 23));
    bench.write("prompts.txt", (0..30).map(prompt).collect::<String>());
    let build = "golden build --prompts prompts.txt --model model --goldens g --json";
    let shard = |index| bench.run(&format!("{build} --shard {index}/4")).expect(0).json();
    let work: Vec<f64> = (1..=4).map(|index| shard(index)["tokens"].as_f64().unwrap()).collect();
    let mean = work.iter().sum::<f64>() / 4.0;
    assert!(work.iter().all(|own| *own <= 1.3 * mean), "{work:?}");
    let together = goldens(&bench);
    std::fs::remove_dir_all(bench.path("g")).unwrap();
    bench.run(build).expect(0);
    assert!(together == goldens(&bench));
}

#[test]
fn only_cells_that_differ_from_the_accepted_run_s_are_scored_again() {
    let bench = Bench::new("llama");
    let first = bench.simulate(&format!("{SHORT} --out o")).expect(0).json();
    bench.run("golden accept o --goldens g").expect(0);
    std::fs::remove_dir_all(bench.path("g/states")).unwrap();
    let second = bench.simulate(SHORT).expect(0).json();
    assert_eq!(second["batches"][0]["level"], first["batches"][0]["level"]);
    assert!(!bench.path("g/states").exists());
    bench.simulate(&format!("{SHORT} --inject row-stride:slot=3")).expect(1);
    assert_eq!(goldens(&bench).len(), 8);
}

#[test]
fn a_damaged_golden_is_named_and_never_used_or_rewritten() {
    let bench = Bench::new("llama");
    bench.simulate(SHORT).expect(0);
    let (path, mut bytes) = goldens(&bench).remove(0);
    let middle = bytes.len() / 2;
    bytes[middle] ^= 0x40;
    std::fs::write(&path, &bytes).unwrap();
    let name = path.file_stem().unwrap().to_str().unwrap();

    let report = bench.simulate(SHORT).expect(4).json();
    assert!(report["not_checked"][0].as_str().unwrap().contains(name));
    assert_eq!(report["findings"], serde_json::json!([]));
    bench.simulate(&format!("{SHORT} --inject row-stride")).expect(1);
    assert_eq!(std::fs::read(&path).unwrap(), bytes);
    assert!(bench.run("golden verify --goldens g").expect(4).stdout.contains(name));
    assert!(bench.run("golden prune --goldens g").expect(0).stdout.contains(name));
    assert_eq!(goldens(&bench).len(), 7);
    bench.simulate(SHORT).expect(0);
}

#[test]
fn new_weights_make_goldens_stale_until_they_are_built_again() {
    let bench = Bench::new("llama");
    bench.simulate(SHORT).expect(0);
    bench.simulate("--batch 4 --steps 8").expect(0);
    bench.run("tiny-model model --seed 2").expect(0);
    assert!(bench.simulate(SHORT).expect(4).stdout.contains("is stale"));
    assert!(
        bench.run("golden verify --goldens g --model model").expect(4).stdout.contains("stale")
    );
    // The cache is nobody's record, so it mends itself.
    assert!(bench.simulate("--batch 4 --steps 8").expect(0).stdout.contains("was made again"));
    bench.run(&format!("golden build --model model {SHORT}")).expect(0);
    bench.simulate(SHORT).expect(0);
    assert_eq!(goldens(&bench).len(), 8);
}

#[test]
fn a_baseline_holds_its_own_set_up_and_changes_only_on_request() {
    let bench = Bench::new("llama");
    bench.simulate(&format!("{SHORT} --out first")).expect(0);
    bench.simulate(&format!("{SHORT} --inject pad-leak --out bad")).expect(1);
    bench.run("golden accept bad --goldens g").expect(2);
    let level = bench.run("golden accept first --goldens g --json").expect(0).json()["accepted"][0]
        ["level"]
        .as_f64();
    let held = bench.simulate(&format!("{SHORT} --seed 5 --out second")).expect(0).json();
    approx::assert_relative_eq!(held["baseline"].as_f64().unwrap(), level.unwrap(), epsilon = 1e-6);
    assert!(bench.simulate(&format!("{SHORT} --dtype f16")).expect(0).json()["baseline"].is_null());
    assert!(bench.run("golden accept second --goldens g").expect(2).stderr.contains("--replace"));
    assert!(
        bench.run("golden accept second --goldens g --replace").expect(0).stdout.contains("was")
    );
}
