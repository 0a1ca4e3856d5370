//! A throwaway folder with a tiny model, in which the real binary runs.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

pub struct Bench(TempDir);

pub struct Outcome {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Bench {
    /// The model is in the folder `model`.
    pub fn new(family: &str) -> Self {
        let bench = Self(tempfile::tempdir().unwrap());
        bench.run(&format!("tiny-model model --family {family} --seed 1")).expect(0);
        bench
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    /// `arguments` are split as a shell would.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_logitdiff"));
        command.args(shlex::split(arguments).unwrap()).current_dir(&self.0);
        command.env("XDG_CACHE_HOME", self.path("cache")).env("HF_HOME", self.path("hub"));
        command.env("HF_HUB_OFFLINE", "1").env("RAYON_NUM_THREADS", "1");
        command
    }

    pub fn run(&self, arguments: &str) -> Outcome {
        let output = self.command(arguments).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Outcome {
            code: output.status.code().unwrap(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }

    /// Runs the tiny model on the simulator, with JSON output.
    pub fn simulate(&self, arguments: &str) -> Outcome {
        self.run(&format!("run --backend sim --model model --json {arguments}"))
    }
}

impl Outcome {
    #[track_caller]
    pub fn expect(self, code: i32) -> Self {
        let shown: String = self.stdout.chars().take(1500).collect();
        assert_eq!(self.code, code, "{shown}\n{}", self.stderr);
        self
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }

    /// The distinct values that `fields` take together in the flagged rows.
    pub fn flagged<const N: usize>(&self, fields: [&str; N]) -> BTreeSet<[u64; N]> {
        let report = self.json();
        let rows = report["findings"]
            .as_array()
            .unwrap()
            .iter()
            .flat_map(|f| f["rows"].as_array().unwrap());
        rows.map(|row| fields.map(|field| row[field].as_u64().unwrap())).collect()
    }
}

pub fn copy_folder(from: &Path, to: &Path) {
    std::fs::create_dir_all(to).unwrap();
    for entry in std::fs::read_dir(from).unwrap().map(Result::unwrap) {
        match entry.path().is_dir() {
            true => copy_folder(&entry.path(), &to.join(entry.file_name())),
            false => _ = std::fs::copy(entry.path(), to.join(entry.file_name())).unwrap(),
        }
    }
}
