//! What is printed when the input is bad, or the output has nowhere to go.

use crate::bench::Bench;

const SHORT: &str = "--batch 2 --steps 4";

#[test]
fn with_json_bad_input_and_bad_usage_print_the_error_as_json() {
    let bench = Bench::new("llama");
    for (command, named) in [
        ("run --backend sim --model ./gone", "gone"),
        ("run --backend sim --stepz 3", "--stepz"),
        ("judge nowhere", "nowhere"),
    ] {
        let printed = bench.run(&format!("{command} --json")).expect(2).json();
        assert_eq!(printed["schema"], 1);
        assert!(printed["error"]["message"].as_str().unwrap().contains(named), "{printed}");
        assert!(printed["error"]["help"].is_string());
    }
}

#[test]
fn a_report_that_cannot_be_printed_is_no_pass() {
    let bench = Bench::new("llama");
    for (fault, code) in [("", 2), ("--inject row-stride", 1)] {
        let mut run =
            bench.command(&format!("run --backend sim --model model {SHORT} --json {fault}"));
        let output = run.stdout(std::fs::File::create("/dev/full").unwrap()).output().unwrap();
        assert_eq!(output.status.code(), Some(code));
        assert!(String::from_utf8_lossy(&output.stderr).contains("standard output"));
    }
}

#[test]
fn a_history_that_cannot_be_written_does_not_hide_the_verdict() {
    let bench = Bench::new("llama");
    std::fs::create_dir(bench.path("h")).unwrap();
    bench.write("h/series", "a file in the way");
    for (fault, code, verdict) in [("", 2, "pass"), ("--inject row-stride", 1, "fail")] {
        let outcome = bench.simulate(&format!("{SHORT} --history h {fault}")).expect(code);
        assert_eq!(outcome.json()["verdict"], verdict);
        assert!(outcome.stderr.contains("h/series"));
    }
}

#[test]
fn a_flag_that_is_ignored_gets_a_warning_and_changes_nothing() {
    let bench = Bench::new("llama");
    let warned =
        bench.simulate("--batch 1 --steps 2 --device cuda --batching static").expect(0).stderr;
    assert!(
        warned.contains("warning: the sim backend ignores --device")
            && !warned.contains("--batching")
    );
    let record =
        "record --backend sim --model model --batch 1 --steps 2 --known-failures none.toml";
    assert!(bench.run(record).expect(0).stderr.contains("`record` ignores --known-failures"));
}

#[test]
fn a_mistyped_backend_option_is_named() {
    let bench = Bench::new("llama");
    for (line, named) in [("injekt = 'pad-leak'", "`injekt`"), ("tp = 'two'", "`tp`")] {
        bench.write("s.toml", format!("prompts = [{{ids = [5]}}]\n[backend]\n{line}"));
        assert!(bench.simulate("s.toml").expect(2).stderr.contains(named));
    }
}
