//! Advice that depends on how a run was made. It is kept apart from the search for a cause, which
//! must not know that.

use crate::data::{Description, Manifest, Measured, Recipe, Scope, Shown, Sign, level};
use crate::judge::Case;
use crate::reference::fault::kinds::sampler_pick;

const CHECK_THE_CLAIM: &str = "First check that --model and --dtype are what the device ran.";
const DECLARE_SAMPLING: &str = "The tokens were judged as greedy: if they were sampled, give --temperature, --top-k and --top-p.";
const DECLARE_IT: &str =
    "A device that is known to quantise can be declared: see `logitdiff numerics`.";
const RUN_LAYERS: &str = "Run `logitdiff layers` on this run to find where the error enters.";

pub fn of(
    case: &Case,
    rows: &[Measured],
    manifest: &Manifest,
    reference: &str,
    is_gguf: bool,
) -> Option<String> {
    let (is_capture, advice) =
        (manifest.backend.name == "capture", case.diagnosis.advice.as_deref());
    let is_open = case.is_in_forward_pass() && advice.is_none();
    let is_unplaced = is_open && case.diagnosis.location.is_none();
    let is_everywhere =
        case.flags().len() == rows.len() && case.flags().iter().all(|flag| flag.onset == 0);
    let is_about_picks =
        case.diagnosis.cause == Some(sampler_pick::KIND.name) || is_open && level(rows).is_none();
    let has_layers = case.flags().iter().any(|flag| flag.sign != Sign::Tokens)
        && can_follow(&manifest.backend, manifest.numerics(), reference, is_gguf);
    let is_greedy = rows.iter().all(|row| row.row.sampling.is_greedy());
    let parts = [
        (is_capture && is_greedy && is_about_picks).then_some(DECLARE_SAMPLING),
        (is_unplaced && is_everywhere).then_some(CHECK_THE_CLAIM),
        (is_open && has_layers).then_some(RUN_LAYERS),
        advice.or(is_open.then(|| how_to_narrow_down(&manifest.backend))),
        (is_unplaced && case.flags()[0].scope == Scope::Uniform).then_some(DECLARE_IT),
    ];
    Some(parts.into_iter().flatten().collect::<Vec<_>>().join(" "))
        .filter(|advice| !advice.is_empty())
}

/// What is left of `advice` once `layers` has run.
pub fn after_layers(advice: &str, is_placed: bool) -> Option<String> {
    let spent = [RUN_LAYERS, CHECK_THE_CLAIM, DECLARE_IT];
    let spent = spent.iter().take(if is_placed { spent.len() } else { 1 });
    let left = spent.fold(advice.to_owned(), |advice, it| advice.replace(it, ""));
    Some(left.trim().replace("  ", " ")).filter(|advice| !advice.is_empty())
}

/// Whether `layers` can start the backend, and compare what that shows.
fn can_follow(backend: &Description, recipe: Recipe, reference: &str, is_gguf: bool) -> bool {
    let Recipe { dtype, tp, stochastic_rounding, long_rope, .. } = recipe;
    let has_twin = recipe == Recipe { tp, stochastic_rounding, long_rope, ..Recipe::plain(dtype) };
    let is_compared = |shown: &Shown| match shown {
        Shown::HiddenStates => reference == "candle",
        // Only transformers matches tensors, and it does not read GGUF.
        Shown::Tensors => has_twin && reference != "exec" && !is_gguf,
    };
    !backend.facts.contains_key("in_process") && backend.shows.iter().flatten().any(is_compared)
}

/// Names only the commands that work on this kind of run.
fn how_to_narrow_down(backend: &Description) -> &'static str {
    let is_blind = backend.shows.as_ref().is_none_or(|shows| shows.is_empty());
    match &*backend.name {
        "capture" => {
            "A capture cannot be run again. Check the backend itself with `logitdiff run`, and \
             `logitdiff shrink` can then find the smallest case."
        }
        _ if backend.facts.contains_key("in_process") && is_blind => {
            "Set the engine's `module`, or call `logitdiff.tap` on its tensors, and \
             `logitdiff.run` then names the module at fault."
        }
        _ if backend.facts.contains_key("in_process") => {
            "Make the engine a worker with `logitdiff.serve`, and check it with `logitdiff run \
             --backend exec`; `logitdiff shrink` can then find the smallest case."
        }
        _ => "Run `logitdiff shrink` on this run to find the smallest case.",
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::Dtype;

    #[test]
    fn layers_is_advised_only_where_it_can_run() {
        let showing = |shown: &[Shown]| Description {
            shows: Some(shown.iter().copied().collect()),
            ..Description::default()
        };
        let (states, tensors) = (showing(&[Shown::HiddenStates]), showing(&[Shown::Tensors]));
        let plain = Recipe::plain(Dtype::Bf16);
        assert!(can_follow(&states, plain, "candle", false));
        assert!(can_follow(&tensors, plain, "transformers", false));
        assert!(!can_follow(&tensors, plain, "exec", false));
        assert!(!can_follow(&tensors, plain, "candle", true));
        assert!(!can_follow(&showing(&[]), plain, "candle", false));
        assert!(!can_follow(&Description::default(), plain, "candle", false));
        let facts = [("in_process".into(), "Mine".into())].into();
        assert!(!can_follow(&Description { facts, ..tensors }, plain, "candle", false));
    }
}
