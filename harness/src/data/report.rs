//! `report.json`: the verdict on one run.

use std::path::Path;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data::{
    BatchFailure, Comparison, Covered, Description, Finding, Harm, History, Layers, Measured,
    ModelId, Recipe, Repeatability, Step, Verdict, upgrade,
};
use crate::support::{Result, files, words};

/// Fields are only ever added.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Report {
    pub(crate) schema: u32,
    pub verdict: Verdict,
    pub summary: String,
    pub findings: Vec<Finding>,
    /// Where the backend was missing, failed to compile, crashed or hung.
    pub(crate) errors: Vec<BatchFailure>,
    pub not_checked: Vec<String>,
    /// Null where no row ran.
    #[serde(default)]
    pub(crate) covered: Option<Covered>,
    /// Null unless a batch ran more than once.
    #[serde(default)]
    pub(crate) repeatability: Option<Repeatability>,
    /// What was assumed, and what deserves attention without changing the verdict.
    #[serde(default)]
    pub notes: Vec<String>,
    /// Given with a pass that compared logits.
    pub(crate) sensitivity: Option<Sensitivity>,
    /// The accepted run's `level`, where the run was held to one.
    #[serde(default)]
    pub(crate) baseline: Option<f32>,
    /// That run, and how this one was held to it.
    #[serde(default)]
    pub(crate) acceptance: Option<Acceptance>,
    /// What the device's error does to the model. Null without full logits, or if any are NaN.
    #[serde(default)]
    pub(crate) quality: Option<Quality>,
    /// What its numerics alone would do.
    #[serde(default)]
    pub(crate) quality_of_numerics: Option<Quality>,
    /// Hashes of the forced pass's tokens and of its logits, joined by a hyphen.
    #[serde(default)]
    pub(crate) forced_digest: Option<String>,
    pub(crate) false_alarm_rate: f64,
    pub(crate) batches: Vec<BatchSummary>,
    pub(crate) examples: Vec<Example>,
    /// For each finding that `logitdiff layers` has looked into.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) layers: Vec<Layers>,
    /// Where the run was added to one with `--history`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) history: Option<History>,
    pub(crate) scenario: String,
    /// As given to `--label`.
    #[serde(default)]
    pub(crate) label: Option<String>,
    pub(crate) model: ModelId,
    /// What the device claims.
    pub(crate) precision: Recipe,
    /// The same, with what the backend or the checkpoint adds. The twin follows this.
    #[serde(default)]
    pub(crate) numerics: Option<Recipe>,
    pub(crate) backend: Description,
    /// What gave the right logits: `candle`, `transformers`, `exec`, or `recording` for `--against`.
    #[serde(default = "Description::of_candle")]
    pub(crate) reference: Description,
    /// Given with `--against`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) comparison: Option<Comparison>,
    /// Repeats the run.
    pub(crate) command: String,
    /// The version that recorded the run.
    pub(crate) logitdiff: String,
    pub(crate) started: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BatchSummary {
    pub batch: usize,
    pub verdict: Verdict,
    pub rows: usize,
    pub steps: usize,
    /// The typical error, as a multiple of what rounding alone costs. Null without logits.
    pub level: Option<f32>,
    /// The highest healthy `level`. A run fails once its steps show beyond chance that it is above.
    #[serde(default)]
    pub limit: Option<f32>,
    /// Where the device gave one log-probability for each token: how far those are from the reference's,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub logprobs: Option<Mismatch>,
    /// and how far the numerics alone would put them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub logprobs_of_numerics: Option<Mismatch>,
    /// Greedy tokens that differ from the reference's by a near-tie.
    pub harmless_flips: usize,
    pub slots: Vec<SlotSummary>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SlotSummary {
    pub rows: usize,
    pub flagged: usize,
    /// The earliest among the flagged rows.
    pub onset: Option<usize>,
}

impl BatchSummary {
    pub fn flagged(&self) -> usize {
        self.slots.iter().map(|slot| slot.flagged).sum()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Acceptance {
    /// Null where the accepted run had passed.
    pub reason: Option<String>,
    pub started: String,
    /// Rows with the accepted run's tokens throughout.
    pub rows_held_to_outputs: usize,
    pub rows_held_to_level: usize,
    /// Of the forced pass. Null where the two runs forced other tokens, or none.
    pub bit_identical: Option<bool>,
}

impl Acceptance {
    /// False for the usual night: held to a run that passed, with the same bits or nothing to compare.
    pub fn is_notable(&self) -> bool {
        self.reason.is_some() || self.bit_identical == Some(false)
    }
}

impl std::fmt::Display for Acceptance {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let day = self.started.split('T').next().unwrap_or_default();
        let reason = self.reason.as_ref().map_or_else(String::new, |it| format!(" ({it})"));
        let bits = match self.bit_identical {
            Some(true) => ". The forced pass is bit-identical to it",
            Some(false) => ". The forced pass is not bit-identical to it",
            None => "",
        };
        write!(
            f,
            "Held to the accepted run of {day}{reason}: {} to its outputs, and {} to its level{bits}",
            words::count(self.rows_held_to_outputs, "row"),
            self.rows_held_to_level
        )
    }
}

/// Against the reference, over all steps.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Quality {
    /// The mean, in nats.
    pub kl: f32,
    /// The share of steps with the same best token.
    pub top1_agreement: f32,
    /// On the forced text. Without a forced pass, its expected value on the reference's own text.
    pub perplexity_ratio: f32,
}

impl Quality {
    pub fn of(rows: &[Measured], side: fn(&Step) -> Option<Harm>) -> Option<Self> {
        let mean = |only_forced: bool, term: fn(Harm) -> f32| {
            let rows = rows.iter().filter(|row| !only_forced || row.row.forced.is_some());
            let terms = rows.flat_map(|row| &row.steps).filter_map(side).map(term);
            let (count, sum) =
                terms.fold((0.0, 0.0), |(count, sum), it| (count + 1.0, sum + f64::from(it)));
            (count > 0.0).then(|| (sum / count) as f32)
        };
        let kl = mean(false, |harm| harm.kl)?;
        Some(Self {
            kl,
            top1_agreement: mean(false, |harm| harm.agrees.into())?,
            perplexity_ratio: mean(true, |harm| harm.loss).unwrap_or(kl).min(80.0).exp(),
        })
    }

    /// Such a model no longer says what the reference would.
    pub fn is_ruinous(&self) -> bool {
        self.kl > 0.5 || self.top1_agreement < 0.5
    }
}

impl std::fmt::Display for Quality {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { kl, top1_agreement, perplexity_ratio } = self;
        let (kl, percent) = (words::small(*kl), 100.0 * top1_agreement);
        write!(f, "KL {kl}, top-1 agreement {percent:.1}%, perplexity {perplexity_ratio:.3}x")
    }
}

