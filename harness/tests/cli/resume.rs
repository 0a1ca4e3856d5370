//! A job can always pass `--resume`: only an unfinished run is taken up.

use std::time::{Duration, SystemTime};

use crate::bench::Bench;

const JOB: &str = "--backend sim --model model --batch 1,4 --steps 8 --out night --resume";

fn runs_the_device(bench: &Bench, command: &str) -> [bool; 2] {
    let progress = bench.run(&format!("{command} {JOB}")).expect(0).stderr;
    [1, 4].map(|batch| progress.contains(&format!("Running batch {batch}")))
}

#[test]
fn a_finished_run_recording_or_suite_starts_afresh() {
    let bench = Bench::new("llama");
    bench.write("suite.toml", "[[runs]]\nscenarios = ['quick']");
    for command in ["run", "record", "run suite.toml", "record suite.toml"] {
        _ = std::fs::remove_dir_all(bench.path("night"));
        for _ in 0..2 {
            assert_eq!(runs_the_device(&bench, command), [true; 2], "{command}");
        }
        assert!(bench.path("night/earlier/1").exists());
    }
    bench.run(&format!("run {JOB}")).expect(0);
    bench.run(&format!("run {JOB} --inject row-stride")).expect(1);
}

#[test]
fn a_run_that_ended_with_work_left_is_retried_only_that_night() {
    let bench = Bench::new("llama");
    let lose_batch_4 = || {
        std::fs::remove_file(bench.path("night/stats/batch4-ragged-free.safetensors")).unwrap();
    };
    runs_the_device(&bench, "run");
    lose_batch_4();
    assert_eq!(runs_the_device(&bench, "run"), [false, true]);
    lose_batch_4();
    let manifest = std::fs::File::open(bench.path("night/run.json")).unwrap();
    manifest.set_modified(SystemTime::now() - Duration::from_hours(20)).unwrap();
    assert_eq!(runs_the_device(&bench, "run"), [true; 2]);
}
