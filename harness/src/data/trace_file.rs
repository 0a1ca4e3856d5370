//! A trace on disk: step records as they arrived, then a JSON index, then the index's offset.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::data::{Dtype, Origin, Row, Sampling, ScoreSource, Scores, Trace, upgrade};
use crate::support::{Error, Result, files};

const MAGIC: &[u8; 8] = b"LDTRACE\n";
const SCHEMA: u32 = 2;

#[derive(Serialize, Deserialize)]
struct Index {
    schema: u32,
    origin: Origin,
    rows: Vec<Row>,
    /// By row, then by step.
    records: Vec<Vec<Record>>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Record {
    encoding: Encoding,
    offset: u64,
    bytes: usize,
    checksum: u32,
}

/// All little-endian.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    F32,
    F16,
    Bf16,
    /// Pairs of a u32 id and an f32 value.
    Top,
    /// A u32 id, its f32 value, and then the f32 temperature, u32 top-k and f32 top-p.
    Logprob,
    Absent,
}

pub struct Writer {
    path: PathBuf,
    file: BufWriter<NamedTempFile>,
    offset: u64,
    records: Vec<Vec<Record>>,
}

impl Writer {
    pub fn create(path: &Path) -> Result<Self> {
        let file = BufWriter::new(files::stage(path)?);
        let mut writer = Self { path: path.to_owned(), file, offset: 0, records: Vec::new() };
        writer.append(MAGIC)?;
        Ok(writer)
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.offset += bytes.len() as u64;
        self.file.write_all(bytes).map_err(|e| Error::file("write", &self.path, &e))
    }

    pub fn push(&mut self, row: usize, scores: &Scores) -> Result<()> {
        let (encoding, bytes) = encode(scores);
        self.records.resize(self.records.len().max(row + 1), Vec::new());
        let (offset, checksum) = (self.offset, checksum(&bytes));
        self.records[row].push(Record { encoding, offset, bytes: bytes.len(), checksum });
        self.append(&bytes)
    }

    pub fn finish(mut self, rows: Vec<Row>, origin: Origin) -> Result<()> {
        let mut records = std::mem::take(&mut self.records);
        records.resize(rows.len(), Vec::new());
        let index_offset = self.offset;
        let index = serde_json::to_vec(&Index { schema: SCHEMA, origin, rows, records });
        self.append(&index.map_err(|e| Error::file("write", &self.path, &e.into()))?)?;
        self.append(&index_offset.to_le_bytes())?;
        let staged =
            self.file.into_inner().map_err(|e| Error::file("write", &self.path, e.error()))?;
        files::commit(staged, &self.path)
    }
}

fn checksum(bytes: &[u8]) -> u32 {
    let [a, b, c, d, ..] = *blake3::hash(bytes).as_bytes();
    u32::from_le_bytes([a, b, c, d])
}

/// Uses the narrowest format that loses nothing.
fn encode(scores: &Scores) -> (Encoding, Vec<u8>) {
    match scores {
        Scores::Absent => (Encoding::Absent, Vec::new()),
        Scores::Top(top) => {
            let pair = |&(id, value): &(u32, f32)| [id.to_le_bytes(), value.to_le_bytes()];
            (Encoding::Top, top.iter().flat_map(pair).flatten().collect())
        }
        &Scores::Logprob { id, value, under } => {
            let top_k = under.top_k.try_into().unwrap_or(0);
            let words =
                [id, value.to_bits(), under.temperature.to_bits(), top_k, under.top_p.to_bits()];
            (Encoding::Logprob, words.map(u32::to_le_bytes).concat())
        }
        Scores::Full(logits) => {
            let (dtype, mut bytes) = (Dtype::narrowest_for(logits), Vec::new());
            dtype.encode(logits, &mut bytes);
            let encoding = match dtype {
                Dtype::Bf16 => Encoding::Bf16,
                Dtype::F16 => Encoding::F16,
                Dtype::F32 => Encoding::F32,
            };
            (encoding, bytes)
        }
    }
}

fn decode(encoding: Encoding, bytes: &[u8]) -> Scores {
    let full = |dtype: Dtype| {
        let mut logits = vec![0.0; bytes.len() / dtype.size()];
        dtype.vectorised(
            #[inline(always)]
            |dtype| dtype.decode(bytes, 1, &mut logits),
        );
        Scores::Full(logits)
    };
    match encoding {
        Encoding::Absent => Scores::Absent,
        Encoding::F32 => full(Dtype::F32),
        Encoding::F16 => full(Dtype::F16),
        Encoding::Bf16 => full(Dtype::Bf16),
        Encoding::Logprob => {
            let word =
                |at: usize| bytes.as_chunks().0.get(at).map_or(0, |it| u32::from_le_bytes(*it));
            let [value, temperature, top_p] = [1, 2, 4].map(|at| f32::from_bits(word(at)));
            let under = Sampling { temperature, top_k: word(3) as usize, top_p, seed: 0 };
            Scores::Logprob { id: word(0), value, under }
        }
        Encoding::Top => {
            let pair =
                |&[id, value]: &[[u8; 4]; 2]| (u32::from_le_bytes(id), f32::from_le_bytes(value));
            let words = bytes.as_chunks::<4>().0;
            Scores::Top(words.as_chunks::<2>().0.iter().map(pair).collect())
        }
    }
}

