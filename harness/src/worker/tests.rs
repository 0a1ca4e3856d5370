//! The client against workers written in shell.

use tempfile::TempDir;

use super::*;
use crate::data::{Options, Scores};
use crate::support::escape::shell_command;

const PRELUDE: &str = r#"
    say() { printf '@logitdiff %s\n' "$1"; }
    read -r _
    say '{"type":"description","versions":{"sdk":"2.19"}}'
    say '{"type":"started","protocol":1}'
    read -r request
    case $request in *close*) exit;; esac
"#;
const OPENED: &str = r#"say '{"type":"opened","capabilities":{"forcing":true}}'; read -r _;"#;
const COMPILING: &str = r#"say '{"type":"phase","phase":"compile"}';"#;
const SHAPE: Shape = Shape {
    batch: 4,
    longest_prompt: 3,
    longest_row: 9,
    hidden_states: false,
    forced: false,
    serving: crate::data::Serving::PLAIN,
};

fn start(script: &str, options: Options) -> (Result<Box<dyn Backend>>, TempDir) {
    let dir = tempfile::tempdir().unwrap();
    let launch = Launch::exec("exec", &shell_command(&["sh", "-c", script]), "--command").unwrap();
    let worker = Worker::start(launch, &Setup::for_tests(dir.path(), 2, options));
    (worker.map(|worker| Box::new(worker) as _), dir)
}

/// Opens a session and takes one step in one slot.
fn step_with(script: &str, options: Options) -> Outcome<Vec<Output>> {
    let (backend, _dir) = start(&format!("{PRELUDE}{script}"), options);
    backend.unwrap().open(&SHAPE, &Silent)?.step(&[Feed { slot: 0, token: 1 }])
}

fn step(script: &str) -> Outcome<Vec<Output>> {
    step_with(script, Options::default())
}

