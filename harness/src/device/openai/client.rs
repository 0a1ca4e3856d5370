//! JSON over HTTP, with bounded retries and waits that Ctrl-C can end.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use serde_json::Value;
use ureq::Agent;

use super::address::{Address, KEY_VARIABLE};
use crate::data::api::json;
use crate::data::{Failure, FailureKind};
use crate::support::{Result, http, interrupt};

pub const ATTEMPTS: u32 = 5;
const ATTEMPTS_AFTER_TIMEOUTS: u32 = 2;
const FIRST_PAUSE: Duration = Duration::from_millis(if cfg!(test) { 1 } else { 500 });
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(50);
const INVALID_TEXT: &str = "Failed to parse input";
const LARGEST_REPLY: u64 = 512 << 20;

pub struct Client {
    pub address: Address,
    agent: Agent,
}

/// A request that failed for good.
#[derive(Debug)]
pub struct Refusal {
    /// The HTTP status, if the server gave one.
    pub status: Option<u16>,
    pub failure: Failure,
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        refusal.failure
    }
}

impl Refusal {
    /// The server has NaN logprobs, and its JSON encoder will not write them.
    pub fn is_nan(&self) -> bool {
        self.status.is_some_and(|status| status >= 400) && refuses_nan(&self.failure.message)
    }

    /// The server has made NaN or, as llama.cpp says, bytes that are no UTF-8, and will not send them.
    pub fn is_of_output(&self) -> bool {
        self.is_nan() || self.status == Some(500) && self.failure.message.contains(INVALID_TEXT)
    }

    /// The server works, and will not do what was asked.
    pub fn is_of_request(&self) -> bool {
        matches!(self.status, Some(400 | 422 | 501)) && !self.is_nan()
    }
}

/// From Python 3.12 the message ends with the value, and minus infinity is no fault.
fn refuses_nan(said: &str) -> bool {
    let found = said.split_once("Out of range float values are not JSON compliant");
    found.is_some_and(|(_, value)| !value.starts_with(": -inf"))
}

struct Response {
    status: u16,
    retry_after: Option<Duration>,
    body: String,
}

impl Client {
    pub fn new(address: Address) -> Self {
        let mut config = http::agent()
            // Credentials go to the address that the user gave, and nowhere else.
            .max_redirects(0)
            // Servers drop idle connections while the longest row of a batch finishes.
            .max_idle_connections(0);
        if address.is_loopback() {
            config = config.proxy(None);
        }
        Self { address, agent: config.build().into() }
    }

    /// A POST if there is a `body`, and otherwise a GET.
    pub fn call(&self, path: &str, body: Option<&Value>, seconds: u64) -> Result<Value, Refusal> {
        let (mut attempt, mut timeouts) = (0, 0);
        loop {
            attempt += 1;
            let result = self.attempt(path, body, seconds).ok_or_else(interrupted)?;
            let (passing, pause) = match &result {
                Ok(Response { status, retry_after, body }) => {
                    let is_lasting = refuses_nan(body) || body.contains(INVALID_TEXT);
                    (matches!(status, 408 | 429 | 500 | 502..) && !is_lasting, *retry_after)
                }
                Err(ureq::Error::Timeout(_)) => {
                    timeouts += 1;
                    (timeouts < ATTEMPTS_AFTER_TIMEOUTS, None)
                }
                Err(error) => (matches!(error, ureq::Error::Io(_)) && !is_absent(error), None),
            };
            if !passing || attempt == ATTEMPTS {
                return self.conclude(path, result, attempt, seconds);
            }
            let pause = pause.unwrap_or(FIRST_PAUSE * (1 << (attempt - 1))).min(LONGEST_PAUSE);
            let until = Instant::now() + pause;
            while Instant::now() < until && !interrupt::requested() {
                std::thread::sleep(POLL.min(pause));
            }
        }
    }

    /// Of one short GET, if anything answers it.
    pub fn status(&self, path: &str) -> Option<u16> {
        Some(self.attempt(path, None, 5)?.ok()?.status)
    }

    /// One try at a page that is not JSON.
    pub fn text(&self, path: &str, seconds: u64) -> Option<String> {
        self.attempt(path, None, seconds)?.ok().filter(|it| it.status == 200).map(|it| it.body)
    }

