//! Reads text files as people save them.

mod decode;
mod pasted;
mod table;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use indicatif::HumanBytes;

use crate::error::{Error, Result};
use decode::Encoding;
pub use decode::WINDOWS_1252;
pub use pasted::mend_toml;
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
    let decoded = decode::decode(&read_bytes(path, limit_bytes)?);
    if decoded.text.contains('\0') {
        return Err(Error::input(
            format!("{} holds binary data, not text", name(path)),
            "give a plain text file, saved as UTF-8 or UTF-16",
        ));
    }
    let Some(line) = decoded.invalid_line else { return Ok(decoded.text) };
    let encoding = match decoded.encoding {
        Encoding::Utf8 => "UTF-8",
        Encoding::Utf16 { .. } => "UTF-16",
        Encoding::Utf32 { .. } => "UTF-32",
    };
    Err(Error::input(
        format!("line {line} of {} is not valid {encoding}", name(path)),
        "save the file as UTF-8 (from Windows-1252: iconv -f cp1252 -t utf-8)",
    ))
}

/// As [`read_text`], for a model's output, in which invalid bytes and zeros are evidence.
pub fn read_output(path: &Path, limit_bytes: u64) -> Result<String> {
    const SIGNATURES: [&[u8]; 6] =
        [b"PK\x03\x04", b"\x1f\x8b", b"\x89PNG", b"\xff\xd8\xff", b"\x93NUMPY", b"_logits_"];
    let bytes = read_bytes(path, limit_bytes)?;
    let is_safetensors = matches!(bytes[..], [_, _, _, _, 0, 0, 0, 0, b'{', ..]);
    let decoded = decode::decode(&bytes);
    let sample = || decoded.text.chars().take(4096);
    let controls = sample().filter(|&c| c.is_control() && !c.is_whitespace() && c != '\x1b');
    let kinds_of_control = controls.collect::<std::collections::BTreeSet<_>>().len();
    let is_noise = kinds_of_control > 12 && decoded.invalid_line.is_some();
    if is_safetensors || is_noise || SIGNATURES.iter().any(|signature| bytes.starts_with(signature))
    {
        return Err(Error::input(
            format!("{} holds binary data, not text", name(path)),
            "give tensors to `logitdiff check`, and unpack a compressed log first",
        ));
    }
    let is_utf8 = decoded.invalid_line.is_none() || decoded.encoding != Encoding::Utf8;
    Ok(if is_utf8 { None } else { decode::windows_1252(&bytes) }.unwrap_or(decoded.text))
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
    fn what_is_not_text_is_refused_with_the_cause() {
        assert!(read(b"ok\ncaf\xe9", 99).unwrap_err().starts_with("line 2 of"));
        assert!(read(b"PK\x03\x04\0\0\0\0\x08\x08", 99).unwrap_err().contains("binary data"));
    }
}
