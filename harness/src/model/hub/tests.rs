//! The client against a Hub on loopback, which serves a tiny model.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::{Arc, Mutex};

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use tempfile::TempDir;

use super::*;
use crate::support::Silent;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const WEIGHTS: &str = "model.safetensors";

#[derive(Clone, Debug)]
struct Request {
    is_get: bool,
    path: String,
    start: usize,
    is_authorised: bool,
}

struct Reply {
    status: u16,
    headers: Vec<(&'static str, String)>,
    body: Vec<u8>,
}

struct Mock {
    hub: Hub,
    requests: Arc<Mutex<Vec<Request>>>,
    weights: Vec<u8>,
    _dir: TempDir,
}

impl Request {
    fn gets_weights(&self) -> bool {
        self.is_get && self.path.ends_with(WEIGHTS)
    }
}

impl Reply {
    fn bare(status: u16, name: &'static str, value: &str) -> Self {
        Self { status, headers: vec![(name, value.into())], body: Vec::new() }
    }

    /// What a sound Hub answers.
    fn to(request: &Request, model: &Path) -> Self {
        let name = request.path.rsplit('/').next().unwrap();
        let Ok(file) = std::fs::read(model.join(name)) else {
            let mut absent = Self::bare(404, "x-error-code", "EntryNotFound");
            absent.headers.push(("x-repo-commit", COMMIT.into()));
            return absent;
        };
        let object = [format!("blob {}\0", file.len()).as_bytes(), &file].concat();
        let hash = match name {
            WEIGHTS => digest(&SHA256, &file),
            _ => digest(&SHA1_FOR_LEGACY_USE_ONLY, &object),
        };
        let etag: String = hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        let (start, size) = (request.start, file.len());
        let headers = vec![
            ("x-repo-commit", COMMIT.into()),
            ("etag", format!("\"{etag}\"")),
            ("content-length", (size - start).to_string()),
            ("content-range", format!("bytes {start}-{}/{size}", size - 1)),
        ];
        let body = if request.is_get { file[start..].to_vec() } else { Vec::new() };
        Self { status: if start > 0 { 206 } else { 200 }, headers, body }
    }
}

impl Mock {
    /// `change` sees the requests so far, the last of which it answers, and the sound reply.
    fn new(change: impl Fn(&[Request], &mut Reply) + Send + 'static) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let model = dir.path().join("model");
        crate::model::tiny::write(&model, "llama", 0).unwrap();
        let weights = std::fs::read(model.join(WEIGHTS)).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Hub {
            endpoint: format!("http://{}", listener.local_addr().unwrap()),
            cache: dir.path().join("cache"),
            token: Some("hf_mock".into()),
            offline: false,
            agent: agent(Duration::from_secs(30)).proxy(None).build().new_agent(),
        };
        let requests = Arc::new(Mutex::new(Vec::new()));
        let seen = requests.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map(Result::unwrap);
                let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
                let field = |name| head.iter().find_map(|line| line.strip_prefix(name));
                let request = Request {
                    is_get: head[0].starts_with("GET"),
                    path: head[0].split(' ').nth(1).unwrap().into(),
                    start: field("range: bytes=")
                        .map_or(0, |it| it.trim_end_matches('-').parse().unwrap()),
                    is_authorised: field("authorization: ") == Some("Bearer hf_mock"),
                };
                let mut reply = Reply::to(&request, &model);
                let mut seen = seen.lock().unwrap();
                seen.push(request);
                change(&seen, &mut reply);
                let headers: String =
                    reply.headers.iter().map(|(n, v)| format!("{n}: {v}\r\n")).collect();
                let head =
                    format!("HTTP/1.1 {} X\r\n{headers}connection: close\r\n\r\n", reply.status);
                let _ = stream.write_all(&[head.as_bytes(), &reply.body].concat());
            }
        });
        Self { hub, requests, weights, _dir: dir }
    }

    /// Checks the weights if it succeeds.
    fn fetch(&self) -> Result<(), String> {
        let snapshot = self
            .hub
            .fetch("org/model", None, Wanted::Everything, &Silent)
            .map_err(|e| e.to_string())?;
        assert_eq!(snapshot.commit, COMMIT);
        assert!(std::fs::read(snapshot.dir.join(WEIGHTS)).unwrap() == self.weights);
        Ok(())
    }

    /// Where each download of the weights was asked to start.
    fn starts(&self) -> Vec<usize> {
        let requests = self.requests.lock().unwrap();
        requests.iter().filter(|it| it.gets_weights()).map(|it| it.start).collect()
    }
}

/// Which download of the weights, from 1, the last request is.
fn download(requests: &[Request]) -> Option<usize> {
    requests.last()?.gets_weights().then(|| requests.iter().filter(|it| it.gets_weights()).count())
}

#[test]
fn a_model_is_downloaded_once_into_the_standard_layout() {
    let mut mock = Mock::new(|_, _| {});
    mock.fetch().unwrap();
    mock.fetch().unwrap();
    let repo = mock.hub.cache.join("models--org--model");
    assert_eq!(std::fs::read_to_string(repo.join("refs/main")).unwrap(), COMMIT);
    assert!(
        repo.join("snapshots")
            .join(COMMIT)
            .join(WEIGHTS)
            .read_link()
            .unwrap()
            .starts_with("../../blobs")
    );
    mock.hub.offline = true;
    mock.fetch().unwrap();
    assert_eq!(mock.starts(), [0]);
}

