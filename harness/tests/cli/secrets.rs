//! No secret is stored or shown, and saved runs still work without them.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::bench::Bench;

const SECRETS: [&str; 4] = ["hf_inCommand1", "inEnvironment2", "inTable3", "onlyPrinted4"];

/// Always picks token 7, and prints every secret that it can see. At batch 2 it crashes.
const WORKER: &str = r#"
say() { printf '@logitdiff %s\n' "$1"; }
[ "$HF_TOKEN" = hf_inCommand1 ] || exit 9
read -r start
case $start in *inTable3*) ;; *) exit 9;; esac
table=$(echo "$start" | sed 's/.*"api_key":"\([^"]*\)".*/\1/')
all="$HF_TOKEN $CLOUD_SECRET $table"
echo "$all REMOTE_PASSWORD=onlyPrinted4"; echo "$all" >&2
say "{\"type\":\"description\",\"facts\":{\"seen\":\"$all\"}}"
say '{"type":"started","protocol":1}'
while read -r request; do
    case $request in
    *'"batch":2'*) say "{\"type\":\"failure\",\"kind\":\"crash\",\"message\":\"401: $all\"}";;
    *'"open"'*) say "{\"type\":\"note\",\"message\":\"$all\"}"; say '{"type":"opened","capabilities":{}}';;
    *'"release"'*) say '{"type":"released"}';;
    *'"close"'*) exit;;
    *) say '{"type":"outputs","rows":[{"token":7}]}';;
    esac
done
"#;
const SCENARIO: &str = "model = 'model'\nbatch = [1, 2]\nsteps = 6\n\
    [backend.worker]\napi_key = 'inTable3'\n[[prompts]]\ntext = 'The ferry leaves'\n";
const COMMAND: &str = "--backend exec --command 'env HF_TOKEN=hf_inCommand1 sh worker.sh'";

fn bench() -> Bench {
    let bench = Bench::new("llama");
    bench.write("worker.sh", WORKER);
    bench.write("case.toml", SCENARIO);
    bench
}

/// What was printed, after checking the exit code and that nothing leaked there or under `out`.
#[track_caller]
fn run(bench: &Bench, arguments: &str, variables: &[(&str, &str)], code: i32) -> String {
    let mut command = bench.command(arguments);
    command.env_remove("HF_TOKEN").env_remove("API_KEY").env("CLOUD_SECRET", "inEnvironment2");
    let output = command.envs(variables.iter().copied()).output().unwrap();
    let shown = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(code), "{shown}");
    assert!(!SECRETS.iter().any(|secret| shown.contains(secret)), "{shown}");
    assert_clean(&bench.path("out"));
    shown
}

fn assert_clean(path: &Path) {
    if path.is_dir() {
        return path.read_dir().unwrap().for_each(|entry| assert_clean(&entry.unwrap().path()));
    }
    let text = String::from_utf8_lossy(&std::fs::read(path).unwrap()).into_owned();
    assert!(!SECRETS.iter().any(|secret| text.contains(secret)), "{}", path.display());
}

#[test]
fn a_run_keeps_no_secret_and_can_be_resumed_and_shrunk() {
    let bench = bench();
    let arguments = format!("run case.toml {COMMAND} --out out/run --history out/history");
    let shown = run(&bench, &arguments, &[], 1);
    assert!(shown.contains("[secret:HF_TOKEN] [secret:CLOUD_SECRET] [secret:API_KEY]"), "{shown}");
    assert!(bench.read("out/run/logs/exec-batch-2.log").contains("[secret:REMOTE_PASSWORD]"));
    run(&bench, &format!("{arguments} --resume"), &[], 1);

    let variables = [("HF_TOKEN", "hf_inCommand1"), ("API_KEY", "inTable3")];
    let refusal = run(&bench, "shrink out/run", &variables[1..], 2);
    assert!(refusal.contains("set the environment variable HF_TOKEN"), "{refusal}");
    run(&bench, "shrink out/run", &variables, 0);
    run(&bench, "run out/run/scenario.toml --backend exec --out out/again", &variables, 1);
}

#[test]
fn a_search_hands_its_secrets_to_each_probe_and_keeps_none() {
    let bench = bench();
    let setup = "--setup 'echo $CLOUD_SECRET hf_inCommand1'";
    let arguments = format!("bisect case.toml {COMMAND} --versions a,b {setup} --out out");
    // Both versions are bad, which the probes can only find with a worker that starts.
    run(&bench, &arguments, &[], 4);
    assert!(bench.read("out/search.json").contains("\"exit\": 1"));
}

#[test]
fn the_cache_is_private_and_holds_no_ids_of_a_capture() {
    // Large enough for its states to be cached.
    let bench = Bench::new("llama");
    let config = r#"{"hidden_size":512,"num_hidden_layers":4}"#;
    bench.run(&format!("tiny-model model --config '{config}'")).expect(0);
    let line = r#"{"prompt_token_ids":[401,402,403,404],"tokens":[9,8,7],"temperature":0}"#;
    bench.write("replies.jsonl", line);
    for flag in ["", "--forced"] {
        bench.run(&format!("check replies.jsonl --model model --search-budget 0 {flag}"));
    }
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!(mode(&bench.path("cache/logitdiff")), 0o700);
    assert!(!bench.path("cache/logitdiff/goldens/states").exists());
    let states = std::fs::read_dir(bench.path("cache/logitdiff/recent/states")).unwrap();
    let [state] = &Vec::from_iter(states.map(|it| it.unwrap().path()))[..] else { panic!() };
    assert_eq!(mode(state), 0o600);
    assert!(!String::from_utf8_lossy(&std::fs::read(state).unwrap()).contains("401,402"));
}
