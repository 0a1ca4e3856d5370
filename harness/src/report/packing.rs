//! Every row's steps, packed small enough to ship inside the page. `rows.js` unpacks them.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde_json::{Value, json};

use crate::data::{ALLOWANCE, Errors, FlaggedRow, Gauge, Measured, Pieces, Report, plan};
use crate::support::escape::terminal_line;

/// Past this size, the remaining rows go without their lists of top tokens.
const BYTES_FOR_STEPS: usize = 4_600_000;
const PROMPT_TOKENS: usize = 200;
/// Each digit holds five bits; those of the upper half say that more digits follow.
const DIGITS: &[u8; 64] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";
/// A size is stored as its logarithm, in this many steps for each doubling, with 1 at `UNIT`.
const STEPS_A_DOUBLING: f32 = 24.0;
const UNIT: f32 = 720.0;
/// A flagged row is drawn by another measure only where that shows the fault this much better.
const CLEARER: f32 = 1.5;

type Measure = (&'static str, fn(&Errors) -> Gauge);
const MEASURES: [Measure; 3] = [("head", |e| e.head), ("plain", |e| e.plain), ("peak", |e| e.peak)];

#[derive(Default)]
struct Digits(String);

impl Digits {
    fn push(&mut self, mut number: usize) {
        while number >= 32 {
            self.0.push(char::from(DIGITS[32 + number % 32]));
            number /= 32;
        }
        self.0.push(char::from(DIGITS[number]));
    }

    /// 0 stands for none.
    fn push_size(&mut self, size: Option<f32>) {
        let code = |size: f32| (size.log2() * STEPS_A_DOUBLING + UNIT).round().clamp(1.0, 4000.0);
        self.push(size.map_or(0, |size| code(size) as usize));
    }
}

/// Numbers tokens from 1 as they are met, which gives the common ones short numbers.
struct Vocabulary<'p> {
    pieces: &'p Pieces,
    numbers: HashMap<u32, usize>,
    ids: Digits,
    texts: Vec<String>,
    /// What `ids` and `texts` add to the page.
    bytes: usize,
}

impl<'p> Vocabulary<'p> {
    fn new(pieces: &'p Pieces) -> Self {
        Self { pieces, numbers: HashMap::new(), ids: Digits::default(), texts: vec![], bytes: 0 }
    }

    fn text(&self, id: u32) -> String {
        self.pieces.get(&id).map_or_else(|| format!("[{id}]"), |piece| terminal_line(piece))
    }

    fn number(&mut self, id: Option<u32>) -> usize {
        let Some(id) = id else { return 0 };
        if let Some(&number) = self.numbers.get(&id) {
            return number;
        }
        let text = self.text(id);
        self.bytes += text.len() + 8;
        self.texts.push(text);
        self.ids.push(id as usize);
        self.numbers.insert(id, self.texts.len());
        self.texts.len()
    }
}

pub fn pack(report: &Report, rows: &[Measured], pieces: &Pieces) -> Value {
    let flags = earliest_flags(report);
    let onset = |index: usize| flags.get(&index).map(|flagged| flagged.step);
    let mut vocabulary = Vocabulary::new(pieces);
    let (mut prompts, mut prompt_numbers) = (Vec::new(), HashMap::new());
    let (mut packed, mut bytes) = (Vec::new(), 0);
    for (index, measured) in rows.iter().enumerate() {
        let row = &measured.row;
        let prompt = *prompt_numbers.entry(&row.prompt_tokens).or_insert_with(|| {
            let cut = row.prompt_tokens.len().saturating_sub(PROMPT_TOKENS);
            let mut text = String::from(if cut > 0 { "…" } else { "" });
            text.extend(row.prompt_tokens[cut..].iter().map(|&id| vocabulary.text(id)));
            prompts.push(json!({"text": text, "length": row.prompt_tokens.len()}));
            prompts.len() - 1
        });
        let (measure, gauge) = clearest_measure(measured, onset(index));
        let steps = steps(measured, gauge, &mut vocabulary);
        bytes += steps.len();
        let flag = flags.get(&index);
        packed.push(json!({
            "batch": row.batch, "slot": row.slot, "workload": row.workload, "pass": row.pass,
            "name": row.prompt, "prompt": prompt, "greedy": row.sampling.is_greedy(),
            "padded": row.is_padded(), "reused": row.reused_slot, "measure": measure,
            "onset": onset(index),
            "symptom": flag.and_then(|flagged| flagged.symptom), "steps": steps,
        }));
    }
    for index in by_interest(report, rows.len(), &flags) {
        if bytes + vocabulary.bytes < BYTES_FOR_STEPS {
            let tops = tops(&rows[index], &mut vocabulary);
            bytes += tops.len();
            packed[index]["tops"] = tops.into();
        }
    }
    json!({
        "rows": packed,
        "names": names(rows),
        "prompts": prompts,
        "ids": vocabulary.ids.0,
        "pieces": vocabulary.texts,
        "allowance": ALLOWANCE,
    })
}

