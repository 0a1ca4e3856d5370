//! Chooses among explanations that all stand, and says only what the best ones have in common.

use super::describe;
use super::edits::{Edited, common_location};
use super::explanation::Explanation;
use super::fit::Fit;
use crate::data::{Outline, layers::Location};
use crate::reference::fault::{Hypothesis, Kind, kinds};
use crate::support::median;

/// Another kind of fault whose loss is within this share of the best leaves the cause open.
const TOO_CLOSE: f32 = 0.1;
/// Differences of loss. An edit must be this much better to displace a known fault,
const BETTER: f32 = 0.1;
/// and to rule another edit out.
const CLEARLY_BETTER: f32 = 0.25;
/// An edit that leaves more than this share of the error may only be like another of its block.
const SHARP: f32 = 0.4;

/// An explanation that the rule has confirmed.
pub struct Standing {
    pub kind: Option<Kind>,
    pub explanation: Explanation,
    /// Those that bear it out.
    pub fits: Vec<Fit>,
    /// On all rows that it was tried on.
    pub loss: f32,
    /// As in [`Confirmation`](super::confirm::Confirmation).
    pub is_rough: bool,
    /// It fits no more than half of the rows that it was tried on.
    pub is_partial: bool,
}

pub struct Found {
    pub kind: Option<Kind>,
    /// None for a place that no replay explains in full.
    pub explanation: Option<Explanation>,
    pub location: Option<Location>,
    pub reason: String,
}

impl Standing {
    /// The error before and after the replay is taken off, as multiples of the twin's.
    fn ratios(&self) -> [f32; 2] {
        [0, 1].map(|side| median(self.fits.iter().map(|fit| fit.ratios[side])).unwrap_or(f32::NAN))
    }

    fn is_striking(&self) -> bool {
        !self.is_rough && self.fits.iter().any(Fit::is_striking)
    }

    pub fn rules_out_rounding(&self) -> bool {
        !self.is_rough && self.fits.iter().any(Fit::leaves_no_doubt)
    }

    pub fn is_key(&self) -> bool {
        self.explanation.edited().is_some_and(|it| it.place.config.is_some())
    }

    /// No edit that is still untried could explain the rows better.
    pub fn is_settled(&self) -> bool {
        let is_no_edit = |it: Hypothesis| {
            !it.changes_prefill()
                || it.involves_others()
                || it.needs_padding()
                || it.is_rounding()
                || it.is_approximate()
        };
        !self.explanation.is_ambiguous() && (self.is_striking() || self.explanation.is(is_no_edit))
    }
}

/// A norm after attention undoes a scale of the values, so what is left of such a fault is ambiguous.
pub fn drop_idle_scales(standing: &mut Vec<Standing>) {
    let ambiguous = standing.iter().filter(|it| it.explanation.is_ambiguous());
    let least = ambiguous.map(|it| it.loss).fold(f32::INFINITY, f32::min);
    standing.retain(|Standing { kind, explanation, loss, .. }| {
        let is_scale =
            *kind == Some(kinds::kv_scale::KIND) && explanation.is(Hypothesis::changes_prefill);
        !is_scale || explanation.is_ambiguous() || loss + CLEARLY_BETTER < least
    });
}

pub fn choose(standing: &[Standing], outline: &Outline) -> Option<Found> {
    // Scaled keys also mimic a stride fault, which is a suspect only where the slots point to it.
    let has_stride = standing.iter().any(|it| it.kind == Some(kinds::row_stride::KIND));
    let all =
        Vec::from_iter(standing.iter().filter(|it| !(has_stride && it.explanation.is_ambiguous())));
    let least = |among: &[&Standing]| among.iter().map(|it| it.loss).fold(f32::INFINITY, f32::min);
    let (mut edits, mut faults): (Vec<&Standing>, Vec<_>) =
        all.iter().partition(|it| it.explanation.edited().is_some());
    faults.sort_by(|a, b| a.loss.total_cmp(&b.loss));
    let (best_edit, best_of_all) = (least(&edits), least(&all));
    edits.retain(|it| it.loss < best_of_all + CLEARLY_BETTER);
    // A kind of layer stands for several settings, so one of those says more where it does as well.
    let key = |it: &Standing| it.explanation.edited().and_then(|it| it.place.config.clone());
    let is_broad = |it: &&Standing| key(it).is_some_and(|key| key.ends_with("layer_types"));
    if edits.iter().any(|it| key(it).is_some() && !is_broad(it)) {
        edits.retain(|it| !is_broad(it));
    }
    let reason =
        |it: &Standing| describe::replay(&it.explanation.words(), it.fits.len(), it.ratios());

    if let Some(best) =
        faults.first().filter(|it| it.loss < best_edit + BETTER && !it.explanation.is_ambiguous())
    {
        let is_rival = |it: &&Standing| {
            it.kind.is_some()
                && it.kind != best.kind
                && it.loss < best.loss + TOO_CLOSE * best.loss.abs()
        };
        edits.retain(|it| it.kind == best.kind);
        return (!all.iter().any(is_rival)).then(|| Found {
            kind: best.kind,
            explanation: Some(best.explanation.clone()),
            location: common_location(outline, &edited(&edits)),
            reason: reason(best),
        });
    }
    // A key of the config accounts for an edit of tensors that does the same.
    let best = edits.iter().find(|it| edited(&[it])[0].place.config.is_some()).or(edits.first())?;
    let (place, [before, after]) = (&best.explanation.edited()?.place, best.ratios());
    if place.config.is_none()
        && (best.is_rough || after > SHARP * before)
        && best.kind != Some(kinds::router_weights::KIND)
    {
        let block = place
            .block
            .as_deref()
            .filter(|_| edited(&edits).iter().all(|it| it.place.block == place.block))?;
        let location = outline.location(format!("The error enters at `{block}`."), Some(block));
        return Some(Found {
            kind: None,
            explanation: None,
            location: Some(location),
            reason: reason(best),
        });
    }
    let is_like_best = |it: &&Standing| it.kind == best.kind || it.kind.is_none();
    Some(Found {
        kind: best.kind.filter(|_| edits.iter().all(is_like_best)),
        explanation: Some(best.explanation.clone()),
        location: Some(common_location(outline, &edited(&edits))?),
        reason: reason(best),
    })
}

fn edited<'s>(edits: &[&'s Standing]) -> Vec<&'s Edited> {
    edits.iter().filter_map(|it| it.explanation.edited()).collect()
}
