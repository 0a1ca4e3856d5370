//! Python environments, built with uv and kept in the cache.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::process::{self, Ended};
use crate::device::releases::package_name;
use crate::support::{Error, Result, files};

const SCHEMA: u32 = 1;
/// Written last, so an environment without it is unfinished.
const RECORD: &str = "logitdiff.json";
const SUCCESS: Ended = Ended::Exited(0);

/// What to install.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    /// A path, or a request that uv understands, such as `>=3.8,<3.11`.
    pub python: String,
    pub requirements: Vec<String>,
    /// Pins that override any package's own requirements.
    pub overrides: Vec<String>,
    /// `requirements` is the whole environment, and dependencies are not looked at.
    pub complete: bool,
}

impl Spec {
    /// Adds the user's requirements, each in place of ours for the same package.
    pub fn with(mut self, extra: &[String]) -> Self {
        for requirement in extra {
            let name = requirement_name(requirement);
            let is_bare = name == package_name(requirement.trim());
            match self.requirements.iter_mut().find(|ours| requirement_name(ours) == name) {
                Some(_) if is_bare => {}
                Some(ours) => ours.clone_from(requirement),
                None => self.requirements.push(requirement.clone()),
            }
            if requirement.contains("==") {
                self.overrides.push(requirement.clone());
            }
        }
        self
    }
}

pub fn requirement_name(requirement: &str) -> String {
    let in_name = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    package_name(requirement.trim().split(|c| !in_name(c)).next().unwrap_or_default())
}

/// Where packages come from. What is unset is left to uv's own configuration.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Indexes {
    pub default: Option<String>,
    pub extra: Vec<String>,
    pub find_links: Vec<String>,
}

impl Indexes {
    pub fn arguments(&self) -> Vec<String> {
        let mut arguments: Vec<_> =
            self.default.iter().map(|url| format!("--default-index={url}")).collect();
        arguments.extend(self.extra.iter().map(|url| format!("--index={url}")));
        arguments.extend(self.find_links.iter().map(|place| format!("--find-links={place}")));
        if !self.extra.is_empty() {
            // AWS's index holds a few old builds of packages whose later ones are on PyPI.
            arguments.push("--index-strategy=unsafe-first-match".into());
        }
        arguments
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Environment {
    schema: u32,
    pub dir: PathBuf,
    /// As `3.10`.
    pub python_version: String,
    /// For each installed package, the requirement that installs that very build.
    pub installed: BTreeMap<String, String>,
}

impl Environment {
    pub fn python(&self) -> PathBuf {
        self.dir.join("bin/python")
    }

    /// Sets up `command` as `source bin/activate` sets up a shell.
    pub fn activate(&self, command: &mut Command) {
        let inherited = std::env::var_os("PATH").unwrap_or_default();
        let path = [self.dir.join("bin")].into_iter().chain(std::env::split_paths(&inherited));
        if let Ok(path) = std::env::join_paths(path) {
            command.env("PATH", path);
        }
        command.env("VIRTUAL_ENV", &self.dir).env_remove("PYTHONHOME");
    }
}

pub fn require_uv() -> Result<()> {
    uv(&["--version"]).output().map(drop).map_err(|e| {
        Error::backend(
            format!("cannot start uv, which builds the environments: {e}"),
            "install it with `pip install uv`",
        )
    })
}

pub fn uv(arguments: &[&str]) -> Command {
    let mut command = Command::new(std::env::var_os("UV").unwrap_or_else(|| "uv".into()));
    command.args(["--no-progress", "--color=never"]).args(arguments);
    // uv uses its bundled root certificates, while pip's users expect the system's. Older and newer
    // uv releases spell this setting differently.
    let settings = ["UV_NATIVE_TLS", "UV_SYSTEM_CERTS"];
    if settings.iter().all(|name| std::env::var_os(name).is_none()) {
        command.envs(settings.map(|name| (name, "1")));
    }
    command
}

/// The environment for `spec`, or `None` if uv cannot build it and has said why in `log`.
pub fn provide(spec: &Spec, indexes: &Indexes, log: &Path) -> Result<Option<Environment>> {
    let key = blake3::hash(files::to_json(&(SCHEMA, spec, indexes))?.as_bytes()).to_hex();
    let dir = files::cache_dir().join("environments").join(&key[..16]);
    let dir = std::path::absolute(&dir).map_err(|e| Error::file("find", &dir, &e))?;
    // Two searches may want the same environment at once.
    let _lock = files::lock(&dir.with_extension("lock"))?;
    let cached = files::read_versioned::<Environment>(&dir.join(RECORD), SCHEMA).ok();
    if let Some(cached) = cached.filter(|cached| cached.dir == dir && cached.python().exists()) {
        return Ok(Some(cached));
    }
    let _ = std::fs::remove_dir_all(&dir);
    let built = build(spec, indexes, &dir, log);
    match &built {
        Ok(Some(environment)) => files::write_json(&dir.join(RECORD), environment)?,
        _ => drop(std::fs::remove_dir_all(&dir)),
    }
    built
}

fn build(spec: &Spec, indexes: &Indexes, dir: &Path, log: &Path) -> Result<Option<Environment>> {
    let succeeds = |command: &mut Command, output: &Path| {
        process::run(command, output, log, Duration::MAX).map(|ended| ended == SUCCESS)
    };
    if !succeeds(uv(&["venv", "--no-project", "--python", &spec.python]).arg(dir), log)? {
        return Ok(None);
    }
    let pip = |verb| {
        let mut command = uv(&["pip", verb, "--python"]);
        command.arg(dir.join("bin/python"));
        command
    };
    let mut install = pip("install");
    install.args(indexes.arguments()).args(spec.complete.then_some("--no-deps"));
    if !spec.overrides.is_empty() {
        let overrides = dir.join("overrides.txt");
        files::write(&overrides, spec.overrides.join("\n").as_bytes())?;
        install.arg("--overrides").arg(overrides);
    }
    let frozen = dir.join("requirements.txt");
    if !succeeds(install.arg("--").args(&spec.requirements), log)?
        || !succeeds(&mut pip("freeze"), &frozen)?
    {
        return Ok(None);
    }
    let read =
        |path: &Path| std::fs::read_to_string(path).map_err(|e| Error::file("read", path, &e));
    let installed =
        read(&frozen)?.lines().map(|line| (requirement_name(line), line.to_owned())).collect();
    let settings = read(&dir.join("pyvenv.cfg"))?;
    let full_version = settings.lines().find_map(|line| line.strip_prefix("version_info = "));
    let python_version =
        full_version.unwrap_or("3").split('.').take(2).collect::<Vec<_>>().join(".");
    Ok(Some(Environment { schema: SCHEMA, dir: dir.to_owned(), python_version, installed }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_users_requirements_replace_ours() {
        let ours = ["optimum-neuron==0.0.23", "torch==2.1.2"].map(String::from).to_vec();
        let theirs = ["Optimum_Neuron==0.0.24", "torch", "numpy<2"].map(String::from);
        let spec = Spec { requirements: ours, ..Spec::default() }.with(&theirs);
        assert_eq!(spec.requirements, ["Optimum_Neuron==0.0.24", "torch==2.1.2", "numpy<2"]);
        assert_eq!(spec.overrides, ["Optimum_Neuron==0.0.24"]);
    }
}
