//! What measuring asks of a reference.

use ndarray::{Array4, ArrayView2};

use crate::data::Description;
use crate::reference::decoder::{HeadSpace, Sequence};
use crate::reference::golden::Golden;
use crate::support::{Progress, Result};

/// A model in f32, and its twin, which rounds as the device claims to.
///
/// A step's *state* is its final hidden state where the source has the head apart, and else its logits.
pub trait Source: Sync {
    fn describe(&self) -> Result<Description>;

    /// The length of a state.
    fn width(&self) -> usize;

    fn head(&self) -> Option<&HeadSpace>;

    /// Advances `progress` by each row's tokens, twice.
    fn states(&self, rows: &[Sequence], progress: &dyn Progress) -> Result<Vec<Golden>>;

    fn write_logits(
        &self,
        states: ArrayView2<f32>,
        of_twin: bool,
        logits: &mut [f32],
    ) -> Result<()>;

    /// The residual stream after each block, as [steps, layers, 2, hidden]. With `given`, each
    /// block starts from those states, where the source can do that.
    fn layer_states(
        &self,
        row: Sequence,
        given: Option<&Array4<f32>>,
        of_twin: bool,
    ) -> Result<Array4<f32>>;

    /// Greedy continuations, unless they would take loading the model.
    fn generate(&self, prefixes: &[Vec<u32>], length: usize) -> Result<Option<Vec<Vec<u32>>>>;
}
