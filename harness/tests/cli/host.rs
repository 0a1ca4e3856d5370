//! What a run does to the machine around it: its files, its signals and its CI log.

use std::process::{Command, Stdio};

use crate::bench::Bench;

const RUN: &str = "run --backend exec --command 'sh worker.sh' --model model --batch 1 --steps 4";

/// A worker that runs `opening` when a session opens, and then always picks token 7.
fn with_worker(opening: &str, row: &str) -> Bench {
    let bench = Bench::new("llama");
    let script = format!(
        r#"say() {{ printf '@logitdiff %s\n' "$1"; }}
        while read -r request; do
            case $request in
            *'"start"'*) say '{{"type":"started","protocol":1}}';;
            *'"open"'*) {opening}; say '{{"type":"opened","capabilities":{{}}}}';;
            *'"release"'*) say '{{"type":"released"}}';;
            *'"close"'*) exit;;
            *) say '{{"type":"outputs","rows":[{{"token":7{row}}}]}}';;
            esac
        done"#
    );
    bench.write("worker.sh", script);
    bench
}

#[test]
fn a_hang_up_stops_a_run_unless_it_is_under_nohup() {
    let bench = with_worker("kill -s HUP $PPID; sleep 0.3", "");
    let ours = bench.command(RUN);
    let behind = |prefix: &[&str]| {
        let mut command = Command::new(prefix[0]);
        command.args(&prefix[1..]).arg(ours.get_program()).args(ours.get_args());
        command.envs(ours.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.current_dir(bench.path("")).stdin(Stdio::null()).output().unwrap().status.code()
    };
    // The tests themselves may be under nohup.
    assert_eq!(behind(&["env", "--default-signal=HUP"]), Some(130));
    assert_eq!(behind(&["nohup"]), Some(1));
}

#[test]
fn a_daemon_that_the_worker_starts_ends_with_the_run() {
    let daemon = "(setsid flock device sh -c 'touch held; exec sleep 600' >/dev/null 2>&1 &)";
    let bench = with_worker(&format!("{daemon}; until [ -e held ]; do sleep 0.05; done"), "");
    bench.run(RUN).expect(1);
    std::fs::File::open(bench.path("device")).unwrap().try_lock().unwrap();
}

#[test]
fn a_workers_text_cannot_command_a_ci_runner() {
    let note = r#"say '{"type":"note","message":"::error::one\n  ::add-mask::two ##[error]"}'"#;
    let outcome = with_worker(&format!("{note}; echo ::warning::three; exit 1"), "").run(RUN);
    let shown = format!("{}{}", outcome.stdout, outcome.stderr);
    assert!(["one", "two", "three"].iter().all(|word| shown.contains(&format!("::{word}"))));
    assert!(!shown.lines().any(|line| line.trim().starts_with("::") || line.contains("##[")));
    outcome.expect(3);
}

#[test]
fn an_absurd_padding_is_the_workers_error() {
    let bench = with_worker("true", r#","padding":{"left":3000000,"right":0,"token":0}"#);
    let report = bench.run(&format!("{RUN} --json")).expect(3).json();
    assert!(report["errors"][0]["message"].as_str().unwrap().contains("`padding` of 3000000"));
}

#[test]
fn a_home_that_cannot_be_written_names_the_variable_that_moves_the_cache() {
    let bench = Bench::new("llama");
    // Unlike permissions, a file in the folder's place stops root too.
    bench.write("home", "");
    let mut command = bench.command("run --backend transformers --model model");
    let output = command.env_remove("XDG_CACHE_HOME").env("HOME", bench.path("home")).output();
    let output = output.unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("help: set XDG_CACHE_HOME"));
}

#[test]
fn tiny_model_replaces_only_its_own_models() {
    let bench = Bench::new("llama");
    bench.run("tiny-model model --family gpt2").expect(0);
    let config = bench.read("model/config.json");
    bench.run(r#"tiny-model model --config '{"hidden_size": "wide"}'"#).expect(2);
    assert_eq!(bench.read("model/config.json"), config);

    let real = r#"{"architectures": ["LlamaForCausalLM"], "model_type": "llama"}"#;
    std::fs::create_dir(bench.path("sharded")).unwrap();
    for name in ["model/config.json", "sharded/model.safetensors.index.json"] {
        bench.write(name, real);
        let refusal = bench.run(&format!("tiny-model {}", name.split('/').next().unwrap()));
        assert!(refusal.expect(2).stderr.contains("holds a model that tiny-model did not write"));
        assert_eq!(bench.read(name), real);
    }
}
