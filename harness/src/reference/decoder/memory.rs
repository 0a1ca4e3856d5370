//! How `--max-memory` is shared out. Mapped weights do not count: the system can drop their pages.

use indicatif::DecimalBytes;

use crate::model::Config;
use crate::support::{Error, Result};

/// Tokens whose intermediate results exist at one time, outside attention.
pub(super) const BAND: usize = 512;
/// Assumed where the system does not say how much memory there is.
const MODEST_HOST: u64 = 8 << 30;

/// Reads a size such as `1500MB` or `8GiB`, for clap.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let size = parse_size::parse_size(text.trim()).ok().filter(|&size| size > 0);
    size.ok_or_else(|| "give a size such as 1500MB or 8GiB".into())
}

/// What a job must hold however it is divided up.
#[derive(Default)]
pub struct Load {
    pub longest_row: usize,
    /// In all rows together.
    pub steps: usize,
    /// Tokens in the simulator's cache at one time.
    pub simulated: usize,
}

impl Load {
    pub fn bytes(&self, config: &Config) -> u64 {
        /// The program, the tokenizer and the threads' scratch space.
        const BASE: usize = 60 << 20;
        /// A step's statistics, as values and as JSON.
        const STEP: usize = 1200;
        let Config { hidden, vocabulary, intermediate, .. } = *config;
        let pass = |tokens: usize| {
            tokens * bytes_a_token(config) as usize + tokens.min(BAND) * 3 * 4 * intermediate
        };
        let cell = 2 * 4 * config.layers * config.kv_heads * config.head_dim;
        let simulating = self.simulated * cell * 5 / 4 + pass(self.simulated / 2);
        // Two f64 triangles while the head is factored, and one of f32 after that.
        let (factoring, factor) = (10 * hidden * hidden, 2 * hidden * hidden);
        let scoring = factor + pass(self.longest_row) + self.steps * (STEP + 4 * hidden);
        (BASE + 300 * vocabulary + simulating.max(factoring).max(scoring)) as u64
    }

    pub fn check(&self, config: &Config, limit: Option<u64>) -> crate::support::Result<()> {
        // The decoders take their shares of the limit on top of this.
        let needed = self.bytes(config) * 4 / 3;
        let Some(limit) = limit.filter(|&limit| limit < needed) else { return Ok(()) };
        Err(Error::input(
            format!(
                "this job needs about {}, and --max-memory is {}",
                DecimalBytes(needed),
                DecimalBytes(limit)
            ),
            "raise --max-memory, or use fewer steps, shorter prompts or smaller batches",
        ))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Budget {
    bytes: u64,
}

impl Budget {
    pub fn new(limit: Option<u64>) -> Self {
        Self { bytes: limit.unwrap_or_else(|| installed().unwrap_or(MODEST_HOST) / 2) }
    }

    /// Room for converted weights. A run has several decoders alive at once.
    pub fn for_weights(self) -> u64 {
        self.bytes / 8
    }

    /// How many tokens may pass through the layers together.
    pub fn tokens(self, config: &Config) -> usize {
        (self.bytes / 4 / bytes_a_token(config)) as usize
    }

    /// How many tokens' keys and values may be kept for all layers.
    pub fn cached_tokens(self, config: &Config) -> usize {
        // A growing list may hold twice what it uses.
        let cached = 2 * 2 * config.layers * config.kv_heads * config.head_dim * size_of::<f32>();
        (self.bytes / 4 / (cached as u64 + bytes_a_token(config))) as usize
    }
}

/// The stream, the final states, queries, keys, values and the attention's output.
fn bytes_a_token(config: &Config) -> u64 {
    let heads = 2 * (config.heads + config.kv_heads) * config.head_dim;
    ((2 * config.hidden + heads) * size_of::<f32>()) as u64
}

fn installed() -> Option<u64> {
    // SAFETY: sysconf only reads system settings.
    let (pages, size) =
        unsafe { (libc::sysconf(libc::_SC_PHYS_PAGES), libc::sysconf(libc::_SC_PAGESIZE)) };
    u64::try_from(pages).ok()?.checked_mul(size.try_into().ok()?)
}
