//! A suite: scenarios crossed with models and dtypes, and the keys that it overrides in them.

use std::path::Path;

use serde::Deserialize;

use super::definition::LARGEST_FILE;
use super::{builtin, overrides};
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
struct Grid {
    scenarios: Vec<String>,
    #[serde(default)]
    models: Vec<String>,
    #[serde(default)]
    dtypes: Vec<Dtype>,
    #[serde(flatten)]
    overrides: toml::Table,
}

pub struct Suite {
    pub name: String,
    /// For all members together.
    pub false_alarm_rate: f64,
    pub members: Vec<SuiteMember>,
}

pub struct SuiteMember {
    pub scenario: Scenario,
    pub overrides: toml::Table,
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
        label_lookalikes(&mut members);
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
    fn expand(&self, suite: &Path, members: &mut Vec<SuiteMember>) -> Result<()> {
        let beside = |name: &str| match suite.with_file_name("").join(name) {
            path if path.exists() && builtin::find(name).is_none() => path.to_string_lossy().into(),
            _ => name.to_owned(),
        };
        let name = format!("a [[runs]] table of {}", suite.display());
        for (key, values) in [("model", self.models.len()), ("dtype", self.dtypes.len())] {
            if values > 0 && self.overrides.contains_key(key) {
                let cause = format!("{name} has both `{key}` and `{key}s`");
                return Err(Error::input(cause, "remove one of the two"));
            }
        }
        for source in &self.scenarios {
            let base = overrides::apply(&self.overrides, Scenario::load(&beside(source))?, &name)?;
            let own_model = self.overrides.contains_key("model").then_some(&base.model);
            let revision =
                base.revision.clone().filter(|_| self.overrides.contains_key("revision"));
            let named =
                self.models.iter().chain(own_model).map(|it| (beside(it), revision.clone()));
            let mut models: Vec<_> = named.collect();
            models.extend(models.is_empty().then(|| (base.model.clone(), base.revision.clone())));
            for (model, revision) in models {
                let own = self.dtypes.is_empty().then_some(base.dtype);
                for dtype in self.dtypes.iter().copied().chain(own) {
                    let (model, revision) = (model.clone(), revision.clone());
                    let scenario = Scenario { model, revision, dtype, ..base.clone() };
                    members.push(SuiteMember { scenario, overrides: self.overrides.clone() });
                }
            }
        }
        Ok(())
    }
}

/// Members that differ only in their overrides would share one history and one baseline.
fn label_lookalikes(members: &mut [SuiteMember]) {
    let set_up = |it: &Scenario| (it.model.clone(), it.recipe(), it.name.clone(), it.label.clone());
    let set_ups: Vec<_> = members.iter().map(|member| set_up(&member.scenario)).collect();
    let all: Vec<toml::Table> = members.iter().map(|member| member.overrides.clone()).collect();
    for (member, own) in members.iter_mut().zip(&set_ups) {
        let alike = all.iter().zip(&set_ups).filter(|(_, other)| *other == own);
        let alike: Vec<&toml::Table> = alike.map(|(overrides, _)| overrides).collect();
        if let Some(apart) = overrides::telling_apart(&member.overrides, &alike) {
            let label = member.scenario.label.iter().chain([&apart]).cloned();
            let label = label.collect::<Vec<_>>().join(" ");
            member.overrides.insert("label".into(), label.clone().into());
            member.scenario.label = Some(label);
        }
    }
}
