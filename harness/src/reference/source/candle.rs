//! Our own decoder as the reference. Only it can replay faults of the cache and the masks.

use ndarray::{Array4, ArrayView2, Axis};

use super::interface::Source;
use crate::data::{Description, Recipe};
use crate::model::{Model, Network};
use crate::reference::decoder::{Decoder, HeadSpace, Sequence, memory};
use crate::reference::golden::Golden;
use crate::support::{Progress, Result, Silent};

pub struct Candle<'m> {
    pub model: &'m Network,
    pub exact: Decoder<'m>,
    /// None in plain f32.
    pub twin: Option<Decoder<'m>>,
    pub recipe: Recipe,
    pub head: HeadSpace,
    memory: Option<u64>,
}

impl<'m> Candle<'m> {
    pub fn new(files: &'m Model, recipe: Recipe, memory: Option<u64>) -> Result<Self> {
        let (model, recipe) = (files.network_with(recipe.long_rope)?, recipe.rounding());
        memory::Load::default().check(&model.config, memory)?;
        let decoder = |recipe| Decoder::new(model, recipe).with_memory(memory);
        let twin = (recipe != Recipe::EXACT).then(|| decoder(recipe));
        let head = HeadSpace::new(files, model.weights.head.clone(), model.config.logit_scale)?;
        let mut candle = Self { model, exact: decoder(Recipe::EXACT), twin, recipe, head, memory };
        candle.ignore_rounding_of_head()?;
        Ok(candle)
    }

    fn side(&self, of_twin: bool) -> &Decoder<'m> {
        self.twin.as_ref().filter(|_| of_twin).unwrap_or(&self.exact)
    }

    /// Rounding the head's weights adds nearly the same error to every step, because a model's
    /// hidden states have much in common. On GPT-2 that one direction is most of the noise.
    fn ignore_rounding_of_head(&mut self) -> Result<()> {
        let (config, stored) = (&self.model.config, self.model.weights.head.dtype);
        let is_rounded = self.recipe.dtype.ulp(1.0) > stored.ulp(1.0);
        let Some(twin) = self.twin.as_ref().filter(|_| is_rounded) else { return Ok(()) };
        let count = config.context.min(32);
        let tokens: Vec<u32> =
            (0..count).map(|n| ((300 + 97 * n) % config.vocabulary) as u32).collect();
        let row = Sequence { tokens: &tokens, prompt_len: count.min(2) };
        let hidden = self.exact.score(&[row], &Silent)?.remove(0).hidden;
        let hidden = hidden.mapv(|value| self.recipe.dtype.round(value));
        let errors = twin.logits(hidden.view())? - self.exact.logits(hidden.view())?;
        let mut total = errors.sum_axis(Axis(0));
        total -= total.mean().unwrap_or(0.0);
        let direction = self.head.of_logits(total.insert_axis(Axis(0)).view())?;
        self.head.ignore(direction.into_iter().collect());
        Ok(())
    }
}

impl Source for Candle<'_> {
    fn describe(&self) -> Result<Description> {
        Ok(Description::of_candle())
    }

    fn width(&self) -> usize {
        self.model.config.hidden
    }

    fn head(&self) -> Option<&HeadSpace> {
        Some(&self.head)
    }

    fn states(&self, rows: &[Sequence], progress: &dyn Progress) -> Result<Vec<Golden>> {
        let exact = || self.exact.score(rows, progress);
        let twin = || self.twin.as_ref().map(|twin| twin.score(rows, progress)).transpose();
        // Running the reference and the twin together fills idle cores, for twice the memory.
        let (exact, twin) =
            if self.memory.is_some() { (exact(), twin()) } else { rayon::join(exact, twin) };
        let (exact, twin) = (exact?, twin?);
        if twin.is_none() {
            progress.advance(rows.iter().map(|row| row.tokens.len() as u64).sum());
        }
        let mut twin = twin.into_iter().flatten();
        Ok(exact.into_iter().map(|exact| Golden { exact, twin: twin.next() }).collect())
    }

    fn write_logits(
        &self,
        states: ArrayView2<f32>,
        of_twin: bool,
        logits: &mut [f32],
    ) -> Result<()> {
        self.side(of_twin).write_logits(states, logits)
    }

    fn layer_states(
        &self,
        row: Sequence,
        given: Option<&Array4<f32>>,
        of_twin: bool,
    ) -> Result<Array4<f32>> {
        self.side(of_twin).layer_states(row, given)
    }

    fn generate(&self, prefixes: &[Vec<u32>], length: usize) -> Result<Option<Vec<Vec<u32>>>> {
        self.exact.generate(prefixes, length).map(Some)
    }
}
