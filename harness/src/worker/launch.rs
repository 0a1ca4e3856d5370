//! How a worker is started.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Map, Value};

use super::bundle;
use crate::data::Options;
use crate::support::{Error, Result};

#[derive(Clone, Debug)]
pub struct Launch {
    /// The backend's name, for reports and log files.
    pub name: String,
    pub program: PathBuf,
    pub arguments: Vec<OsString>,
    /// Added to our own environment.
    pub env: Vec<(OsString, OsString)>,
    /// Reaches the worker as `options` in `start`.
    pub options: Map<String, Value>,
    /// What to do when `program` cannot be run.
    pub remedy: String,
    /// The process takes another `start` after a session, and `unload` frees its device.
    pub is_reusable: bool,
}

impl Launch {
    /// Runs a module of the embedded package as `__main__`.
    pub fn python(name: &str, module: &str, options: &Options) -> Result<Self> {
        Ok(Self {
            name: name.into(),
            program: options.get("python").unwrap_or_else(|| "python3".into()),
            arguments: vec![bundle::launcher()?.into(), module.into()],
            env: vec![("PYTHONUNBUFFERED".into(), "1".into())],
            options: Map::new(),
            remedy: "install Python 3.8 or newer, or name its executable with --python".into(),
            is_reusable: false,
        })
    }

    /// Runs `command`, split into words as a shell would. `flag` is where the user gave it.
    pub fn exec(name: &str, command: &str, flag: &str) -> Result<Self> {
        let words = shlex::split(command).unwrap_or_default();
        let Some((program, arguments)) = words.split_first() else {
            let example = format!("for example {flag} 'python3 worker.py'");
            return Err(Error::input(format!("{flag} is empty or has an unclosed quote"), example));
        };
        Ok(Self {
            name: name.into(),
            program: program.into(),
            arguments: arguments.iter().map(Into::into).collect(),
            env: Vec::new(),
            options: Map::new(),
            remedy: format!("check {flag}; it runs without a shell, so use `env` to set variables"),
            is_reusable: false,
        })
    }

    pub fn is_same_program(&self, other: &Self) -> bool {
        (&self.program, &self.arguments, &self.env)
            == (&other.program, &other.arguments, &other.env)
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.args(&self.arguments).envs(self.env.iter().cloned());
        command
    }
}
