//! An HTTP server on loopback, and a tokenizer small enough to reason about.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use super::spelling::Spelling;
use crate::support::Result;

#[derive(Clone, Debug)]
pub struct Request {
    pub path: String,
    pub authorization: String,
    pub body: Value,
}

pub struct Mock {
    pub url: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Mock {
    /// A string is sent as it is, and any other value as JSON.
    pub fn serve(answer: impl Fn(&Request) -> (u16, Value) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::new(Mutex::new(Vec::new()));
        let shared = Arc::new((answer, requests.clone()));
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let shared = shared.clone();
                std::thread::spawn(move || {
                    let request = read(&stream);
                    shared.1.lock().unwrap().push(request.clone());
                    let (status, body) = shared.0(&request);
                    let body = body.as_str().map_or_else(|| body.to_string(), str::to_owned);
                    let size = body.len();
                    write!(stream, "HTTP/1.1 {status} X\r\nContent-Length: {size}\r\n\r\n{body}")
                });
            }
        });
        Self { url, requests }
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }
}

fn read(stream: &TcpStream) -> Request {
    let mut reader = BufReader::new(stream);
    let lines = reader.by_ref().lines().map(Result::unwrap);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let header = |wanted: &str| {
        let mut fields = head.iter().filter_map(|line| line.split_once(": "));
        fields.find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map_or("", |(_, value)| value)
    };
    let mut body = vec![0; header("content-length").parse().unwrap_or(0)];
    reader.read_exact(&mut body).unwrap();
    Request {
        path: head[0].split(' ').nth(1).unwrap().to_owned(),
        authorization: header("authorization").to_owned(),
        body: serde_json::from_slice(&body).unwrap_or_default(),
    }
}

pub const END: u32 = 0;
pub const A: u32 = 1;
pub const B: u32 = 2;
pub const C: u32 = 3;
pub const SPACE_A: u32 = 5;
pub const SPACE_B: u32 = 6;
pub const AB: u32 = 7;
/// The two bytes of "é".
pub const ACUTE: [u32; 2] = [8, 9];

/// Like Llama 2's: it drops a text's first space, and falls back to bytes.
pub fn spelling() -> Spelling {
    let tokens = ["</s>", "a", "b", "c", "▁", "▁a", "▁b", "ab", "<0xC3>", "<0xA9>", "<0x63>", "\n"];
    let vocab: serde_json::Map<_, _> =
        (0..).zip(tokens).map(|(i, t)| (t.into(), json!(i))).collect();
    let replace = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let tokenizer = json!({
        "added_tokens": [{"id": END, "content": "</s>", "special": true, "single_word": false,
            "lstrip": false, "rstrip": false, "normalized": false}],
        "normalizer": {"type": "Sequence",
            "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace(" ", "▁")]},
        "decoder": {"type": "Sequence", "decoders": [replace("▁", " "), {"type": "ByteFallback"},
            {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
        "model": {"type": "BPE", "vocab": vocab, "merges": ["▁ a", "▁ b", "a b"],
            "byte_fallback": true},
    });
    Spelling::new(tokenizer.to_string().parse().unwrap())
}

/// Byte-level, like Llama 3's: the three bytes of "中", then "ä" and "c".
pub fn byte_level_spelling() -> Spelling {
    let vocab = json!({"a": 0, "Ġ": 1, "ä": 2, "¸": 3, "Ń": 4, "Ã¤": 5, "c": 6});
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    let tokenizer = json!({"pre_tokenizer": byte_level, "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": []}});
    Spelling::new(tokenizer.to_string().parse().unwrap())
}
