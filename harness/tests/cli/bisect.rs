//! `logitdiff bisect` with test commands. Those with environments are end-to-end tests.

use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::bench::Bench;

const TWELVE: &str = "1,2,3,4,5,6,7,8,9,10,11,12";

struct Search(TempDir);

impl Search {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// The exit code, and the JSON answer or else the error.
    fn run(&self, arguments: &[&str]) -> (i32, Value) {
        let mut command = Command::new(env!("CARGO_BIN_EXE_logitdiff"));
        command.current_dir(&self.0).env("XDG_CACHE_HOME", self.0.path().join("cache"));
        let output = command.args(["bisect", "--json"]).args(arguments).output().unwrap();
        let answer: Value = serde_json::from_slice(&output.stdout).unwrap();
        let error = || String::from_utf8_lossy(&output.stderr).into();
        let answer = if answer["error"].is_object() { error() } else { answer };
        (output.status.code().unwrap(), answer)
    }

    fn twelve(&self, test: &str, more: &[&str]) -> (i32, Value) {
        let test = format!("echo {{version}} >> probed; {test}");
        self.run(&[&["--versions", TWELVE, "--test", &test], more].concat())
    }

    fn probed(&self) -> Vec<String> {
        self.read("probed").lines().map(Into::into).collect()
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.0.path().join(name)).unwrap()
    }
}

fn bounds(answer: &Value) -> Value {
    json!([answer["last_good"], answer["first_bad"], answer["untested_between"]])
}

#[test]
fn the_first_bad_of_twelve_takes_six_probes_with_the_ends_first() {
    let search = Search::new();
    let (code, answer) =
        search.twelve("echo log of {version}; test {version} -lt 8", &["--out", "o"]);
    assert_eq!((code, bounds(&answer)), (0, json!(["7", "8", []])));
    assert_eq!(search.probed()[..2], ["12", "1"]);
    assert!(search.probed().len() <= 6);
    assert_eq!(
        search.read(&format!("o/{}", answer["probes"][0]["log"].as_str().unwrap())),
        "log of 12\n"
    );
    assert_eq!(serde_json::from_str::<Value>(&search.read("o/bisect.json")).unwrap(), answer);
}

#[test]
fn an_untestable_version_is_never_blamed() {
    let ways: [(_, &[_]); 3] = [
        ("test {version} = 7 && exit 3; test {version} -lt 8", &[]),
        ("test {version} = 7 && kill -9 $$; test {version} -lt 8", &[]),
        ("test {version} -lt 8", &["--setup", "test {version} != 7"]),
    ];
    for (test, more) in ways {
        let (code, answer) = Search::new().twelve(test, more);
        assert_eq!((code, bounds(&answer)), (0, json!(["6", "8", ["7"]])));
        assert!(answer["summary"].as_str().unwrap().contains("range"));
    }
}

#[test]
fn an_untestable_end_gives_way_to_its_neighbour() {
    let (_, answer) =
        Search::new().twelve("test {version} = 1 && exit 2; test {version} -lt 3", &[]);
    assert_eq!(bounds(&answer), json!(["2", "3", []]));
}

#[test]
fn ends_that_agree_name_nothing() {
    for (test, why) in
        [("true", "both good"), ("false", "both bad"), ("test {version} = 12", "other way")]
    {
        let search = Search::new();
        let (code, answer) = search.twelve(test, &[]);
        assert_eq!((code, bounds(&answer)), (4, json!([null, null, []])));
        assert!(answer["summary"].as_str().unwrap().contains(why), "{answer}");
        assert_eq!(search.probed().len(), 2);
    }
}

#[test]
fn a_fix_and_a_compile_failure_can_be_hunted() {
    let (_, fix) = Search::new().twelve("test {version} -ge 5", &["--good", "11", "--bad", "2"]);
    assert_eq!([&fix["last_bad"], &fix["first_good"]], ["4", "5"]);
    let test = "test {version} -ge 10 && exit 3; test {version} -lt 4";
    assert_eq!(
        bounds(&Search::new().twelve(test, &["--hunt", "compile"]).1),
        json!(["9", "10", []])
    );
}

