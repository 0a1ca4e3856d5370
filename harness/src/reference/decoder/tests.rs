use approx::assert_abs_diff_eq;
use ndarray::{Axis, s};

use super::*;
use crate::data::{Declared, Quant};
use crate::model::{Model, tiny};
use crate::support::Silent;

fn tiny_model(family: &str) -> (tempfile::TempDir, Model) {
    let dir = tempfile::tempdir().unwrap();
    tiny::write(dir.path(), family, 1).unwrap();
    let model = Model::load(dir.path().to_str().unwrap(), None, &Silent).unwrap();
    (dir, model)
}

fn tokens(seed: u32, count: u32) -> Vec<u32> {
    (0..count).map(|i| (seed + i).wrapping_mul(2_654_435_761) >> 23).collect()
}

fn hidden(decoder: &Decoder, tokens: &[u32], prompt_len: usize) -> Array2<f32> {
    decoder.score(&[Sequence { tokens, prompt_len }], &Silent).unwrap().remove(0).hidden
}

fn rms(values: &Array2<f32>) -> f32 {
    values.pow2().mean().unwrap().sqrt()
}

#[test]
fn a_row_scores_the_same_bits_in_any_company() {
    for family in tiny::FAMILIES {
        let (_dir, model) = tiny_model(family);
        let stem = tokens(0, 40);
        let branch = |seed, count| [stem.clone(), tokens(seed, count)].concat();
        let texts = [branch(90, 50), tokens(7, 3), branch(200, 560), stem.clone(), branch(90, 50)];
        let rows: Vec<_> = (texts.iter().zip([80, 1, 30, 40, 45]))
            .map(|(tokens, prompt_len)| Sequence { tokens, prompt_len })
            .collect();
        let twin = Decoder::new(model.network().unwrap(), Recipe::plain(Dtype::Bf16));
        for (row, scored) in rows.iter().zip(twin.score(&rows, &Silent).unwrap()) {
            assert!(scored.hidden == hidden(&twin, row.tokens, row.prompt_len), "{family}");
            let steps = row.tokens.len() - row.prompt_len + 1;
            assert_eq!(scored.hidden.nrows(), steps);
            let margins = if model.network().unwrap().config.experts.is_some() { steps } else { 0 };
            assert_eq!(scored.near_ties.len(), margins);
        }
    }
}

#[test]
fn decoding_with_a_cache_picks_what_one_pass_favours() {
    for family in tiny::FAMILIES {
        let (_dir, model) = tiny_model(family);
        let decoder = Decoder::new(model.network().unwrap(), Recipe::EXACT);
        let prompts = [tokens(1, 50), tokens(70, 2)];
        for (prompt, picked) in prompts.iter().zip(decoder.generate(&prompts, 30).unwrap()) {
            let row = [&prompt[..], &picked].concat();
            let logits = decoder.logits(hidden(&decoder, &row, prompt.len()).view()).unwrap();
            for (logits, &token) in logits.rows().into_iter().zip(&picked) {
                assert!(logits.iter().all(|&other| other <= logits[token as usize] + 1e-3));
            }
            let distinct: std::collections::HashSet<_> = picked.iter().collect();
            assert!(distinct.len() > 3, "{family} collapses: {picked:?}");
            assert!((2.0..3.0).contains(&logits.std(0.0)), "{family}: {}", logits.std(0.0));
        }
    }
}

#[test]
fn coarser_recipes_err_more() {
    for family in ["llama", "gpt2"] {
        let (_dir, model) = tiny_model(family);
        let row = tokens(3, 100);
        let exact = hidden(&Decoder::new(model.network().unwrap(), Recipe::EXACT), &row, 1);
        let bf16 = Recipe::plain(Dtype::Bf16);
        let errors = [
            (Recipe::EXACT, Rounding::Fused),
            (Recipe::plain(Dtype::F16), Rounding::Eager),
            (bf16, Rounding::Fused),
            (bf16, Rounding::Eager),
            (Recipe { weights: Some(Quant::INT8), ..bf16 }, Rounding::Eager),
            (Recipe { cache: Some(Quant::FP8), ..bf16 }, Rounding::Eager),
        ]
        .map(|(recipe, rounding)| {
            let decoder = Decoder::new(model.network().unwrap(), recipe).with_rounding(rounding);
            rms(&(hidden(&decoder, &row, 1) - &exact))
        });
        assert!(errors[0] > 0.0 && errors[0] < 1e-5 && errors.is_sorted(), "{family}: {errors:?}");
    }
}

