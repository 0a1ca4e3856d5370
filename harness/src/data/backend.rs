//! What a device must do to be checked. Backends know nothing of judging.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data::{Chat, Declared, Dtype, Padding, REFERENCE_VERSION, Row, Sampling, Scores};
use crate::support::{Error, Progress, Result};

/// A device, or a stack that drives one.
pub trait Backend {
    /// Known once the backend is built; `versions` and `facts` may grow as sessions open.
    fn describe(&self) -> Description;

    /// Compiles and loads for one shape. One session is open at a time; dropping it frees the device.
    fn open(&mut self, shape: &Shape, progress: &dyn Progress) -> Outcome<Box<dyn Session + '_>>;
}

/// A loaded model with `batch` cache slots, following the driver's schedule.
///
/// Slots are ascending in every call, and outputs come back in the order asked.
pub trait Session {
    fn capabilities(&self) -> Capabilities;

    /// Prefills rows into free slots and gives their step 0.
    fn admit(&mut self, rows: &[Admission]) -> Outcome<Vec<Output>>;

    /// Decodes one token in every live slot.
    fn step(&mut self, feeds: &[Feed]) -> Outcome<Vec<Output>>;

    /// Frees slots, and gives the text that the device made for each, if it makes any.
    fn release(&mut self, slots: &[usize]) -> Outcome<Vec<Option<String>>>;

    /// As [`Self::admit`], where the server is to make each row's prompt from messages.
    #[doc(hidden)]
    fn converse(&mut self, _rows: &[Admission], _chats: &[Chat]) -> Outcome<Vec<Output>> {
        Err(Failure::new(FailureKind::Protocol, "the backend has no chat endpoint"))
    }

    /// Adds what a server said of a row, just before its slot is released.
    #[doc(hidden)]
    fn amend(&mut self, _slot: usize, _row: &mut Row) {}
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Description {
    /// As given to `--backend`.
    pub name: String,
    /// Packages, runtime and driver.
    pub versions: BTreeMap<String, String>,
    /// Whatever else changes numerics, such as `instance_type`, `stack`, `tp` and `device`.
    pub facts: BTreeMap<String, String>,
    /// How the backend says that it rounds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) numerics: Option<Declared>,
    /// The ways of serving that the backend left out or replaced.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub not_checked: BTreeSet<String>,
    /// What the backend can show to `logitdiff layers`. Absent where it has not said.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) shows: Option<BTreeSet<Shown>>,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Shown {
    HiddenStates,
    Tensors,
}

impl Description {
    /// Our own decoder, as a reference.
    pub(crate) fn of_candle() -> Self {
        let version = ("candle reference".to_owned(), REFERENCE_VERSION.to_string());
        Self { name: "candle".into(), versions: [version].into(), ..Self::default() }
    }

    /// The facts that say what kind of device this is, whatever software it has today.
    pub(crate) fn hardware(&self) -> BTreeMap<String, String> {
        const KEYS: [&str; 5] = ["instance_type", "stack", "tp", "device_name", "attention"];
        let facts = self.facts.iter().filter(|(key, _)| KEYS.contains(&key.as_str()));
        facts.map(|(key, value)| (key.clone(), value.clone())).collect()
    }

    /// How the two backends differ, if their results must not be mixed. A fact that only one
    /// reports is ignored.
    pub(crate) fn difference(&self, other: &Self) -> Option<String> {
        // One may have read a version from its package, and the other from the loaded library.
        let release = |version: &str| version.split('+').next().map(str::to_owned);
        let known = |backend: &Self| {
            let mut known = backend.hardware();
            known.extend(backend.versions.clone());
            known.insert("the backend".into(), backend.name.clone());
            known
        };
        let theirs = known(other);
        known(self).iter().find_map(|(key, own)| {
            let other = theirs.get(key).filter(|other| release(other) != release(own))?;
            Some(format!("{key} is {own}, not {other}"))
        })
    }
}

/// What a session is compiled for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Shape {
    pub batch: usize,
    pub longest_prompt: usize,
    /// The longest prompt-plus-steps of any row.
    pub longest_row: usize,
    /// Rerun for `layers`: every output should carry hidden states, and rows may ask for tensors.
    pub hidden_states: bool,
    /// The session is for forced rows, even if it must then run otherwise than it is served.
    pub forced: bool,
    /// All that some row to come will ask for.
    #[serde(default)]
    pub serving: Serving,
}

/// How rows are to be served, beyond one whole batch after another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Serving {
    /// Rows join and leave while others decode.
    pub continuous: bool,
    /// A prompt may resume from what an earlier row left in the cache.
    pub prompt_cache: bool,
    /// Prompts are prefilled so many tokens at a time.
    pub chunk: Option<usize>,
    /// The rows go through the library's own generation call, and not the adapter's stepping.
    pub library: bool,
}

impl Serving {
    pub(crate) const PLAIN: Self =
        Self { continuous: false, prompt_cache: false, chunk: None, library: false };

