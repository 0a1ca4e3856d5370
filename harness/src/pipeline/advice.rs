//! Advice that depends on how a run was made. It is kept apart from the search for a cause, which
//! must not know that.

use crate::data::{Description, Manifest, Measured, Scope, Sign, level};
use crate::judge::Case;
use crate::reference::fault::kinds::sampler_pick;

const CHECK_THE_CLAIM: &str = "First check that --model and --dtype are what the device ran.";
const DECLARE_SAMPLING: &str = "The tokens were judged as greedy: if they were sampled, give --temperature, --top-k and --top-p.";
const DECLARE_IT: &str =
    "A device that is known to quantise can be declared: see `logitdiff numerics`.";

pub fn of(case: &Case, rows: &[Measured], manifest: &Manifest, reference: &str) -> Option<String> {
    let (is_capture, advice) =
        (manifest.backend.name == "capture", case.diagnosis.advice.as_deref());
    let is_open = case.is_in_forward_pass() && advice.is_none();
    let is_unplaced = is_open && case.diagnosis.location.is_none();
    let is_everywhere =
        case.flags().len() == rows.len() && case.flags().iter().all(|flag| flag.onset == 0);
    let is_about_picks =
        case.diagnosis.cause == Some(sampler_pick::KIND.name) || is_open && level(rows).is_none();
    // `layers` follows wrong logits through our own decoder.
    let has_layers =
        reference == "candle" && case.flags().iter().any(|flag| flag.sign != Sign::Tokens);
    let is_greedy = rows.iter().all(|row| row.row.sampling.is_greedy());
    let parts = [
        (is_capture && is_greedy && is_about_picks).then_some(DECLARE_SAMPLING),
        (is_unplaced && is_everywhere).then_some(CHECK_THE_CLAIM),
        advice.or(is_open.then(|| how_to_narrow_down(&manifest.backend, has_layers))),
        (is_unplaced && case.flags()[0].scope == Scope::Uniform).then_some(DECLARE_IT),
    ];
    Some(parts.into_iter().flatten().collect::<Vec<_>>().join(" "))
        .filter(|advice| !advice.is_empty())
}

/// Names only the commands that work on this kind of run.
fn how_to_narrow_down(backend: &Description, has_layers: bool) -> &'static str {
    let is_nxdi = backend.facts.get("stack").is_some_and(|stack| stack == "nxdi");
    match &*backend.name {
        "capture" => {
            "A capture cannot be run again. Check the backend itself with `logitdiff run`, and \
             `logitdiff shrink` can then find the smallest case."
        }
        _ if backend.facts.contains_key("in_process") => {
            "Make the engine a worker with `logitdiff.serve`, and check it with `logitdiff run \
             --backend exec`; `logitdiff shrink` can then find the smallest case."
        }
        name if has_layers && (is_nxdi || ["sim", "transformers"].contains(&name)) => {
            "Run `logitdiff layers` on this run to find the first bad layer, and `logitdiff shrink` \
             for the smallest case."
        }
        "exec" if has_layers => {
            "Run `logitdiff shrink` on this run to find the smallest case. If the worker gives \
             hidden states, `logitdiff layers` finds the first bad layer."
        }
        _ => "Run `logitdiff shrink` on this run to find the smallest case.",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layers_is_advised_only_where_it_can_run() {
        let advises_layers = |name: &str, fact: (&str, &str), has_layers| {
            let facts = [(fact.0.into(), fact.1.into())].into();
            let backend = Description { name: name.into(), facts, ..Description::default() };
            how_to_narrow_down(&backend, has_layers).contains("layers")
        };
        assert!(advises_layers("transformers", ("", ""), true));
        assert!(advises_layers("neuron", ("stack", "nxdi"), true));
        assert!(!advises_layers("transformers", ("", ""), false));
        assert!(!advises_layers("neuron", ("stack", "tnx"), true));
        assert!(!advises_layers("openai", ("", ""), true));
        assert!(!advises_layers("capture", ("", ""), true));
        assert!(!advises_layers("exec", ("in_process", "Mine"), true));
    }
}
