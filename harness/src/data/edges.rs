//! The lengths at which a model or a backend changes how it computes, and so where faults gather.

use crate::data::{Description, Options};

/// The first power-of-two edge. The sweep's prompts start just below it, since some stacks mistake
/// a shorter prompt for a decode step.
const FIRST_POWER: usize = 4;
const WINDOW: &str = "sliding window";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Edge {
    /// A row crosses the edge once it holds more tokens than this.
    pub length: usize,
    pub name: &'static str,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Edges {
    /// The most tokens that a row can hold.
    pub context: usize,
    /// What the KV cache holds for all rows together.
    pub cache_tokens: Option<usize>,
    named: Vec<Edge>,
}

impl Edge {
    pub const POWER_OF_TWO: &str = "power of two";
    pub const CHUNK: &str = "chunk size";
    const BLOCK: &str = "block size";
}

impl Edges {
    pub fn of_model(context: usize, window: Option<usize>, rope_switch: Option<usize>) -> Self {
        Self { context, cache_tokens: None, named: Vec::new() }
            .with(WINDOW, window)
            .with("second lap of the window", window.map(|keys| keys.saturating_mul(2)))
            .with("RoPE switch", rope_switch)
    }

    pub fn window(&self) -> Option<usize> {
        self.named.iter().find(|edge| edge.name == WINDOW).map(|edge| edge.length)
    }

    pub fn with(mut self, name: &'static str, lengths: impl IntoIterator<Item = usize>) -> Self {
        self.named.extend(lengths.into_iter().map(|length| Edge { length, name }));
        self
    }

    /// Adds what the backend says of itself, and what it was told.
    pub fn with_backend(mut self, backend: &Description, options: &Options) -> Self {
        let fact = |key: &str| -> Vec<usize> {
            let words = backend.facts.get(key).map_or("", String::as_str);
            words.split([',', ' ', '[', ']']).filter_map(|word| word.parse().ok()).collect()
        };
        self.cache_tokens = self.cache_tokens.or(fact("cache_tokens").into_iter().min());
        let chunks = fact("chunk_size");
        self.with(Edge::BLOCK, fact("block_size"))
            .with("second chunk's end", chunks.iter().map(|size| size.saturating_mul(2)))
            .with(Edge::CHUNK, chunks)
            .with("bucket", fact("buckets"))
            .with("bucket", options.get::<Vec<usize>>("buckets").unwrap_or_default())
    }

    /// The sizes of the pieces in which the backend prefills, or reuses, a prompt.
    pub fn pieces(&self) -> impl Iterator<Item = &Edge> {
        self.named.iter().filter(|edge| [Edge::BLOCK, Edge::CHUNK].contains(&edge.name))
    }

    /// Those that a row can cross, shortest first.
    pub fn all(&self) -> Vec<Edge> {
        let powers = std::iter::successors(Some(FIRST_POWER), |power| power.checked_mul(2));
        let mut all = self.clone().with(Edge::POWER_OF_TWO, powers).named;
        all.retain(|edge| (1..self.context).contains(&edge.length));
        all.sort();
        all.dedup();
        all
    }
}
