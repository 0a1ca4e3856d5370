//! Captures of a stand-in model, whose logits are a hash of its context.

use std::hash::{DefaultHasher, Hash, Hasher};

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::mistakes::penalise;
use super::reading::Steps;
use super::*;
use crate::data::{Dtype, Padding, Pass, Row, Scores, argmax};
use crate::reference::decoder::Sequence;
use crate::support::{container::Element, container::Node, container::Tensor};

const SIZE: usize = 200;
const END: u32 = 1;
const FULL_STOP: u32 = 2;
const PROMPTS: [&[u32]; 3] = [&[10, 11, 12, 13], &[20, 21], &[30, 31, 32]];

/// Prefers the tokens that it has seen, and never ends or stops by itself.
fn next_logits(context: &[u32]) -> Vec<f32> {
    let mut hasher = DefaultHasher::new();
    context.hash(&mut hasher);
    let mut random = ChaCha8Rng::seed_from_u64(hasher.finish());
    let mut logits: Vec<f32> = (0..SIZE).map(|_| random.random_range(0.0..16.0)).collect();
    context.iter().for_each(|&id| logits[id as usize] = random.random_range(12.0..17.0));
    logits[..3].fill(-5.0);
    logits
}

fn references(rows: &[Sequence]) -> Result<Vec<Steps>> {
    rows.iter().map(|row| reference(row.tokens, row.tokens.len() + 1 - row.prompt_len)).collect()
}

fn reference(context: &[u32], count: usize) -> Result<Vec<Vec<f32>>> {
    Ok((context.len() + 1 - count..=context.len())
        .map(|len| next_logits(&context[..len]))
        .collect())
}

fn ints(rows: &[Vec<i64>]) -> Node {
    Node::List(
        rows.iter().map(|row| Node::List(row.iter().map(|&id| Node::Int(id)).collect())).collect(),
    )
}

fn floats(values: &[Vec<Vec<f32>>]) -> Tensor {
    let bytes = values.concat().concat().into_iter().flat_map(f32::to_le_bytes).collect();
    let shape = vec![values.len(), values[0].len(), values[0][0].len()];
    Tensor::dense(Bytes::from_vec(bytes), Element::F32, shape).unwrap()
}

fn read(fields: Vec<(&str, Node)>, options: &Options) -> Result<Capture, String> {
    let vocabulary = Vocabulary {
        size: SIZE,
        end_of_text: vec![END],
        usual_stops: vec![FULL_STOP],
        ..Vocabulary::default()
    };
    let tree = Node::Dict(fields.into_iter().map(|(name, node)| (name.to_owned(), node)).collect());
    let reading = Reading {
        vocabulary: &vocabulary,
        options,
        reference: &references,
        notes: vec![],
        planned_steps: vec![],
    };
    interpret(Contents::Tree(tree), reading).map_err(|e| e.to_string())
}

#[derive(Clone)]
struct Run {
    input_ids: Vec<Vec<i64>>,
    tokens: Vec<Vec<i64>>,
    logits: Vec<Vec<Vec<f32>>>,
}

impl Run {
    /// Left-padded. `pick` is given the context and the logits, which it may change.
    fn picking(steps: usize, pick: impl Fn(&[u32], &mut Vec<f32>) -> u32) -> Self {
        let mut run = Self { input_ids: vec![], tokens: vec![], logits: vec![] };
        for prompt in PROMPTS {
            let padded = [&[END; 4][prompt.len()..], prompt].concat();
            run.input_ids.push(padded.into_iter().map(i64::from).collect());
            let mut context = prompt.to_vec();
            let step = |_| {
                let mut logits = next_logits(&context);
                context.push(pick(&context, &mut logits));
                (i64::from(context[context.len() - 1]), logits)
            };
            let (tokens, logits) = (0..steps).map(step).unzip();
            run.tokens.push(tokens);
            run.logits.push(logits);
        }
        run
    }

    fn processed(process: impl Fn(&[u32], &mut Vec<f32>)) -> Self {
        Self::picking(8, |context, logits| {
            process(context, logits);
            argmax(logits)
        })
    }

