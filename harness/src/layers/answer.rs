//! What `layers` found, as JSON and in words. Add fields; never rename one.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::band::{self, Over, Profile, Ratios};
use crate::report::words;

const SCHEMA: u32 = 1;

/// Where in the model one finding begins.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Layers {
    pub schema: u32,
    /// An index into the report's `findings`.
    pub finding: usize,
    pub outcome: Outcome,
    pub summary: String,
    /// The first block whose own error is above `limit`.
    pub first_bad: Option<BlockError>,
    /// The batch size that was run again, and how many of its rows and steps were compared.
    pub batch: usize,
    pub rows: usize,
    pub steps: usize,
    pub over: Over,
    /// The edge of the twin's band, as a multiple of what rounding alone costs.
    pub limit: f32,
    /// In the order in which they run. Empty where the fault did not show.
    pub blocks: Vec<BlockError>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[schemars(rename = "LayersOutcome")]
pub enum Outcome {
    Found,
    /// The logits are wrong, and what leaves the last layer is right.
    AfterLayers,
    /// The error grows over the layers, with no one block outside the band.
    Spread,
    /// The fault shows without the capture, and not with it.
    HiddenByCapture,
    NotReproduced,
}

/// A block's error on the device, as multiples of what rounding alone costs there.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BlockError {
    /// From 0.
    pub layer: usize,
    pub block: Block,
    /// What this block adds, given the device's own input to it.
    pub own: f32,
    /// With all that earlier blocks passed on.
    pub total: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Block {
    Attention,
    Mlp,
}

impl Block {
    pub fn name(self) -> &'static str {
        if self == Self::Mlp { "MLP" } else { "attention" }
    }
}

impl Layers {
    pub(super) fn new(finding: usize, batch: usize, rows: usize, profile: &Profile) -> Self {
        let error = |(index, &Ratios { own, total }): (usize, &Ratios)| {
            let block = [Block::Attention, Block::Mlp][index % 2];
            BlockError { layer: index / 2, block, own, total }
        };
        let blocks: Vec<BlockError> = profile.blocks.iter().enumerate().map(error).collect();
        let first_bad = profile.first_bad().map(|index| blocks[index]);
        let (outcome, summary) = match (first_bad, blocks.last()) {
            (Some(first), _) => (Outcome::Found, blame(first)),
            (None, Some(last)) if last.total <= crate::judge::ALLOWANCE => (
                Outcome::AfterLayers,
                "Every layer is within rounding noise, so the fault lies after them: in the final \
                 norm or the output head."
                    .into(),
            ),
            (None, _) => (
                Outcome::Spread,
                "No one block leaves the band: the error is spread thinly over the layers.".into(),
            ),
        };
        Self {
            schema: SCHEMA,
            finding,
            outcome,
            summary,
            first_bad,
            batch,
            rows,
            steps: profile.steps,
            over: profile.over,
            limit: profile.limit(),
            blocks,
        }
    }

    pub(super) fn without_fault(finding: usize, batch: usize, outcome: Outcome) -> Self {
        let summary = match outcome {
            Outcome::HiddenByCapture => {
                "Capturing hidden states makes the fault go away, so no layer can be named. \
                 That points at something that the capture turns off, such as a fused kernel."
            }
            _ => {
                "The fault did not show again, with the capture or without, so no layer can be named."
            }
        };
        Self {
            outcome,
            summary: summary.into(),
            ..Self::new(finding, batch, 0, &Profile::default())
        }
    }

    /// How the blocks were measured, in a sentence.
    pub fn method(&self) -> String {
        let kind = match self.over {
            Over::Wrong => "wrong step",
            Over::Prefill => "prefill",
            Over::Onset => "first wrong step",
        };
        format!(
            "Medians over {} of {} at batch {}, which still showed the fault under capture. \
             The band ends at {}x.",
            words::count(self.steps, kind),
            words::count(self.rows, "row"),
            self.batch,
            words::times(self.limit)
        )
    }

    pub fn to_text(&self) -> String {
        let mut lines = vec![self.summary.clone()];
        if !self.blocks.is_empty() {
            lines
                .push("\nError / rounding noise: the block's own, and (with all before it)".into());
            lines.push(format!("layer  {:24}{}", Block::Attention.name(), Block::Mlp.name()));
            for layer in self.blocks.chunks(2) {
                let cell = |block: &BlockError| {
                    let mark = if Some(*block) == self.first_bad { " <- first" } else { "" };
                    format!(
                        "{:23} ",
                        format!("{} ({}){mark}", times(block.own), times(block.total))
                    )
                };
                let cells: String = layer.iter().map(cell).collect();
                lines.push(format!("{:>5}  {}", layer[0].layer, cells.trim_end()));
            }
            lines.push(self.method());
        }
        lines.join("\n") + "\n"
    }
}

/// "1.4x", or "NaN" for values that are not finite.
pub fn times(ratio: f32) -> String {
    if ratio < band::LARGEST { words::times(ratio) + "x" } else { "NaN".into() }
}

fn blame(first: BlockError) -> String {
    let BlockError { layer, block, own, .. } = first;
    let what = if own < band::LARGEST {
        format!("its error is {} times what rounding costs", words::times(own))
    } else {
        "it gives NaN or infinite values".into()
    };
    let input = match (layer, block) {
        (0, Block::Attention) => " A wrong token, position or embedding would show here too.",
        _ => "",
    };
    format!("The first bad block is the {} of layer {layer}: {what}.{input}", block.name())
}
