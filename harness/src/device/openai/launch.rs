//! A server that we start for one model, and stop again.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use super::client::Client;
use crate::data::Setup;
use crate::support::{Error, Result, child::Group, log::Log, secrets};

const POLL: Duration = Duration::from_millis(100);
const SECONDS_TO_LOAD: u64 = 1800;
const TAIL_LINES: usize = 12;

/// Dropping it stops the server and all that it started.
pub struct Launched {
    group: Group,
    log: Log,
}

impl Launched {
    /// Runs `template`, in which `{model}` is the model's folder, and waits until it answers.
    pub fn start(template: &str, setup: &Setup, client: &Client) -> Result<Self> {
        let folder = std::path::absolute(&setup.model_dir).unwrap_or(setup.model_dir.clone());
        let words = shlex::split(template).unwrap_or_default();
        let mut words = words.iter().map(|it| it.replace("{model}", &folder.to_string_lossy()));
        let program = words.next().ok_or_else(|| {
            let example = "for example --server-command 'vllm serve {model}'";
            Error::input("--server-command is empty or has an unclosed quote", example)
        })?;
        let url = &client.address.root;
        if client.status("/v1/models").is_some() {
            return Err(Error::input(
                format!("a server answers at {url} before --server-command has run"),
                "stop it, or choose another port",
            ));
        }
        let path = setup.run_dir.join("logs/server.log");
        let log = Log::new(&path);
        let mut command = Command::new(&program);
        command.args(words).stdin(Stdio::null()).stdout(log.pipe()?).stderr(log.pipe()?);
        let group = Group::spawn(&mut command).map_err(|error| {
            Error::backend(format!("cannot run {program}: {error}"), "check --server-command")
        })?;
        drop(command);
        let (mut server, start) = (Self { group, log }, Instant::now());
        let limit = setup.options.get("timeout").unwrap_or(SECONDS_TO_LOAD);
        // Servers answer 503 while they load.
        while client.status("/v1/models").is_none_or(|status| status >= 500) {
            let (what, remedy) = match server.group.wait(POLL)? {
                Some(status) => (format!("ended with {status}"), format!("see {}", path.display())),
                None if start.elapsed().as_secs() < limit => continue,
                None => (
                    format!("did not answer at {url} in {limit} s"),
                    "check --url, or raise --timeout".into(),
                ),
            };
            return Err(Error::backend(
                format!("the server {what}{}", server.last_words()),
                remedy,
            ));
        }
        Ok(server)
    }

    /// The first line near the end of its output that speaks of an error, or else the last.
    fn last_words(&mut self) -> String {
        self.group.stop();
        let tail = secrets::redact(&self.log.tail());
        let lines: Vec<&str> = tail.lines().map(str::trim).filter(|it| !it.is_empty()).collect();
        let last = &lines[lines.len().saturating_sub(TAIL_LINES)..];
        let is_error =
            |line: &&&str| line.to_lowercase().contains("error") && !line.starts_with("raise");
        last.iter().find(is_error).or(last.last()).map_or(String::new(), |line| format!(": {line}"))
    }
}
