//! From a profile of the blocks to what `layers` says.

use super::band::{Profile, Ratios};
use crate::data::{
    ALLOWANCE, Layers, layers::Block, layers::BlockError, layers::LARGEST, layers::Outcome,
};
use crate::support::words;

const SCHEMA: u32 = 1;

pub fn found(finding: usize, batch: usize, rows: usize, profile: &Profile) -> Layers {
    let error = |(index, &Ratios { own, total }): (usize, &Ratios)| {
        let block = [Block::Attention, Block::Mlp][index % 2];
        BlockError { layer: index / 2, block, own, total }
    };
    let blocks: Vec<BlockError> = profile.blocks.iter().enumerate().map(error).collect();
    let first_bad = profile.first_bad.map(|index| blocks[index]);
    let (outcome, summary) = match (first_bad, blocks.last()) {
        (Some(first), _) => (Outcome::Found, blame(first)),
        (None, Some(last)) if last.total <= ALLOWANCE => (
            Outcome::AfterLayers,
            "Every layer is within rounding noise, so the fault lies after them: in the final \
                 norm or the output head."
                .into(),
        ),
        (None, _) => (
            Outcome::Spread,
            "No one block stands out from rounding noise: the error is spread thinly over the layers.".into(),
        ),
    };
    Layers {
        schema: SCHEMA,
        finding,
        outcome,
        summary,
        first_bad,
        batch,
        rows,
        steps: profile.steps,
        over: profile.over,
        limit: profile.limit.max(ALLOWANCE),
        blocks,
        location: None,
        modules: Vec::new(),
    }
}

pub fn without_fault(finding: usize, batch: usize, outcome: Outcome) -> Layers {
    let summary = match outcome {
        Outcome::HiddenByCapture => {
            "Capturing tensors makes the fault go away, so no layer can be named. \
                 That points at something that the capture turns off, such as a fused kernel."
        }
        _ => "The fault did not show again, with the capture or without, so no layer can be named.",
    };
    Layers { outcome, summary: summary.into(), ..found(finding, batch, 0, &Profile::default()) }
}

fn blame(first: BlockError) -> String {
    let BlockError { layer, block, own, .. } = first;
    let what = if own < LARGEST {
        format!("its error is {}x the rounding noise", words::times(own))
    } else {
        "it gives NaN or infinite values".into()
    };
    let input = match (layer, block) {
        (0, Block::Attention) => " A wrong token, position or embedding would show here too.",
        _ => "",
    };
    format!("The first bad block is the {} of layer {layer}: {what}.{input}", block.name())
}
