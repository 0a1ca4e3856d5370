//! Servers that return only text, played by the reference's own decoding.

use std::io::Write;
use std::net::TcpListener;

use serde_json::{Value, json};

use crate::bench::Bench;
use crate::served::request;

const STEPS: usize = 32;
const FLAGS: &str = "--model model --dtype f32 --batch 1,4 --prompts prompts.txt --json";

/// Each prompt's ids and its healthy greedy continuation. A random model spells as no tokenizer
/// would, and much of what it makes is invalid UTF-8.
fn healthy_rows(bench: &Bench) -> Vec<(Value, Vec<u32>)> {
    bench.write("prompts.txt", "😀😀😀😀\nThe ferry leaves\n駅はどこ\none two three\n");
    bench.run(&format!("record --backend sim {FLAGS} --out sim")).expect(0);
    let trace = std::fs::read(bench.path("sim/traces/batch4-ragged-free.trace")).unwrap();
    let (body, index) = trace.split_last_chunk().unwrap();
    let index: Value =
        serde_json::from_slice(&body[u64::from_le_bytes(*index) as usize..]).unwrap();
    let row = |row: &Value| {
        (row["prompt_tokens"].clone(), serde_json::from_value(row["tokens"].clone()).unwrap())
    };
    index["rows"].as_array().unwrap().iter().map(row).collect()
}

/// Runs against a server whose tokens are the healthy ones after `damage`.
fn run(damage: fn(&mut [u32], &tokenizers::Tokenizer)) -> crate::bench::Outcome {
    run_up_to(STEPS, damage)
}

/// The server refuses to make more than `most` tokens, as llama.cpp does at invalid UTF-8.
fn run_up_to(most: usize, damage: fn(&mut [u32], &tokenizers::Tokenizer)) -> crate::bench::Outcome {
    let bench = Bench::new("llama");
    let rows = healthy_rows(&bench);
    let tokenizer = tokenizers::Tokenizer::from_file(bench.path("model/tokenizer.json")).unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let request = request(&stream).1;
            let row = rows.iter().find(|row| row.0 == request["prompt"]).unwrap_or(&rows[0]);
            let mut tokens = row.1.clone();
            damage(&mut tokens, &tokenizer);
            tokens.truncate(request["max_tokens"].as_u64().unwrap_or(0) as usize);
            let choice = json!({"text": tokenizer.decode(&tokens, true).unwrap()});
            let usage = json!({"completion_tokens": tokens.len()});
            let (status, body) = match tokens.len() <= most {
                true => ("200 OK", json!({"choices": [choice], "usage": usage})),
                false => ("500 Error", json!({"error": {"message": "Failed to parse input"}})),
            };
            let body = body.to_string();
            write!(stream, "HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n{body}", body.len())
                .unwrap();
        }
    });
    bench.run(&format!("run --backend openai --url {url} {FLAGS}"))
}

#[test]
fn a_healthy_server_passes_with_every_step_compared() {
    let report = run(|_, _| {}).expect(0).json();
    for batch in report["batches"].as_array().unwrap() {
        assert_eq!(batch["steps"], 4 * STEPS);
    }
}

#[test]
fn a_server_whose_text_turns_to_one_symbol_is_wrong_from_there() {
    let outcome = run(|tokens, tokenizer| tokens[4..].fill(tokenizer.token_to_id("!").unwrap()));
    let onsets = outcome.expect(1).flagged(["step"]);
    assert!(onsets.iter().all(|&[step]| (4..=5).contains(&step)), "{onsets:?}");
}

#[test]
fn a_server_that_withholds_most_steps_is_inconclusive() {
    run_up_to(STEPS / 4, |_, _| {}).expect(4);
}

#[test]
fn a_server_whose_tokens_stop_showing_does_not_pass() {
    assert_ne!(run(|tokens, _| tokens[4..].fill(0)).code, 0);
}

#[test]
fn only_our_own_variable_is_sent_as_the_key_and_a_401_names_it() {
    let bench = Bench::new("llama");
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let arguments =
        format!("run --backend openai --url {} --model model", listener.local_addr().unwrap());
    let (sender, heads) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            sender.send(request(&stream).0.join("\n")).unwrap();
            write!(stream, "HTTP/1.1 401 No\r\nContent-Length: 0\r\n\r\n").unwrap();
        }
    });
    for (variable, is_sent) in [("OPENAI_API_KEY", false), ("LOGITDIFF_API_KEY", true)] {
        let mut command = bench.command(&arguments);
        let output =
            command.env_remove("LOGITDIFF_API_KEY").env(variable, "sk-hunter2").output().unwrap();
        assert_eq!(output.status.code(), Some(3));
        assert!(String::from_utf8_lossy(&output.stdout).contains("LOGITDIFF_API_KEY"));
        assert_eq!(heads.try_iter().collect::<String>().contains("sk-hunter2"), is_sent);
    }
}
