//! Bytes to text, whichever Unicode encoding and line ending an editor or a shell chose.

const SNIFFED_BYTES: usize = 4096;
/// The characters that Windows-1252 has for bytes 0x80 to 0x9f.
pub const WINDOWS_1252: &str = "€\u{81}‚ƒ„…†‡ˆ‰Š‹Œ\u{8d}Ž\u{8f}\u{90}‘’“”•–—˜™š›œ\u{9d}žŸ";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Utf8,
    Utf16 { big_endian: bool },
    Utf32 { big_endian: bool },
}

#[derive(Debug, PartialEq, Eq)]
pub struct Decoded {
    /// With `\n` line ends, no byte-order mark, and U+FFFD for whatever was invalid.
    pub text: String,
    pub encoding: Encoding,
    /// The first line, from 1, that was not valid in `encoding`.
    pub invalid_line: Option<usize>,
}

pub fn decode(bytes: &[u8]) -> Decoded {
    let (encoding, body) = detect(bytes);
    let mut text = Normalised::with_capacity(body.len());
    match encoding {
        Encoding::Utf8 => {
            for chunk in body.utf8_chunks() {
                chunk.valid().chars().for_each(|c| text.push(Some(c)));
                if !chunk.invalid().is_empty() {
                    text.push(None);
                }
            }
        }
        Encoding::Utf16 { big_endian } => {
            let (units, rest) = body.as_chunks();
            let read = if big_endian { u16::from_be_bytes } else { u16::from_le_bytes };
            char::decode_utf16(units.iter().copied().map(read)).for_each(|c| text.push(c.ok()));
            text.end_with(rest);
        }
        Encoding::Utf32 { big_endian } => {
            let (units, rest) = body.as_chunks();
            let read = if big_endian { u32::from_be_bytes } else { u32::from_le_bytes };
            units.iter().for_each(|unit| text.push(char::from_u32(read(*unit))));
            text.end_with(rest);
        }
    }
    Decoded { text: text.text, encoding, invalid_line: text.invalid_line }
}

/// The text, if its bytes look like what Excel and old Notepad save rather than broken UTF-8: an
/// accent or a curly quote here and there, and no whole or partial UTF-8 character.
pub fn windows_1252(bytes: &[u8]) -> Option<String> {
    let is_stray = |chunk: std::str::Utf8Chunk| {
        // An accent before a quote or a dash also looks like the start of a UTF-8 character.
        let is_accent_then_mark =
            matches!(chunk.invalid(), [0xe0 | 0xe7..=0xef, 0x85 | 0x91..=0x97]);
        chunk.valid().is_ascii() && (chunk.invalid().len() <= 1 || is_accent_then_mark)
    };
    let is_letter_or_mark =
        |&byte: &u8| matches!(byte, ..0x81 | 0x85 | 0x91..=0x97 | 0x99 | 0x9c | 0xa0..0xfe);
    let has_runs = bytes.windows(3).any(|three| three.iter().all(|byte| !byte.is_ascii()));
    if has_runs || !bytes.utf8_chunks().all(is_stray) || !bytes.iter().all(is_letter_or_mark) {
        return None;
    }
    let mut text = Normalised::with_capacity(bytes.len());
    for &byte in bytes {
        let special =
            usize::from(byte).checked_sub(0x80).and_then(|at| WINDOWS_1252.chars().nth(at));
        text.push(Some(special.unwrap_or(byte.into())));
    }
    Some(text.text)
}

/// The encoding, and the bytes after its byte-order mark.
fn detect(bytes: &[u8]) -> (Encoding, &[u8]) {
    match bytes {
        [0xef, 0xbb, 0xbf, body @ ..] => (Encoding::Utf8, body),
        [0xff, 0xfe, 0, 0, body @ ..] => (Encoding::Utf32 { big_endian: false }, body),
        [0, 0, 0xfe, 0xff, body @ ..] => (Encoding::Utf32 { big_endian: true }, body),
        [0xff, 0xfe, body @ ..] => (Encoding::Utf16 { big_endian: false }, body),
        [0xfe, 0xff, body @ ..] => (Encoding::Utf16 { big_endian: true }, body),
        _ => (sniff(bytes), bytes),
    }
}

