//! Works out which of a file's tensors are the prompts, the tokens and the logits, and how their
//! axes line up.

use super::fields::{Fields, Grid};
use super::logits::Logits;
use super::probe::distance;
use super::rows::{self, Prompt};
use super::{Axes, Draft, Reading};
use crate::data::argmax;
use crate::support::{Error, Result, container::Element, container::Node};

const PROMPTS: &[&str] = &["input_ids", "prompt_ids", "prompt_token_ids"];
const TOKENS: &[&str] = &["tokens", "generated_ids", "output_ids", "generated_tokens"];
const LOGITS: &[&str] = &["logits", "logprobs", "log_probs", "scores"];
const HOW_TO_SAVE: &str = "save input_ids [batch, length], tokens [batch, steps] and, if you \
    have them, attention_mask and logits [batch, steps, vocabulary]";

pub fn read(fields: &Fields, reading: &mut Reading) -> Result<Draft> {
    let grid = |names| fields.find(names)?.map(|field| field.grid()).transpose();
    let (input_ids, mask) = (grid(PROMPTS)?, grid(&["attention_mask"])?);
    let (tokens, sequences) = (grid(TOKENS)?, grid(&["sequences"])?);
    let given = reading.options.prompts.as_ref();
    if given.is_some() && (input_ids.is_some() || sequences.is_some()) {
        return Err(Error::input("it holds its own prompts", "leave --prompts out"));
    }
    let given = given.map(|prompts| {
        prompts.iter().map(|ids| ids.iter().copied().map(i64::from).collect()).collect::<Grid>()
    });
    let Some(batch) = input_ids.as_ref().or(sequences.as_ref()).or(given.as_ref()).map(Vec::len)
    else {
        let remedy = format!("give the prompts with --prompts, or {HOW_TO_SAVE}");
        return Err(fields.missing("prompts (`input_ids` or `sequences`)", &remedy));
    };
    let mut logits = find_logits(fields, batch, sequences.is_some(), tokens.is_some(), reading)?;

    let (input_ids, tokens, is_generate_output) = match (input_ids.or(given), tokens, sequences) {
        (Some(input_ids), Some(tokens), _) => {
            let tokens = by_row(tokens, batch, logits.as_ref())?;
            let tokens = without_prompts(tokens, &input_ids, logits.as_ref());
            (input_ids, Some(tokens), false)
        }
        (input_ids, tokens, Some(sequences)) => {
            let steps = tokens.map(|t| t[0].len()).or(logits.as_ref().map(|l| l.steps(0)));
            let is_generate_output = input_ids.is_none();
            let (input_ids, tokens) = split(sequences, input_ids, steps, reading)?;
            (input_ids, Some(tokens), is_generate_output)
        }
        (Some(input_ids), None, None) if logits.is_some() => (input_ids, None, false),
        _ => return Err(fields.missing("`tokens`", HOW_TO_SAVE)),
    };
    if let (Some(logits), Some(tokens)) = (&mut logits, &tokens) {
        align(logits, &input_ids, tokens, reading)?;
    }
    let tokens = match (tokens, &logits) {
        (None, Some(logits)) => greedy_tokens(logits, batch, reading)?,
        (tokens, _) => tokens.unwrap_or_default(),
    };
    if logits.take_if(|logits| logits.element() == Element::F8).is_some() {
        reading.note("8-bit floats are too coarse to compare, so only the tokens are judged");
    }
    let prompts = match mask {
        Some(mask) => rows::masked_prompts(&input_ids, &mask, reading)?,
        None => {
            let evidence = (!is_generate_output).then_some((&tokens, logits.as_ref()));
            rows::unmasked_prompts(&input_ids, evidence, reading)?
        }
    };
    if let Some(logits) = &mut logits {
        confirm_axes(logits, &prompts, reading)?;
    }
    Ok(Draft { rows: rows::free_rows(prompts, tokens, logits.as_ref(), reading)?, logits })
}

