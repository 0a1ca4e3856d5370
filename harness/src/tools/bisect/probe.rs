//! Installs one version, sets it up and tests it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use crate::data::Description;
use serde::{Deserialize, Serialize};

use super::environment::{self, Environment, Spec};
use super::process::{self, Ended};
use super::reading::{Attempt, Hunt};
use super::{Plan, Test, settings, template};
use crate::data::{Failure, Finding};
use crate::support::{Error, Result, escape, files, secrets};

pub const SCENARIO: &str = "scenario.toml";
const GOOD_RECORDING: &str = "good";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Probe {
    pub version: String,
    /// The package that was taken from a neighbouring version, and that version.
    pub swapped: Option<String>,
    pub swapped_from: Option<String>,
    pub environment: Option<Environment>,
    pub attempts: Vec<Attempt>,
}

/// A package in the build that another version has.
#[derive(Clone, Copy)]
pub struct Borrowed<'a> {
    pub package: &'a str,
    pub from: &'a str,
}

/// The part of `report.json` that a search reads.
#[derive(Default, Deserialize)]
struct Report {
    findings: Vec<Finding>,
    errors: Vec<Failure>,
    #[serde(default)]
    backend: Description,
}

pub struct Prober<'a> {
    pub plan: &'a Plan,
    pub version: &'a str,
    pub options: &'a [String],
    /// The search's folder, as an absolute path.
    pub root: &'a Path,
    /// This probe's folder, relative to `root`.
    pub folder: &'a str,
}