    /// `None` on Ctrl-C, which leaves the blocked thread to end with the process.
    fn attempt(
        &self,
        path: &str,
        body: Option<&Value>,
        seconds: u64,
    ) -> Option<Result<Response, ureq::Error>> {
        interrupt::check().ok()?;
        let mut request = ureq::http::Request::builder().uri(self.address.url(path));
        if let Some(authorization) = &self.address.authorization {
            request = request.header("Authorization", authorization);
        }
        let (agent, body) = (self.agent.clone(), body.map(Value::to_string));
        let limit = Duration::from_secs(seconds.min(u32::MAX.into()));
        let (sender, receiver) = mpsc::channel();
        std::thread::spawn(move || {
            sender.send(match body {
                Some(body) => {
                    let request = request.method("POST").header("Content-Type", "application/json");
                    exchange(&agent, request.body(body), limit)
                }
                None => exchange(&agent, request.body(()), limit),
            })
        });
        loop {
            match receiver.recv_timeout(POLL) {
                Ok(result) => return Some(result),
                Err(RecvTimeoutError::Timeout) => interrupt::check().ok()?,
                Err(_) => return Some(Err(ureq::Error::ConnectionFailed)),
            }
        }
    }

    fn conclude(
        &self,
        path: &str,
        result: Result<Response, ureq::Error>,
        attempts: u32,
        seconds: u64,
    ) -> Result<Value, Refusal> {
        let status = result.as_ref().ok().map(|response| response.status);
        let quote = |body: &str| self.address.scrub(body).trim().chars().take(400).collect();
        let (kind, what, remedy): (_, String, String) = match result {
            Ok(Response { status: 200..300, body, .. }) => match json::body(&body) {
                Some(json) => return Ok(json),
                None => (
                    FailureKind::Protocol,
                    format!("did not answer in JSON: {}", quote(&body)),
                    "check that --url is an OpenAI-compatible server".into(),
                ),
            },
            Ok(Response { status, body, .. }) => {
                let said: String = quote(&body);
                let (kind, remedy) = diagnose(status, &said);
                (kind, format!("answered {status}: {said}"), remedy)
            }
            Err(error) if is_absent(&error) => (
                FailureKind::Missing,
                format!("cannot be reached: {}", quote(&error.to_string())),
                "check --url, and that the server is running".into(),
            ),
            Err(ureq::Error::Timeout(_)) => (
                FailureKind::Hang,
                format!("gave no answer in {seconds} s"),
                "if the server is only slow, raise --timeout".into(),
            ),
            Err(error) => (
                FailureKind::Crash,
                format!("failed: {}", quote(&error.to_string())),
                "check --url and the server's log".into(),
            ),
        };
        let tries = if attempts > 1 { format!(" ({attempts} attempts)") } else { String::new() };
        let message = format!("{}{path} {what}{tries}", self.address.root);
        Err(Refusal { status, failure: Failure::with_remedy(kind, message, remedy) })
    }
}

fn exchange<B: ureq::AsSendBody>(
    agent: &Agent,
    request: ureq::http::Result<ureq::http::Request<B>>,
    limit: Duration,
) -> Result<Response, ureq::Error> {
    let request = agent.configure_request(request?).timeout_global(Some(limit)).build();
    let mut response = agent.run(request)?;
    let retry_after = response.headers().get("Retry-After");
    let retry_after = retry_after.and_then(|value| value.to_str().ok()?.parse().ok());
    let body = response.body_mut().with_config().limit(LARGEST_REPLY).read_to_vec()?;
    Ok(Response {
        status: response.status().as_u16(),
        retry_after: retry_after.map(Duration::from_secs),
        body: String::from_utf8_lossy(&body).into_owned(),
    })
}

fn is_absent(error: &ureq::Error) -> bool {
    use std::io::ErrorKind::{ConnectionRefused, HostUnreachable, NetworkUnreachable};
    match error {
        ureq::Error::Io(error) => {
            matches!(error.kind(), ConnectionRefused | HostUnreachable | NetworkUnreachable)
        }
        ureq::Error::Timeout(stage) => *stage == ureq::Timeout::Connect,
        _ => matches!(error, ureq::Error::HostNotFound | ureq::Error::ConnectionFailed),
    }
}

fn diagnose(status: u16, said: &str) -> (FailureKind, String) {
    let (kind, remedy) = match status {
        401 | 403 => {
            return (FailureKind::Missing, format!("set this server's key in {KEY_VARIABLE}"));
        }
        300..=399 => (FailureKind::Missing, "give the final address in --url"),
        404 | 405 => (FailureKind::Missing, "check --url and --served-model"),
        429 => (FailureKind::Crash, "use a smaller --batch, or raise the server's rate limit"),
        500.. if said.to_lowercase().contains("out of memory") => {
            (FailureKind::OutOfMemory, "use a smaller --batch or fewer --steps")
        }
        // llama-server's slots share one context, unless it is told how many there are.
        500.. if said.contains("Context size has been exceeded") => (
            FailureKind::OutOfMemory,
            "the rows in flight share the server's context: raise its -c, or lower --batch or --seq-len",
        ),
        500.. => (FailureKind::Crash, "read the server's log"),
        _ => (FailureKind::Protocol, "the server must take token ids, and rows of this length"),
    };
    (kind, remedy.into())
}

fn interrupted() -> Refusal {
    Refusal { status: None, failure: crate::support::Error::Interrupted.into() }
}
