//! How `--max-memory` is shared out. Mapped weights do not count: the system can drop their pages.

use crate::model::Config;

/// Assumed where the system does not say how much memory there is.
const MODEST_HOST: u64 = 8 << 30;

/// Reads a size such as `1500MB` or `8GiB`, for clap.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let lower = text.trim().to_lowercase();
    let number = lower.trim_end_matches(char::is_alphabetic);
    let unit = lower[number.len()..].strip_suffix('b').unwrap_or(&lower[number.len()..]);
    let (prefix, base) = unit.strip_suffix('i').map_or((unit, 1000f64), |prefix| (prefix, 1024.0));
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix);
    match (number.trim().parse::<f64>(), power) {
        (Ok(number), Some(power)) if number > 0.0 => Ok((number * base.powi(power as i32)) as u64),
        _ => Err("give a size such as 1500MB or 8GiB".into()),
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