/// Means over tokens, where d is the reference's log-probability less the device's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Mismatch {
    /// Of |d|.
    pub mean_abs: f32,
    /// Of exp(d) - d - 1, which estimates the KL divergence if the tokens were sampled.
    pub k3: f32,
}

impl Mismatch {
    /// The device's and the twin's.
    pub fn of<'a>(steps: impl Iterator<Item = &'a Step>) -> [Option<Self>; 2] {
        let all = Vec::from_iter(steps.filter_map(|step| step.mismatch));
        let mean = |side: usize, term: fn(f64) -> f64| {
            (all.iter().map(|it| term(it[side].into())).sum::<f64>() / all.len() as f64) as f32
        };
        let of_side = |side| Self {
            mean_abs: mean(side, f64::abs),
            k3: mean(side, |d| d.min(80.0).exp_m1() - d.min(80.0)),
        };
        [0, 1].map(|side| (!all.is_empty()).then(|| of_side(side)))
    }
}

impl std::fmt::Display for Mismatch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "mean |d| {:.1e}, k3 {:.1e}", self.mean_abs, self.k3)
    }
}

/// A flagged row's text, split at its onset.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Example {
    /// An index into `findings`.
    pub finding: usize,
    /// Matches `row` in one of that finding's rows.
    pub row: usize,
    /// The prompt and what followed it, up to the onset.
    pub before: String,
    /// From the onset on. In a forced row these are each side's picks on the forced text.
    pub device: String,
    pub reference: String,
    /// The device's text is a random draw, so it may differ even where the device is right.
    #[serde(default)]
    pub sampled: bool,
}

impl Report {
    pub(crate) const SCHEMA: u32 = 1;

    pub(crate) fn read(path: &Path) -> Result<Self> {
        let mut json = files::read_versioned(path, Self::SCHEMA)?;
        upgrade::report(&mut json);
        serde_json::from_value(json).map_err(|error| files::damaged(path, &error))
    }

    /// The run passes only because its findings are listed.
    pub(crate) fn passes_as_known(&self) -> bool {
        self.verdict == Verdict::Pass && !self.findings.is_empty()
    }

    pub(crate) fn has_logits(&self) -> bool {
        self.batches.iter().any(|batch| batch.level.is_some())
    }

    /// Whether two recordings differ at this batch size, with nothing to say if that is rounding.
    pub(crate) fn is_unsettled(&self, batch: usize) -> bool {
        self.comparison
            .iter()
            .flat_map(|it| &it.batches)
            .any(|it| it.batch == batch && it.unsettled)
    }

    pub(crate) fn layers_of(&self, finding: usize) -> Option<&Layers> {
        self.layers.iter().find(|layers| layers.finding == finding)
    }
}

/// How large a fault could have gone unseen, as multiples of what rounding alone costs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Sensitivity {
    pub in_every_row: f32,
    pub in_one_row: f32,
    pub in_one_step: f32,
    /// What rounding alone typically costs, in logits (root mean square).
    pub noise: f32,
}
