//! Comma-, semicolon- or tab-separated values whose header names a column of outputs.

use super::Text;
use super::records::{OUTPUT_KEYS, PROMPT_KEYS, SLOT_KEYS};
use crate::support::input::Table;

pub fn read(contents: &str) -> Option<Vec<Text>> {
    if contents.trim_start().starts_with(['[', '{', '(']) {
        return None;
    }
    let is_name = |name: &String| {
        name.len() <= 32 && name.chars().all(|c| c.is_alphanumeric() || "_-./()".contains(c))
    };
    let (output, table) = Table::readings(contents.trim_end())
        .filter(|table| !table.has_title || !table.header.contains(' '))
        .filter(|table| table.names.iter().all(is_name))
        .filter(|table| table.names.iter().filter(|name| !name.is_empty()).count() > 1)
        .find_map(|table| Some((table.column(&OUTPUT_KEYS)?, table)))?;
    let (prompt, slot) = (table.column(&PROMPT_KEYS), table.column(&SLOT_KEYS));
    let texts = table.records().map(|record| Text {
        text: record.fields.get(output).unwrap_or_default().into(),
        prompt: prompt.and_then(|at| Some(record.fields.get(at)?.into())),
        slot: slot.and_then(|at| record.fields.get(at)?.trim().parse().ok()),
        line: record.line,
    });
    Some(texts.collect())
}
