//! `logitdiff score`: the reference's work alone, for the benchmark to time.

use std::path::PathBuf;

use ndarray::{ArrayView2, Axis, concatenate};

use super::{Exit, console};
use crate::data::{Recipe, argmax};
use crate::model::Model;
use crate::reference::decoder::{Decoder, Sequence};
use crate::support::{Error, Result, Silent, input};

const STEPS_A_BLOCK: usize = 128;

#[derive(clap::Args)]
pub struct Args {
    /// A JSON list of [token ids, how many of the last positions need logits]
    rows: PathBuf,
    #[arg(long, value_name = "HUB_ID|DIR")]
    model: String,
}

/// Prints the best token at each step.
pub fn run(args: &Args) -> Result<Exit> {
    let unusable = |e: &dyn std::fmt::Display| Error::input(e, "give a list of [ids, steps]");
    let text = input::read_text(&args.rows, 1 << 30)?;
    let rows: Vec<(Vec<u32>, usize)> = serde_json::from_str(&text).map_err(|e| unusable(&e))?;
    let rows: Vec<Sequence> = (rows.iter())
        .map(|(tokens, steps)| Sequence {
            tokens,
            prompt_len: (tokens.len() + 1).saturating_sub(*steps),
        })
        .collect();
    let model = Model::load(&args.model, None, &Silent)?;
    let decoder = Decoder::new(model.network()?, Recipe::EXACT);
    let scored = decoder.score(&rows, &Silent)?;
    let states: Vec<ArrayView2<f32>> = scored.iter().map(|row| row.hidden.view()).collect();
    let states = concatenate(Axis(0), &states).map_err(|e| unusable(&e))?;
    let mut best = Vec::new();
    for block in states.axis_chunks_iter(Axis(0), STEPS_A_BLOCK) {
        let logits = decoder.logits(block)?;
        best.extend(logits.outer_iter().map(|step| argmax(step.as_slice().unwrap_or_default())));
    }
    console::print(&format!("{best:?}\n"));
    Ok(Exit::Pass)
}
