//! The messages of the worker protocol, and their framing. `docs/protocol.md` is the specification.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, Read, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::data::{
    Admission, Capabilities, Declared, Dtype, Edit, FailureKind, Feed, Output, Padding, Sampling,
    Scores, Shape, Shown, Tensor, Weight,
};
use crate::support::{Result, secrets};

pub const PROTOCOL: u32 = 1;
const START: &[u8] = b"@logitdiff ";
const END: &[u8] = b"@end\n";
const LONGEST_LINE: u64 = 64 << 20;
const LARGEST_PAYLOAD: u64 = 4 << 30;

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Request<'a> {
    Start {
        protocol: u32,
        model: &'a str,
        revision: Option<&'a str>,
        model_dir: &'a Path,
        vocabulary: usize,
        context: usize,
        dtype: Dtype,
        options: &'a Map<String, Value>,
    },
    Open(&'a Shape),
    Admit {
        rows: &'a [Admission],
    },
    Step {
        feeds: &'a [Feed],
    },
    Release {
        slots: &'a [usize],
    },
    Score(Query<'a>),
    /// For a reusable worker alone. `released` answers it.
    Unload,
    Close,
}

#[derive(Clone, Copy, Serialize)]
pub struct QueryRow<'a> {
    pub tokens: &'a [u32],
    pub prompt_length: usize,
}

/// Whole rows, for the embedded reference alone.
#[derive(Clone, Copy, Serialize)]
pub struct Query<'a> {
    pub rows: &'a [QueryRow<'a>],
    pub dtype: Dtype,
    /// Asks for this many greedy tokens instead of logits.
    pub generate: usize,
    /// Asks for the routers' choices too.
    pub routers: bool,
    /// Asks for these instead of logits, of a single row.
    pub hidden_states: bool,
    /// A file of f32 hidden states, which each block starts from.
    pub given: Option<&'a Path>,
    /// Of a single row: the model is edited for its tokens from position `edit_from` on.
    pub edit: Option<&'a Edit>,
    pub edit_from: usize,
    /// Asks for a [`Listing`] instead of logits.
    pub outline: bool,
}

impl<'a> Query<'a> {
    pub fn new(rows: &'a [QueryRow<'a>]) -> Self {
        Self {
            rows,
            dtype: Dtype::F32,
            generate: 0,
            routers: false,
            hidden_states: false,
            given: None,
            edit: None,
            edit_from: 0,
            outline: false,
        }
    }
}

impl Request<'_> {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Start { .. } => "start",
            Self::Open(_) => "open",
            Self::Admit { .. } => "admit",
            Self::Step { .. } => "step",
            Self::Release { .. } => "release",
            Self::Score(_) => "score",
            Self::Unload => "unload",
            Self::Close => "close",
        }
    }
}

#[derive(Debug, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Message {
    Started {
        protocol: u32,
    },
    Opened {
        capabilities: Capabilities,
    },
    Outputs {
        rows: Vec<Row>,
    },
    /// Logits, routers' choices and hidden states.
    Scored {
        arrays: [Array; 3],
        tokens: Vec<u32>,
        outline: Option<Listing>,
    },
    Released {
        texts: Option<Vec<Option<String>>>,
    },
    Failure {
        kind: FailureKind,
        message: String,
        remedy: Option<String>,
    },
    Description(Box<Described>),
    Phase {
        phase: Phase,
        #[serde(default)]
        message: String,
    },
    Note {
        message: String,
    },
}

