//! What scoring will take, for saying so before a long job.

use indicatif::{DecimalBytes, HumanDuration};

use super::{Context, Reference};
use crate::reference::decoder::memory::Load;
use crate::support::{vectors, words};

/// The speed of one core, averaged over a whole job.
const OPERATIONS_A_SECOND: f64 = 5e10;
const WORTH_SAYING_SECONDS: f64 = 60.0;

/// The tokens in `contexts`, which must be sorted, counting each shared prefix once.
pub(super) fn distinct_tokens(contexts: &[Context]) -> usize {
    let shared = contexts.windows(2).map(|it| vectors::shared_prefix(&it[0].tokens, &it[1].tokens));
    contexts.iter().map(|it| it.tokens.len()).sum::<usize>() - shared.sum::<usize>()
}

impl Reference<'_> {
    /// None for a short job, and for a reference whose speed we cannot know.
    pub(super) fn cost(&self, contexts: &[Context]) -> Option<String> {
        let (candle, tokens) = (self.candle()?, distinct_tokens(contexts));
        let config = &candle.model.config;
        let steps: usize = contexts.iter().map(|it| it.tokens.len() + 1 - it.prompt_len).sum();
        let longest_row = contexts.iter().map(|it| it.tokens.len()).max()?;
        let mlp =
            config.experts.as_ref().map_or(config.intermediate, |it| it.chosen * it.intermediate);
        let projections = 2 * (config.heads + config.kv_heads) * config.head_dim + 3 * mlp;
        let attention = longest_row * config.heads * config.head_dim;
        let products = tokens as f64
            * (config.layers * (projections * config.hidden + attention)) as f64
            + steps as f64 * (config.vocabulary * config.hidden) as f64;
        let (sides, cores) = (1 + usize::from(candle.twin.is_some()), rayon::current_num_threads());
        let seconds = 2.0 * sides as f64 * products / (OPERATIONS_A_SECOND * cores as f64);
        (seconds > WORTH_SAYING_SECONDS).then(|| {
            format!(
                "Scoring {tokens} tokens takes about {} on {} if no golden has them, with at least {} of memory, and up to {} of disk",
                HumanDuration(std::time::Duration::from_secs(seconds as u64)),
                words::count(cores, "core"),
                DecimalBytes(Load { longest_row, steps, simulated: 0 }.bytes(config)),
                DecimalBytes((steps * (8 * config.hidden + 1200)) as u64)
            )
        })
    }
}