    fn healthy() -> Self {
        Self::processed(|_, _| ())
    }

    fn by_step(&self) -> Tensor {
        let step = |step: usize| self.logits.iter().map(|row| row[step].clone()).collect();
        floats(&(0..self.logits[0].len()).map(step).collect::<Vec<_>>())
    }

    fn fields(&self, logits: Tensor) -> Vec<(&'static str, Node)> {
        vec![
            ("input_ids", ints(&self.input_ids)),
            ("tokens", ints(&self.tokens)),
            ("logits", logits.into()),
        ]
    }

    fn open(&self) -> Result<Capture, String> {
        read(self.fields(floats(&self.logits)), &Options::default())
    }

    fn refusal(&self) -> String {
        self.open().err().expect("it was accepted")
    }

    fn lengths(&self) -> Vec<usize> {
        self.open().unwrap().trace.rows.iter().map(Row::steps).collect()
    }

    fn assert_is(&self, capture: &Capture) {
        for (slot, row) in capture.trace.rows.iter().enumerate() {
            assert_eq!((row.slot, row.batch, &row.prompt_tokens[..]), (slot, 3, PROMPTS[slot]));
            assert!(row.tokens.iter().map(|&id| i64::from(id)).eq(self.tokens[slot].clone()));
            let scores = capture.trace.scores.read(slot, 2).unwrap();
            assert_eq!(scores, Scores::Full(self.logits[slot][2].clone()));
        }
    }
}

fn penalise_seen(context: &[u32], logits: &mut [f32]) {
    let seen = (0..).zip(logits).filter(|(id, _)| context.contains(id));
    seen.for_each(|(_, logit)| *logit = penalise(*logit, 1.2));
}

#[test]
fn padding_comes_off_either_side_with_or_without_a_mask() {
    let mut run = Run::healthy();
    let left = run.open().unwrap();
    run.assert_is(&left);
    assert_eq!(left.trace.rows[1].padding, Some(Padding { left: 2, right: 0, token: END }));

    run.input_ids = vec![vec![10, 11, 12, 13], vec![20, 21, 999, 999], vec![30, 31, 32, 999]];
    let mut fields = run.fields(floats(&run.logits));
    fields.push(("attention_mask", ints(&[vec![1; 4], vec![1, 1, 0, 0], vec![1, 1, 1, 0]])));
    let right = read(fields, &Options::default()).unwrap();
    run.assert_is(&right);
    assert_eq!(right.trace.rows[2].padding, Some(Padding { left: 0, right: 1, token: 999 }));
}

#[test]
fn a_padding_id_that_the_device_attended_to_stays_in_the_prompt() {
    let logits = next_logits(&[END, 7]);
    let tokens = vec![vec![argmax(&logits).into()]];
    let run = Run { input_ids: vec![vec![END.into(), 7]], tokens, logits: vec![vec![logits]] };
    assert_eq!(run.open().unwrap().trace.rows[0].prompt_tokens, [END, 7]);
}

#[test]
fn rows_end_where_only_filler_follows() {
    let mut run = Run::healthy();
    run.tokens[0][3..].fill(END.into());
    run.tokens[1][5..].fill(-100);
    run.tokens[2][2] = END.into();
    assert_eq!(run.lengths(), [4, 5, 8]);
}

#[test]
fn an_undeclared_stop_token_ends_a_row_but_hides_no_fault() {
    let mut run = Run::healthy();
    run.tokens[1][4..].fill(0);
    assert_eq!(run.lengths(), [8, 8, 8]);
    run.tokens[1][3] = FULL_STOP.into();
    assert_eq!(run.lengths(), [8, 4, 8]);
    run.logits[1][4].fill(f32::NAN);
    assert_eq!(run.lengths(), [8, 8, 8]);
}