/// A model's weights in running order, and the values of the keys that its config leaves out.
#[derive(Debug, Default, Deserialize)]
pub struct Listing {
    pub weights: Vec<Weight>,
    pub defaults: Map<String, Value>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Described {
    pub versions: BTreeMap<String, String>,
    pub facts: BTreeMap<String, String>,
    pub not_checked: BTreeSet<String>,
    pub numerics: Option<Declared>,
    pub details: Map<String, Value>,
    pub shows: Option<BTreeSet<Shown>>,
}

impl Described {
    pub fn extend(&mut self, more: Self) {
        self.versions.extend(more.versions);
        self.facts.extend(more.facts);
        self.not_checked.extend(more.not_checked);
        self.numerics = more.numerics.or(self.numerics);
        self.details.extend(more.details);
        if let Some(shows) = more.shows {
            self.shows.get_or_insert_default().extend(shows);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// Nothing has been heard yet.
    #[serde(skip)]
    Launch,
    Compile,
    Load,
    Run,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Row {
    logits: Option<Array>,
    ids: Option<Vec<u32>>,
    token: Option<u32>,
    ended: bool,
    padding: Option<Padding>,
    sampling: Option<Sampling>,
    slot: Option<usize>,
    hidden_states: Option<Array>,
    tensors: Vec<Tensor>,
}

#[derive(Debug, Deserialize)]
pub struct Array {
    dtype: Dtype,
    count: usize,
}

pub struct Frame {
    pub message: Message,
    pub payload: Vec<u8>,
}

/// The next message, or `None` where the stream ends, even inside one. Other output goes to `log`.
pub fn read(stream: &mut impl BufRead, log: &mut impl Write) -> Result<Option<Frame>, String> {
    #[derive(Deserialize)]
    struct Header {
        #[serde(flatten)]
        message: Message,
        #[serde(default)]
        bytes: u64,
    }
    let mut line = Vec::new();
    let json = loop {
        line.clear();
        if stream.take(LONGEST_LINE).read_until(b'\n', &mut line).unwrap_or(0) == 0 {
            return Ok(None);
        }
        let start = line.windows(START.len()).position(|window| window == START);
        let _ = log.write_all(&line[..start.unwrap_or(line.len())]);
        if let Some(start) = start {
            break &line[start + START.len()..];
        }
    };
    let Header { message, bytes } = match serde_json::from_slice(json) {
        Ok(header) => header,
        Err(error) if error.is_eof() && !json.ends_with(b"\n") => return Ok(None),
        Err(error) => {
            // Before it is cut, which could leave half of a secret.
            let shown = secrets::redact(&String::from_utf8_lossy(json));
            return Err(format!("sent an invalid message ({error}): {:.200}", shown.trim_end()));
        }
    };
    if bytes > LARGEST_PAYLOAD {
        return Err(format!("announced {bytes} bytes; a message holds at most 4 GiB"));
    }
    let mut payload = Vec::new();
    if bytes > 0 {
        let expected = bytes + END.len() as u64;
        if stream.take(expected).read_to_end(&mut payload).unwrap_or(0) as u64 != expected {
            return Ok(None);
        }
        if payload.split_off(bytes as usize) != END {
            return Err(format!(
                "did not send @end after {bytes} bytes: the size is wrong, or other output or a \
                 terminal altered the stream"
            ));
        }
    }
    Ok(Some(Frame { message, payload }))
}

pub fn outputs(
    rows: Vec<Row>,
    mut payload: &[u8],
    vocabulary: usize,
) -> Result<Vec<Output>, String> {
    let outputs = rows.into_iter().map(|row| output(row, &mut payload, vocabulary));
    let outputs = outputs.collect::<Result<_, _>>()?;
    match payload.len() {
        0 => Ok(outputs),
        extra => Err(format!("sent {extra} more bytes than its rows describe")),
    }
}

fn output(mut row: Row, payload: &mut &[u8], vocabulary: usize) -> Result<Output, String> {
    let logits = row.logits.map(|array| take(&array, payload)).transpose()?;
    let hidden_states = row.hidden_states.map(|array| take(&array, payload)).transpose()?;
    for tensor in &mut row.tensors {
        let Tensor { dtype, count, width, .. } = *tensor;
        if width == 0 || count == 0 || count % width != 0 {
            return Err(format!("sent a tensor of {count} values with a width of {width}"));
        }
        tensor.bytes = take_bytes(&Array { dtype, count }, payload)?.to_vec();
    }
    let scores = match (logits, row.ids) {
        (None, None) if row.token.is_none() && !row.ended => {
            return Err("sent a row with neither logits nor a token".into());
        }
        (None, None) => Scores::Absent,
        (Some(logits), None) if logits.len() < vocabulary => {
            return Err(format!("sent {} logits for a vocabulary of {vocabulary}", logits.len()));
        }
        (Some(logits), None) => Scores::Full(logits),
        (Some(logits), Some(ids)) if !ids.is_empty() && ids.len() == logits.len() => {
            Scores::Top(ids.into_iter().zip(logits).collect())
        }
        (logits, Some(ids)) => {
            let count = logits.map_or(0, |logits| logits.len());
            return Err(format!("sent {} ids with {count} logits", ids.len()));
        }
    };
    let Row { token, ended, padding, sampling, slot, tensors, .. } = row;
    Ok(Output {
        scores,
        token,
        ended,
        padding,
        sampling,
        slot,
        hidden_states,
        tensors,
        text_only: false,
    })
}

fn take_bytes<'p>(array: &Array, payload: &mut &'p [u8]) -> Result<&'p [u8], &'static str> {
    let width = if array.dtype == Dtype::F32 { 4 } else { 2 };
    (payload.split_off(..array.count.saturating_mul(width)))
        .ok_or("sent fewer bytes than its rows describe")
}

pub fn take(array: &Array, payload: &mut &[u8]) -> Result<Vec<f32>, String> {
    let bytes = take_bytes(array, payload)?;
    let halves = bytes.as_chunks().0.iter();
    Ok(match array.dtype {
        Dtype::F32 => bytes.as_chunks().0.iter().map(|&b| f32::from_le_bytes(b)).collect(),
        Dtype::F16 => halves.map(|&b| half::f16::from_le_bytes(b).to_f32()).collect(),
        Dtype::Bf16 => halves.map(|&b| half::bf16::from_le_bytes(b).to_f32()).collect(),
    })
}
