//! Advice that depends on how a run was made, which the search for a cause crate::judge::Case;
use crate::data::{Manifest, Measured, Scope, level};
use crate::judge::Case;
use crate::reference::fault::kinds::sampler_pick;

const NARROW_IT_DOWN: &str = "Run `logitdiff layers` on this run to find the first bad layer, and `logitdiff shrink` for the smallest case.";
const CHECK_THE_CLAIM: &str = "First check that --model and --dtype are what the device ran.";
const DECLARE_SAMPLING: &str = "The tokens were judged as greedy: if they were sampled, give --temperature, --top-k and --top-p.";
const ACCEPT_IT: &str =
    "If you have checked the device by other means, use `logitdiff golden accept --reason`.";
const RUN_THE_BACKEND: &str = "A capture cannot be run again. After `logitdiff run` on the backend, `layers` and `shrink` can narrow it down.";

pub fn of(case: &Case, rows: &[Measured], manifest: &Manifest) -> Option<String> {
    let (is_capture, advice) =
        (manifest.backend.name == "capture", case.diagnosis.advice.as_deref());
    let is_open = case.is_in_forward_pass() && advice.is_none();
    let is_everywhere =
        case.flags.len() == rows.len() && case.flags.iter().all(|flag| flag.onset == 0);
    let is_about_picks =
        case.diagnosis.cause == Some(sampler_pick::KIND.name) || is_open && level(rows).is_none();
    let is_greedy = rows.iter().all(|row| row.row.sampling.is_greedy());
    let parts = [
        (is_capture && is_greedy && is_about_picks).then_some(DECLARE_SAMPLING),
        (is_open && is_everywhere).then_some(CHECK_THE_CLAIM),
        advice.or(is_open.then_some(if is_capture { RUN_THE_BACKEND } else { NARROW_IT_DOWN })),
        (is_open && case.flags[0].scope == Scope::Uniform).then_some(ACCEPT_IT),
    ];
    Some(parts.into_iter().flatten().collect::<Vec<_>>().join(" "))
        .filter(|advice| !advice.is_empty())
}
