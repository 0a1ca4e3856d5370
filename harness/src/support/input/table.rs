//! CSV and TSV as spreadsheets save them, and as people type or paste them.

use std::borrow::Cow;
use std::cell::OnceCell;

use regex::Regex;

/// A title, a fence or Excel's `sep=` may come before the header.
const LINES_ABOVE_HEADER: usize = 6;
const LONGEST_HEADER: usize = 1 << 16;
/// For a table of one column, in which a spreadsheet may leave any separator unquoted.
const NO_SEPARATOR: u8 = 0;

pub struct Table<'a> {
    pub header: &'a str,
    /// Whether there is text above the header, other than a Markdown fence.
    pub has_title: bool,
    /// In lower case, with `_` for spaces.
    pub names: Vec<String>,
    separator: u8,
    /// The header's line number, from 1.
    line: usize,
    /// Whether a Markdown fence opens above the header.
    is_fenced: bool,
    body: &'a str,
    unpadded_body: OnceCell<Cow<'a, str>>,
}

pub struct Record<'a> {
    pub line: usize,
    pub fields: csv::StringRecord,
    /// The record's text in the file.
    pub source: &'a str,
}

impl<'a> Table<'a> {
    /// Every candidate reading of `text`: each possible header line, with each separator.
    pub fn readings(text: &'a str) -> impl Iterator<Item = Self> {
        let mut end = 0;
        let lines = text.split_inclusive('\n').zip(1..=LINES_ABOVE_HEADER + 1);
        lines.take_while(|(header, _)| header.len() <= LONGEST_HEADER).flat_map(
            move |(header, line)| {
                let above = || text[..end].lines().filter(|line| !line.trim().is_empty());
                let (is_fenced, has_title) = (above().any(is_fence), !above().all(is_fence));
                end += header.len();
                let body = &text[end..];
                let separators =
                    b"\t;,".iter().copied().filter(|byte| header.as_bytes().contains(byte));
                separators.chain([NO_SEPARATOR]).map(move |separator| {
                    let fields = records(header, separator, 0).next().map(|it| it.fields);
                    let names = fields.iter().flatten().map(column_name).collect();
                    let unpadded_body = OnceCell::new();
                    Self {
                        header,
                        has_title,
                        names,
                        separator,
                        line,
                        is_fenced,
                        body,
                        unpadded_body,
                    }
                })
            },
        )
    }

    /// The column with the first of `names` that the header has.
    pub fn column(&self, names: &[&str]) -> Option<usize> {
        names.iter().find_map(|name| self.names.iter().position(|own| own == name))
    }

    /// The records, without empty ones, repeated headers and text outside the fences.
    pub fn records(&self) -> impl Iterator<Item = Record<'_>> {
        let body = self.unpadded_body.get_or_init(|| self.without_padding());
        let mut is_outside = false;
        records(body, self.separator, self.line).filter(move |record| {
            let is_fence = is_fence(record.source);
            is_outside ^= is_fence && self.is_fenced;
            let is_header = record.source.trim() == self.header.trim();
            let is_filled = record.fields.iter().any(|it| !it.trim().is_empty());
            is_filled && !(is_fence || is_outside || is_header && self.names.len() > 1)
        })
    }

    /// A cell may begin with a space on purpose. Spaces are padding only if the header has them too.
    fn without_padding(&self) -> Cow<'a, str> {
        let separator = char::from(self.separator);
        if !self.header.trim_end().contains(&format!("{separator} ")) {
            return self.body.into();
        }
        let cell = format!(r#" *((?:"[^"]*")*[^{separator}\n]*(?:[{separator}\n]|$))"#);
        Regex::new(&cell).expect("the separators are fixed").replace_all(self.body, "$1")
    }
}

fn column_name(cell: &str) -> String {
    cell.trim().trim_matches('"').to_lowercase().replace(' ', "_")
}

fn is_fence(line: &str) -> bool {
    let language = line.trim().strip_prefix("```").map(|rest| rest.trim_start_matches(['`', ' ']));
    language.is_some_and(|language| language.chars().all(char::is_alphanumeric))
}

fn records(text: &str, separator: u8, lines_before: usize) -> impl Iterator<Item = Record<'_>> {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(separator).has_headers(false).flexible(true);
    let (mut reader, mut fields) = (builder.from_reader(text.as_bytes()), csv::StringRecord::new());
    std::iter::from_fn(move || {
        let start = reader.position().clone();
        reader.read_record(&mut fields).ok()?.then_some(())?;
        let read = text.get(start.byte() as usize..reader.position().byte() as usize)?;
        let source = read.trim_start_matches('\n');
        let line = lines_before + start.line() as usize + read.len() - source.len();
        Some(Record { line, fields: fields.clone(), source })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cells(text: &str) -> Vec<(usize, String)> {
        let table = Table::readings(text).find(|it| it.column(&["prompt"]).is_some()).unwrap();
        let column = table.column(&["prompt"]).unwrap();
        table.records().map(|record| (record.line, record.fields[column].to_owned())).collect()
    }

    #[test]
    fn spaces_after_a_separator_are_padding_only_if_the_header_has_them() {
        let typed = "name, prompt\na, one\nb,   \" two, \"\"2\"\",\n 2\"\nc, 5\" nail\nd, end";
        let texts = [(2, "one"), (3, " two, \"2\",\n 2"), (5, "5\" nail"), (6, "end")];
        assert_eq!(cells(typed), texts.map(|(line, text)| (line, text.to_owned())));
        assert_eq!(cells("name,prompt\na, one"), [(2, " one".to_owned())]);
    }

    #[test]
    fn only_what_is_inside_markdown_fences_is_read() {
        let block = |row: &str| format!("```csv\nprompt,name\n{row}\n```\n");
        let pasted =
            format!("Here:\n{}And more, too:\n{}Enjoy!", block("one,a"), block("\"x\n```\ny\",b"));
        assert_eq!(cells(&pasted), [(4, "one".to_owned()), (9, "x\n```\ny".to_owned())]);
        assert_eq!(cells("```\nprompt\none\n```"), [(3, "one".to_owned())]);
    }
}