/// The workloads and passes that the rows have, each in words.
fn names(rows: &[Measured]) -> Value {
    let rows = || rows.iter().map(|measured| &measured.row);
    let workloads: BTreeSet<&str> = rows().map(|row| &*row.workload).collect();
    let workloads: BTreeMap<_, _> =
        workloads.into_iter().map(|name| (name, plan::workload_in_words(name))).collect();
    let passes: BTreeMap<_, _> = rows().map(|row| (row.pass, row.pass.in_words())).collect();
    json!({"workload": workloads, "pass": passes})
}

type Flags<'r> = BTreeMap<usize, &'r FlaggedRow>;

/// By row. Several findings can hit one row.
fn earliest_flags(report: &Report) -> Flags<'_> {
    let mut flagged: Vec<&FlaggedRow> = report.findings.iter().flat_map(|f| &f.rows).collect();
    flagged.sort_by_key(|row| std::cmp::Reverse(row.step));
    let mut flags = Flags::new();
    flags.extend(flagged.into_iter().filter_map(|flagged| Some((flagged.row?, flagged))));
    flags
}

fn by_interest(report: &Report, rows: usize, flags: &Flags) -> Vec<usize> {
    let mut order: Vec<usize> = (0..rows).collect();
    let is_example = |row: &usize| report.examples.iter().any(|example| example.row == *row);
    order.sort_by_key(|row| (!is_example(row), !flags.contains_key(row)));
    order
}

/// A fault in the output head, or in a few logits, hardly shows in the first measure.
fn clearest_measure(row: &Measured, onset: Option<usize>) -> Measure {
    let Some(onset) = onset else { return MEASURES[0] };
    let height = |(_, gauge): Measure| {
        let errors = row.steps.iter().skip(onset).take(8).filter_map(|step| step.errors);
        errors.map(|errors| gauge(&errors).ratio()).sum::<f32>()
    };
    let clearer = |a: Measure, b: Measure| if height(b) > CLEARER * height(a) { b } else { a };
    MEASURES.into_iter().fold(MEASURES[0], clearer)
}

fn steps(measured: &Measured, gauge: fn(&Errors) -> Gauge, vocabulary: &mut Vocabulary) -> String {
    let (row, mut digits) = (&measured.row, Digits::default());
    for (index, step) in measured.steps.iter().enumerate() {
        let bits = [step.non_finite, step.forbidden, step.is_fragile()];
        digits.push(bits.iter().rfold(0, |all, &bit| all * 2 + usize::from(bit)));
        let gauge = step.errors.as_ref().map(gauge);
        digits.push_size(gauge.map(Gauge::ratio));
        digits.push_size(gauge.map(|gauge| gauge.noise));
        digits.push_size(step.flipped().then_some(step.regret));
        let forced = row.forced.as_ref().and_then(|forced| forced.get(index));
        for id in [row.tokens.get(index), step.reference_top.first().map(|top| &top.0), forced] {
            digits.push(vocabulary.number(id.copied()));
        }
    }
    digits.0
}

/// For each step and side: a count, then that many tokens with hundredths of a logit below the best.
fn tops(measured: &Measured, vocabulary: &mut Vocabulary) -> String {
    let mut digits = Digits::default();
    for top in measured.steps.iter().flat_map(|step| [&step.device_top, &step.reference_top]) {
        digits.push(top.len());
        for &(id, logit) in top {
            digits.push(vocabulary.number(Some(id)));
            digits.push((-logit * 100.0).round().min(1e8) as usize);
        }
    }
    digits.0
}
