//! `logitdiff logits`: the reference's or the twin's logits at every position, as safetensors.

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use ndarray::{Axis, concatenate};
use serde::Deserialize;
use serde_json::{Map, json};

use super::Exit;
use super::console::{self, Console};
use crate::data::{Dtype, Message, Recipe, argmax};
use crate::model::Model;
use crate::reference::decoder::{Decoder, Sequence, memory};
use crate::support::{Error, Progress, Result, files, input, interrupt};

/// How many logits are held in memory at once.
const BLOCK_VALUES: usize = 8 << 20;
const LARGEST_PROMPT_FILE: u64 = 256 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// A Hub id or a folder
    #[arg(long, value_name = "HUB_ID|DIR")]
    model: String,
    /// The Hub branch, tag or commit
    #[arg(long)]
    revision: Option<String>,
    /// A JSON list of prompts, each a text, a list of token ids or a list of chat messages.
    /// {"prompt": ..., "last": N} keeps only the last N positions
    #[arg(long, value_name = "FILE")]
    prompts: PathBuf,
    /// f32 is exact; the others round as a healthy device of that precision would
    #[arg(long, default_value = "f32")]
    dtype: Dtype,
    /// Gets `input_ids.N` and `logits.N` [tokens, vocabulary] for prompt N, counted from 0.
    /// Without it, the best next token at each position is printed
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// The most memory to use besides mapped files, such as 1500MB or 8GiB
    #[arg(long, value_name = "SIZE", value_parser = memory::parse_size)]
    max_memory: Option<u64>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a prompt is not a text, a list of token ids or a list of messages")]
enum Prompt {
    Text(String),
    Ids(Vec<u32>),
    Chat(Vec<Message>),
    End { prompt: Box<Prompt>, last: NonZeroUsize },
}

struct Encoded {
    ids: Vec<u32>,
    /// How many of the last positions need logits.
    kept: usize,
}

pub fn run(args: &Args) -> Result<Exit> {
    let console = Console::default();
    let prompts = read_prompts(&args.prompts)?;
    let model = Model::load(&args.model, args.revision.as_deref(), &console)?;
    let prompts = prompts.into_iter().map(|prompt| encode(&model, prompt));
    let prompts = prompts.collect::<Result<Vec<_>>>()?;
    let rows: Vec<_> =
        prompts.iter().map(|it| Sequence { tokens: &it.ids, prompt_len: it.ids.len() }).collect();
    let decoder =
        Decoder::new(model.network()?, Recipe::plain(args.dtype)).with_memory(args.max_memory);
    let staged = args.out.as_deref().map(files::stage).transpose()?;
    console.begin("Scoring", rows.iter().map(|row| row.prompt_len as u64).sum());
    let first_kept = |index: usize| prompts[index].ids.len() - prompts[index].kept;
    let scored = decoder.score_from(&rows, first_kept, &console)?;
    let states: Vec<_> = scored.iter().map(|row| row.hidden.view()).collect();
    let states = concatenate(Axis(0), &states).expect("all rows have the model's width");
    console.begin("Computing logits", states.nrows() as u64);
    let vocabulary = model.config.vocabulary;
    let blocks = states.axis_chunks_iter(Axis(0), BLOCK_VALUES.div_ceil(vocabulary)).map(|block| {
        interrupt::check()?;
        console.advance(block.nrows() as u64);
        decoder.logits(block).map(|logits| logits.into_raw_vec_and_offset().0)
    });
    match args.out.as_deref().zip(staged) {
        Some((out, mut staged)) => {
            let failed = |e| Error::file("write", out, &e);
            staged.write_all(&header_and_ids(&prompts, vocabulary)).map_err(failed)?;
            for logits in blocks {
                let mut bytes = Vec::new();
                Dtype::F32.encode(&logits?, &mut bytes);
                staged.write_all(&bytes).map_err(failed)?;
            }
            files::commit(staged, out)?;
        }
        None => {
            let mut best = Vec::new();
            for logits in blocks {
                best.extend(logits?.chunks(vocabulary).map(argmax));
            }
            for prompt in &prompts {
                console::print(&format!("{:?}\n", best.drain(..prompt.kept).as_slice()));
            }
        }
    }
    Ok(Exit::Pass)
}

fn read_prompts(path: &Path) -> Result<Vec<Prompt>> {
    let unusable = |why: String| {
        Error::input(
            format!("cannot use the prompts in {}: {why}", path.display()),
            r#"write a JSON list, such as ["Some text", [1, 2, 3]]"#,
        )
    };
    match serde_json::from_str::<Vec<Prompt>>(&input::read_text(path, LARGEST_PROMPT_FILE)?) {
        Ok(prompts) if prompts.is_empty() => Err(unusable("there are none".into())),
        parsed => parsed.map_err(|e| unusable(e.to_string())),
    }
}

fn encode(model: &Model, prompt: Prompt) -> Result<Encoded> {
    let ids = match (prompt, &model.tokenizer) {
        (Prompt::End { prompt, last }, _) => {
            return encode(model, *prompt)
                .map(|all| Encoded { kept: last.get().min(all.kept), ..all });
        }
        (Prompt::Ids(ids), _) => Ok(ids),
        (Prompt::Text(text), Some(tokenizer)) => tokenizer.encode(&text, true),
        (Prompt::Chat(messages), Some(tokenizer)) => tokenizer.encode_chat(&messages),
        (_, None) => Err(Error::input(
            format!("{} has no tokenizer.json", model.name),
            "give the prompts as token ids",
        )),
    }?;
    Ok(Encoded { kept: ids.len(), ids })
}

/// Written by hand because the safetensors crate wants each tensor whole in memory.
fn header_and_ids(prompts: &[Encoded], vocabulary: usize) -> Vec<u8> {
    let mut header = Map::new();
    header.insert("__metadata__".into(), json!({"schema": "1"}));
    let mut end = 0;
    let mut add = |name: String, dtype: &str, size: usize, shape: &[usize]| {
        let start = end;
        end += size * shape.iter().product::<usize>();
        header.insert(name, json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]}));
    };
    for (index, prompt) in prompts.iter().enumerate() {
        add(format!("input_ids.{index}"), "I64", 8, &[prompt.ids.len()]);
    }
    for (index, prompt) in prompts.iter().enumerate() {
        add(format!("logits.{index}"), "F32", 4, &[prompt.kept, vocabulary]);
    }
    let mut json = serde_json::Value::Object(header).to_string().into_bytes();
    json.resize(json.len().next_multiple_of(8), b' ');
    let ids = prompts.iter().flat_map(|it| &it.ids).flat_map(|&id| i64::from(id).to_le_bytes());
    (json.len() as u64).to_le_bytes().into_iter().chain(json).chain(ids).collect()
}