fn find_logits(
    fields: &Fields,
    batch: usize,
    has_sequences: bool,
    has_tokens: bool,
    reading: &mut Reading,
) -> Result<Option<Logits>> {
    let field = match &reading.options.logits {
        Some(name) => fields
            .find(&[name])?
            .ok_or_else(|| fields.missing(&format!("`{name}`"), "give --logits one of these"))?,
        None => match (fields.find(LOGITS)?, fields.like_logits(reading.vocabulary.size)) {
            (Some(field), _) => field,
            (None, None) => return Ok(None),
            (None, Some(name)) => {
                return Err(
                    fields.missing("`logits`", &format!("if it is right, add --logits {name}"))
                );
            }
        },
    };
    if let Node::Tensor(tensor) = field.node
        && matches!(*tensor.shape(), [rows, steps] if rows == batch && steps < reading.vocabulary.size)
        && (has_tokens || has_sequences)
        && field.name != "logits"
    {
        if field.name == "scores" {
            reading.note("`scores` has one value a step, so only the tokens are judged");
        }
        return Ok(None);
    }
    let mut logits = Logits::new(field, reading.vocabulary)?;
    let shape = logits.shape();
    // `generate` returns a tuple with a tensor for each step.
    let is_by_step = has_sequences && matches!(field.node, Node::List(_));
    let asked = |axes| reading.options.axes.is_none_or(|asked| asked == axes);
    let fits = [Axes::Bsv, Axes::Sbv].map(|axes| asked(axes) && logits.fits(axes, batch));
    logits.axes = match fits {
        [true, true] if is_by_step => Axes::Sbv,
        [true, true] if batch > 1 && !has_tokens => {
            return Err(ask_for_axes(&logits, "so rows cannot be told from steps"));
        }
        [true, _] => Axes::Bsv,
        [false, true] => Axes::Sbv,
        [false, false] => {
            let cause = format!("`{}` has shape {shape:?}, for {batch} prompts", logits.name);
            return Err(Error::input(cause, HOW_TO_SAVE));
        }
    };
    Ok(Some(logits))
}

fn ask_for_axes(logits: &Logits, why: &str) -> Error {
    Error::input(
        format!(
            "the order of axes is ambiguous: `{}` has shape {:?}, {why}",
            logits.name,
            logits.shape()
        ),
        "add --axes bsv for [batch, step, vocabulary], or --axes sbv for [step, batch, vocabulary]",
    )
}

/// If there are as many steps as rows, only the values can show whether the axes are swapped.
fn confirm_axes(logits: &mut Logits, prompts: &[Prompt], reading: &Reading) -> Result<()> {
    let last = prompts.len() - 1;
    let is_open = reading.options.axes.is_none() && logits.axes == Axes::Bsv && logits.skipped == 0;
    if !is_open || last == 0 || !logits.fits(Axes::Sbv, prompts.len()) {
        return Ok(());
    }
    let expected = &reading.expected(&prompts[last].tokens, 1)?[0];
    let as_is = distance(&logits.read(last, 0)?, expected);
    if distance(&logits.read(0, last)?, expected) < as_is.min(1.0) / 4.0 {
        return Err(ask_for_axes(logits, "and its values fit steps first"));
    }
    Ok(())
}

/// Tokens may have been stacked step by step, as logits often are.
fn by_row(tokens: Grid, batch: usize, logits: Option<&Logits>) -> Result<Grid> {
    let fits_by_step = tokens.iter().all(|step| step.len() == batch);
    let is_by_step = match logits {
        _ if tokens.len() != batch => true,
        Some(logits) if fits_by_step && logits.axes == Axes::Sbv && logits.steps(0) == batch => {
            let mut lead = 0;
            for (row, first_step) in tokens.iter().enumerate().take(16) {
                let pick = i64::from(argmax(&logits.read(row, 0)?));
                lead += i32::from(tokens[0][row] == pick) - i32::from(first_step[0] == pick);
            }
            lead > 0
        }
        _ => false,
    };
    match (is_by_step, fits_by_step) {
        (false, _) => Ok(tokens),
        (true, true) => Ok((0..batch).map(|row| tokens.iter().map(|s| s[row]).collect()).collect()),
        (true, false) => Err(Error::input(
            format!("it has {batch} prompts, and tokens for {} rows", tokens.len()),
            HOW_TO_SAVE,
        )),
    }
}

