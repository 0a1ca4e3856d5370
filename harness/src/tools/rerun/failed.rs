//! A saved run, and the finding that is followed.

use std::path::{Path, PathBuf};

use clap::ValueEnum;

use crate::data::{Finding, Manifest, Owner, Report, Scenario, Shape, Tokenised, plan};
use crate::device::{BackendFlags, Kind};
use crate::judge::Policy;
use crate::model::Model;
use crate::pipeline::{Folder, baselines, reports};
use crate::reference::measure::Reference;
use crate::reference::source::Choice;
use crate::support::{Error, Progress, Result, words};

pub struct Failed {
    pub folder: Folder,
    pub manifest: Manifest,
    pub report: Report,
    pub scenario: Scenario,
    pub kind: Kind,
    pub reference: Choice,
    /// An index into the report's findings.
    pub index: usize,
    pub goldens: Option<PathBuf>,
}

impl Failed {
    /// Without an `index`, takes the first finding that is not a known failure. `options` override
    /// the saved ones.
    pub fn open(
        path: &Path,
        index: Option<usize>,
        reference: &Choice,
        options: &BackendFlags,
        goldens: Option<PathBuf>,
    ) -> Result<Self> {
        let folder = Folder::open(path)?.locked()?;
        let (manifest, report) = (folder.manifest()?, reports::read(&folder)?);
        let run = folder.path().display();
        if report.findings.is_empty() {
            return Err(Error::input(
                format!("{run} has no finding to narrow down. {}", report.summary),
                "give a run whose verdict is `fail`",
            ));
        }
        let news = report.findings.iter().position(|finding| finding.known.is_none());
        let index = index.or(news).unwrap_or(0);
        if report.findings.get(index).is_none_or(|finding| finding.rows.is_empty()) {
            let count = words::count(report.findings.len(), "finding");
            return Err(Error::input(format!("{run} has only {count}"), "lower --finding"));
        }
        let kind = Kind::from_str(&manifest.backend.name, false).ok();
        let Some(kind) = kind.filter(|_| folder.scenario().is_file()) else {
            return Err(Error::input(
                format!("{run} has no scenario and backend to run again"),
                "give a folder that `logitdiff run` wrote; a capture cannot be repeated",
            ));
        };
        let mut scenario = folder.saved_scenario()?;
        // The installed software is what is being examined, so its cached graphs may be reused.
        scenario.backend.set("recompile", false);
        scenario.backend = options.0.clone().or(scenario.backend);
        scenario.false_alarm_rate = report.false_alarm_rate;
        scenario.validate()?;
        kind.precheck(&scenario.backend)?;
        let reference = reference.or_named(&report.reference.name);
        if report.reference.facts.contains_key("adapter") && reference.adapter.is_none() {
            return Err(Error::input(
                format!("{run} was judged with an adapter"),
                "give --adapter again",
            ));
        }
        Ok(Self { folder, manifest, report, scenario, kind, reference, index, goldens })
    }

    /// The run's model, from `elsewhere` if it has moved.
    pub fn model(&self, elsewhere: Option<&str>, progress: &dyn Progress) -> Result<Model> {
        Model::recorded(&self.manifest.model, elsewhere, progress)?.with_weights(None, progress)
    }

    pub fn owner(&self) -> Owner {
        Owner::of(&Manifest { label: self.report.label.clone(), ..self.manifest.clone() })
    }

    /// The policy under which the run was judged.
    pub fn policy(&self, reference: &Reference) -> Result<Policy> {
        let mut policy = Policy::new(self.report.false_alarm_rate, self.report.baseline);
        let config = &reference.model.config;
        policy.special_ids = config.eos.iter().chain(&config.pad).copied().collect();
        if self.report.acceptance.as_ref().is_some_and(|it| it.reason.is_some()) {
            baselines::hold(&mut policy, &self.owner(), self.goldens.as_deref(), Some(reference))?;
            let cause = "the run was held to an accepted one, which is not found";
            policy
                .accepted
                .as_ref()
                .ok_or_else(|| Error::input(cause, "give the run's --goldens"))?;
        }
        Ok(policy)
    }

    pub fn finding(&self) -> &Finding {
        &self.report.findings[self.index]
    }

    /// The shape that the run was compiled for at `batch`.
    pub fn shape(&self, batch: usize, prompts: &[Tokenised]) -> Shape {
        plan::shape(batch, &plan::cells(&self.scenario, prompts))
    }
}
