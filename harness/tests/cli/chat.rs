//! The `chat` scenario, against a server with one thing wrong at a time.

use std::io::Write;
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::bench::Outcome;
use crate::served::{Engine, Step, ids, request};

const TEMPLATE: &str = "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}\
    {% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n";

struct Server {
    engine: Engine,
    /// Words that each name a flaw, or something that the server lacks.
    flaws: Mutex<String>,
}

impl Server {
    fn has(&self, flaw: &str) -> bool {
        self.flaws.lock().unwrap().split(' ').any(|own| own == flaw)
    }

    fn render(&self, body: &Value) -> String {
        let tools =
            body["tools"].as_array().into_iter().flatten().filter(|_| !self.has("drops-tools"));
        let mut text = String::from_iter(
            tools.map(|it| format!("{};", it["function"]["name"].as_str().unwrap())),
        );
        for message in body["messages"].as_array().unwrap() {
            let [role, content] = ["role", "content"].map(|key| message[key].as_str().unwrap());
            text += &format!("<|im_start|>{role}\n{content}<|im_end|>\n");
        }
        text + if self.has("swaps-a-byte") {
            "<|im_start|>assistant:"
        } else {
            "<|im_start|>assistant\n"
        }
    }

    fn tokenise(&self, text: &str) -> Vec<u32> {
        let pieces = text.split_inclusive(|c| c == 'e' && self.has("splits-words"));
        let start = self.has("doubles-start").then_some(1);
        start.into_iter().chain(pieces.flat_map(|piece| self.engine.encode(piece))).collect()
    }

    /// The steps, their text, and whether the reply stopped by choice.
    fn generate(&self, prompt: &[u32], body: &Value) -> (Vec<Step>, String, bool) {
        let most = body["max_tokens"].as_u64().unwrap() as usize;
        let mut steps = match body["ignore_eos"] == true || self.has("ignores-end") {
            true => self.engine.generate(prompt, most, 0),
            false => self.engine.answer(prompt, most, 0),
        };
        let stops =
            body["stop"].as_array().into_iter().flatten().filter(|_| !self.has("ignores-stop"));
        let stops = Vec::from_iter(stops.map(|stop| stop.as_str().unwrap()));
        for count in 1..=steps.len() {
            let text = self.engine.decode(&ids(&steps[..count]));
            if let Some(end) = stops.iter().filter_map(|stop| text.find(stop)).min() {
                steps.truncate(count);
                return (steps, text[..end].into(), true);
            }
        }
        let (text, stopped) = (self.engine.decode(&ids(&steps)), steps.len() < most);
        (steps, text, stopped)
    }

    fn answer(&self, path: &str, body: &Value) -> Option<String> {
        let is_chat = path == "/v1/chat/completions";
        let text = match &body["prompt"] {
            _ if is_chat => Some(self.render(body)),
            _ if path != "/v1/completions" || self.has("chat-only") => return None,
            prompt => prompt.as_str().map(str::to_owned),
        };
        let given = || serde_json::from_value(body["prompt"].clone()).unwrap();
        let prompt = text.map_or_else(given, |text| self.tokenise(&text));
        let (steps, mut text, stopped) = self.generate(&prompt, body);
        let is_streamed = body["stream"] == true;
        if self.has("loses-spaces") || is_streamed && self.has("stream-loses-spaces") {
            text.retain(|c| c != ' ');
        }
        let reason = if stopped { "stop" } else { "length" };
        if is_streamed {
            let delta = |c: char| json!({"choices": [{"delta": {"content": c}}]});
            let chunks = text
                .chars()
                .map(delta)
                .chain([json!({"choices": [{"delta": {}, "finish_reason": reason}]})]);
            return Some(chunks.map(|chunk| format!("data: {chunk}\n\n")).collect());
        }
        let entries = Value::from_iter(steps.iter().map(|step| step.entry(5, 1.0)));
        let choice = json!({"message": {"content": text}, "logprobs": {"content": entries}, "finish_reason": reason});
        let usage = json!({"prompt_tokens": prompt.len(), "completion_tokens": steps.len()});
        let shown = Some(prompt).filter(|_| !self.has("hides-ids"));
        Some(json!({"choices": [choice], "usage": usage, "prompt_token_ids": shown}).to_string())
    }
}