    pub(crate) fn or(self, other: Self) -> Self {
        Self {
            continuous: self.continuous || other.continuous,
            prompt_cache: self.prompt_cache || other.prompt_cache,
            chunk: self.chunk.or(other.chunk),
            library: self.library || other.library,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Capabilities {
    /// A step can be fed any token, through the real decode path.
    pub forcing: bool,
    /// This session cannot force, but one that is opened for forced rows can.
    pub forcing_apart: bool,
    /// Rows can be admitted and released while others decode. Without it, rows are admitted
    /// together into an empty batch and released together.
    pub continuous: bool,
    /// Fewer rows than slots can be live.
    pub partial_batch: bool,
    /// A row really runs in the slot that it was given.
    pub known_slots: bool,
    /// The device picks tokens itself, and honours each row's sampling settings.
    pub sampler: bool,
    pub hidden_states: bool,
    /// The session follows [`Serving::chunk`].
    pub chunks: bool,
    /// The session steps the model itself, and follows [`Serving::library`].
    pub library_call: bool,
    /// A session that is opened for `layers` follows [`Admission::tensor_steps`].
    pub tensors: bool,
    #[serde(skip)]
    pub(crate) endpoints: Endpoints,
}

/// What a server takes, besides or in place of prompts as token ids.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Endpoints {
    pub takes_messages: bool,
    pub refuses_ids: bool,
    /// It gives the log-probabilities of a prompt's own tokens, so it can score a forced text.
    pub scores_prompts: bool,
}

impl Capabilities {
    pub(crate) fn shown(&self) -> BTreeSet<Shown> {
        let claims = [(self.hidden_states, Shown::HiddenStates), (self.tensors, Shown::Tensors)];
        claims.into_iter().filter_map(|(is_claimed, kind)| is_claimed.then_some(kind)).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Admission {
    pub slot: usize,
    pub prompt: Vec<u32>,
    /// The most outputs that will be asked of the row, step 0 included. End-of-text does not stop it.
    pub steps: usize,
    pub sampling: Sampling,
    /// The driver will choose this row's tokens.
    pub forced: bool,
    /// Those tokens, for an engine that commits to each as it samples. The last is never fed.
    pub forced_tokens: Vec<u32>,
    #[serde(default)]
    pub serving: Serving,
    /// So many of the row's first outputs should carry the device's tensors.
    #[serde(default)]
    pub tensor_steps: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Feed {
    pub slot: usize,
    /// The forced token, or in a free row the one last picked.
    pub token: u32,
}

#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Output {
    pub scores: Scores,
    /// The device's own pick. Without one, the driver picks from `scores`.
    pub token: Option<u32>,
    /// The device ended the row instead of giving this step; the other fields are unused.
    pub ended: bool,
    /// `token` is a placeholder, since only the row's text tells what the device picked.
    pub(crate) text_only: bool,
    /// With step 0: how the prompt was padded, if that is known.
    pub padding: Option<Padding>,
    /// With step 0: the settings that the device's sampler uses, if they are not the row's own.
    pub sampling: Option<Sampling>,
    /// The row of the batch in which this step ran, from an engine that chooses that itself.
    pub slot: Option<usize>,
    /// If the shape asked: the residual stream at this step's position, after each layer's
    /// attention and after its MLP, flattened from `[layers, 2, hidden]`.
    pub hidden_states: Option<Vec<f32>>,
    /// If the row asked: what the device computed for this step, in running order.
    pub(crate) tensors: Vec<Tensor>,
}

/// One row's part of a tensor inside the device: `width` values for each position.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tensor {
    pub name: String,
    /// The names of later tensors with the same values.
    #[serde(default)]
    pub aliases: Vec<String>,
    pub dtype: Dtype,
    pub count: usize,
    pub width: usize,
    #[serde(skip)]
    pub bytes: Vec<u8>,
}

impl From<Vec<f32>> for Output {
    /// A step's logits, from which logitdiff picks the token.
    fn from(logits: Vec<f32>) -> Self {
        Self { scores: Scores::Full(logits), ..Self::default() }
    }
}

pub type Outcome<T> = Result<T, Failure>;

/// A failure at one batch size is a result: the other batch sizes still run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
    pub remedy: Option<String>,
    /// The last lines of the vendor's log.
    pub log_tail: Option<String>,
    /// The whole log, relative to the run's folder.
    pub(crate) log: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum FailureKind {
    Missing,
    Compile,
    Crash,
    Hang,
    OutOfMemory,
    /// The backend answered, but not as the protocol says.
    Protocol,
    /// The user pressed Ctrl-C; never stored.
    Interrupted,
}

impl Failure {
    pub fn new(kind: FailureKind, message: impl ToString) -> Self {
        Self { kind, message: message.to_string(), remedy: None, log_tail: None, log: None }
    }

    pub fn with_remedy(kind: FailureKind, message: impl ToString, remedy: impl ToString) -> Self {
        Self { remedy: Some(remedy.to_string()), ..Self::new(kind, message) }
    }
}

/// A failure before any session: the backend cannot be used at all.
impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure.kind {
            FailureKind::Interrupted => Self::Interrupted,
            _ => Self::backend(failure.message, failure.remedy.unwrap_or_default()),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let kind = match error {
            Error::Interrupted => FailureKind::Interrupted,
            _ => FailureKind::Crash,
        };
        Self { remedy: error.remedy().map(str::to_owned), ..Self::new(kind, &error) }
    }
}
