//! Turns what someone saved on a device into a trace, and names mistakes of capturing so that the
//! device is not blamed for them.

mod fields;
mod layout;
mod logits;
mod media;
mod mistakes;
mod options;
mod peers;
mod picks;
mod precision;
mod probe;
mod reading;
mod replies;
mod reply_prompt;
mod reply_row;
mod rollouts;
mod rows;
mod sampler;
mod skipped;
mod stage;
#[cfg(test)]
mod tests;

use options::another_vocabulary;
pub use options::{Axes, Options, Vocabulary};
pub use reading::{Capture, Reference};
use reading::{Draft, Reading};
use std::fs::File;
use std::path::Path;

use crate::data::{Pass, Sampling, ScoreSource, Trace, argmax};
use crate::support::{Error, Result, container, container::Bytes, container::Contents};
use fields::Fields;
use logits::Source;

/// Opens `path`, or the `golden.pt` in it if it is a folder. The reference is run on a few steps
/// of a few rows.
pub fn open(
    path: &Path,
    vocabulary: &Vocabulary,
    options: &Options,
    reference: Reference,
) -> Result<Capture> {
    let reading =
        Reading { vocabulary, options, reference, notes: Vec::new(), planned_steps: Vec::new() };
    let capture = match replies::is_json(path) {
        true => replies::read(path, reading),
        false => interpret(contents(path)?, reading),
    };
    capture.map_err(|e| e.within(path.display()))
}

/// Refuses a damaged file, which needs no model.
pub fn inspect(path: &Path) -> Result<()> {
    if replies::is_json(path) { Ok(()) } else { contents(path).map(drop) }
}

fn contents(path: &Path) -> Result<Contents> {
    let golden = path.join("golden.pt");
    let path = if golden.is_file() { &golden } else { path };
    let failed = |e| Error::file("read", path, &e);
    if !path.metadata().map_err(failed)?.is_file() {
        return Err(Error::input(
            format!("{} is not a regular file", path.display()),
            "give the capture's file: it is read out of order, so it cannot be a pipe",
        ));
    }
    let bytes = File::open(path).and_then(Bytes::from_file).map_err(failed)?;
    container::read(&bytes).map_err(|e| e.within(path.display()))
}

fn interpret(contents: Contents, mut reading: Reading) -> Result<Capture> {
    let tree = match contents {
        Contents::LlamaCpp(file) => return peers::llama_cpp(file, reading),
        Contents::Tree(tree) => tree,
    };
    let fields = Fields::new(&tree);
    if let Some(name) = fields.filled().find(|name| media::is_named(name)) {
        return Err(media::refusal(format_args!("`{name:.40}`")));
    }
    if let Some(samples) = rollouts::samples(&fields)? {
        return rollouts::read_samples(samples, reading);
    }
    let mut draft = match peers::vllm_neuron(&fields, &mut reading)? {
        Some(draft) => draft,
        None => layout::read(&fields, &mut reading)?,
    };
    let logprobs = match draft.logits {
        None => rollouts::beside_tokens(&fields, &mut draft.rows, &mut reading)?,
        Some(_) => None,
    };
    if reading.options.forced {
        logprobs.as_ref().map_or_else(|| force(&mut draft), |_| Ok(()))?;
        // A forced row ends where its text does.
        reading.planned_steps.clear();
    }
    let probes = probe::take(&draft, &reading)?;
    if logprobs.is_none() {
        mistakes::check(&draft, &probes, &reading)?;
    }
    let end_suppressed = picks::survey(&draft, &mut reading)?;
    let dtype = precision::choose(draft.logits.as_ref(), &probes, &mut reading);
    let Draft { rows, logits } = draft;
    let end_of_text = reading.vocabulary.end_of_text.clone();
    let scores: Box<dyn ScoreSource> = match logprobs {
        Some(logprobs) => Box::new(logprobs),
        None => Box::new(Source { logits, end_of_text, end_suppressed }),
    };
    Ok(reading.finish(Trace { rows, scores }, dtype))
}

/// The tokens were fed, not picked, so each step's pick is taken to be the best of its logits.
fn force(Draft { rows, logits }: &mut Draft) -> Result<()> {
    let logits = logits.as_ref().ok_or_else(|| {
        Error::input(
            "forced tokens say nothing without logits",
            "save the logits too, or leave --forced out",
        )
    })?;
    for (index, row) in rows.iter_mut().enumerate().filter(|(_, row)| row.forced.is_none()) {
        let picks = (0..row.steps()).map(|step| Ok(argmax(&logits.read(index, step)?)));
        let picks = picks.collect::<Result<_>>()?;
        row.forced = Some(std::mem::replace(&mut row.tokens, picks));
        (row.pass, row.sampling, row.ended_early) = (Pass::Forced, Sampling::GREEDY, false);
    }
    Ok(())
}
