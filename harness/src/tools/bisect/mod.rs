//! Finds what changes a test's result: a version and then its package, or a set of options.

mod answer;
mod environment;
mod options;
mod probe;
mod process;
pub mod published;
mod reading;
pub mod sdk;
mod search;
mod session;
mod settings;
mod store;
mod swap;
mod template;

use std::collections::BTreeMap;

use serde::Serialize;

use crate::device::neuron::Stack;

pub use answer::{Preview, Status};
pub use environment::{Indexes, Spec, require_uv, requirement_name};
pub use reading::Hunt;
pub use session::run;
pub use settings::{PLACEHOLDER, Settings};

/// All the inputs of a search. A search can be resumed only with an equal plan.
#[derive(Debug, Serialize)]
pub struct Plan {
    /// Oldest first. In a search of options, the empty set and the full one.
    pub candidates: Vec<Candidate>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub settings: Option<Settings>,
    pub test: Test,
    pub setup: Option<String>,
    /// A command that runs the rest of its line in a version's container.
    pub container: Option<String>,
    pub indexes: Indexes,
    pub find: Find,
    pub hunt: Hunt,
    pub repeat: usize,
    /// A recording of the good end takes the reference's place.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub against_good: bool,
    #[serde(skip)]
    pub follow: Follow,
    /// Seconds for a set-up or a test.
    #[serde(skip)]
    pub timeout: Option<u64>,
    #[serde(skip)]
    pub swap: bool,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Candidate {
    pub version: String,
    /// The set under test, in a search of options.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub options: Vec<String>,
    pub environment: Option<Spec>,
    /// The system packages that belong with it, which are never installed.
    pub system: BTreeMap<String, String>,
    /// Why it is skipped without a probe.
    pub untestable: Option<String>,
    /// In a search that crosses a change of stack.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stack: Option<Stack>,
    #[serde(skip)]
    pub notes: Vec<String>,
}

impl Candidate {
    pub fn plain(version: &str) -> Self {
        Self { version: version.to_owned(), ..Self::default() }
    }

    pub fn with_options(options: Vec<String>) -> Self {
        Self { version: settings::label(&options), options, ..Self::default() }
    }
}

#[derive(Debug, Serialize)]
pub enum Test {
    /// The user's shell command.
    Command(String),
    /// `logitdiff run` on a scenario file with this text, and with these further arguments.
    Scenario { text: String, arguments: Vec<String> },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Find {
    /// The oldest version is good and the newest is bad
    #[default]
    Regression,
    /// The oldest version is bad and the newest is good
    Fix,
}

/// Which failing verdicts are bad.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Follow {
    AnyFailure,
    /// Only verdicts that have the bad end's finding at this index. With no index, its first
    /// finding that the good end lacks.
    Finding(Option<usize>),
}

impl Plan {
    /// The version that the others are compared with, if any is.
    fn recorded_end(&self) -> Option<&Candidate> {
        let end =
            if self.find == Find::Fix { self.candidates.last() } else { self.candidates.first() };
        end.filter(|_| self.against_good)
    }

    fn is_sdk(&self) -> bool {
        self.candidates.iter().any(|candidate| !candidate.system.is_empty())
    }

    /// Whether a set-up command or a container may change more between probes than the Python
    /// environment.
    fn changes_system(&self) -> bool {
        self.setup.is_some() || self.container.is_some()
    }

    fn notes(&self) -> Vec<String> {
        let fixed = "The Neuron driver and runtime stay as installed on this machine, whatever the \
            release. To change them too, pass --setup or --container.";
        let fixed = (self.is_sdk() && !self.changes_system()).then(|| fixed.to_owned());
        fixed.into_iter().chain(self.candidates.iter().flat_map(|it| it.notes.clone())).collect()
    }
}
