//! The file that `llama-perplexity --kl-divergence-base` writes: chunks of a text, with 16-bit
//! log-probabilities for the second half of each.

use super::{Bytes, Element, Tensor, damaged};
use crate::support::Result;

const HEADER_BYTES: u64 = 20;
/// A step starts with its scale and its floor.
const STEP_HEADER_BYTES: u64 = 8;

pub struct LogitsFile {
    /// `[chunk, position]`.
    pub tokens: Tensor,
    pub vocabulary: usize,
    /// How many tokens of a chunk come before its first scored step.
    pub prompt_len: usize,
    pub steps: usize,
    scores: Bytes,
}

impl LogitsFile {
    pub fn read(bytes: &Bytes) -> Result<Self> {
        let sizes = Tensor::dense(bytes.slice(8, 12)?, Element::Signed(4), vec![3])?.integers()?;
        let [context @ (3..), vocabulary @ 1..=0xff_ffff, chunks @ (1..)] = sizes[..] else {
            return Err(damaged(format!(
                "the header's context, vocabulary and number of chunks make no sense: {sizes:?}"
            )));
        };
        let [context, vocabulary, chunks] = [context, vocabulary, chunks].map(|n| n as usize);
        let token_bytes = (chunks * context) as u64 * 4;
        let tokens = bytes.slice(HEADER_BYTES, token_bytes)?;
        let steps = context - 1 - context / 2;
        let score_bytes = ((chunks * steps) as u64).saturating_mul(step_bytes(vocabulary));
        let scores = bytes.slice(HEADER_BYTES + token_bytes, score_bytes)?;
        if HEADER_BYTES + token_bytes + score_bytes != bytes.len() {
            return Err(damaged("the file is longer than its header says"));
        }
        let tokens = Tensor::dense(tokens, Element::Signed(4), vec![chunks, context])?;
        Ok(Self { tokens, vocabulary, prompt_len: context / 2 + 1, steps, scores })
    }

    /// Ids and log-probabilities, without those that the writer clipped to its floor.
    pub fn step(&self, chunk: usize, step: usize) -> Result<Vec<(u32, f32)>> {
        let len = step_bytes(self.vocabulary);
        let bytes = self.scores.read((chunk * self.steps + step) as u64 * len, len)?;
        let (header, codes) = bytes.split_at(STEP_HEADER_BYTES as usize);
        let [scale, floor] = [0, 1].map(|n| f32::from_le_bytes(header.as_chunks().0[n]));
        let codes = codes.as_chunks().0[..self.vocabulary].iter().map(|&c| u16::from_le_bytes(c));
        // Equal or non-finite logits put every token at the floor, and such a step must still be
        // reported.
        let is_flat = !(scale.is_finite() && scale > 0.0);
        let kept = (0..).zip(codes).filter(|&(_, code)| code > 0 || is_flat);
        Ok(kept.map(|(id, code)| (id, scale * f32::from(code) + floor)).collect())
    }
}

fn step_bytes(vocabulary: usize) -> u64 {
    STEP_HEADER_BYTES + 2 * vocabulary.next_multiple_of(2) as u64
}