/// Gives a function that runs `logitdiff run ARGUMENTS` on the server with some flaws.
fn serve() -> impl Fn(&str, &str) -> Outcome {
    let server = Arc::new(Server { engine: Engine::new(), flaws: Mutex::default() });
    let bench = &server.engine.bench;
    bench.write("model/chat_template.jinja", format!("{TEMPLATE}\n"));
    // A random model says none of the scenario's own stop strings.
    bench.write(
        "chat.toml",
        bench.run("scenarios chat").stdout.replace("\"ai\"]", "\"e\", \"r\", \"c\"]"),
    );
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (url, served) = (listener.local_addr().unwrap(), server.clone());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let (head, body) = request(&stream);
            let answer = served.answer(head[0].split(' ').nth(1).unwrap(), &body);
            let (status, answer) = answer.map_or((404, String::new()), |answer| (200, answer));
            write!(
                stream,
                "HTTP/1.1 {status} X\r\nContent-Length: {}\r\n\r\n{answer}",
                answer.len()
            )
            .unwrap();
        }
    });
    move |flaws, arguments| {
        *server.flaws.lock().unwrap() = flaws.to_owned();
        let flags = "--model model --batch 1 --steps 12 --search-budget 0 --json";
        server.engine.bench.run(&format!("run {arguments} --backend openai --url {url} {flags}"))
    }
}

#[track_caller]
fn assert_finds(outcome: Outcome, cause: &str, said: &str) {
    let findings = outcome.expect(1).json()["findings"].take();
    let causes = Vec::from_iter(findings.as_array().unwrap().iter().map(|it| &it["cause"]));
    assert!(causes == [cause] && findings.to_string().contains(said), "{findings:#}");
}

#[test]
fn a_healthy_server_passes_and_each_flaw_after_the_tokens_is_named() {
    let run = serve();
    for lacks in ["", "hides-ids", "chat-only"] {
        let gaps = run(lacks, "chat.toml").expect(0).json()["not_checked"].to_string();
        assert!(
            gaps.contains("Parsers of tool calls") && !gaps.contains("The chat endpoint"),
            "{gaps}"
        );
    }
    assert!(run("", "quick").expect(0).stdout.contains("The chat endpoint"));
    assert_finds(run("loses-spaces", "chat.toml"), "detokenize", "text");
    assert_finds(run("loses-spaces", "quick"), "detokenize", "text");
    assert_finds(run("stream-loses-spaces", "chat.toml"), "detokenize", "stream");
    assert_finds(run("ignores-stop", "chat.toml"), "stop-ignored", "stop");
}

#[test]
fn another_prompt_is_put_down_to_the_template_or_the_tokenizer() {
    let run = serve();
    assert_finds(run("drops-tools", "chat.toml"), "chat-template", "At token 0");
    assert_finds(run("drops-tools hides-ids", "chat.toml"), "chat-template", "The server counts");
    assert_finds(run("doubles-start", "chat.toml"), "tokenizer", "At token");
    assert_finds(run("doubles-start hides-ids", "chat.toml"), "tokenizer", "The server counts");
    assert_finds(run("splits-words", "chat.toml"), "tokenizer", "At token");
    assert_finds(run("swaps-a-byte", "chat.toml"), "chat-template", "the server has \\\":\\\"");
    assert_finds(run("swaps-a-byte hides-ids", "chat.toml"), "chat-template", "token ids");
}

#[test]
fn only_a_server_has_a_chat_endpoint() {
    let said = Engine::new().bench.simulate("chat").expect(2).stdout;
    assert!(said.contains("--backend openai"), "{said}");
    let said = Engine::new().bench.simulate("quick --inject chat-template").expect(2).stdout;
    assert!(said.contains("only a server can have"), "{said}");
}