/// `generate` returns each prompt with what follows it, and people save that as `tokens`.
fn without_prompts(tokens: Grid, input_ids: &Grid, logits: Option<&Logits>) -> Grid {
    let pairs = || tokens.iter().zip(input_ids);
    let has_prompts =
        pairs().all(|(row, prompt)| row.len() > prompt.len() && row.starts_with(prompt));
    // A model may repeat a very short prompt by chance.
    let could_be_echo = input_ids.iter().map(Vec::len).sum::<usize>() < 4;
    let is_echo = could_be_echo && logits.is_none_or(|logits| logits.steps(0) == tokens[0].len());
    if !has_prompts || is_echo {
        return tokens;
    }
    pairs().map(|(row, prompt)| row[prompt.len()..].to_vec()).collect()
}

fn split(
    sequences: Grid,
    input_ids: Option<Grid>,
    steps: Option<usize>,
    reading: &Reading,
) -> Result<(Grid, Grid)> {
    if let Some(input_ids) = &input_ids
        && (input_ids.len() != sequences.len()
            || sequences.iter().zip(input_ids).any(|(row, prompt)| !row.starts_with(prompt)))
    {
        return Err(Error::input("`sequences` does not start with `input_ids`", HOW_TO_SAVE));
    }
    let split_row = |(row, mut sequence): (usize, Vec<i64>)| {
        let len = sequence.len();
        let stated = input_ids.as_ref().map(|ids| ids[row].len()).or(reading.options.prompt_length);
        match stated.or(steps.map(|steps| len.saturating_sub(steps))) {
            Some(at) if (1..len).contains(&at) => {
                let tokens = sequence.split_off(at);
                Ok((sequence, tokens))
            }
            Some(at) => Err(Error::input(
                format!("a sequence of {len} tokens cannot be a prompt of {at} and some output"),
                "give the prompts' length, with their padding, as --prompt-length",
            )),
            None => Err(Error::input(
                "it holds whole sequences, and nothing says where the prompts end",
                "give the prompts' length, with their padding, as --prompt-length",
            )),
        }
    };
    sequences.into_iter().enumerate().map(split_row).collect()
}

fn align(
    logits: &mut Logits,
    input_ids: &Grid,
    tokens: &Grid,
    reading: &mut Reading,
) -> Result<()> {
    let Some(row) = (0..tokens.len()).find(|&row| logits.steps(row) != tokens[row].len()) else {
        return Ok(());
    };
    let (stored, steps, prompt) = (logits.steps(row), tokens[row].len(), input_ids[0].len());
    let covers_sequence = |row: usize| {
        let sequence = prompt + tokens[row].len();
        input_ids[row].len() == prompt && (sequence - 1..=sequence).contains(&logits.steps(row))
    };
    if prompt > 2 && (0..tokens.len()).all(covers_sequence) {
        logits.skipped = prompt - 1;
        reading.note("the logits cover the prompts too; those positions are left out");
        return Ok(());
    }
    let hint =
        if stored.abs_diff(steps) == 1 { ", so they may be shifted by one step" } else { "" };
    Err(Error::input(
        format!("`{}` has {stored} steps and the tokens have {steps}{hint}", logits.name),
        "logits[b, s] must be what tokens[b, s] was picked from; step 0 is the prefill's",
    ))
}

pub fn argmax_grid(logits: &Logits, batch: usize) -> Result<Grid> {
    let pick = |row, step| Ok(argmax(&logits.read(row, step)?).into());
    (0..batch).map(|row| (0..logits.steps(row)).map(|step| pick(row, step)).collect()).collect()
}

fn greedy_tokens(logits: &Logits, batch: usize, reading: &mut Reading) -> Result<Grid> {
    if !reading.options.sampling.is_greedy() {
        return Err(Error::input("it was sampled, and has no `tokens`", HOW_TO_SAVE));
    }
    reading.note("the capture has no tokens, so each is taken to be the best of its logits");
    argmax_grid(logits, batch)
}
