//! What `shrink` found, as JSON and in words. Add fields; never rename one.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::Serialize;

use crate::data::{Finding, Scenario, plan};
use crate::model::Model;
use crate::support::{Result, escape::terminal_line, words};

#[derive(Debug, Serialize)]
pub struct Answer {
    pub schema: u32,
    pub before: Size,
    pub after: Size,
    /// The finding in the smallest case.
    pub finding: Finding,
    pub trials: usize,
    /// The batch sizes that were tried and that the saved run did not have.
    pub new_batch_sizes: Vec<usize>,
    pub notes: Vec<String>,
    pub scenario: PathBuf,
    pub bug_report: PathBuf,
    /// Runs the smallest case.
    pub command: String,
}

#[derive(Clone, Debug, Serialize)]
pub struct Size {
    pub batch: BTreeSet<usize>,
    pub rows: usize,
    pub prompts: usize,
    /// In tokens.
    pub longest_prompt: usize,
    pub steps: usize,
}

impl Size {
    pub fn of(scenario: &Scenario, model: &Model) -> Result<Self> {
        let prompts = model.tokenise(scenario)?;
        let cells = plan::cells(scenario, &prompts);
        let requests = || cells.iter().flat_map(|cell| &cell.requests);
        Ok(Self {
            batch: scenario.batch.iter().copied().collect(),
            rows: requests().count(),
            prompts: prompts.len(),
            longest_prompt: prompts.iter().map(|prompt| prompt.ids.len()).max().unwrap_or(0),
            steps: requests().map(|request| request.steps).max().unwrap_or(0),
        })
    }
}

impl std::fmt::Display for Size {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{} at batch {}, {} of {}{}, {}",
            words::count(self.rows, "row"),
            words::list(&self.batch),
            words::count(self.prompts, "prompt"),
            if self.prompts > 1 { "up to " } else { "" },
            words::count(self.longest_prompt, "token"),
            words::count(self.steps, "step"),
        )
    }
}

impl Answer {
    pub fn to_text(&self) -> String {
        let compiles = words::count(self.new_batch_sizes.len(), "new batch size");
        let mut lines = vec![
            format!("Shrunk to    {}", self.after),
            format!("From         {}", self.before),
            format!("Finding      {}", self.finding.summary),
            format!("Cause        {}", self.finding.cause.as_deref().unwrap_or("not confirmed")),
            format!("Took         {}, with {compiles}", words::count(self.trials, "trial")),
            format!("Bug report   {}", self.bug_report.display()),
            format!("Repeat       {}", self.command),
        ];
        lines.extend(self.notes.iter().cloned());
        lines.iter().map(|line| terminal_line(line) + "\n").collect()
    }
}
