//! Reads text files as people save them.

mod pasted;
mod table;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use encoding_rs::{UTF_8, WINDOWS_1252};
use indicatif::HumanBytes;
use regex::bytes::Regex;

use crate::support::{Error, Result};
pub use pasted::{mend_toml, unfenced};
pub use table::Table;

fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}

/// What to call `path` in a message.
pub fn name(path: &Path) -> String {
    if is_stdin(path) { "standard input".to_owned() } else { path.display().to_string() }
}

/// The text of a file, or of standard input for `-`, with `\n` line ends and no byte-order mark.
pub fn read_text(path: &Path, limit_bytes: u64) -> Result<String> {
    let (text, has_invalid) = decode(&read_bytes(path, limit_bytes)?);
    let is_bad = |c| c == '\0' || has_invalid && c == char::REPLACEMENT_CHARACTER;
    match text.lines().position(|line| line.contains(is_bad)) {
        None => Ok(text),
        Some(index) => Err(Error::input(
            format!(
                "line {} of {} is binary data, or in an unknown encoding",
                index + 1,
                name(path)
            ),
            "give a text file, saved as UTF-8",
        )),
    }
}

/// As [`read_text`], for a log. A line with invalid bytes becomes a single U+FFFD, and the other
/// lines are kept.
pub fn read_lines(path: &Path, limit_bytes: u64) -> Result<String> {
    let (text, has_invalid) = decode(&read_bytes(path, limit_bytes)?);
    if !has_invalid {
        return Ok(text);
    }
    let is_invalid = |line: &str| line.contains(char::REPLACEMENT_CHARACTER);
    Ok(text
        .split_inclusive('\n')
        .map(|it| if is_invalid(it) { "\u{fffd}\n" } else { it })
        .collect())
}

/// As [`read_text`], for a model's output, in which invalid bytes and zeros are evidence.
pub fn read_output(path: &Path, limit_bytes: u64) -> Result<String> {
    const SIGNATURES: [&[u8]; 6] =
        [b"PK\x03\x04", b"\x1f\x8b", b"\x89PNG", b"\xff\xd8\xff", b"\x93NUMPY", b"_logits_"];
    let bytes = read_bytes(path, limit_bytes)?;
    let (text, has_invalid) = decode(&bytes);
    let head = &text[..text.floor_char_boundary(4096)];
    let controls = head.chars().filter(|&c| c.is_control() && !c.is_whitespace() && c != '\x1b');
    let is_noise = has_invalid && controls.collect::<std::collections::BTreeSet<_>>().len() > 12;
    // As in UTF-16 with no byte-order mark.
    let has_scattered_zeros =
        head.split('\0').filter(|run| !run.is_empty()).count() > 2 + head.len() / 32;
    let is_safetensors = matches!(bytes[..], [_, _, _, _, 0, 0, 0, 0, b'{', ..]);
    if is_noise
        || has_scattered_zeros
        || is_safetensors
        || SIGNATURES.iter().any(|it| bytes.starts_with(it))
    {
        return Err(Error::input(
            format!("{} is binary data, or in an unknown encoding", name(path)),
            "save text as UTF-8, unpack a compressed log, and give tensors to `logitdiff check`",
        ));
    }
    Ok(text)
}

/// The text, and whether any bytes were invalid. A byte-order mark decides the encoding.
fn decode(bytes: &[u8]) -> (String, bool) {
    // Excel's Windows-1252 files have isolated high bytes, and no fragments of UTF-8 sequences.
    let piece = r"(?-u)[\xc2-\xf4][\x80-\xbf&&[^\x85\x91-\x97\xa0\xbb]]|[\x80-\xff]{3}|[\x81-\x84\x86-\x90\xfe\xff]";
    let is_utf8 =
        str::from_utf8(bytes).is_ok() || Regex::new(piece).is_ok_and(|it| it.is_match(bytes));
    let unmarked = if is_utf8 { UTF_8 } else { WINDOWS_1252 };
    // encoding_rs has no UTF-32.
    let utf32 = |body: &[u8], read: fn([u8; 4]) -> u32| {
        let units = body.chunks(4).map(|unit| char::from_u32(read(unit.try_into().ok()?)));
        let text: String = units.map(|c| c.unwrap_or(char::REPLACEMENT_CHARACTER)).collect();
        (text.contains(char::REPLACEMENT_CHARACTER), text.into())
    };
    let (has_invalid, text) = match bytes {
        [0xff, 0xfe, 0, 0, body @ ..] => utf32(body, u32::from_le_bytes),
        [0, 0, 0xfe, 0xff, body @ ..] => utf32(body, u32::from_be_bytes),
        _ => {
            let (text, _, has_invalid) = unmarked.decode(bytes);
            (has_invalid, text)
        }
    };
    // Files joined with `cat` keep a byte-order mark at the start of each part.
    (text.replace("\r\n", "\n").replace('\r', "\n").replace("\n\u{feff}", "\n"), has_invalid)
}