/// `payload` is in `printf`'s notation, with three octal digits for each byte.
fn reply(row: &str, payload: &str) -> String {
    let bytes = payload.len() / 4;
    let header = format!(r#"{{"type":"outputs","rows":[{row}],"bytes":{bytes}}}"#);
    let payload = if bytes > 0 { format!(r"printf '{payload}@end\n'") } else { String::new() };
    format!("{OPENED} say '{header}'; {payload}")
}

#[test]
fn logits_arrive_in_each_format() {
    for (dtype, payload) in [
        ("f32", r"\000\000\200\077\000\000\000\300"),
        ("f16", r"\000\074\000\300"),
        ("bf16", r"\200\077\000\300"),
    ] {
        let row = format!(r#"{{"logits":{{"dtype":"{dtype}","count":2}}}}"#);
        assert_eq!(step(&reply(&row, payload)).unwrap()[0].scores, Scores::Full(vec![1.0, -2.0]));
    }
}

#[test]
fn top_scores_come_before_hidden_states() {
    let array = r#"{"dtype":"bf16","count":1}"#;
    let row = format!(r#"{{"hidden_states":{array},"logits":{array},"ids":[1],"token":1}}"#);
    let output = step(&reply(&row, r"\200\077\000\300")).unwrap().remove(0);
    assert_eq!(output.scores, Scores::Top(vec![(1, 1.0)]));
    assert_eq!((output.token, output.hidden_states), (Some(1), Some(vec![-2.0])));
}

#[test]
fn chatter_between_messages_goes_to_the_log() {
    let script = format!(r#"{PRELUDE} echo '{{"type":"x"}}'; printf '\377...'; {OPENED}"#);
    let (backend, dir) = start(&script, Options::default());
    assert!(backend.unwrap().open(&SHAPE, &Silent).unwrap().capabilities().forcing);
    let log = std::fs::read(dir.path().join("logs/exec-batch-4.log")).unwrap();
    assert_eq!(log, b"{\"type\":\"x\"}\n\xff...");
}

#[test]
fn a_worker_that_floods_both_streams_leaves_a_capped_log() {
    let flood = r"head -c 12000000 /dev/zero | tr '\0' . | fold -w 9000";
    let script = format!("{PRELUDE} echo first; {flood}; {flood} >&2; echo last >&2; exit 7");
    let (backend, dir) = start(&script, Options::default());
    let failure = backend.unwrap().open(&SHAPE, &Silent).err().unwrap();
    let log = std::fs::read_to_string(dir.path().join(failure.log.unwrap())).unwrap();
    assert!(log.len() <= 16 << 20 && log.starts_with("first\n"), "{}", log.len());
    assert!(log.contains("last\n") && log.contains("cut the middle"));
}

#[test]
fn a_malformed_reply_is_a_protocol_failure() {
    let logits = |count| format!(r#"{{"logits":{{"dtype":"bf16","count":{count}}}}}"#);
    let four_bytes = r"\001\002\003\004";
    for (script, expected) in [
        (reply(&logits(2), &format!("ab{four_bytes}")), "@end"),
        (reply(&logits(1), r"\001\002"), "1 logits for a vocabulary of 2"),
        (reply(&logits(usize::MAX), four_bytes), "fewer bytes"),
        (reply(r#"{"token":1}"#, four_bytes), "4 more bytes"),
        (reply(r#"{"ids":[0,1]}"#, ""), "2 ids with 0 logits"),
        (reply("{}", ""), "neither logits nor a token"),
        (reply("", ""), "0 rows for 1"),
        (reply(r#"{"token":1,"padding":{"left":3000000,"right":0,"token":0}}"#, ""), "`padding`"),
        (reply(r#"{"token":-1}"#, ""), "invalid message"),
        (format!(r#"{OPENED} say '{{"type":"released","bytes":99999999999}}'"#), "4 GiB"),
        (format!(r#"{OPENED} say '{{"type":"released"}}'"#), "with `outputs`"),
    ] {
        let failure = step(&script).unwrap_err();
        assert_eq!(failure.kind, FailureKind::Protocol, "{failure:?}");
        assert!(failure.message.contains(expected), "{failure:?}");
    }
}

#[test]
fn a_death_is_a_crash_even_while_a_grandchild_holds_the_pipe() {
    let failure = step(&format!("{OPENED} sleep 600 & echo 'bad DMA' >&2; exit 7")).unwrap_err();
    assert_eq!(failure.kind, FailureKind::Crash);
    assert_eq!(failure.message, "the exec worker exited with code 7 during `step`");
    assert_eq!(failure.log_tail.as_deref(), Some("bad DMA"));
    assert_eq!(failure.log.as_deref(), Some("logs/exec-batch-4.log"));
}

#[test]
fn a_death_inside_a_message_is_a_crash() {
    let script = format!(r#"{OPENED} say '{{"type":"outputs","rows":[],"bytes":99}}'; kill $$"#);
    assert!(step(&script).unwrap_err().message.contains("killed by SIGTERM"));
}

#[test]
fn a_death_while_compiling_is_a_compile_failure_that_keeps_the_versions() {
    let versions = r#"say '{"type":"description","versions":{"cc":"2.14"}}';"#;
    let script = format!("{PRELUDE} {versions} {COMPILING} exit 70");
    let (backend, _dir) = start(&script, Options::default());
    let mut backend = backend.unwrap();
    assert_eq!(backend.open(&SHAPE, &Silent).err().unwrap().kind, FailureKind::Compile);
    assert_eq!(backend.describe().versions.keys().collect::<Vec<_>>(), ["cc", "sdk"]);
}

#[test]
fn a_worker_can_name_its_own_failure() {
    let script = r#"say '{"type":"failure","kind":"out-of-memory","message":"HBM is full"}'"#;
    let failure = step(script).unwrap_err();
    assert_eq!((failure.kind, &*failure.message), (FailureKind::OutOfMemory, "HBM is full"));
    assert!(failure.remedy.unwrap().contains("--batch"));
}

#[test]
fn silence_is_a_hang_however_busy_the_log_is() {
    let options = Options::of(serde_json::json!({"timeout": 2}));
    let script = format!("{OPENED} while sleep 0.2; do echo waiting; done");
    assert_eq!(step_with(&script, options).unwrap_err().kind, FailureKind::Hang);
}

#[test]
fn a_compile_has_its_own_time_limit() {
    let script = format!("{COMPILING} sleep 3; {}", reply(r#"{"token":1}"#, ""));
    assert!(step_with(&script, Options::of(serde_json::json!({"timeout": 2}))).is_ok());
    let options = Options::of(serde_json::json!({"compile_timeout": 1}));
    let failure = step_with(&format!("{COMPILING} sleep 600"), options).unwrap_err();
    assert!(failure.remedy.unwrap().contains("--compile-timeout"));
}

#[test]
fn a_worker_that_cannot_start_makes_the_backend_unusable() {
    for (script, expected) in [
        (r#"echo '@logitdiff {"type":"started","protocol":2}'"#, "speaks protocol 2"),
        ("no-such-worker", "no-such-worker"),
    ] {
        let error = start(script, Options::default()).0.err().unwrap();
        assert!(matches!(&error, Error::Backend { cause, .. } if cause.contains(expected)));
    }
}