impl Prober<'_> {
    pub fn probe(&self, spec: Option<&Spec>, swapped: Option<Borrowed>) -> Result<Probe> {
        let mut probe = Probe {
            version: self.version.to_owned(),
            swapped: swapped.map(|it| it.package.into()),
            swapped_from: swapped.map(|it| it.from.into()),
            environment: None,
            attempts: Vec::new(),
        };
        if let Some(spec) = spec {
            let log = self.file("install.log");
            probe.environment =
                environment::provide(spec, &self.plan.indexes, &self.root.join(&log))?;
            if probe.environment.is_none() {
                let account = format!("cannot be installed{}", self.complaint(&log));
                probe.attempts.push(Attempt { account, log: Some(log), ..Attempt::default() });
                return Ok(probe);
            }
        }
        let environment = probe.environment.as_ref();
        if let (Test::Scenario { text, .. }, Some(settings)) =
            (&self.plan.test, &self.plan.settings)
        {
            files::write(&self.scenario(), settings.scenario(text, self.options)?.as_bytes())?;
        }

        // What the set-up leaves running, such as a server, lives until the test has ended.
        let mut _set_up = None;
        if let Some(setup) = &self.plan.setup {
            let log = self.file("setup.log");
            let path = self.root.join(&log);
            let mut command = self.shell(setup, environment, &self.root.join(self.folder));
            let mut running = process::start(&mut command, &path, &path)?;
            let ended = running.finish(self.limit())?;
            if ended != Ended::Exited(0) {
                drop(running);
                let account = format!("the set-up {ended}{}", self.complaint(&log));
                probe.attempts.push(Attempt { account, log: Some(log), ..Attempt::default() });
                return Ok(probe);
            }
            _set_up = Some(running);
        }
        if self.plan.hunt == Hunt::Setup {
            probe.attempts.push(Attempt {
                installed: true,
                account: "installs".into(),
                ..Attempt::default()
            });
            return Ok(probe);
        }
        let is_good_end = self.plan.recorded_end().is_some_and(|it| it.version == self.version);
        if let Test::Scenario { arguments, .. } = &self.plan.test
            && is_good_end
            && swapped.is_none()
        {
            let (out, log) =
                (self.root.join(GOOD_RECORDING), self.root.join(self.file("record.log")));
            // The result is ignored, since the test that follows reports any failure of this
            // recording.
            let mut record = self.run_command("record", arguments, environment, &out)?;
            process::run(&mut record, &log, &log, self.limit())?;
        }
        for number in 1..=self.plan.repeat {
            probe.attempts.push(self.attempt(environment, number)?);
        }
        Ok(probe)
    }

    fn attempt(&self, environment: Option<&Environment>, number: usize) -> Result<Attempt> {
        let name = if number == 1 { "run".to_owned() } else { format!("run-{number}") };
        let (run, log) = (self.file(&name), self.file(&format!("{name}.log")));
        let (out, log_path) = (self.root.join(&run), self.root.join(&log));
        let mut command = match &self.plan.test {
            Test::Command(test) => self.shell(test, environment, &out),
            Test::Scenario { arguments, .. } => {
                self.run_command("run", arguments, environment, &out)?
            }
        };
        // The user's test gets an empty compile cache: a graph from another probe would hide this
        // compiler's behaviour.
        let graphs = tempfile::tempdir_in(self.root.join(self.folder))
            .map_err(|e| Error::file("write in", self.root, &e))?;
        if self.plan.is_sdk() && matches!(self.plan.test, Test::Command(_)) {
            command.env("NEURON_COMPILE_CACHE_URL", graphs.path());
        }
        let ended = process::run(&mut command, &log_path, &log_path, self.limit())?;

        let report = files::read_versioned::<Report>(&out.join("report.json"), 1).ok();
        let is_ours = matches!(self.plan.test, Test::Scenario { .. });
        // Bad input stops the search, unless it may be due to this probe's options or container
        // alone.
        let is_fixed = self.plan.container.is_none() && self.plan.settings.is_none();
        if is_ours && is_fixed && ended == Ended::Exited(2) {
            return Err(Error::input(
                format!("the scenario cannot be run{}", self.complaint(&log)),
                format!("see {}", log_path.display()),
            ));
        }
        let exit = match ended {
            // If our run wrote no report, the exit code comes from whatever kept it from starting.
            Ended::Exited(code) if !is_ours || report.is_some() => Some(code),
            _ => None,
        };
        let report_path = report.is_some().then(|| format!("{run}/report.json"));
        let Report { findings, errors: failures, mut backend } = report.unwrap_or_default();
        let account = match (findings.first(), failures.first(), exit) {
            (Some(finding), ..) => finding.summary.clone(),
            (None, Some(failure), _) => failure.message.lines().next().unwrap_or_default().into(),
            (None, None, Some(0)) if report_path.is_some() => "within rounding noise".into(),
            (None, None, Some(0 | 1)) => format!("the test {ended}"),
            _ => format!("the test {ended}{}", self.complaint(&log)),
        };
        let failures = failures.iter().map(|failure| failure.kind).collect();
        Ok(Attempt {
            installed: true,
            exit,
            account,
            findings,
            failures,
            log: Some(log),
            report: report_path,
            stack: backend.facts.remove("stack"),
        })
    }

    fn run_command(
        &self,
        verb: &str,
        arguments: &[String],
        environment: Option<&Environment>,
        out: &Path,
    ) -> Result<Command> {
        let program =
            std::env::current_exe().map_err(|e| Error::file("find", Path::new("logitdiff"), &e))?;
        let mut command = match &self.plan.container {
            Some(prefix) => {
                let prefix = prefix.trim_end().replace("{mounts}", &mounts(&program, self.root));
                let mut command = self.shell(&format!("{prefix} \"$@\""), None, out);
                command.arg(program);
                command
            }
            None => Command::new(program),
        };
        command.arg(verb).arg(self.scenario()).args(arguments).arg("--out").arg(out);
        if self.plan.against_good {
            command.arg("--against").arg(self.root.join(GOOD_RECORDING));
        }
        let own = self.plan.candidates.iter().find(|it| it.version == self.version);
        command.args(own.and_then(|it| it.stack).map(|stack| format!("--stack={stack}")));
        if let Some(environment) = environment {
            environment.activate(command.arg("--python").arg(environment.python()));
        }
        // The saved scenario has placeholders for secrets.
        command.env("LOGITDIFF_VERSION", self.version).envs(secrets::variables());
        Ok(command)
    }

    fn shell(&self, text: &str, environment: Option<&Environment>, out: &Path) -> Command {
        let python = environment.map_or_else(|| PathBuf::from("python3"), Environment::python);
        let (out, python) = (out.to_string_lossy(), python.to_string_lossy());
        let values = [("version", self.version), ("out", &out), ("python", &python)];
        let words = self.plan.settings.as_ref().map(|_| settings::words(self.options));
        let mut command = template::command(text, &values, words.as_deref());
        if let Some(environment) = environment {
            environment.activate(&mut command);
        }
        command
    }

    /// Each set of options has a scenario of its own.
    fn scenario(&self) -> PathBuf {
        let folder = if self.plan.settings.is_some() { self.folder } else { "" };
        self.root.join(folder).join(SCENARIO)
    }

    /// What to type to make this probe again.
    pub fn commands(&self) -> Vec<String> {
        let words = settings::words(self.options);
        let filled = |text: &String| {
            let [quoted, apart] = [&[words.join(" ")], &words[..]].map(escape::shell_command);
            let text = text.replace(&format!("\"{}\"", settings::PLACEHOLDER), &quoted);
            text.replace(settings::PLACEHOLDER, &apart)
                .replace("{out}", "again")
                .replace("{python}", "python3")
        };
        let test = match &self.plan.test {
            Test::Command(test) => filled(test),
            Test::Scenario { arguments, .. } => {
                let [scenario, good] = [self.scenario(), self.root.join(GOOD_RECORDING)]
                    .map(|path| path.display().to_string());
                let against = self.plan.against_good.then(|| format!("--against={good}"));
                let start = ["logitdiff".into(), "run".into(), scenario];
                escape::shell_command(&[&start[..], arguments, against.as_slice()].concat())
            }
        };
        let commands = self.plan.setup.iter().map(filled).chain([test]);
        commands.map(|command| secrets::redact(&command)).collect()
    }

    fn file(&self, name: &str) -> String {
        format!("{}/{name}", self.folder)
    }

    fn limit(&self) -> Duration {
        self.plan.timeout.map_or(Duration::MAX, Duration::from_secs)
    }

    /// The end of a log, from its last error on, formatted to follow a sentence.
    fn complaint(&self, log: &str) -> String {
        let tail = crate::support::log::tail(&self.root.join(log), 0);
        let lines: Vec<_> = tail.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        let error =
            lines.iter().rposition(|line| line.starts_with("error:") || line.starts_with('×'));
        let from = error.unwrap_or(lines.len().saturating_sub(1));
        let text = lines[from..].join(" ");
        let text: String = text.trim_start_matches("error: ").chars().take(300).collect();
        if text.is_empty() { text } else { format!(": {text}") }
    }
}

/// Docker or Podman options that give a container this binary, the search's folder, the caches and
/// the scenario's secrets.
fn mounts(program: &Path, root: &Path) -> String {
    let here = std::env::current_dir().unwrap_or_else(|_| root.to_owned());
    let cache = files::cache_dir();
    let hub = crate::model::hub_cache();
    let mut paths = vec![program, root, &here, &cache, &hub];
    paths.retain(|path| path.exists() || std::fs::create_dir_all(path).is_ok());
    paths.sort();
    paths.dedup();
    let mut words: Vec<_> =
        paths.iter().map(|path| format!("--volume={0}:{0}", path.display())).collect();
    words.push(format!("--workdir={}", here.display()));
    words.push(format!("--env=XDG_CACHE_HOME={}", cache.parent().unwrap_or(&cache).display()));
    words.push(format!("--env=HF_HUB_CACHE={}", hub.display()));
    let scenario = std::fs::read_to_string(root.join(SCENARIO)).unwrap_or_default();
    words.extend(secrets::named_in(&scenario).map(|name| format!("--env={name}")));
    escape::shell_command(&words)
}
