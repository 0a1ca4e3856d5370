//! A suite: scenarios crossed with models and dtypes.

use std::path::Path;

use serde::Deserialize;

use super::builtin;
use super::definition::LARGEST_FILE;
use crate::data::{Dtype, Scenario};
use crate::support::{Error, Result, files, input};

const SCHEMA: u32 = 1;
const MOST_MEMBERS: usize = 1000;
const SHAPE: &str = "give each [[runs]] table a list of `scenarios`, and perhaps of `models` and \
    `dtypes`";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default, rename = "schema")]
    _schema: u32,
    name: Option<String>,
    false_alarm_rate: Option<f64>,
    runs: Vec<Grid>,
}

/// An empty list keeps each scenario's own value.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Grid {
    scenarios: Vec<String>,
    #[serde(default)]
    models: Vec<String>,
    #[serde(default)]
    dtypes: Vec<Dtype>,
}

pub struct Suite {
    pub name: String,
    /// For all members together.
    pub false_alarm_rate: f64,
    /// Each with the name or path that loads its scenario.
    pub members: Vec<(String, Scenario)>,
}

impl Suite {
    /// None where `source` is a lone scenario.
    pub fn load(source: &str) -> Result<Option<Self>> {
        let path = Path::new(source);
        if builtin::find(source).is_some() || !path.is_file() {
            return Ok(None);
        }
        let text = input::mend_toml(&input::read_text(path, LARGEST_FILE)?);
        if !text.parse::<toml::Table>().is_ok_and(|table| table.contains_key("runs")) {
            return Ok(None);
        }
        let file: File = files::parse_toml(&text, SCHEMA, source, SHAPE)?;
        let size = |grid: &Grid| {
            grid.scenarios.len() * grid.models.len().max(1) * grid.dtypes.len().max(1)
        };
        let count: usize = file.runs.iter().map(size).sum();
        if !(1..=MOST_MEMBERS).contains(&count) {
            let remedy = format!("list from 1 to {MOST_MEMBERS}: {SHAPE}");
            return Err(Error::input(format!("the suite {source} has {count} runs"), remedy));
        }
        let mut members = Vec::new();
        for grid in &file.runs {
            grid.expand(path, &mut members)?;
        }
        let stem = || path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Some(Self {
            name: file.name.unwrap_or_else(stem),
            false_alarm_rate: file.false_alarm_rate.unwrap_or(Scenario::default().false_alarm_rate),
            members,
        }))
    }
}

impl Grid {
    /// Paths are taken from the suite's own folder.
    fn expand(&self, suite: &Path, members: &mut Vec<(String, Scenario)>) -> Result<()> {
        let beside = |name: &String| match suite.with_file_name("").join(name) {
            path if path.exists() && builtin::find(name).is_none() => path.to_string_lossy().into(),
            _ => name.clone(),
        };
        for source in self.scenarios.iter().map(beside) {
            let base = Scenario::load(&source)?;
            let named = self.models.iter().map(|model| (beside(model), None));
            let own = self.models.is_empty().then(|| (base.model.clone(), base.revision.clone()));
            for (model, revision) in named.chain(own) {
                let own = self.dtypes.is_empty().then_some(base.dtype);
                for dtype in self.dtypes.iter().copied().chain(own) {
                    let (model, revision) = (model.clone(), revision.clone());
                    members.push((
                        source.clone(),
                        Scenario { model, revision, dtype, ..base.clone() },
                    ));
                }
            }
        }
        Ok(())
    }
}
