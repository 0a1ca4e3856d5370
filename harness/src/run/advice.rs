//! Advice that depends on how a run was made, which the search for a cause must not know.

use super::Manifest;
use crate::cause::NARROW_IT_DOWN;
use crate::fault::Kind;
use crate::stats::Measured;
use crate::verdict::Finding;

const CHECK_THE_CLAIM: &str = "First check that --model and --dtype are what the device ran.";
const DECLARE_SAMPLING: &str = "The tokens were judged as greedy: if they were sampled, give --temperature, --top-k and --top-p.";
const RUN_THE_BACKEND: &str = "A capture cannot be run again. After `logitdiff run` on the backend, `layers` and `shrink` can narrow it down.";

pub fn adapt(finding: &mut Finding, rows: &[Measured], manifest: &Manifest) {
    let is_capture = manifest.backend.name == "capture";
    let is_open = finding.advice.as_deref() == Some(NARROW_IT_DOWN);
    let is_everywhere =
        finding.rows.len() == rows.len() && finding.rows.iter().all(|row| row.step == 0);
    let is_about_picks = finding.cause == Some(Kind::SamplerPick.to_string())
        || is_open && crate::judge::level(rows).is_none();
    let is_greedy = rows.iter().all(|row| row.row.sampling.is_greedy());
    let parts = [
        (is_capture && is_greedy && is_about_picks).then_some(DECLARE_SAMPLING),
        (is_open && is_everywhere).then_some(CHECK_THE_CLAIM),
        if is_capture && is_open { Some(RUN_THE_BACKEND) } else { finding.advice.as_deref() },
    ];
    let advice = parts.into_iter().flatten().collect::<Vec<_>>().join(" ");
    finding.advice = (!advice.is_empty()).then_some(advice);
}
