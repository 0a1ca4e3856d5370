//! Refuses a scenario that cannot run, before anything is downloaded or compiled.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use super::definition::MOST_PROMPTS;
use crate::data::{Pass, Prompt, Scenario, Schedule, Workload, check_false_alarm_rate};
use crate::support::{Error, Result};

const BATCH: RangeInclusive<usize> = 1..=1024;
const STEPS: RangeInclusive<usize> = 1..=131_072;
const EDGES: RangeInclusive<usize> = 0..=256;
const PROMPTS: RangeInclusive<usize> = 0..=MOST_PROMPTS;

impl Scenario {
    pub(crate) fn validate(&self) -> Result<()> {
        if self.awaits_sweep() && !self.prompts.is_empty() {
            return Err(Error::input(
                "a sweep makes its own prompts",
                "run yours in another scenario, such as `quick`",
            ));
        } else if self.prompts.is_empty() && !self.awaits_sweep() {
            return Err(Error::input(
                "the scenario has no prompts",
                "add a [[prompts]] table with a `text`, or pass --prompts FILE",
            ));
        }
        let edges = self.sweep.as_ref().map_or(0, |sweep| sweep.edges.len());
        within("the number of edges", edges, EDGES)?;
        within("the number of prompts", self.prompts.len(), PROMPTS)?;
        within("the number of batch sizes", self.batch.len(), BATCH)?;
        self.batch.iter().try_for_each(|&batch| within("a batch size", batch, BATCH))?;
        distinct("batch size", self.batch.iter().map(usize::to_string))?;
        within("steps", self.steps, STEPS)?;
        check_false_alarm_rate(self.false_alarm_rate)?;
        self.sampling.validate()?;
        distinct("prompt name", self.prompts.iter().map(|prompt| prompt.name.clone()))?;
        self.prompts.iter().try_for_each(Prompt::validate)?;
        distinct("workload name", self.workloads.iter().map(|w| w.name.to_lowercase()))?;
        self.workloads.iter().try_for_each(|workload| self.validate_workload(workload))
    }

    fn validate_workload(&self, workload: &Workload) -> Result<()> {
        let name = &workload.name;
        let fits_file_name = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
        if name.is_empty() || name.len() > 64 || !name.chars().all(fits_file_name) {
            return Err(Error::input(
                format!("{name:?} cannot name a workload"),
                "use 1 to 64 letters, digits, hyphens and underscores",
            ));
        }
        within("steps", workload.steps.unwrap_or(self.steps), STEPS)?;
        within("live", workload.live.unwrap_or(1), BATCH)?;
        within("chunk", workload.chunk.unwrap_or(1), STEPS)?;
        within("the number of passes", workload.passes.len(), 1..=2)?;
        distinct("pass", workload.passes.iter().map(ToString::to_string))?;
        workload.sampling.iter().try_for_each(|sampling| sampling.validate())?;
        if !workload.endpoint.is_completions() {
            self.validate_chat(workload)?;
        } else if !workload.stop.is_empty() {
            let cause =
                format!("the workload {name:?} has `stop`, which only the chat endpoint is sent");
            return Err(Error::input(cause, "add endpoint = \"chat\""));
        }
        let known: HashSet<_> = self.prompts.iter().map(|prompt| &prompt.name).collect();
        match workload.prompts.iter().find(|prompt| !known.contains(prompt)) {
            Some(unknown) => Err(Error::input(
                format!(
                    "the workload {name:?} asks for the prompt {unknown:?}, which is not defined"
                ),
                "add a [[prompts]] table with that name, or correct the name",
            )),
            None => Ok(()),
        }
    }

    fn validate_chat(&self, workload: &Workload) -> Result<()> {
        if workload.passes != [Pass::Free] || workload.stop.iter().any(String::is_empty) {
            return Err(Error::input(
                format!(
                    "the workload {:?} asks the chat endpoint for forced tokens or an empty stop",
                    workload.name
                ),
                "give it passes = [\"free\"], and no empty string in `stop`",
            ));
        }
        if workload.schedule == Schedule::Turns {
            return Err(Error::input(
                format!(
                    "the workload {:?} has the schedule \"turns\", which sends token ids",
                    workload.name
                ),
                "on the chat endpoint, give the earlier turns as `messages`",
            ));
        }
        let is_used =
            |it: &&Prompt| workload.prompts.is_empty() || workload.prompts.contains(&it.name);
        let is_in_tokens =
            |it: &&Prompt| it.ids.is_some() || it.length.is_some() || it.special.is_some();
        self.prompts.iter().filter(is_used).find(is_in_tokens).map_or(Ok(()), |prompt| {
            Err(prompt.refusal(
                "cannot be sent to the chat endpoint",
                "give it as `text` or `messages`, with no `length` or `special`",
            ))
        })
    }
}

fn within(what: &str, value: usize, range: RangeInclusive<usize>) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    let remedy = format!("make it between 1 and {}", range.end());
    Err(Error::input(format!("{what} cannot be {value}"), remedy))
}

fn distinct(what: &str, mut values: impl Iterator<Item = String>) -> Result<()> {
    let mut seen = HashSet::new();
    match values.find(|value| !seen.insert(value.clone())) {
        Some(twice) => Err(Error::input(
            format!("the {what} {twice:?} appears twice"),
            "remove or change one of the two",
        )),
        None => Ok(()),
    }
}
