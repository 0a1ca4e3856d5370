//! Detects inputs other than token ids, such as images. The reference would not see them, so the
//! device would be blamed.

use crate::support::Error;

/// Words by which processors and engines name images, video, sound and ready-made embeddings.
const WORDS: [&str; 17] = [
    "audio",
    "embed",
    "image",
    "img",
    "mel",
    "mm",
    "modal",
    "multimodal",
    "patche",
    "pixel",
    "spectrogram",
    "speech",
    "video",
    "vision",
    "visual",
    "waveform",
    "encoder",
];
const NAMES: [&str; 3] = ["input_features", "input_values", "cross_attention_states"];
/// A processor returns these beside plain text too.
const BOOKKEEPING: [&str; 4] = ["id", "index", "mask", "token"];

/// Whether a field with this name is such an input, if it holds anything.
pub fn is_named(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let words = || name.split(['_', '.', '/', '-']).map(|word| word.trim_end_matches('s'));
    NAMES.iter().any(|known| name.ends_with(known))
        || words().any(|word| WORDS.contains(&word))
            && !words().any(|word| BOOKKEEPING.contains(&word))
}

pub fn refusal(what: impl std::fmt::Display) -> Error {
    Error::input(
        format!(
            "it holds an image or other input that is not text ({what}), which the reference cannot take"
        ),
        "capture the model on prompts of text alone",
    )
}
