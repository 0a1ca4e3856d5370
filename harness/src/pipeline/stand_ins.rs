//! Stand-ins: small random models of any architecture, which the reference's transformers builds.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use crate::data::{Failure, FailureKind};
use crate::model;
use crate::support::{Error, Progress, Result, files};
use crate::worker::{self, Launch};

/// A key of `tokenizer_config.json`, by which a stand-in may be replaced.
const MARK: &str = "logitdiff_stand_in";

pub struct Builder {
    launch: Launch,
}

impl Builder {
    /// `flag` is where the user can name another `python`.
    pub fn new(python: Option<&Path>, flag: &str) -> Result<Self> {
        // The reference's own program, so that one process serves both.
        let mut launch = Launch::python("stand-in", "logitdiff.hf.reference", &Default::default())?;
        launch.program = python.map_or(launch.program, Path::to_owned);
        launch.remedy = format!(
            "install Python with `pip install torch transformers`, and name it with {flag} if it \
             is not python3"
        );
        launch.options.insert("python_flag".into(), flag.into());
        launch.is_reusable = true;
        Ok(Self { launch })
    }

    fn ask(&self, job: Value) -> Result<Map<String, Value>> {
        let mut launch = self.launch.clone();
        launch.options.insert("stand_in".into(), job);
        worker::ask(&launch).map_err(|Failure { kind, message, remedy, .. }| match kind {
            FailureKind::Interrupted => Error::Interrupted,
            _ => Error::input(
                format!("transformers, which builds stand-ins, cannot run: {message}"),
                remedy.unwrap_or(launch.remedy),
            ),
        })
    }

    /// `like` is a family's name, a Hub id, a model's folder or its `config.json`. `changes` replace
    /// values in the small config.
    pub fn write(
        &self,
        dir: &Path,
        like: &str,
        seed: u64,
        changes: Map<String, Value>,
        progress: &dyn Progress,
    ) -> Result<()> {
        refuse_to_overwrite(dir)?;
        let mut job = json!({"seed": seed, "changes": changes});
        match like.contains('/') || Path::new(like).exists() {
            true => job["config"] = model::published_config(like, progress)?.into(),
            false => job["family"] = like.into(),
        }
        self.build(dir, job)?.map_err(|(why, remedy)| {
            Error::input(format!("there can be no stand-in for {like}: {why}"), remedy)
        })
    }

    /// The inner error says why this one model cannot be built, and what to do.
    fn build(&self, dir: &Path, mut job: Value) -> Result<Result<(), (String, String)>> {
        let staged = tempfile::tempdir().map_err(|e| Error::file("write in", dir, &e))?;
        job["folder"] = staged.path().to_string_lossy().into();
        let answer = self.ask(job)?;
        let text = |key: &str| Some(answer.get(key)?.as_str()?.to_owned());
        if let Some(refusal) = text("error").zip(text("remedy")) {
            return Ok(Err(refusal));
        }
        // The config comes last, and so shows that the others are there.
        let mut written =
            [files::list(staged.path(), "safetensors")?, files::list(staged.path(), "json")?]
                .concat();
        written.sort_by_key(|path| path.ends_with("config.json"));
        for path in written {
            files::copy(&path, &dir.join(path.file_name().unwrap_or_default()))?;
        }
        Ok(Ok(()))
    }

    /// The folder of each family in `names`, or of every text generator if there are none. They are
    /// kept in the cache. One that cannot be built is left out with a note, unless it was named.
    pub fn families(
        &self,
        names: &[String],
        progress: &dyn Progress,
    ) -> Result<Vec<(String, PathBuf)>> {
        progress.begin("Starting transformers", 0);
        let answer = self.ask(json!({}))?;
        let all: Vec<String> =
            serde_json::from_value(answer["families"].clone()).unwrap_or_default();
        let key = files::short_hash((&answer["versions"], &self.launch.arguments));
        let cache = files::cache_dir().join("stand-ins").join(key);
        let wanted = if names.is_empty() { &all } else { names };
        progress.begin("Building stand-ins", wanted.len() as u64);
        let mut built = Vec::new();
        for name in wanted {
            let (dir, job) = (cache.join(files::safe_name(name)), json!({"family": name}));
            let is_kept = dir.join("config.json").exists();
            match if is_kept { Ok(()) } else { self.build(&dir, job)? } {
                Ok(()) => built.push((name.clone(), dir)),
                Err((why, remedy)) => {
                    let cause = format!("there can be no stand-in for {name}: {why}");
                    names
                        .is_empty()
                        .then(|| progress.note(&format!("note: {cause}")))
                        .ok_or_else(|| Error::input(&cause, remedy))?;
                }
            }
            progress.advance(1);
        }
        progress.end();
        Ok(built)
    }
}

fn refuse_to_overwrite(dir: &Path) -> Result<()> {
    let settings = std::fs::read_to_string(dir.join("tokenizer_config.json")).unwrap_or_default();
    let is_empty = std::fs::read_dir(dir).map_or(true, |mut entries| entries.next().is_none());
    if is_empty || settings.contains(MARK) {
        return files::create_dir(dir);
    }
    Err(Error::input(
        format!("{} holds files that are no stand-in's", dir.display()),
        "give a new or empty folder",
    ))
}
