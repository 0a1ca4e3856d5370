//! Rotary positions, with the changes that can be made to them.

use super::change::{Change, Rounded, keep_bits};
use crate::model::Rope;

/// The rotation of one token.
pub struct Rotation {
    /// Sine and cosine for each pair.
    turns: Vec<(f32, f32)>,
    interleaved: bool,
}

impl Rotation {
    /// `length` is how many tokens the row has so far.
    pub fn new(rope: &Rope, position: f32, length: usize, change: Option<Change>) -> Self {
        let mut rope = rope.clone();
        if let Some(Change::RopeFactors(choice)) = change {
            rope.choose(choice);
        }
        let frequencies = rope.frequencies(length);
        let turn = |&frequency: &f32| {
            let (sin, cos) = angle(position, frequency, change).sin_cos();
            (sin * frequencies.amplitude, cos * frequencies.amplitude)
        };
        let turns = frequencies.inverse.iter().map(turn).collect();
        Self { turns, interleaved: change == Some(Change::Interleaved) }
    }

    pub fn apply(&self, heads: &mut [f32], head_dim: usize) {
        for head in heads.chunks_exact_mut(head_dim) {
            for (pair, &(sin, cos)) in self.turns.iter().enumerate() {
                let (a, b) = match self.interleaved {
                    true => (2 * pair, 2 * pair + 1),
                    false => (pair, pair + self.turns.len()),
                };
                (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[b] * cos + head[a] * sin);
            }
        }
    }
}

fn angle(position: f32, frequency: f32, change: Option<Change>) -> f32 {
    match change {
        Some(Change::RopeRounded { what, bits }) => {
            let round = |value| keep_bits(value, bits);
            match what {
                Rounded::Positions => round(position) * frequency,
                Rounded::Frequencies => position * round(frequency),
                Rounded::Angles => round(round(position) * round(frequency)),
            }
        }
        Some(Change::RopeSwitch { at, factor }) if position >= at as f32 => {
            position * frequency / factor
        }
        _ => position * frequency,
    }
}
