//! Holds a text against tokens, allowing for all that healthy servers do as they decode.

use crate::model::{LOSE_THEIR_SPACE, Tokenizer};

const BROKEN: char = char::REPLACEMENT_CHARACTER;

/// What some tokens spell.
pub struct Spelled {
    bytes: Vec<u8>,
    tokens: Vec<Token>,
}

struct Token {
    end: usize,
    /// A special token, which a server may hide, set spaces around, or start its text after.
    is_mark: bool,
    /// The byte is near invalid UTF-8, which servers replace, drop or hold back.
    is_doubtful: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fit {
    Same,
    /// The text ends before this byte of the tokens.
    Shorter(usize),
    Longer,
    /// From this byte of the tokens on.
    Differs(usize),
}

impl Spelled {
    pub fn new(ids: &[u32], tokenizer: &Tokenizer) -> Self {
        let (mut bytes, mut tokens, mut are_fragments) = (Vec::new(), Vec::new(), Vec::new());
        for &id in ids {
            let (piece, name) = (tokenizer.bytes(id), tokenizer.inner().id_to_token(id));
            let is_byte = name.is_some_and(|name| name.starts_with("<0x"));
            are_fragments.push(is_byte || str::from_utf8(&piece).is_err());
            bytes.extend(piece);
            tokens.push(Token {
                end: bytes.len(),
                is_mark: tokenizer.is_added(id),
                is_doubtful: false,
            });
        }
        let (mut first, mut start) = (0, 0);
        for run in are_fragments.chunk_by(|a, b| *a && *b) {
            let run = &mut tokens[first..first + run.len()];
            let end = run[run.len() - 1].end;
            let is_doubtful =
                !str::from_utf8(&bytes[start..end]).is_ok_and(|it| !it.contains(BROKEN));
            run.iter_mut().for_each(|token| token.is_doubtful = is_doubtful);
            (first, start) = (first + run.len(), end);
        }
        Self { bytes, tokens }
    }

    /// The step whose token holds this byte, or else the last.
    pub fn step_at(&self, byte: usize) -> usize {
        self.tokens
            .partition_point(|token| token.end <= byte)
            .min(self.tokens.len().saturating_sub(1))
    }

    /// The first byte of a step's token.
    pub fn start_of(&self, step: usize) -> usize {
        step.checked_sub(1).map_or(0, |before| self.tokens[before].end)
    }

    /// The bytes of the first of `strings` to be completed.
    pub fn find(&self, strings: &[String]) -> Option<std::ops::Range<usize>> {
        let place = |string: &String| {
            let start = self.bytes.windows(string.len()).position(|it| it == string.as_bytes())?;
            Some(start..start + string.len())
        };
        strings.iter().filter(|it| !it.is_empty()).filter_map(place).min_by_key(|it| it.end)
    }

    /// Follows every way to read `text` at once, as the set of offsets that they have reached.
    pub fn fit(&self, text: &str) -> Fit {
        let text = text.replace(BROKEN, "");
        let text = text.trim_end().as_bytes();
        let after_spaces = |at: usize| text.len() - text[at..].trim_ascii_start().len();
        let mut offsets = vec![0, after_spaces(0)];
        let (mut may_lose_space, mut misfit) = (true, None);
        for (step, token) in self.tokens.iter().enumerate() {
            let start = self.start_of(step);
            if token.is_mark {
                let mark = &self.bytes[start..token.end];
                offsets.extend(offsets.clone().into_iter().map(after_spaces));
                let shown = offsets.iter().filter(|&&at| text[at..].starts_with(mark));
                let shown = Vec::from_iter(shown.map(|at| at + mark.len()));
                offsets.extend(shown.into_iter().flat_map(|at| [at, after_spaces(at)]));
                // A parser may take a header off, up to a mark.
                offsets.extend((!text.is_empty()).then_some(0));
                offsets.sort_unstable();
                offsets.dedup();
                may_lose_space = true;
                continue;
            }
            for at in start..token.end {
                let byte = self.bytes[at];
                let is_optional = token.is_doubtful
                    || byte.is_ascii_whitespace()
                        && (may_lose_space || self.may_be_tidied(at, step));
                let has_ended = offsets.contains(&text.len());
                let matched = Vec::from_iter(
                    offsets.iter().filter(|&&it| text.get(it) == Some(&byte)).map(|it| it + 1),
                );
                offsets.retain(|_| is_optional);
                offsets.extend(matched);
                offsets.sort_unstable();
                offsets.dedup();
                let failure = if has_ended { Fit::Shorter(at) } else { Fit::Differs(at) };
                misfit = misfit.or(offsets.is_empty().then_some(failure));
                may_lose_space = byte == b'\'' || may_lose_space && is_optional;
            }
        }
        if offsets.contains(&text.len()) { Fit::Same } else { misfit.unwrap_or(Fit::Longer) }
    }

    /// Whether the space at this byte comes before punctuation, a special token or the end.
    fn may_be_tidied(&self, at: usize, step: usize) -> bool {
        let rest = self.bytes[at..].trim_ascii_start();
        let next = &self.tokens[self.step_at(self.bytes.len() - rest.len()).max(step)];
        let is_before_mark = |mark: &&str| {
            self.bytes[at] == b' ' && self.bytes[at + 1..].starts_with(mark.as_bytes())
        };
        rest.is_empty()
            || next.is_mark
            || next.is_doubtful
            || LOSE_THEIR_SPACE.iter().any(is_before_mark)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::tiny;

    fn tokenizer() -> Tokenizer {
        let dir = tempfile::tempdir().unwrap();
        tiny::write(dir.path(), "llama", 0).unwrap();
        Tokenizer::read(dir.path()).unwrap().unwrap()
    }

    #[test]
    fn what_healthy_servers_do_to_a_text_fits_and_damage_is_placed() {
        let tokenizer = tokenizer();
        let whole = " So , it 's é.<|im_end|> At sea<|endoftext|>";
        let spelled = Spelled::new(&tokenizer.encode(whole, false).unwrap(), &tokenizer);
        for (text, fit) in [
            (whole, Fit::Same),
            ("So, it's é. At sea", Fit::Same),
            ("So , it 's é. <|im_end|> At sea <|endoftext|>\n", Fit::Same),
            ("At sea", Fit::Same),
            ("So,it's é. At sea", Fit::Differs(5)),
            ("So, it's \u{fffd}\u{fffd}. At sea", Fit::Differs(12)),
            ("So, it", Fit::Shorter(9)),
            ("", Fit::Shorter(1)),
            ("So, it's é. At sea sea", Fit::Longer),
        ] {
            assert_eq!(spelled.fit(text), fit, "{text}");
        }
    }

    #[test]
    fn any_tokens_fit_their_own_text() {
        let (tokenizer, seed) = (tokenizer(), prop::test_runner::RngSeed::Fixed(1));
        let config = ProptestConfig {
            rng_seed: seed,
            failure_persistence: None,
            ..ProptestConfig::default()
        };
        proptest!(config, |(ids in prop::collection::vec(0..512u32, 1..40), hides_marks: bool)| {
            let text = tokenizer.inner().decode(&ids, hides_marks).unwrap();
            prop_assert_eq!(Spelled::new(&ids, &tokenizer).fit(&text), Fit::Same);
        });
    }
}
