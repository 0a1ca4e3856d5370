//! NumPy's array format: a Python dict that describes the data, then the data.

use super::{Bytes, Element, Tensor, damaged, past_limit};
use crate::support::Result;

const MAX_HEADER_BYTES: usize = 10_000;

pub fn read(bytes: &Bytes) -> Result<Tensor> {
    let head = bytes.peek(12 + MAX_HEADER_BYTES as u64)?;
    let (start, len) = match *head.strip_prefix(b"\x93NUMPY").unwrap_or_default() {
        [1, _, a, b, ..] => (10, usize::from(u16::from_le_bytes([a, b]))),
        [2 | 3, _, a, b, c, d, ..] => (12, u32::from_le_bytes([a, b, c, d]) as usize),
        _ => return Err(damaged("it does not start as a NumPy array does")),
    };
    if len > MAX_HEADER_BYTES {
        return Err(past_limit("the length of the array's header", len, MAX_HEADER_BYTES));
    }
    let header = head.get(start..start + len).ok_or_else(|| damaged("its header is cut short"))?;
    let header = String::from_utf8_lossy(header);
    let (descr, is_fortran, shape) =
        parse_header(&header).ok_or_else(|| damaged("the array's header is damaged"))?;
    let start = (start + len) as u64;
    array(bytes.slice(start, bytes.len().saturating_sub(start))?, descr, is_fortran, shape)
}

/// `descr` is NumPy's name for a type, such as `<f4`.
pub fn array(data: Bytes, descr: &str, is_fortran: bool, mut shape: Vec<usize>) -> Result<Tensor> {
    let element = match descr.trim_start_matches(['<', '>', '|', '=']).as_bytes() {
        b"f8" => Element::F64,
        b"f4" => Element::F32,
        b"f2" => Element::F16,
        // NumPy has no bfloat16, and stores that of ml_dtypes and JAX as two untyped bytes.
        b"V2" | b"bfloat16" => Element::Bf16,
        b"V1" | b"f1" => Element::F8,
        b"b1" => Element::Unsigned(1),
        [b'i', size @ (b'1' | b'2' | b'4' | b'8')] => Element::Signed(size - b'0'),
        [b'u', size @ (b'1' | b'2' | b'4' | b'8')] => Element::Unsigned(size - b'0'),
        _ => Element::Other,
    };
    if is_fortran {
        shape.reverse();
    }
    let tensor = Tensor::dense(data, element, shape)?.big_endian(descr.starts_with('>'));
    Ok(if is_fortran { tensor.transposed() } else { tensor })
}

fn parse_header(header: &str) -> Option<(&str, bool, Vec<usize>)> {
    let value = |key: &str| {
        let (_, after) = header.rsplit_once(key)?;
        Some(after.split_once(':')?.1.trim_start())
    };
    // A structured type is a list, and has no name.
    let descr = value("descr")?.split(['\'', '"']).take(2).collect::<Vec<_>>();
    let descr = if let ["", name] = descr[..] { name } else { "" };
    let (lengths, _) = value("shape")?.strip_prefix('(')?.split_once(')')?;
    let lengths = lengths.split_terminator(',').map(str::trim).filter(|len| !len.is_empty());
    let shape = lengths.map(|len| len.parse().ok()).collect::<Option<_>>()?;
    Some((descr, value("fortran_order")?.starts_with("True"), shape))
}