#[test]
fn repeats_that_disagree_are_reported() {
    let test = "test {version} -lt 8 || test $(grep -cx {version} probed) != 2";
    let (code, answer) = Search::new().twelve(test, &["--repeat", "3"]);
    assert_eq!((code, bounds(&answer)), (4, json!(["7", "8", []])));
    assert_eq!(answer["contradictions"][0], "12 was bad in 1 of 3 runs, and is counted as bad.");
}

#[test]
fn an_interrupted_search_goes_on_where_it_stopped() {
    let search = Search::new();
    let test = "test $(wc -l < probed) = 4 && kill -INT $PPID && sleep 60; test {version} -lt 8";
    assert_eq!(search.twelve(test, &[]).0, 130);
    assert_eq!(search.twelve("true", &["--resume"]).0, 2);
    let (code, answer) = search.twelve(test, &["--resume"]);
    assert_eq!((code, bounds(&answer)), (0, json!(["7", "8", []])));
    assert_eq!(search.probed().len(), answer["probes"].as_array().unwrap().len() + 1);
}

#[test]
fn versions_are_text_to_the_shell_and_to_the_file_system() {
    let search = Search::new();
    let versions = ["a; touch made", "../../$(touch made)"];
    let test = "printf '%s\\n' {version} >> probed; case {version} in a*) ;; *) false; esac";
    let (_, answer) =
        search.run(&["--versions", &versions.join(","), "--test", test, "--out", "o"]);
    assert_eq!(answer["first_bad"], versions[1]);
    assert_eq!(search.probed(), [versions[1], versions[0]]);
    assert_eq!(std::fs::read_dir(&search.0).unwrap().count(), 2);
}

#[test]
fn a_search_that_cannot_be_made_is_refused() {
    let mistakes: [(&[_], _); 4] = [
        (&["--versions", "1"], "at least two"),
        (&["--versions", "1,2,1"], "twice"),
        (&["--good", "2.18.0", "--bad", "2.99"], "not a known Neuron SDK release"),
        (&["--versions", "1,2", "--same-finding"], "--out {out}"),
    ];
    for (arguments, why) in mistakes {
        let (code, error) = Search::new().run(&[arguments, &["--test", "true"]].concat());
        assert!(code == 2 && error.as_str().unwrap().contains(why), "{error}");
    }
}

#[test]
fn the_plan_for_optimum_neuron_has_the_manifests_versions_and_a_pin_for_every_release() {
    let (code, plan) =
        Search::new().run(&["tnx-94", "--good", "2.18.0", "--bad", "2.19.1", "--dry-run"]);
    assert_eq!(code, 0, "{plan}");
    let row = |release: &Value| {
        let pins = release["environment"]["requirements"].as_array().unwrap();
        let pin = |name| pins.iter().find_map(|pin| pin.as_str()?.strip_prefix(name)).unwrap();
        let pins = ["neuronx-cc==", "transformers-neuronx==", "optimum-neuron=="].map(pin);
        format!("{} {}", release["version"].as_str().unwrap(), pins.join(" "))
    };
    assert_eq!(
        plan["versions"].as_array().unwrap().iter().map(row).collect::<Vec<_>>(),
        [
            "2.18.0 2.13.66.0 0.10.0.21 0.0.23",
            "2.18.1 2.13.68.0 0.10.0.360 0.0.23",
            "2.18.2 2.13.72.0 0.10.0.360 0.0.23",
            "2.19.0 2.14.213.0 0.11.351 0.0.24",
            "2.19.1 2.14.227.0 0.11.351 0.0.24",
        ]
    );
}

#[test]
fn an_unrelated_finding_does_not_mislead_the_search() {
    let bench = Bench::new("llama");
    // The container stands in for a device whose sampler broke at 3, and its kernel at 6.
    let container = r#"sh -c 'case {version} in [12]) ;; [345]) fault=sampler-pick;;
        *) fault=row-stride; esac; exec "$@" ${fault:+--inject $fault}' sh"#;
    let search = |more: &str| {
        let mut command = bench.command(&format!(
            "bisect --backend sim --model model --batch 4 --steps 8 --versions 1,2,3,4,5,6,7 --json {more}"
        ));
        let output = command.args(["--container", container]).output().unwrap();
        serde_json::from_slice::<Value>(&output.stdout).unwrap()
    };
    assert_eq!(bounds(&search("--goldens goldens")), json!(["5", "6", []]));
    assert_eq!(std::fs::read_dir(bench.path("goldens")).unwrap().count(), 1);
    assert_eq!(bounds(&search("--any-failure")), json!(["2", "3", []]));
}

