//! Scores the tokens of traces, a group of contexts and a block of positions at a time.

use std::collections::HashMap;

use ndarray::Array2;

use super::{Context, Position, Reference, block, text};
use crate::data::{Measured, Row, Step, Trace};
use crate::reference::decoder::memory;
use crate::support::{Progress, Result, interrupt};

impl Reference<'_> {
    /// The units that [`Self::measure`] advances by.
    pub fn work(&self, traces: &[Trace]) -> u64 {
        let contexts = self.contexts(traces);
        let steps: usize = contexts.iter().map(|c| c.tokens.len() + 1 - c.prompt_len).sum();
        contexts.iter().map(Context::scoring_work).sum::<u64>() + steps as u64
    }

    /// Measures traces together, so that they share the prefixes that they have in common.
    pub fn measure(&self, traces: &[Trace], progress: &dyn Progress) -> Result<Vec<Vec<Measured>>> {
        let blank = |row: &Row| Measured {
            row: row.clone(),
            steps: vec![Step::default(); self.scorable(row).len() + 1 - row.prompt_tokens.len()],
            text_damage: None,
            overrun: text::overrun(row, self.model.tokenizer.as_ref()),
            residuals: Array2::default((0, 0)),
        };
        let mut measured: Vec<Vec<Measured>> =
            traces.iter().map(|trace| trace.rows.iter().map(blank).collect()).collect();
        let contexts = self.contexts(traces);
        let load = memory::Load {
            longest_row: contexts.iter().map(|context| context.tokens.len()).max().unwrap_or(0),
            steps: measured.iter().flatten().map(|row| row.steps.len()).sum(),
            simulated: 0,
        };
        self.candle().map_or(Ok(()), |candle| load.check(&candle.model.config, self.memory))?;
        self.cost(&contexts).iter().for_each(|cost| progress.note(cost));
        for group in self.groups(&contexts) {
            let states = self.states(group, progress)?;
            let positions = positions(group);
            let steps: usize = group.iter().map(|c| c.tokens.len() + 1 - c.prompt_len).sum();
            progress.advance((steps - positions.len()) as u64);
            let mut buffers = block::Buffers::new(self.block_size(), self.model.config.vocabulary);
            for block in positions.chunks(self.block_size()) {
                interrupt::check()?;
                self.measure_block(block, &states, traces, &mut measured, &mut buffers)?;
                progress.advance(block.len() as u64);
            }
        }
        if let (Some(tokenizer), end) = (&self.model.tokenizer, &self.model.config.eos) {
            for Measured { row, steps, text_damage, .. } in measured.iter_mut().flatten() {
                *text_damage = text::damage(row, tokenizer, end)
                    .or_else(|| text::streamed_damage(row, steps, tokenizer, end));
            }
        }
        Ok(measured)
    }
}

fn positions(contexts: &[Context]) -> Vec<Position> {
    let mut positions: Vec<Position> = Vec::new();
    let mut by_prompt: HashMap<&[u32], usize> = HashMap::new();
    let mut by_parent: HashMap<(usize, u32), usize> = HashMap::new();
    for (context, Context { tokens, prompt_len, rows, .. }) in contexts.iter().enumerate() {
        let mut parent = 0;
        for step in 0..=tokens.len() - prompt_len {
            let index = match step {
                0 => *by_prompt.entry(&tokens[..*prompt_len]).or_insert(positions.len()),
                _ => *by_parent
                    .entry((parent, tokens[prompt_len + step - 1]))
                    .or_insert(positions.len()),
            };
            if index == positions.len() {
                positions.push(Position { context, step, rows: Vec::new() });
            }
            positions[index].rows.extend(rows);
            parent = index;
        }
    }
    positions
}
