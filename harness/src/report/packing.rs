//! Every row's steps, packed small enough to ship inside the page. `rows.js` unpacks them.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde_json::{Value, json};

use super::exhibit::{Fault, suspects, unfair_draws};
use super::wording::Wording;
use crate::data::{
    ALLOWANCE, BatchSummary, Errors, FlaggedRow, Gauge, Measured, Pieces, Report, Sampling,
    Verdict, plan,
};
use crate::support::{escape::terminal_line, words};

/// Past this size, the remaining rows go without their lists of top tokens.
const BYTES_FOR_STEPS: usize = 4_600_000;
const PROMPT_TOKENS: usize = 200;
/// Numbers are base-32 varints: a digit in the upper half means that more digits follow.
const DIGITS: &[u8; 64] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";
/// A size is stored as `log2(size) * CODES_PER_DOUBLING + CODE_OF_ONE`.
const CODES_PER_DOUBLING: f32 = 24.0;
const CODE_OF_ONE: f32 = 720.0;
/// A flagged row is drawn by another measure only if its error there is this many times higher.
const GAIN_TO_SWITCH_MEASURE: f32 = 1.5;

pub type Measure = (&'static str, fn(&Errors) -> Gauge);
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
        let code =
            |size: f32| (size.log2() * CODES_PER_DOUBLING + CODE_OF_ONE).round().clamp(1.0, 4000.0);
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
        for (key, value) in extras(report, measured, flag.copied()) {
            bytes += value.as_str().map_or(0, str::len);
            packed[index][key] = value;
        }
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
        "words": Wording::of(report),
        "compared": report.comparison.is_some(),
    })
}

/// The fields that only some rows have.
fn extras(
    report: &Report,
    measured: &Measured,
    flag: Option<&FlaggedRow>,
) -> Vec<(&'static str, Value)> {
    let (row, fault) = (&measured.row, flag.map(|flag| Fault::of(measured, flag)));
    let is_inconclusive =
        |it: &BatchSummary| it.batch == row.batch && it.verdict == Verdict::Inconclusive;
    let is_unsettled = flag.is_none() && report.is_unsettled(row.batch);
    let is_open = is_unsettled || flag.is_none() && report.batches.iter().any(is_inconclusive);
    let is_sampled = !row.sampling.is_greedy();
    let unfair = unfair_draws(measured, flag);
    let of_prompt = row.call.prompt_difference().map(|it| it.detail.clone());
    let damaged = measured.text_damage.and_then(|damage| match damage.is_streamed {
        true => row.call.streamed_text.as_deref(),
        false => row.text.as_deref(),
    });
    let fields = [
        ("fault", fault.map(|it| json!(it))),
        ("open", is_open.then(|| true.into())),
        ("unsettled", is_unsettled.then(|| true.into())),
        ("text", damaged.map(|text| terminal_line(text).into())),
        ("sampling", is_sampled.then(|| sampling_in_words(row.sampling).into())),
        (
            "draws",
            is_sampled.then(|| draws(measured, unfair.as_ref().map_or(1, |it| it.order)).into()),
        ),
        ("order", is_sampled.then(|| unfair.as_ref().map_or(1, |it| it.order).into())),
        ("suspects", flag.map(|flag| suspects(measured, flag).into())),
        ("evidence", unfair.map(|it| it.reason + ".").or(of_prompt).map(Into::into)),
    ];
    fields.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
}

fn sampling_in_words(Sampling { temperature, top_k, top_p, .. }: Sampling) -> String {
    let filters = [
        (top_k > 0).then(|| format!("top-k {top_k}")),
        (top_p < 1.0).then(|| format!("top-p {top_p}")),
    ];
    words::list(
        [format!("temperature {temperature}")].into_iter().chain(filters.into_iter().flatten()),
    )
}

/// For each step: the token's probability, then 1 plus the thousandths of probability before it.
fn draws(measured: &Measured, order: usize) -> String {
    let mut digits = Digits::default();
    for draw in measured.steps.iter().map(|step| step.draw.as_ref()) {
        digits.push_size(draw.map(|it| it.chance).filter(|&chance| chance > 0.0));
        digits.push(draw.map_or(0, |it| 1 + (it.starts[order] * 1000.0).round() as usize));
    }
    digits.0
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

/// Each flagged row's earliest flag, since several findings can hit one row.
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

/// The head measure is the default, but a fault in the output head or in a few logits hardly shows in it.
pub fn clearest_measure(row: &Measured, onset: Option<usize>) -> Measure {
    let Some(onset) = onset else { return MEASURES[0] };
    let height = |(_, gauge): Measure| {
        let errors = row.steps.iter().skip(onset).take(8).filter_map(|step| step.errors);
        errors.map(|errors| gauge(&errors).ratio()).sum::<f32>()
    };
    let clearer =
        |a: Measure, b: Measure| if height(b) > GAIN_TO_SWITCH_MEASURE * height(a) { b } else { a };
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