#[test]
fn every_site_adds_error_and_keeps_rows_batch_invariant() {
    let (_dir, model) = tiny_model("llama");
    let (long, short) = (tokens(3, 40), tokens(3, 20));
    let exact = hidden(&Decoder::new(model.network().unwrap(), Recipe::EXACT), &long, 9);
    let plain = rms(&(hidden(
        &Decoder::new(model.network().unwrap(), Recipe::plain(Dtype::Bf16)),
        &long,
        9,
    ) - &exact));
    for toml in [
        "weights = 'int8:tensor'",
        "weights = 'fp8:16x16'",
        "activations = 'uint8:tensor'",
        "activations = 'mxfp8'",
        "kv_cache = 'int8:tensor'",
        "modules = {embedding = 'int4'}",
        "tp = 48",
        "stochastic_rounding = true",
    ] {
        let recipe = toml::from_str::<Declared>(toml).unwrap().over(Recipe::plain(Dtype::Bf16));
        let decoder = Decoder::new(model.network().unwrap(), recipe);
        let alone = hidden(&decoder, &long, 9);
        let rows = [
            Sequence { tokens: &short, prompt_len: 20 },
            Sequence { tokens: &long, prompt_len: 9 },
        ];
        assert_eq!(decoder.score(&rows, &Silent).unwrap()[1].hidden, alone, "{toml}");
        assert!(rms(&(alone - &exact)) > 1.05 * plain, "{toml}");
    }
}

#[test]
fn the_last_layer_state_leads_to_the_hidden_state() {
    let (_dir, model) = tiny_model("llama");
    let (decoder, row) = (Decoder::new(model.network().unwrap(), Recipe::EXACT), tokens(5, 12));
    let states = decoder.layer_states(Sequence { tokens: &row, prompt_len: 9 }, None).unwrap();
    assert_eq!(states.dim(), (4, 3, 2, 64));
    let last = states.slice(s![3, 2, 1, ..]);
    let gain = ndarray::Array1::from(model.network().unwrap().weights.norm.gain.row(0));
    let expected = &last / last.pow2().mean().unwrap().sqrt() * gain;
    for (ours, expected) in hidden(&decoder, &row, 9).row(3).iter().zip(&expected) {
        assert_abs_diff_eq!(ours, expected, epsilon = 1e-4);
    }
}

#[test]
fn head_space_keeps_lengths_and_agrees_from_both_sides() {
    // A vocabulary below the hidden size leaves the head short of rank.
    for (family, vocabulary) in [("granite", 2500), ("gpt2", 512), ("llama", 20)] {
        let dir = tempfile::tempdir().unwrap();
        let changes = [("vocab_size".to_owned(), vocabulary.into())].into_iter().collect();
        tiny::write_with(dir.path(), family, 2, changes).unwrap();
        let model = Model::load(dir.path().to_str().unwrap(), None, &Silent).unwrap();
        let (head, scale) = model.head().unwrap();
        let (decoder, space) = (
            Decoder::new(model.network().unwrap(), Recipe::EXACT),
            HeadSpace::new(&model, head, scale).unwrap(),
        );
        let delta = hidden(&decoder, &[3, 1, 4, 1, 5], 1);
        let logits = decoder.logits(delta.view()).unwrap();
        let some = space.logits_at(&delta.row(2).to_vec(), &[7]);
        assert_abs_diff_eq!(some[0], logits[[2, 7]], epsilon = 1e-4);
        let centred = &logits - &logits.mean_axis(Axis(1)).unwrap().insert_axis(Axis(1));
        let from_logits = space.of_logits(centred.view()).unwrap();
        let from_hidden = space.of_hidden(delta.view()).unwrap();
        assert!(rms(&(&from_logits - &from_hidden)) < 5e-3 * rms(&from_hidden), "{family}");
        assert_abs_diff_eq!(from_logits.pow2().sum() / centred.pow2().sum(), 1.0, epsilon = 1e-3);
    }
}

#[test]
fn rows_that_the_model_cannot_take_are_refused() {
    let (_dir, model) = tiny_model("gpt2");
    let decoder = Decoder::new(model.network().unwrap(), Recipe::EXACT);
    let refusal = |tokens: &[u32], prompt_len| {
        decoder.score(&[Sequence { tokens, prompt_len }], &Silent).unwrap_err().to_string()
    };
    assert!(refusal(&[1, 512], 1).contains("token id 512"));
    assert!(refusal(&[], 0).contains("no tokens"));
    assert!(refusal(&[1; 2049], 1).contains("context of 2048"));
}