#[test]
fn the_output_of_generate_is_split_into_prompts_and_tokens() {
    let run = Run::picking(3, |_, logits| argmax(logits));
    let sequences: Vec<_> =
        (0..3).map(|row| [&run.input_ids[row][..], &run.tokens[row]].concat()).collect();
    let scores = Node::List((0..3).map(|step| run.by_step().select(0, step).into()).collect());
    let output = vec![("sequences", ints(&sequences)), ("scores", scores)];
    run.assert_is(&read(output, &Options::default()).unwrap());

    let alone = |options| read(vec![("sequences", ints(&sequences))], &options);
    assert!(alone(Options::default()).err().unwrap().contains("where the prompts end"));
    let told = alone(Options { prompt_length: Some(4), ..Options::default() }).unwrap();
    assert_eq!(told.trace.rows[1].prompt_tokens, PROMPTS[1]);
    assert_eq!(told.trace.scores.read(0, 0).unwrap(), Scores::Absent);
}

#[test]
fn the_order_of_axes_is_asked_for_only_when_ambiguous() {
    let run = Run::healthy();
    run.assert_is(&read(run.fields(run.by_step()), &Options::default()).unwrap());

    let square = Run::picking(3, |_, logits| argmax(logits));
    square.assert_is(&square.open().unwrap());
    let swapped =
        |axes| read(square.fields(square.by_step()), &Options { axes, ..Options::default() });
    assert!(swapped(None).err().unwrap().contains("order of axes is ambiguous"));
    square.assert_is(&swapped(Some(Axes::Sbv)).unwrap());
}

#[test]
fn a_vllm_neuron_golden_is_forced_along_its_f32_run() {
    let run = Run::healthy();
    let rounded = Run::processed(|_, logits| Dtype::Bf16.round_all(logits));
    let list = |run: &Run| {
        let column = |row: &Vec<Vec<f32>>| {
            floats(&row.iter().map(|step| vec![step.clone()]).collect::<Vec<_>>())
        };
        Node::List(run.logits.iter().map(|row| column(row).into()).collect())
    };
    let prompts = PROMPTS.map(|ids| ints(&[ids.iter().copied().map(i64::from).collect()]));
    let fields = vec![
        ("input_ids", Node::List(prompts.into())),
        ("fp32_logits", list(&run)),
        ("dtype_logits", list(&rounded)),
    ];
    let golden = read(fields, &Options::default()).unwrap();
    rounded.assert_is(&golden);
    let row = &golden.trace.rows[1];
    assert_eq!((row.pass, golden.dtype), (Pass::Forced, Dtype::Bf16));
    assert!(row.fed().iter().map(|&id| i64::from(id)).eq(run.tokens[1][..7].iter().copied()));
}

#[test]
fn precision_shows_in_logits_and_in_log_probabilities() {
    for dtype in [Dtype::F32, Dtype::F16, Dtype::Bf16] {
        for offset in [0.0, 17.3141] {
            let run = Run::processed(|_, logits| {
                logits.iter_mut().for_each(|x| *x = dtype.round(*x) - offset)
            });
            assert_eq!(run.open().unwrap().dtype, dtype, "offset {offset}");
        }
    }
}

#[test]
fn another_vocabulary_is_told_from_a_padded_one_and_from_a_broken_device() {
    let narrow = Run::processed(|_, logits| logits.truncate(150));
    assert!(narrow.refusal().contains("another vocabulary"));
    let wide = Run::processed(|_, logits| {
        logits.reverse();
        logits.extend([-1.0, -2.0, -3.0]);
    });
    assert!(wide.refusal().contains("another vocabulary"));
    Run::healthy().assert_is(&Run::processed(|_, l| l.extend([-1.0, -2.0])).open().unwrap());
    assert!(Run::processed(|_, logits| logits.reverse()).open().is_ok());

    let mut run = Run::healthy();
    run.tokens[1][5] = 203;
    assert_eq!(run.lengths(), [8, 6, 8]);
    run.input_ids[0][0] = 203;
    assert!(run.refusal().contains("another vocabulary"));
}

