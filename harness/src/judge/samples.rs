//! Healthy runs for tests, resampled from what real engines gave.
//!
//! `cargo xtask scorecard --set tuning --parts statistics` writes the fixture, and says what it holds.

use std::sync::LazyLock;

use half::f16;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::data::{
    Alignment, CellId, Direction, Draw, Errors, Gauge, Measured, Mistake, NearTie, Pick,
    PlannedCell, Row, Sampling, Step,
};

/// Steps that are drawn together, so that neighbours stay as alike as they were.
const BLOCK: usize = 16;
const CANDIDATES: usize = 4;

pub struct Engine {
    pub name: String,
    /// By row and step, each with its cosines with a few faults.
    rows: Vec<Vec<(Step, [f32; CANDIDATES])>>,
}

pub static ENGINES: LazyLock<Vec<Engine>> = LazyLock::new(|| engines("healthy-steps"));

/// Dense models' errors alone, in rows of up to 512 steps.
pub static LONG_ROWS: LazyLock<Vec<Engine>> = LazyLock::new(|| {
    engines("healthy").into_iter().filter(|it| !it.name.contains("mixtral")).collect()
});

fn engines(file: &str) -> Vec<Engine> {
    let path = format!("{}/../golden/statistics/{file}.safetensors", env!("CARGO_MANIFEST_DIR"));
    let bytes = std::fs::read(path).unwrap();
    let mut tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors();
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    let engine = |(name, tensor): (String, safetensors::tensor::TensorView)| {
        let halves = tensor.data().as_chunks().0.iter();
        let values: Vec<f32> = halves.map(|&it| f16::from_le_bytes(it).to_f32()).collect();
        let steps: Vec<_> = values.chunks(tensor.shape()[2..].iter().product()).map(step).collect();
        Engine { name, rows: steps.chunks(tensor.shape()[1]).map(<[_]>::to_vec).collect() }
    };
    tensors.into_iter().map(engine).collect()
}

fn step(given: &[f32]) -> (Step, [f32; CANDIDATES]) {
    let values: [f32; 19] = std::array::from_fn(|at| given.get(at).copied().unwrap_or(0.0));
    let [head, plain, peak] =
        [0, 2, 4].map(|at| Gauge { error: values[at], noise: values[at + 1] });
    let [spread, margin, swing, shortfall, noise] = [6, 7, 8, 9, 10].map(|at| values[at]);
    let step = Step {
        errors: Some(Errors { plain, head, peak }),
        spread,
        near_tie: (swing > 0.0).then_some(NearTie { margin, swing }),
        pick: (noise > 0.0).then(|| Pick { shortfall, noise, others: values[11..15].to_vec() }),
        ..Step::default()
    };
    (step, [15, 16, 17, 18].map(|at| values[at]))
}

impl Engine {
    pub fn has_experts(&self) -> bool {
        self.rows[0][0].0.near_tie.is_some()
    }

    /// Each row is blocks of one of the engine's own. Those are not drawn twice before all are used,
    /// since one unlucky row would then pass for two prompts.
    fn draw(&self, seed: u64, rows: usize, steps: usize) -> Vec<Vec<&(Step, [f32; CANDIDATES])>> {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let mut order = Vec::from_iter(&self.rows);
        order.shuffle(&mut rng);
        let mut drawn = Vec::new();
        for source in order.into_iter().cycle().take(rows) {
            let block = |index: usize| {
                // A row that outgrows its source would repeat each of its spikes.
                let source = if index * BLOCK < source.len() {
                    source
                } else {
                    self.rows.choose(&mut rng).unwrap()
                };
                &source[rng.random_range(0..=source.len() - BLOCK)..][..BLOCK]
            };
            drawn.push((0..).flat_map(block).take(steps).collect());
        }
        drawn
    }