struct Reader {
    path: PathBuf,
    file: File,
    records: Vec<Vec<Record>>,
}

fn damaged(path: &Path) -> Error {
    Error::input(
        format!("the trace {} is cut short or damaged", path.display()),
        "copy the run's folder again, or record it again",
    )
}

fn read_at(file: &File, path: &Path, offset: u64, length: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    file.read_exact_at(&mut bytes, offset).map_err(|e| Error::file("read", path, &e))?;
    Ok(bytes)
}

pub fn open(path: &Path) -> Result<(Trace, Origin)> {
    let file = File::open(path).map_err(|e| Error::file("read", path, &e))?;
    let size = file.metadata().map_err(|e| Error::file("read", path, &e))?.len();
    let footer = size.checked_sub(8).ok_or_else(|| damaged(path))?;
    let offset_bytes = read_at(&file, path, footer, 8)?.try_into().map_err(|_| damaged(path))?;
    let index_offset = u64::from_le_bytes(offset_bytes);
    if read_at(&file, path, 0, 8)? != MAGIC
        || index_offset >= footer
        || read_at(&file, path, index_offset, 1)? != b"{"
    {
        return Err(damaged(path));
    }
    let json = read_at(&file, path, index_offset, (footer - index_offset) as usize)?;
    let Index { origin, rows, records, .. } =
        files::parse_upgraded(&json, SCHEMA, path, upgrade::trace)?;
    let in_file = |r: &Record| r.offset.saturating_add(r.bytes as u64) <= index_offset;
    let whole = |(row, records): (&Row, &Vec<Record>)| {
        row.steps() == records.len() && !row.prompt_tokens.is_empty() && records.iter().all(in_file)
    };
    if rows.len() != records.len() || !rows.iter().zip(&records).all(whole) {
        return Err(damaged(path));
    }
    let scores = Box::new(Reader { path: path.to_owned(), file, records });
    Ok((Trace { rows, scores }, origin))
}

impl ScoreSource for Reader {
    fn read(&self, row: usize, step: usize) -> Result<Scores> {
        let record = &self.records[row][step];
        let bytes = read_at(&self.file, &self.path, record.offset, record.bytes)?;
        if checksum(&bytes) != record.checksum {
            return Err(damaged(&self.path));
        }
        Ok(decode(record.encoding, &bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(dir: &Path, steps: &[Scores]) -> PathBuf {
        let path = dir.join("a.trace");
        let mut writer = Writer::create(&path).unwrap();
        steps.iter().for_each(|scores| writer.push(0, scores).unwrap());
        writer.finish(vec![Row::example(0, steps.len())], Origin::default()).unwrap();
        path
    }

    #[test]
    fn scores_come_back_exactly() {
        let dir = tempfile::tempdir().unwrap();
        let steps = [
            Scores::Full(vec![1.5, -2.0, f32::NEG_INFINITY]),
            Scores::Full(vec![1.0 + 1.0 / 1024.0, 3.0]),
            Scores::Full(vec![0.1, 1e-30]),
            Scores::Top(vec![(7, -0.3), (70_000, -9.0)]),
            Scores::Logprob {
                id: 9,
                value: -0.7,
                under: Sampling { top_k: 5, top_p: 0.9, ..Sampling::PLAIN },
            },
            Scores::Absent,
        ];
        let (trace, _) = open(&written(dir.path(), &steps)).unwrap();
        for (step, scores) in steps.iter().enumerate() {
            assert_eq!(&trace.scores.read(0, step).unwrap(), scores);
        }
    }

    #[test]
    fn damage_is_an_error_and_never_a_wrong_logit() {
        let dir = tempfile::tempdir().unwrap();
        let path = written(dir.path(), &[Scores::Full(vec![0.1; 4])]);
        let mut bytes = std::fs::read(&path).unwrap();
        bytes[10] ^= 1;
        std::fs::write(&path, &bytes).unwrap();
        assert!(open(&path).unwrap().0.scores.read(0, 0).is_err());
        for cut in [0, 7, 20, bytes.len() - 1] {
            std::fs::write(&path, &bytes[..cut]).unwrap();
            assert!(open(&path).is_err());
        }
    }
}
