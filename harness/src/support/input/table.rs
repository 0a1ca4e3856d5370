//! CSV and TSV as spreadsheets save them.

/// A title, a fence or Excel's `sep=` may come before the header.
const LINES_ABOVE_HEADER: usize = 6;
const LONGEST_HEADER: usize = 1 << 16;
/// For a table of one column, in which a spreadsheet may leave any separator unquoted.
const NO_SEPARATOR: u8 = 0;

pub struct Table<'a> {
    pub header: &'a str,
    /// The header's, from 1.
    pub line: usize,
    /// In lower case, with `_` for spaces.
    pub names: Vec<String>,
    separator: u8,
    body: &'a str,
}

pub struct Record<'a> {
    pub line: usize,
    pub fields: csv::StringRecord,
    /// As the file has it.
    pub source: &'a str,
}

impl<'a> Table<'a> {
    /// Each way to read `text`, by the line that is taken for the header and by the separator.
    pub fn readings(text: &'a str) -> impl Iterator<Item = Self> {
        let mut end = 0;
        let lines = text.split_inclusive('\n').zip(1..=LINES_ABOVE_HEADER + 1);
        lines.take_while(|(header, _)| header.len() <= LONGEST_HEADER).flat_map(
            move |(header, line)| {
                end += header.len();
                let body = &text[end..];
                let separators =
                    b"\t;,".iter().copied().filter(|byte| header.as_bytes().contains(byte));
                separators.chain([NO_SEPARATOR]).map(move |separator| {
                    let name =
                        |name: &str| name.trim().trim_matches('"').to_lowercase().replace(' ', "_");
                    let names = records(header, separator, 0)
                        .next()
                        .map(|it| it.fields)
                        .unwrap_or_default();
                    Self { header, line, names: names.iter().map(name).collect(), separator, body }
                })
            },
        )
    }

    /// The column with the first of `names` that the header has.
    pub fn column(&self, names: &[&str]) -> Option<usize> {
        names.iter().find_map(|name| self.names.iter().position(|own| own == name))
    }

    /// Those that hold anything.
    pub fn records(&self) -> impl Iterator<Item = Record<'a>> + use<'a> {
        let is_filled = |record: &Record| record.fields.iter().any(|it| !it.trim().is_empty());
        records(self.body, self.separator, self.line).filter(is_filled)
    }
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
