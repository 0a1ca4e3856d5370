//! One worker process: requests, time limits, and what its end means.

use std::io::{self, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use super::Launch;
use super::wire::{self, Described, Frame, Message, PROTOCOL, Phase, Request};
use crate::data::{Failure, FailureKind, Options, Outcome, Output, Setup};
use crate::support::{Progress, Result, Silent, child::Group, interrupt, log::Log, secrets};

const TAIL_LINES: usize = 25;
const POLL: Duration = Duration::from_millis(50);
const TIME_TO_EXIT: Duration = Duration::from_secs(10);
/// How long a dead worker's last message may take to arrive, when its children keep the pipe open.
const TIME_TO_DRAIN: Duration = Duration::from_secs(1);

pub struct Process {
    /// The versions and facts that the worker has sent so far.
    pub described: Described,
    /// A session was opened since the model was last unloaded.
    pub is_loaded: bool,
    name: String,
    group: Group,
    log: Log,
    /// Where standard error and stray output go. Each is dropped when its stream ends.
    outlets: [Weak<Outlet>; 2],
    /// Relative to `run_dir`.
    log_name: String,
    run_dir: PathBuf,
    requests: Sender<String>,
    frames: Receiver<Result<Frame, String>>,
    phase: Phase,
    options: Options,
    oom_kills_before: Option<u64>,
    failure: Option<Failure>,
}

/// A writer that can be exchanged while a thread writes to it.
struct Outlet(Mutex<Box<dyn Write + Send>>);

impl Outlet {
    fn new(writer: impl Write + Send + 'static) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Box::new(writer))))
    }

    fn redirect(&self, writer: impl Write + Send + 'static) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Box::new(writer);
    }
}

impl Write for &Outlet {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Process {
    /// Takes `idle`, or else a new process, through `start`. `log` is part of its log's name.
    pub fn start(launch: &Launch, setup: &Setup, log: &str, idle: Option<Self>) -> Outcome<Self> {
        let log = format!("logs/{}-{log}.log", launch.name);
        let mut process = match idle {
            Some(process) => process.reassigned(setup, log)?,
            None => Self::spawn(launch, setup, log)?,
        };
        let start = Request::Start {
            protocol: PROTOCOL,
            model: &setup.model,
            revision: setup.revision.as_deref(),
            model_dir: &setup.model_dir,
            vocabulary: setup.vocabulary,
            context: setup.context,
            dtype: setup.recipe.dtype,
            options: &launch.options,
        };
        match process.call(&start, &Silent)?.message {
            Message::Started { protocol: PROTOCOL } => Ok(process),
            Message::Started { protocol } => Err(process.violation(&format!(
                "speaks protocol {protocol}, and this logitdiff speaks {PROTOCOL}"
            ))),
            _ => Err(process.violation("did not answer `start` with `started`")),
        }
    }

    fn spawn(launch: &Launch, setup: &Setup, log_name: String) -> Outcome<Self> {
        let log = Log::new(&setup.run_dir.join(&log_name));
        let mut command = launch.command();
        let (errors, chatter) = (Outlet::new(log.writer()?), Outlet::new(log.writer()?));
        let outlets = [&errors, &chatter].map(Arc::downgrade);
        let (mut from, to) = io::pipe().map_err(|e| Failure::new(FailureKind::Crash, e))?;
        std::thread::spawn(move || io::copy(&mut from, &mut &*errors));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(to);
        let mut group = Group::spawn(&mut command).map_err(|error| {
            let message = format!("cannot run {}: {error}", launch.program.display());
            Failure::with_remedy(FailureKind::Missing, message, &launch.remedy)
        })?;
        let (Some(mut input), Some(output)) = group.take_pipes() else {
            unreachable!("both streams are piped")
        };
        // Either pipe can block for ever on a hung worker, so each has a thread.
        let (requests, pending) = mpsc::channel::<String>();
        std::thread::spawn(move || {
            pending.iter().try_for_each(|line| input.write_all(line.as_bytes()))
        });
        let (sender, frames) = mpsc::sync_channel(1);
        std::thread::spawn(move || {
            let mut output = BufReader::with_capacity(1 << 16, output);
            std::iter::from_fn(|| wire::read(&mut output, &mut &*chatter).transpose())
                .try_for_each(|frame| sender.send(frame).map_err(drop))
        });
        Ok(Self {
            described: Described::default(),
            is_loaded: false,
            name: launch.name.clone(),
            group,
            log,
            outlets,
            log_name,
            run_dir: setup.run_dir.clone(),
            requests,
            frames,
            phase: Phase::Launch,
            options: setup.options.clone(),
            oom_kills_before: oom_kills(),
            failure: None,
        })
    }

    fn reassigned(mut self, setup: &Setup, log_name: String) -> Outcome<Self> {
        self.log = Log::new(&setup.run_dir.join(&log_name));
        for outlet in self.outlets.iter().filter_map(Weak::upgrade) {
            outlet.redirect(self.log.writer()?);
        }
        (self.log_name, self.run_dir) = (log_name, setup.run_dir.clone());
        (self.described, self.options) = (Described::default(), setup.options.clone());
        // It may still be importing its libraries.
        self.phase = Phase::Load;
        Ok(self)
    }

    pub fn is_sound(&mut self) -> bool {
        self.failure.is_none() && self.group.status().is_none()
    }

    /// Later output is lost. A log that stayed empty is removed.
    pub fn end_log(&mut self) {
        self.outlets.iter().filter_map(Weak::upgrade).for_each(|it| it.redirect(io::sink()));
        let path = self.run_dir.join(std::mem::take(&mut self.log_name));
        if path.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.len() == 0) {
            let _ = std::fs::remove_file(path);
        }
    }

    pub fn kill(mut self) {
        self.group.stop();
    }

    /// Sends a request and waits for its reply. After a failure, every call repeats it.
    pub fn call(&mut self, request: &Request, progress: &dyn Progress) -> Outcome<Frame> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        self.send(request)?;
        self.is_loaded |= matches!(request, Request::Open(_));
        let mut heard = Instant::now();
        loop {
            let frame = self.receive(request.name(), heard)?;
            heard = Instant::now();
            if self.phase == Phase::Launch {
                self.phase = Phase::Run;
            }
            match frame.message {
                Message::Phase { phase, message } => {
                    if !message.is_empty() {
                        progress.begin(&message, 0);
                    }
                    self.phase = phase;
                }
                Message::Note { message } => progress.note(&message),
                Message::Description(mut more) => {
                    for (name, value) in more.versions.iter_mut().chain(&mut more.facts) {
                        *value = secrets::redact_value(name, value);
                    }
                    more.not_checked =
                        more.not_checked.iter().map(|gap| secrets::redact(gap)).collect();
                    self.described.extend(*more);
                }
                Message::Failure { kind, message, remedy } => {
                    // Only the user interrupts, and such a failure is never stored.
                    let kind =
                        if kind == FailureKind::Interrupted { FailureKind::Crash } else { kind };
                    self.close();
                    return Err(self.fail(kind, message, remedy));
                }
                _ => {
                    self.phase = Phase::Run;
                    return Ok(frame);
                }
            }
        }
    }

    /// Sends a request that `count` outputs answer.
    pub fn outputs(
        &mut self,
        request: &Request,
        count: usize,
        vocabulary: usize,
    ) -> Outcome<Vec<Output>> {
        let frame = self.call(request, &Silent)?;
        let outputs = match frame.message {
            Message::Outputs { rows } if rows.len() == count => {
                wire::outputs(rows, &frame.payload, vocabulary)
            }
            Message::Outputs { rows } => Err(format!("sent {} rows for {count}", rows.len())),
            _ => Err(format!("did not answer `{}` with `outputs`", request.name())),
        };
        outputs.map_err(|what| self.violation(&what))
    }

    /// `what` continues the sentence "the worker ...".
    pub fn violation(&mut self, what: &str) -> Failure {
        let remedy = "check the worker with `logitdiff conformance`";
        let message = format!("the {} worker {what}", self.name);
        self.fail(FailureKind::Protocol, message, Some(remedy.into()))
    }

    fn send(&self, request: &Request) -> Outcome<()> {
        let line = serde_json::to_string(request)
            .map_err(|e| Failure::new(FailureKind::Protocol, format!("cannot send this: {e}")))?;
        // A worker that no longer reads is found out by the wait for its reply.
        let _ = self.requests.send(line + "\n");
        Ok(())
    }

    fn receive(&mut self, request: &str, heard: Instant) -> Outcome<Frame> {
        loop {
            if interrupt::requested() {
                return Err(self.fail(FailureKind::Interrupted, "interrupted".into(), None));
            }
            let exited = self.group.status().is_some();
            match self.frames.recv_timeout(if exited { TIME_TO_DRAIN } else { POLL }) {
                Ok(frame) => return frame.map_err(|what| self.violation(&what)),
                Err(RecvTimeoutError::Timeout) if !exited => {}
                Err(_) => return Err(self.death(request)),
            }
            let (limit, flag) = self.limit();
            if heard.elapsed().as_secs() >= limit {
                let message =
                    format!("the {} worker hung: no answer to `{request}` in {limit} s", self.name);
                let remedy = format!("if it is only slow, raise {flag}");
                return Err(self.fail(FailureKind::Hang, message, Some(remedy)));
            }
        }
    }

    /// The seconds of silence that mean a hang, and the flag that sets them.
    fn limit(&self) -> (u64, &'static str) {
        let default = match self.phase {
            Phase::Compile => {
                return (
                    self.options.get("compile_timeout").unwrap_or(6 * 3600),
                    "--compile-timeout",
                );
            }
            Phase::Launch => 60,
            Phase::Load => 1800,
            Phase::Run => Options::DEFAULT_TIMEOUT,
        };
        (self.options.get("timeout").unwrap_or(default), "--timeout")
    }

    fn death(&mut self, request: &str) -> Failure {
        let status = match self.group.wait(TIME_TO_EXIT) {
            Ok(Some(status)) => status,
            Ok(None) => return self.violation("closed its output without answering"),
            Err(interrupted) => return interrupted.into(),
        };
        // A shell or a container in between reports a signal as 128 plus its number.
        let killed = status.signal() == Some(libc::SIGKILL) || status.code() == Some(137);
        let kind = match self.phase {
            _ if killed && oom_kills() > self.oom_kills_before => FailureKind::OutOfMemory,
            Phase::Launch if matches!(status.code(), Some(126 | 127)) => FailureKind::Missing,
            Phase::Compile => FailureKind::Compile,
            _ => FailureKind::Crash,
        };
        let message = format!("the {} worker {} during `{request}`", self.name, ending(status));
        self.fail(kind, message, None)
    }

    fn fail(&mut self, kind: FailureKind, message: String, remedy: Option<String>) -> Failure {
        self.group.stop();
        let remedy = remedy.or_else(|| {
            (kind == FailureKind::OutOfMemory)
                .then(|| "use a smaller --batch, fewer --steps or a 16-bit --dtype".into())
        });
        let (message, remedy) = (secrets::redact(&message), remedy.map(|it| secrets::redact(&it)));
        let log_tail = self.log_tail();
        let log = log_tail.is_some().then(|| self.log_name.clone());
        self.failure.insert(Failure { kind, message, remedy, log_tail, log }).clone()
    }

    fn log_tail(&mut self) -> Option<String> {
        // The thread that reads frames may be waiting to hand one over.
        self.frames = mpsc::channel().1;
        let text = self.log.tail();
        // A progress bar redraws its line after a carriage return.
        let lines = text.lines().filter_map(|line| line.trim_end().rsplit('\r').next());
        let lines: Vec<_> = lines.filter(|line| !line.is_empty()).collect();
        (!lines.is_empty()).then(|| lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n"))
    }

    /// Lets the worker free its device in its own way.
    pub fn close(&mut self) {
        if self.send(&Request::Close).is_ok() {
            // Dropping the sender closes the worker's input, once that line is written.
            self.requests = mpsc::channel().0;
            let _ = self.group.wait(TIME_TO_EXIT);
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.close();
        self.group.stop();
        self.log_tail();
        self.end_log();
    }
}

fn ending(status: ExitStatus) -> String {
    match (status.code(), status.signal().and_then(signal_hook::low_level::signal_name)) {
        (Some(code), _) => format!("exited with code {code}"),
        (None, Some(signal)) => format!("was killed by {signal}"),
        (None, None) => format!("ended with {status}"),
    }
}

/// How many processes Linux has killed for lack of memory since it booted.
fn oom_kills() -> Option<u64> {
    let counters = std::fs::read_to_string("/proc/vmstat").ok()?;
    counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}
