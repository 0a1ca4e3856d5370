//! Where in the model a fault lies, and what `layers` found. Add fields; never rename one.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::support::{escape::terminal_line, words};

/// Stands for infinity, which JSON lacks.
pub const LARGEST: f32 = 1e9;

/// Where in the model a fault lies. Names are the checkpoint's, and each is null where it is not known.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Location {
    /// The place in a sentence, with names between backticks.
    pub summary: String,
    /// From 0. Null too where the fault is in every layer, or outside them.
    pub layer: Option<usize>,
    /// Such as `model.layers.12.mlp`. For every layer, `*` stands in place of the number.
    pub module: Option<String>,
    pub tensor: Option<String>,
    /// A key of `config.json`, with dots between nested keys.
    pub config: Option<String>,
    /// The device's own name for the place, where it showed its tensors.
    #[serde(default)]
    pub device_module: Option<String>,
    /// How many layers the model has.
    #[serde(default)]
    pub layers: usize,
    /// The modules of that layer that hold weights, in running order, such as `self_attn.q_proj`.
    #[serde(default)]
    pub modules: Vec<String>,
}

/// What the device's tensors show of one finding.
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
    /// In the order in which they run. Empty without hidden states, or where the fault did not show.
    pub blocks: Vec<BlockError>,
    /// The module at fault, where the device showed its tensors. It becomes the finding's.
    #[serde(default)]
    pub location: Option<Location>,
    /// Every module whose input is right and whose output is not, in running order.
    #[serde(default)]
    pub modules: Vec<WrongModule>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct WrongModule {
    /// As the checkpoint names it.
    pub module: String,
    pub layer: Option<usize>,
    /// The device's name for the wrong tensor, or for the module that made it.
    pub device_module: String,
    /// Its own error, as a multiple of what rounding alone costs there.
    pub ratio: f32,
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
    /// The device's tensors match too few of the reference's to place the fault.
    Unmatched,
}

impl Outcome {
    pub fn is_placed(self) -> bool {
        matches!(self, Self::Found | Self::AfterLayers)
    }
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

/// Which of the rows' steps a measurement is over.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Over {
    /// Those whose logits are wrong.
    #[default]
    Wrong,
    Prefill,
    Onset,
}

impl Block {
    pub fn name(self) -> &'static str {
        if self == Self::Mlp { "MLP" } else { "attention" }
    }
}

impl Layers {
    /// How the blocks were measured, in a sentence.
    pub fn method(&self) -> String {
        let kind = match self.over {
            Over::Wrong => "wrong step",
            Over::Prefill => "prefill",
            Over::Onset => "first wrong step",
        };
        format!(
            "Medians over {} of {} at batch {}, which still showed the fault under capture. \
             A block is bad above {}x.",
            words::count(self.steps, kind),
            words::count(self.rows, "row"),
            self.batch,
            words::times(self.limit)
        )
    }

    pub fn to_text(&self) -> String {
        let summaries = self.location.iter().map(|it| &it.summary).chain([&self.summary]);
        let mut lines: Vec<String> = summaries.map(|text| terminal_line(text)).collect();
        if !self.modules.is_empty() {
            lines.push("\nError / rounding noise of each module whose input is right".into());
            for WrongModule { module, device_module, ratio, .. } in &self.modules {
                let own = (module != device_module).then(|| format!("  ({device_module})"));
                let line = format!("{:>9}  {module}{}", times(*ratio), own.unwrap_or_default());
                lines.push(terminal_line(&line));
            }
        }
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
    if ratio < LARGEST { words::times(ratio) + "x" } else { "NaN".into() }
}
