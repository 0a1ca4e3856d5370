//! A scenario whose prompts are ids and whose defaults are spelled out, so that it can be cut.

use std::collections::BTreeSet;

use crate::data::{Cell, CellId, Pass, Prompt, Sampling, Scenario, Schedule, Tokenised, Workload};
use crate::model::Model;

#[derive(Clone, Debug, PartialEq)]
pub struct Case(Scenario);

impl Case {
    pub fn new(scenario: &Scenario, prompts: &[Tokenised]) -> Self {
        let prompt = |prompt: &Tokenised| Prompt {
            name: prompt.name.clone(),
            ids: Some(prompt.ids.clone()),
            forced_ids: Some(prompt.forced.clone()),
            ..Prompt::default()
        };
        let mut workloads = scenario.workloads();
        for workload in &mut workloads {
            workload.steps.get_or_insert(scenario.steps);
            // Prompts shrink as token ids, which the chat endpoint does not take.
            (workload.endpoint, workload.stop) = Default::default();
            if workload.prompts.is_empty() {
                workload.prompts = prompts.iter().map(|prompt| prompt.name.clone()).collect();
            }
        }
        let prompts = prompts.iter().map(prompt).collect();
        Self(Scenario { prompts, workloads, ..scenario.clone() }).changed(|_| {})
    }

    pub fn scenario(&self) -> &Scenario {
        &self.0
    }

    /// Whatever the change leaves unused is dropped, so that equal cases compare equal.
    pub fn changed(&self, change: impl FnOnce(&mut Scenario)) -> Self {
        let mut scenario = self.0.clone();
        change(&mut scenario);
        let Scenario { workloads, prompts, steps, .. } = &mut scenario;
        *steps = workloads.iter().filter_map(|workload| workload.steps).max().unwrap_or(*steps);
        let used: BTreeSet<&String> = workloads.iter().flat_map(|it| &it.prompts).collect();
        prompts.retain(|prompt| used.contains(&prompt.name));
        let is_forced = workloads.iter().any(|workload| workload.passes.contains(&Pass::Forced));
        for prompt in prompts {
            prompt.forced_ids.take_if(|_| !is_forced);
            prompt.forced_ids.iter_mut().for_each(|forced| forced.truncate(*steps));
        }
        Self(scenario)
    }

    /// Just this workload and pass, at this batch size.
    pub fn only(&self, cell: &CellId) -> Self {
        self.changed(|scenario| {
            scenario.batch = vec![cell.batch];
            scenario.workloads.retain(|workload| workload.name == cell.workload);
            for workload in &mut scenario.workloads {
                (workload.min_batch, workload.max_batch) = (None, None);
                workload.passes = vec![cell.pass];
            }
        })
    }

    /// As [`Self::only`], but in full batches with each row's prompt written out.
    pub fn only_in_order(&self, cell: &Cell) -> Self {
        if cell.schedule == Schedule::Turns {
            return self.only(&cell.id);
        }
        let prompts: Vec<_> = cell.requests.iter().map(|it| it.prompt.name.clone()).collect();
        self.only(&cell.id).changed(|scenario| {
            let spelled_out = |workload: Workload| Workload {
                schedule: Schedule::Ordered,
                prompts: prompts.clone(),
                ..workload
            };
            scenario.workloads = scenario.workloads.drain(..).map(spelled_out).collect();
        })
    }

    pub fn greedy(&self) -> Self {
        self.changed(|scenario| {
            scenario.sampling = Sampling::GREEDY;
            scenario.workloads.iter_mut().for_each(|workload| workload.sampling.clear());
        })
    }

    pub fn with_steps(&self, most: usize) -> Self {
        self.changed(|scenario| {
            let steps = scenario.workloads.iter_mut().filter_map(|it| it.steps.as_mut());
            steps.for_each(|steps| *steps = most.min(*steps));
        })
    }

    pub fn largest_batch(&self) -> usize {
        self.0.batch.iter().copied().max().unwrap_or(1)
    }

    /// No batch size is above `most`.
    pub fn with_batch(&self, most: usize) -> Self {
        let sizes: BTreeSet<usize> = self.0.batch.iter().map(|&batch| batch.min(most)).collect();
        self.changed(|scenario| scenario.batch = sizes.into_iter().collect())
    }

    pub fn with_prompts(&self, workload: usize, names: &[String]) -> Self {
        self.changed(|scenario| scenario.workloads[workload].prompts = names.to_vec())
    }

    /// Each prompt's name and number of tokens.
    pub fn lengths(&self) -> Vec<(String, usize)> {
        let length = |prompt: &Prompt| prompt.ids.as_ref().map_or(0, Vec::len);
        self.0.prompts.iter().map(|prompt| (prompt.name.clone(), length(prompt))).collect()
    }

    /// Keeps the start, where the tokenizer's own marks are. Without a name, cuts every prompt.
    pub fn with_length(&self, name: Option<&str>, most: usize) -> Self {
        self.changed(|scenario| {
            let cut = scenario.prompts.iter_mut().filter(|it| name.is_none_or(|n| n == it.name));
            cut.filter_map(|prompt| prompt.ids.as_mut()).for_each(|ids| ids.truncate(most));
        })
    }

    /// For people: text in place of ids, wherever it encodes to the very same ids.
    pub fn readable(&self, model: &Model) -> Scenario {
        let mut scenario = self.0.clone();
        let Some(tokenizer) = &model.tokenizer else { return scenario };
        let marks = tokenizer.encode("", true).unwrap_or_default();
        for prompt in &mut scenario.prompts {
            let ids = prompt.ids.as_deref().unwrap_or_default();
            let text = tokenizer.decode(ids.strip_prefix(&marks[..]).unwrap_or(ids));
            if !text.is_empty() && tokenizer.encode(&text, true).is_ok_and(|again| again == ids) {
                (prompt.text, prompt.ids) = (Some(text), None);
            }
        }
        scenario
    }
}