#[test]
fn a_backend_that_is_missing_is_not_blamed_for_a_compile_failure() {
    let search = "bisect --backend exec --command ./absent --model model --versions 1,2";
    let answer = Bench::new("llama").run(&format!("{search} --setup true --hunt compile --json"));
    let probe = &answer.expect(4).json()["probes"][0];
    assert_eq!(probe["result"], "skipped");
    assert!(probe["reason"].as_str().unwrap().contains("./absent"), "{probe}");
}

#[test]
fn a_scenario_that_no_version_would_change_is_refused() {
    let mistakes: [(&[_], _); 3] = [
        (&["--backend", "sim", "--versions", "1,2"], "nothing would change"),
        (&["--backend", "transformers", "--good", "2.18", "--bad", "2.19"], "--package"),
        (&["--good", "2.18", "--bad", "2.19", "--compiled", "."], "already compiled"),
    ];
    for (arguments, why) in mistakes {
        let (code, error) = Search::new().run(&[arguments, &["--dry-run"]].concat());
        assert!(code == 2 && error.as_str().unwrap().contains(why), "{error}");
    }
}

#[test]
fn an_answer_between_two_stacks_says_so() {
    let test = r#"mkdir -p {out}; stack=nxdi; test {version} -lt AT || stack=vllm-neuron
        echo '{"schema": 1, "findings": [], "errors": [], "backend":
            {"name": "neuron", "facts": {"stack": "'$stack'"}}}' > {out}/report.json
        test {version} -lt 8"#;
    let summary = |at| Search::new().twelve(&test.replace("AT", at), &[]).1["summary"].to_string();
    assert!(summary("8").contains("They ran on different stacks, nxdi and vllm-neuron"));
    assert!(summary("5").ends_with("The last good one is 7.\""));
}

#[test]
fn a_pair_of_options_is_found_around_sets_that_do_not_start_and_the_search_resumes() {
    let search = Search::new();
    let options = ["--options", "-a", "--quant-v", "-b 1", "--c=2", "--flash", "-e", "-z", "-g"];
    let setup = r#"case "{options}" in *flash*) ;; *quant-v*) exit 1; esac"#;
    let test = r#"echo "{options}" >> probed; test -e go -o $(wc -l < probed) != 3 || { kill $PPID; sleep 9; }
        case "{options}" in *"-b 1"*-z*) exit 1; esac"#;
    let arguments = [&options[..], &["--setup", setup, "--test", test, "--out=o"]].concat();
    assert_eq!(search.run(&arguments).0, 130);
    std::fs::write(search.0.path().join("go"), "").unwrap();
    let (code, answer) = search.run(&[&arguments[..], &["--resume"]].concat());
    assert_eq!((code, &answer["options"]), (0, &json!(["-b 1", "-z"])), "{answer}");
    assert!(answer["probes"].as_array().unwrap().iter().any(|it| it["result"] == "skipped"));
    assert_eq!(search.probed().iter().filter(|set| set.contains("-g")).count(), 1);
    assert!(answer["bad_commands"][1].as_str().unwrap().starts_with("echo '-b 1 -z' >>"));
    assert!(answer["good_commands"][1].as_str().unwrap().starts_with("echo '-b 1' >>"));
}

#[test]
fn options_that_would_change_nothing_are_refused_or_name_nothing() {
    let mistakes: [(&[_], _); 3] = [
        (&["--options", "-a", "-b", "--test", "true"], "put {options}"),
        (&["--backend", "sim", "--options"], "no options to search"),
        (&["--options", "-a", "-a", "--test", "true {options}"], "twice"),
    ];
    for (arguments, why) in mistakes {
        let (code, error) = Search::new().run(arguments);
        assert!(code == 2 && error.as_str().unwrap().contains(why), "{error}");
    }
    let (code, answer) = Search::new().run(&["--options", "-a", "-b", "--test", "false {options}"]);
    assert!(code == 4 && answer["summary"].as_str().unwrap().contains("is bad"), "{answer}");
}