#[test]
fn a_failing_hub_is_tried_a_bounded_number_of_times() {
    for (failures, succeeds) in [(ATTEMPTS as usize - 1, true), (ATTEMPTS as usize, false)] {
        let mock = Mock::new(move |seen, reply| {
            if seen.len() <= failures {
                *reply = Reply::bare(503, "content-length", "0");
            }
        });
        assert_eq!(mock.fetch().is_ok(), succeeds);
    }
}

#[test]
fn a_cut_download_goes_on_for_as_long_as_it_gains() {
    let mock = Mock::new(|seen, reply| {
        if download(seen).is_some_and(|number| number <= 5) {
            reply.body.truncate(1000);
        }
    });
    mock.fetch().unwrap();
    assert_eq!(mock.starts(), [0, 1000, 2000, 3000, 4000, 5000]);
}

#[test]
fn a_later_command_goes_on_too() {
    let mock = Mock::new(|seen, reply| match download(seen) {
        Some(1) => reply.body.truncate(1000),
        Some(2..=4) => *reply = Reply::bare(503, "content-length", "0"),
        _ => {}
    });
    assert!(mock.fetch().unwrap_err().contains("HTTP status 503"));
    mock.fetch().unwrap();
    assert_eq!(mock.starts().last(), Some(&1000));
}

#[test]
fn a_server_that_ignores_ranges_is_read_from_the_start() {
    let whole = Mutex::new(Vec::new());
    let mock = Mock::new(move |seen, reply| match download(seen) {
        Some(1) => *whole.lock().unwrap() = std::mem::replace(&mut reply.body, vec![0; 1000]),
        Some(_) => {
            *reply = Reply { status: 200, headers: vec![], body: whole.lock().unwrap().clone() }
        }
        None => {}
    });
    mock.fetch().unwrap();
    assert_eq!(mock.starts(), [0, 1000]);
}

#[test]
fn a_file_with_the_wrong_hash_is_never_kept() {
    for name in [WEIGHTS, "tokenizer.json"] {
        let mock = Mock::new(move |seen, reply| {
            if seen.last().is_some_and(|it| it.is_get && it.path.ends_with(name)) {
                reply.body[500] ^= 1;
            }
        });
        assert!(mock.fetch().unwrap_err().contains(&format!("{name} does not have the hash")));
        assert!(
            !mock.hub.cache.join("models--org--model/snapshots").join(COMMIT).join(name).exists()
        );
    }
}

#[test]
fn redirects_are_followed_and_the_token_stays_with_the_hub() {
    let storage = Mock::new(|_, _| {});
    let elsewhere = format!("{}/{WEIGHTS}", storage.hub.endpoint.replace("127.0.0.1", "localhost"));
    let mock = Mock::new(move |seen, reply| {
        let Request { path, .. } = seen.last().unwrap();
        if let Some(rest) = path.strip_prefix("/org/model/") {
            *reply = Reply::bare(307, "location", &format!("/org/renamed/{rest}"));
        } else if path.ends_with(WEIGHTS) {
            let [_, etag, size, _] = &reply.headers[..] else { unreachable!() };
            let linked = [("x-linked-etag", etag.1.clone()), ("x-linked-size", size.1.clone())];
            *reply = Reply::bare(302, "location", &elsewhere);
            reply.headers.extend(linked);
        }
    });
    mock.fetch().unwrap();
    assert!(mock.requests.lock().unwrap().iter().all(|request| request.is_authorised));
    let outside = storage.requests.lock().unwrap();
    assert!(outside.len() == 1 && !outside[0].is_authorised, "{outside:?}");
}

#[test]
fn a_gated_model_needs_a_token_until_it_is_cached() {
    let mut mock = Mock::new(|seen, reply| {
        if !seen.last().unwrap().is_authorised {
            *reply = Reply::bare(401, "x-error-code", "GatedRepo");
        }
    });
    let token = mock.hub.token.take();
    assert_eq!(mock.fetch().unwrap_err(), "the model org/model is gated");
    mock.hub.token = token;
    mock.fetch().unwrap();
    mock.hub.token = None;
    mock.fetch().unwrap();
}

#[test]
fn a_rate_limit_is_waited_out_unless_it_is_long() {
    let limited = |name, value: &'static str| {
        let mock = Mock::new(move |seen, reply| {
            if seen.len() <= 4 || download(seen) == Some(1) {
                *reply = Reply::bare(429, name, value);
            }
        });
        mock.fetch()
    };
    limited("ratelimit", r#""resolvers";r=0;t=55"#).unwrap();
    limited("retry-after", "2").unwrap();
    for (name, value) in [("ratelimit", r#""api";r=0;t=100"#), ("retry-after", "4000000000")] {
        assert!(limited(name, value).unwrap_err().contains("limits this machine's requests"));
    }
}

#[test]
fn only_the_hubs_own_404_is_remembered() {
    let mock = Mock::new(|seen, reply| {
        let is_tokenizer = |request: &&Request| request.path.ends_with("/tokenizer.json");
        if seen.iter().find(is_tokenizer).is_some_and(|it| std::ptr::eq(it, &seen[seen.len() - 1]))
        {
            *reply = Reply::bare(404, "server", "proxy");
        }
    });
    mock.fetch().unwrap();
    mock.fetch().unwrap();
    let repo = mock.hub.cache.join("models--org--model");
    assert!(repo.join("snapshots").join(COMMIT).join("tokenizer.json").exists());
    let requests = mock.requests.lock().unwrap();
    for name in ["hf_quant_config", "chat_template", "preprocessor_config", "processor_config"] {
        let asked = requests.iter().filter(|it| it.path.ends_with(&format!("/{name}.json")));
        assert_eq!(asked.count(), 1, "{name}");
    }
}
