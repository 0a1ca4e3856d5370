//! One call of the simulator's graph, with the faults that act on the whole batch.

use candle_core::{Device, Tensor};
use ndarray::{Array2, ArrayViewMut2, Axis};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::Simulator;
use crate::reference::decoder::{Attention, Block, Qkv};
use crate::reference::fault::{Injection, Lanes, kinds};
use crate::support::{Error, Result};

/// One vector for each row of the call.
type ByRow = Vec<Vec<f32>>;

pub struct Call<'a, 'm> {
    pub lanes: Lanes<'a, 'm>,
    /// Set when junk in idle rows shares a scale with the live ones.
    pub bleed: Option<Injection>,
    /// The column that each row's outputs are read from.
    pub columns: &'a [usize],
    pub states: Option<ByRow>,
}

impl Call<'_, '_> {
    /// Gives logits, and hidden states if they were asked for.
    pub fn run(mut self, sim: &Simulator, tokens: &[u32]) -> Result<(ByRow, Option<ByRow>)> {
        let positions = self.lanes.whole_positions();
        let hidden = sim.decoder.forward(tokens, &positions, &mut self)?;
        let hidden = hidden.select(Axis(0), self.columns);
        let logits = match sim.planted(kinds::weight_mapping::KIND) {
            Some(fault) if fault.variant == "head" => unloaded_head(sim, &hidden)
                .map_err(|error| Error::backend(error, "run without --inject"))?,
            _ => sim.decoder.logits(hidden.view())?.outer_iter().map(|row| row.to_vec()).collect(),
        };
        Ok((logits, self.states))
    }
}

impl Attention for Call<'_, '_> {
    fn prefills(&self) -> Vec<std::ops::Range<usize>> {
        self.lanes.prefills()
    }

    fn attend(&mut self, layer: usize, qkv: Qkv) -> Result<Array2<f32>> {
        let mut out = self.lanes.attend(layer, qkv)?;
        if let Some(bleed) = self.bleed {
            let live = out.fold(0f32, |largest, value| largest.max(value.abs()));
            let largest = live * (1000.0 * bleed.strength).max(1.0);
            let scale = if bleed.variant == "nan" { f32::NAN } else { largest / 127.0 };
            out.mapv_inplace(|value| (value / scale).round_ties_even() * scale);
        }
        Ok(out)
    }

    fn residual(&mut self, _: usize, _: Block, stream: ArrayViewMut2<f32>) {
        for (states, &column) in self.states.iter_mut().flatten().zip(self.columns) {
            states.extend(stream.row(column));
        }
    }
}

/// Applies a head that kept its random initial values.
fn unloaded_head(sim: &Simulator, hidden: &Array2<f32>) -> candle_core::Result<ByRow> {
    let (vocabulary, width) = (sim.model.config.vocabulary, hidden.ncols());
    let head = match sim.unloaded_head.get() {
        Some(head) => head,
        None => {
            let mut rng = ChaCha8Rng::seed_from_u64(0);
            let values = (0..vocabulary * width).map(|_| rng.random_range(-0.1f32..0.1));
            let head = Tensor::from_vec(values.collect(), (width, vocabulary), &Device::Cpu)?;
            sim.unloaded_head.get_or_init(|| head)
        }
    };
    let hidden = Tensor::from_iter(hidden.iter().copied(), &Device::Cpu)?.reshape(((), width))?;
    let mut logits: ByRow = hidden.matmul(head)?.to_vec2()?;
    logits.iter_mut().for_each(|row| sim.recipe.dtype.round_all(row));
    Ok(logits)
}
