//! Each block's error on the device, as a multiple of the twin's.

use ndarray::{Array4, ArrayView1, Zip, s};

use super::band::Ratios;
use crate::data::Row;
use crate::reference::decoder::Sequence;
use crate::reference::measure::Reference;
use crate::support::{Error, Quadrature, Result};

/// An f32 twin is the reference itself, so the order of sums needs a floor, as a share of the
/// stream. It grows along the row, as the rounding of rotary angles does.
const SUMMATION_FLOOR: f32 = 1e-5;
const FLOOR_DOUBLES_AT: f32 = 128.0;

/// For each of `steps`, the ratios of every block in order. `captured` starts at step 0.
pub fn ratios(
    reference: &Reference,
    row: &Row,
    captured: &[Vec<f32>],
    steps: &[usize],
) -> Result<Vec<Vec<Ratios>>> {
    let Some(&last) = steps.last() else { return Ok(Vec::new()) };
    let config = &reference.model.config;
    let shape = (last + 1, config.layers, 2, config.hidden);
    let device = Array4::from_shape_vec(shape, captured[..=last].concat()).map_err(|_| {
        Error::backend(
            format!("the hidden states are not {} x 2 x {} a step", config.layers, config.hidden),
            "check the worker with `logitdiff conformance`",
        )
    })?;
    let prompt_len = row.prompt_tokens.len();
    let sequence = Sequence { tokens: &row.context()[..prompt_len + last], prompt_len };
    // A NaN that the reference read would spread back to earlier steps through masked weights.
    let readable = device.mapv(|value| if value.is_finite() { value } else { 0.0 });
    let both = |of_twin: bool| -> Result<[Array4<f32>; 2]> {
        let states = |given| reference.source().layer_states(sequence, given, of_twin);
        Ok([states(Some(&readable))?, states(None)?])
    };
    let (exact, twin) = (both(false)?, both(true)?);

    let of_step = |&step: &usize| {
        let floor = SUMMATION_FLOOR * (1.0 + (prompt_len + step) as f32 / FLOOR_DOUBLES_AT);
        let of_block = |block: usize| {
            let at = s![step, block / 2, block % 2, ..];
            let [own, total] = [0, 1].map(|way| {
                let expected = exact[way].slice(at);
                let noise = distance(twin[way].slice(at), expected);
                // A twin that overflowed says nothing, and must not excuse the device.
                let noise = if noise.is_finite() { noise } else { reference.recipe.dtype.ulp(1.0) };
                distance(device.slice(at), expected) / noise.in_quadrature(floor)
            });
            Ratios { own, total }
        };
        (0..2 * config.layers).map(of_block).collect()
    };
    Ok(steps.iter().map(of_step).collect())
}

/// The root mean square of relative errors, or infinity. Trained models keep a few values that
/// are hundreds of times the rest, and in absolute terms their rounding would drown all else.
fn distance(values: ArrayView1<f32>, expected: ArrayView1<f32>) -> f32 {
    let count = expected.len() as f32;
    let typical = expected.fold(0.0, |sum, value| sum + value.abs()) / count + f32::MIN_POSITIVE;
    let squares = Zip::from(values).and(expected).fold(0.0, |sum, value, expected| {
        sum + ((value - expected) / (expected.abs() + typical)).powi(2)
    });
    if squares.is_nan() { f32::INFINITY } else { (squares / count).sqrt() }
}

#[cfg(test)]
mod tests {
    use ndarray::{Array1, array};

    use super::*;

    #[test]
    fn one_huge_value_does_not_drown_the_rest() {
        let mut expected = Array1::from_elem(500, 1.0);
        expected[0] = 500.0;
        let (mut rounded, mut wrong) = (expected.clone(), &expected * 1.02);
        (rounded[0], wrong[0]) = (502.0, 500.0);
        let from = |values: &Array1<f32>| distance(values.view(), expected.view());
        assert!(from(&wrong) > 20.0 * from(&rounded));
    }

    #[test]
    fn a_nan_is_infinitely_far() {
        assert_eq!(distance(array![f32::NAN, 1.0].view(), array![1.0, 1.0].view()), f32::INFINITY);
    }
}
