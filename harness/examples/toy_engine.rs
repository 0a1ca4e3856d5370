//! Checks a toy engine through the public API: `cargo run --example toy_engine`.
//!
//! The model is a Llama whose one layer adds nothing, so its logits follow from the last token.

use std::path::Path;

use logitdiff::{
    Admission, Backend, Capabilities, Description, Feed, JudgeOptions, Outcome, Output, Progress,
    Report, Run, Scenario, Session, Shape, Silent, Verdict,
};
use safetensors::tensor::TensorView;

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const VOCABULARY: usize = 64;
const HIDDEN: usize = 16;

/// The embedding of a token, and its row of the head.
fn row(token: usize, of_head: bool) -> [f32; HIDDEN] {
    std::array::from_fn(|at| ((token * HIDDEN + at).pow(2) as f32 + f32::from(of_head)).sin())
}

pub fn logits(token: u32) -> Vec<f32> {
    let state = row(token as usize, false);
    let norm = (state.iter().map(|x| x * x).sum::<f32>() / HIDDEN as f32 + 1e-6).sqrt();
    let logit = |id| row(id, true).iter().zip(state).map(|(w, x)| w * x / norm).sum();
    (0..VOCABULARY).map(logit).collect()
}

/// Gives a step's output from its slot and the last token.
pub struct Engine<F>(pub F);

impl<F: FnMut(usize, u32) -> Output> Backend for Engine<F> {
    fn describe(&self) -> Description {
        let mut description = Description::default();
        description.name = "toy".into();
        description
    }

    fn open(&mut self, _: &Shape, _: &dyn Progress) -> Outcome<Box<dyn Session + '_>> {
        Ok(Box::new(self))
    }
}

impl<F: FnMut(usize, u32) -> Output> Session for &mut Engine<F> {
    fn capabilities(&self) -> Capabilities {
        let mut can = Capabilities::default();
        (can.forcing, can.known_slots) = (true, true);
        can
    }

    fn admit(&mut self, rows: &[Admission]) -> Outcome<Vec<Output>> {
        Ok(rows.iter().map(|row| self.0(row.slot, row.prompt[row.prompt.len() - 1])).collect())
    }

    fn step(&mut self, feeds: &[Feed]) -> Outcome<Vec<Output>> {
        Ok(feeds.iter().map(|feed| self.0(feed.slot, feed.token)).collect())
    }

    fn release(&mut self, slots: &[usize]) -> Outcome<Vec<Option<String>>> {
        Ok(vec![None; slots.len()])
    }
}

pub fn write_model(dir: &Path) -> Result<()> {
    let table = |of_head| (0..VOCABULARY).flat_map(|token| row(token, of_head)).collect();
    let mut tensors: Vec<(String, Vec<usize>, Vec<f32>)> = vec![
        ("model.embed_tokens".into(), vec![VOCABULARY, HIDDEN], table(false)),
        ("lm_head".into(), vec![VOCABULARY, HIDDEN], table(true)),
    ];
    for norm in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"] {
        tensors.push((format!("model.{norm}"), vec![HIDDEN], vec![1.0; HIDDEN]));
    }
    for part in
        "self_attn.q self_attn.k self_attn.v self_attn.o mlp.gate mlp.up mlp.down".split(' ')
    {
        tensors.push((
            format!("model.layers.0.{part}_proj"),
            vec![HIDDEN; 2],
            vec![0.0; HIDDEN * HIDDEN],
        ));
    }
    let mut views = Vec::new();
    for (name, shape, values) in &tensors {
        let view =
            TensorView::new(safetensors::Dtype::F32, shape.clone(), bytemuck::cast_slice(values));
        views.push((format!("{name}.weight"), view?));
    }
    std::fs::write(dir.join("model.safetensors"), safetensors::serialize(views, None)?)?;
    let config = serde_json::json!({
        "model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": HIDDEN,
        "intermediate_size": HIDDEN, "num_hidden_layers": 1, "num_attention_heads": 2,
    });
    Ok(std::fs::write(dir.join("config.json"), config.to_string())?)
}

/// `dir` holds the model, and gets the run.
pub fn check(dir: &Path, engine: &mut dyn Backend) -> Result<Report> {
    let toml = "dtype = 'f32'\nbatch = [1, 4]\nsteps = 12\nprompts = [{ids = [5, 6]}, {ids = [9]}]";
    let mut scenario = Scenario::parse(toml, "toy")?;
    scenario.model = dir.display().to_string();
    let mut options = JudgeOptions::default();
    options.goldens = Some(dir.join("goldens"));
    Ok(Run::record(&scenario, engine, &dir.join("run"), &Silent)?.judge(&options, &Silent)?)
}

pub fn main() -> Result<()> {
    let dir = tempfile::tempdir()?;
    write_model(dir.path())?;
    let healthy = check(dir.path(), &mut Engine(|_, token| logits(token).into()))?;
    println!("{:?}: {}", healthy.verdict, healthy.summary);
    assert_eq!(healthy.verdict, Verdict::Pass);

    let off_by_one = |slot, token| logits(token ^ u32::from(slot == 3)).into();
    let broken = check(dir.path(), &mut Engine(off_by_one))?;
    println!("{:?}: {}", broken.verdict, broken.findings[0].summary);
    assert!(broken.findings[0].rows.iter().all(|row| (row.slot, row.step) == (3, 0)));
    Ok(())
}