fn read_bytes(path: &Path, limit_bytes: u64) -> Result<Vec<u8>> {
    let failed = |e| Error::file("read", Path::new(&name(path)), &e);
    let too_large = || {
        Error::input(
            format!("{} is larger than the limit of {}", name(path), HumanBytes(limit_bytes)),
            "check that it is the right file, or split it",
        )
    };
    let source: Box<dyn Read> = if is_stdin(path) {
        Box::new(std::io::stdin().lock())
    } else {
        let file = File::open(path).map_err(failed)?;
        if file.metadata().map_err(failed)?.len() > limit_bytes {
            return Err(too_large());
        }
        Box::new(file)
    };
    // Pipes and devices state no size, so the limit also applies while reading.
    let mut bytes = Vec::new();
    source.take(limit_bytes.saturating_add(1)).read_to_end(&mut bytes).map_err(failed)?;
    if bytes.len() as u64 > limit_bytes { Err(too_large()) } else { Ok(bytes) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8], limit: u64) -> Result<String, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(file.path(), bytes).unwrap();
        read_text(file.path(), limit).map_err(|e| e.to_string())
    }

    #[test]
    fn a_file_at_the_limit_is_read_and_a_larger_one_refused() {
        assert_eq!(read(b"a\r\nb", 4).unwrap(), "a\nb");
        assert!(read(b"a\r\nbc", 4).unwrap_err().contains("larger than the limit of 4 B"));
    }

    #[test]
    fn an_endless_source_is_refused() {
        let error = read_text(Path::new("/dev/zero"), 1024).unwrap_err();
        assert!(error.to_string().contains("larger than the limit"));
    }

    #[test]
    fn every_encoding_gives_the_same_text() {
        for text in ["one\n\ntwo é 🙂\n", "Где вокзал?\n", "駅はどこですか。右です。\n", "a"]
        {
            let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
            let saved = [
                text.replace('\n', "\r").into_bytes(),
                marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
                marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
                marked.chars().flat_map(|c| u32::from(c).to_le_bytes()).collect(),
                marked.chars().flat_map(|c| u32::from(c).to_be_bytes()).collect(),
                marked.into_bytes(),
            ];
            saved.iter().for_each(|bytes| assert_eq!(read(bytes, 999).unwrap(), text, "{bytes:?}"));
        }
        assert_eq!(read(b"\x93caf\xe9\x94 a\xe7\xe3o \x80\r\n", 99).unwrap(), "“café” ação €\n");
    }

    #[test]
    fn anything_else_is_refused_with_its_line() {
        let cp1251 = b"ok\n\xc3\xe4\xe5";
        for bytes in [&b"ok\nhalf \xe2\x80 a quote"[..], b"\xc3\xa9\n\xe9", cp1251, b"a\n\0b\0"] {
            assert!(read(bytes, 99).unwrap_err().starts_with("line 2 of"), "{bytes:?}");
        }
    }

    #[test]
    fn zeros_are_a_models_output_unless_they_are_those_of_utf16() {
        let output = |bytes: &[u8]| {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(file.path(), bytes).unwrap();
            read_output(file.path(), 999)
        };
        assert!(output(b"output: \0\0\0\0\0\0\nand one \0 in a line").is_ok());
        let unmarked: Vec<u8> =
            "Где же вокзал?\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert!(output(&unmarked.repeat(2)).unwrap_err().to_string().contains("unknown encoding"));
    }
}
