//! Finds the tokens of rows that a server gave only as text.
//!
//! Encoding the text again is not enough: a model may spell it with other tokens than the tokenizer
//! would, and special tokens and partial characters do not show. So the row gets the tokenisation
//! that the reference finds likeliest. If even that one is implausible, the server is wrong.

mod beam;
mod spelling;

use std::collections::BTreeMap;

use rayon::prelude::*;

use self::beam::{Beam, WIDTH};
use self::spelling::Vocabulary;
use super::Reference;
use crate::data::{Row, Trace};
use crate::reference::decoder::{Cache, Decoder};
use crate::support::{Error, Progress, Result, interrupt};

/// Rows whose searches share each pass through the decoder.
const ROWS_TOGETHER: usize = 16;

impl Reference<'_> {
    /// Replaces the placeholders in text-only rows. A row whose text cannot be followed to its
    /// end comes out shorter.
    pub fn retokenize(&self, traces: &mut [Trace], progress: &dyn Progress) -> Result<()> {
        let mut equal_rows: BTreeMap<_, Vec<&mut Row>> = BTreeMap::new();
        let rows = traces.iter_mut().flat_map(|trace| &mut trace.rows);
        for row in rows.filter(|row| row.text_only_from.is_some()) {
            let settings = [row.sampling.temperature, row.sampling.top_p].map(f32::to_bits);
            let key = (row.context(), row.text.clone(), settings, row.sampling.top_k);
            equal_rows.entry((key, row.text_only_from, row.steps())).or_default().push(row);
        }
        if equal_rows.is_empty() {
            return Ok(());
        }
        let tokenizer = self.model.tokenizer.as_ref().ok_or_else(|| {
            Error::input(
                format!("the server gave only text, and {} has no tokenizer.json", self.model.name),
                "add the tokenizer to the model's folder",
            )
        })?;
        let decoder = self.candle().map(|candle| &candle.exact).ok_or_else(|| {
            Error::input(
                "the server gave only text, whose tokens only the candle reference can find",
                "have the server return token ids or log-probabilities",
            )
        })?;
        let vocabulary = Vocabulary::new(tokenizer, self.model.config.vocabulary);
        let mut groups: Vec<Vec<&mut Row>> = equal_rows.into_values().collect();
        progress.begin("Finding the tokens of the server's text", groups.len() as u64);
        let cached = |rows: &Vec<&mut Row>| rows[0].prompt_tokens.len() + WIDTH * rows[0].steps();
        let fitting = decoder.cached_tokens() / groups.iter().map(cached).fold(1, usize::max);
        for groups in groups.chunks_mut(fitting.clamp(1, ROWS_TOGETHER)) {
            let mut beams: Vec<Beam> =
                groups.iter().map(|rows| Beam::new(rows[0], &vocabulary)).collect();
            Self::search(decoder, &mut beams)?;
            for (rows, beam) in groups.iter_mut().zip(&beams) {
                rows.iter_mut().for_each(|row| beam.write_to(row));
            }
            progress.advance(groups.len() as u64);
        }
        Ok(())
    }

    fn search(decoder: &Decoder, beams: &mut [Beam]) -> Result<()> {
        let mut cache = Cache::new(decoder);
        while beams.iter().any(|beam| beam.live() > 0) {
            interrupt::check()?;
            let logits = cache.next_logits(beams.iter_mut().flat_map(Beam::branches))?;
            let mut each = logits.as_slice().unwrap_or_default().chunks(logits.ncols());
            let shares: Vec<Vec<&[f32]>> =
                beams.iter().map(|beam| each.by_ref().take(beam.live()).collect()).collect();
            beams.par_iter_mut().zip(shares).for_each(|(beam, logits)| beam.extend(&logits));
        }
        Ok(())
    }
}
