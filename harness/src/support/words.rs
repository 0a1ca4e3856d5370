//! Small pieces of English.

use std::collections::BTreeSet;

/// "1 row", "2 rows".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// "a", "a and b", "a, b and c".
pub fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    match items.split_last() {
        Some((last, rest)) if !rest.is_empty() => format!("{} and {last}", rest.join(", ")),
        _ => items.concat(),
    }
}

/// Runs of consecutive numbers, as "0" or "2-5".
pub fn runs(numbers: &BTreeSet<usize>) -> Vec<String> {
    let numbers: Vec<usize> = numbers.iter().copied().collect();
    let run = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    numbers.chunk_by(|a, b| a + 1 == *b).map(run).collect()
}

pub fn capitalised(text: &str) -> String {
    let mut chars = text.chars();
    chars.next().into_iter().flat_map(char::to_uppercase).chain(chars).collect()
}

/// "0.03", "1.4", "37".
pub fn times(ratio: f32) -> String {
    let decimals = usize::from(ratio < 9.95) + usize::from(ratio < 0.095);
    format!("{ratio:.decimals$}")
}

/// As [`times`], but fine enough to tell two healthy runs apart.
pub fn level(ratio: f32) -> String {
    if ratio < 9.95 { format!("{ratio:.2}x") } else { times(ratio) + "x" }
}

/// With two significant digits: "0.00021", "0.97", "14".
pub fn small(value: f32) -> String {
    let decimals = (1.0 - value.max(1e-7).log10().floor()).max(0.0) as usize;
    format!("{value:.decimals$}")
}

/// As much of the start of `text` as fits in `width` columns.
pub fn beginning(text: &str, width: usize) -> String {
    console::truncate_str(text, width, "...").into_owned()
}

/// As much of the end of `text` as fits in `width` columns.
pub fn ending(text: &str, width: usize) -> String {
    let reversed = |text: &str| text.chars().rev().collect::<String>();
    reversed(&beginning(&reversed(text), width))
}