/// In UTF-16, ASCII characters put zero bytes on one side of each pair. A run of zeros, or a stray
/// one in a UTF-8 log, does not look like that.
fn sniff(bytes: &[u8]) -> Encoding {
    let sample = &bytes[..bytes.len().min(SNIFFED_BYTES)];
    let pairs = sample.as_chunks::<2>().0;
    let is_ascii = |byte: u8| byte.is_ascii_graphic() || byte.is_ascii_whitespace();
    let little = pairs.iter().filter(|&&[low, high]| high == 0 && is_ascii(low)).count();
    let big = pairs.iter().filter(|&&[high, low]| high == 0 && is_ascii(low)).count();
    let (most, fewest) = (little.max(big), little.min(big));
    let is_utf8 = std::str::from_utf8(sample).err().is_none_or(|e| e.error_len().is_none());
    let enough = if is_utf8 { pairs.len().div_ceil(12) } else { pairs.len().div_ceil(100) };
    if most >= enough.max(1) && most > 4 * fewest {
        Encoding::Utf16 { big_endian: big > little }
    } else {
        Encoding::Utf8
    }
}

struct Normalised {
    text: String,
    after_return: bool,
    invalid_line: Option<usize>,
}

impl Normalised {
    fn with_capacity(bytes: usize) -> Self {
        Self { text: String::with_capacity(bytes), after_return: false, invalid_line: None }
    }

    fn push(&mut self, c: Option<char>) {
        match c {
            Some('\n') if self.after_return => {}
            Some('\r') => self.text.push('\n'),
            // Files joined with `cat` keep a mark at the start of each part.
            Some('\u{feff}') if self.text.is_empty() || self.text.ends_with('\n') => {}
            Some(c) => self.text.push(c),
            None => {
                self.invalid_line.get_or_insert_with(|| self.text.matches('\n').count() + 1);
                self.text.push(char::REPLACEMENT_CHARACTER);
            }
        }
        self.after_return = c == Some('\r');
    }

    fn end_with(&mut self, stray_bytes: &[u8]) {
        if !stray_bytes.is_empty() {
            self.push(None);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
        text.encode_utf16().flat_map(to_bytes).collect()
    }

    #[test]
    fn every_encoding_gives_the_same_text() {
        for text in ["one\n\ntwo é 🙂\n", "Где вокзал?\n", "駅はどこですか。右です。\n", "a"]
        {
            let marked = format!("\u{feff}{text}");
            let utf32 = marked.chars().flat_map(|c| u32::from(c).to_le_bytes()).collect();
            let saved = [
                text.into(),
                marked.clone().into_bytes(),
                text.replace('\n', "\r\n").into_bytes(),
                text.replace('\n', "\r").into_bytes(),
                utf16(&marked.replace('\n', "\r\n"), u16::to_le_bytes),
                utf16(&marked, u16::to_be_bytes),
                utf16(text, u16::to_le_bytes),
                utf16(text, u16::to_be_bytes),
                utf32,
            ];
            for bytes in saved {
                let decoded = decode(&bytes);
                assert_eq!(
                    (decoded.text.as_str(), decoded.invalid_line),
                    (text, None),
                    "{bytes:?}"
                );
            }
        }
    }

    #[test]
    fn invalid_bytes_are_replaced_and_their_line_is_named() {
        let decoded = decode(b"fine\r\ncaf\xe9\r\n\xff");
        assert_eq!(decoded.text, "fine\ncaf\u{fffd}\n\u{fffd}");
        assert_eq!(decoded.invalid_line, Some(2));
        assert_eq!(decode(b"\xff\xfea\0b").invalid_line, Some(1));
    }

    #[test]
    fn windows_1252_is_told_from_broken_utf8() {
        assert_eq!(windows_1252(b"\x93caf\xe9\x94\r\n").unwrap(), "“café”\n");
        assert_eq!(windows_1252(b"half \xe2\x80 a quote"), None);
        assert_eq!(windows_1252(b"caf\xc3\xa9 \xe9"), None);
    }

    #[test]
    fn zeros_in_a_log_do_not_make_it_utf16() {
        let stray = b"a line of an ordinary log with one \0 in the middle of it\n";
        assert_eq!(decode(stray).encoding, Encoding::Utf8);
        assert_eq!(decode(b"output: \0\0\0\0\0\0\0\0\0\0\0\0").encoding, Encoding::Utf8);
    }
}