    /// With the error multiplied by `times(slot, step)`.
    pub fn resample(
        &self,
        seed: u64,
        rows: usize,
        steps: usize,
        times: impl Fn(usize, usize) -> f32,
    ) -> Vec<Measured> {
        let row = |(slot, drawn): (usize, Vec<&(Step, _)>)| {
            let step = |(index, (step, _)): (usize, &(Step, _))| {
                let scaled = |it: Gauge| Gauge { error: it.error * times(slot, index), ..it };
                let [head, plain, peak] = step.errors.unwrap().channels().map(scaled);
                Step { errors: Some(Errors { plain, head, peak }), ..step.clone() }
            };
            Measured::example(
                Row { batch: rows, ..Row::example(slot, steps) },
                drawn.into_iter().enumerate().map(step).collect(),
            )
        };
        self.draw(seed, rows, steps).into_iter().enumerate().map(row).collect()
    }
}

pub fn tokens_alone(rows: &[Measured]) -> Vec<Measured> {
    let mut rows = rows.to_vec();
    rows.iter_mut().flat_map(|row| &mut row.steps).for_each(|step| step.errors = None);
    rows
}

/// A sound sampler, on the five best tokens of a real engine's steps.
pub fn sampled(seed: u64, rows: usize, steps: usize) -> Vec<Measured> {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let drawn = ENGINES.choose(&mut rng).unwrap().draw(seed, rows, steps);
    let row = |(slot, drawn): (usize, Vec<&(Step, _)>)| {
        let sampling = Sampling { temperature: 0.8, seed: slot as u64, ..Sampling::GREEDY };
        let draw = |(step, _): &(Step, _)| {
            let gaps = [&[0.0], &step.pick.as_ref().unwrap().others[..]].concat();
            let chances = |settings: Sampling| {
                let kept = if settings.top_k == 1 { 1 } else { gaps.len() };
                let weight = |at: usize| {
                    if at < kept { (-gaps[at] / settings.temperature).exp() } else { 0.0 }
                };
                let total: f32 = (0..gaps.len()).map(weight).sum();
                Vec::from_iter((0..gaps.len()).map(|at| weight(at) / total))
            };
            let (own, uniform) = (chances(sampling), rng.random::<f32>());
            let before = |token: usize| own[..token].iter().sum::<f32>();
            let token = (0..own.len()).rfind(|&token| before(token) <= uniform).unwrap();
            let draw = Draw {
                chance: own[token],
                starts: [before(token); 2],
                otherwise: Mistake::ALL.map(|mistake| chances(mistake.of(sampling))[token]),
                likeliest: (0..).zip(own.iter().copied()).collect(),
            };
            (token as u32, Step { draw: Some(Box::new(draw)), ..Step::default() })
        };
        let (tokens, steps): (Vec<u32>, Vec<Step>) = drawn.into_iter().map(draw).unzip();
        Measured::example(
            Row { sampling, tokens, batch: rows, ..Row::example(slot, steps.len()) },
            steps,
        )
    };
    drawn.into_iter().enumerate().map(row).collect()
}

/// The fault that a healthy run's error happens to line up with best.
pub fn direction(seed: u64, rows: usize, steps: usize) -> Direction {
    let drawn = ENGINES[seed as usize % ENGINES.len()].draw(seed, rows, steps);
    let total =
        |candidate: usize| drawn.iter().flatten().map(|it| it.1[candidate]).sum::<f32>().abs();
    let best = (0..CANDIDATES).max_by(|&a, &b| total(a).total_cmp(&total(b))).unwrap();
    let alignment = |(row, steps): (usize, &Vec<&(Step, [f32; CANDIDATES])>)| {
        let cosines = Vec::from_iter(steps.iter().map(|it| it.1[best]));
        Alignment { row, shares: cosines.clone(), cosines }
    };
    Direction {
        sample: drawn.iter().enumerate().map(alignment).collect(),
        candidates: CANDIDATES,
        ..Direction::default()
    }
}

pub fn planned(cell: &[Measured]) -> PlannedCell {
    PlannedCell::new(CellId::of(&cell[0].row), cell.iter().map(|it| it.steps.len()).collect())
}