#[test]
fn a_shift_of_every_row_is_named() {
    let mut late = Run::healthy();
    late.logits.iter_mut().for_each(|row| row.rotate_left(1));
    assert!(late.refusal().contains("tokens[b, s + 1]"));
    let mut early = Run::healthy();
    early.logits.iter_mut().for_each(|row| row.rotate_right(1));
    assert!(early.refusal().contains("tokens[b, s - 1]"));
    let mut tokens_dropped = Run::healthy();
    tokens_dropped.tokens.iter_mut().for_each(|row| row.rotate_left(1));
    assert!(tokens_dropped.refusal().contains("shifted by one step"));
    let mut looping = Run::picking(16, |context, logits| {
        let token = 20 + context.len() % 2;
        logits[token] = 25.0;
        token as u32
    });
    looping.logits.iter_mut().for_each(|row| row.rotate_left(1));
    assert!(looping.refusal().contains("shifted by one step"));
}

#[test]
fn processed_scores_are_named() {
    type Process = fn(&[u32], &mut Vec<f32>);
    let cases: [(&str, Process); 4] = [
        ("divided by 0.70", |_, logits| logits.iter_mut().for_each(|x| *x /= 0.7)),
        ("top-k", |_, l| l.iter_mut().filter(|x| **x < 14.0).for_each(|x| *x = f32::NEG_INFINITY)),
        ("penalty of 1.20", |context, logits| penalise_seen(context, logits)),
        ("probabilities", |_, logits| {
            let sum: f32 = logits.iter().map(|x| x.exp()).sum();
            logits.iter_mut().for_each(|x| *x = x.exp() / sum);
        }),
    ];
    for (named, process) in cases {
        let refusal = Run::processed(process).refusal();
        assert!(refusal.contains("processed scores") && refusal.contains(named), "{refusal}");
    }
    let raw_logits = Run::picking(16, |context, logits| {
        let mut scores = logits.clone();
        penalise_seen(context, &mut scores);
        argmax(&scores)
    });
    assert!(raw_logits.refusal().contains("repetition penalty"));
}

#[test]
fn a_suppressed_end_of_text_is_left_out() {
    let masked = Run::processed(|_, logits| logits[END as usize] = f32::NEG_INFINITY);
    let overruled = Run::picking(8, |_, logits| {
        let token = argmax(logits);
        logits[END as usize] = 18.0;
        token
    });
    for run in [masked, overruled] {
        let Ok(Scores::Top(top)) = run.open().unwrap().trace.scores.read(2, 1) else { panic!() };
        assert_eq!(i64::from(top[0].0), run.tokens[2][1]);
        assert!(top.iter().all(|&(id, _)| id != END));
    }
}

#[test]
fn faults_of_the_device_are_left_for_the_judge() {
    let lagging_sampler = Run::picking(8, |context, logits| match PROMPTS.contains(&context) {
        true => argmax(logits),
        false => argmax(&next_logits(&context[..context.len() - 1])),
    });
    let stale_logits = Run::processed(|context, logits| {
        if !PROMPTS.contains(&context) {
            *logits = next_logits(&context[..context.len() - 1]);
        }
    });
    let second_best = Run::picking(8, |_, logits| {
        let mut rest = logits.clone();
        rest[argmax(logits) as usize] = 0.0;
        argmax(&rest)
    });
    let mut one_row_shifted = Run::healthy();
    one_row_shifted.logits[1].rotate_left(1);
    let faults = [
        lagging_sampler,
        stale_logits,
        second_best,
        one_row_shifted,
        Run::processed(|_, logits| logits.fill(f32::NAN)),
        Run::processed(|_, logits| logits.fill(f32::NEG_INFINITY)),
        Run::processed(|_, logits| logits.fill(0.0)),
        Run::processed(|_, logits| logits[100..].fill(f32::NEG_INFINITY)),
        Run::processed(|_, logits| logits.iter_mut().for_each(|x| *x *= 8.0)),
    ];
    for (n, run) in faults.iter().enumerate() {
        let capture = run.open().unwrap_or_else(|refusal| panic!("fault {n}: {refusal}"));
        assert!(matches!(capture.trace.scores.read(1, 1), Ok(Scores::Full(_))), "fault {n}");
    }
}
