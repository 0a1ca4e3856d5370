//! Where a fault lies: the steps whose features meet every one of a few terms.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Where two features describe a fault equally well, the earlier one is used.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Feature {
    Batch,
    Slot,
    Step,
    /// The unpadded prompt length plus the step.
    Position,
    /// How many pads the prompt had.
    Padding,
    /// How many end-of-text and pad ids the prompt holds.
    SpecialTokens,
    PromptLength,
    /// How many rows were running.
    Live,
    /// 1 if the row samples, and 0 if it is greedy.
    Sampled,
    Pass,
    /// 1 if an earlier row used the slot.
    ReusedSlot,
    /// From 1. A later turn's prompt starts with an earlier row's prompt and output.
    Turn,
    /// How many of the prompt's first tokens an earlier row had too.
    SharedPrefix,
    Workload,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum FeatureValue {
    Number(usize),
    /// Of a workload or a pass.
    Name(String),
}

/// Has `in`, or `from` and/or `to`, which are inclusive, or `every` with `offset`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Term {
    #[serde(rename = "in", skip_serializing_if = "Option::is_none")]
    pub among: Option<Vec<FeatureValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub every: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<usize>,
}

/// With no term, every step of every row.
pub type Region = BTreeMap<Feature, Term>;

impl Feature {
    pub(crate) const ALL: [Self; 14] = [
        Self::Batch,
        Self::Slot,
        Self::Step,
        Self::Position,
        Self::Padding,
        Self::SpecialTokens,
        Self::PromptLength,
        Self::Live,
        Self::Sampled,
        Self::Pass,
        Self::ReusedSlot,
        Self::Turn,
        Self::SharedPrefix,
        Self::Workload,
    ];

    pub(crate) fn changes_along_a_row(self) -> bool {
        matches!(self, Self::Step | Self::Position | Self::Live)
    }
}

impl Term {
    pub(crate) fn among(numbers: impl IntoIterator<Item = usize>) -> Self {
        Self {
            among: Some(numbers.into_iter().map(FeatureValue::Number).collect()),
            ..Self::default()
        }
    }

    pub(crate) fn range(from: Option<usize>, to: Option<usize>) -> Self {
        Self { from, to, ..Self::default() }
    }

    pub fn holds(&self, value: &FeatureValue) -> bool {
        let is_in_range = |number: usize| {
            self.from.is_none_or(|from| number >= from)
                && self.to.is_none_or(|to| number <= to)
                && self
                    .every
                    .is_none_or(|every| number.checked_rem(every) == self.offset.or(Some(0)))
        };
        self.among.as_ref().is_none_or(|values| values.contains(value))
            && !matches!(value, FeatureValue::Number(number) if !is_in_range(*number))
    }
}
