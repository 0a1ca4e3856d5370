//! Tries known faults and edits in rounds, the cheap and likely ones first, until one is settled.

use std::collections::HashSet;

use super::confirm::{Confirmation, Rule};
use super::edits::{Candidate, config, tensors};
use super::explanation::Explanation;
use super::fit::Probe;
use super::pattern::Match;
use super::probes::{Depth, Probes};
use super::replay::Replayer;
use super::survey::Survey;
use super::suspects::{self, Round, Suspect};
use super::trial::{Tally, Trial, most_promising, try_out};
use super::winner::{self, Found, Standing};
use super::{gains, rounding, sizes};
use crate::data::outline::in_any_layer;
use crate::data::{Diagnosis, Flag, Outline, Part, ROUNDING, Scope, Sign, Timeline};
use crate::judge::has_control_by;
use crate::reference::fault::{Hypothesis, Kind, Portion, Stretch, kinds};
use crate::support::{Result, median};

/// Suspects that are tried again in one phase or some layers, and the cosine that they need for it.
const NARROWED: usize = 4;
const PROMISING: f32 = 0.25;
/// A replay that takes away less than half of the error's power suggests nothing.
const SUGGESTIVE_LOSS: f32 = -0.7;
/// The share of the fault's power that gains must explain for several to be fitted together.
const MOSTLY_GAINS: f32 = 0.75;
/// How many of the survey's blocks get their tensors edited at once, and how many in each later turn.
const FIRST_BLOCKS: usize = 2;
const LATER_BLOCKS: usize = 6;
/// A fault on top of another gets a cause of its own from this many times that one's error.
const CLEARLY_ON_TOP: f32 = 2.5;

const KEYS: &str = "edits of the config";
const TENSORS: &str = "edits of tensors";
const GAINS: &str = "gains on modules";

#[derive(Default)]
pub struct Outcome {
    pub found: Option<Found>,
    /// Coarser rounding than was declared, which then stands in place of all else.
    pub numerics: Option<Diagnosis>,
    /// The replay that came nearest, where none is confirmed.
    pub nearest: Option<Match>,
    pub tally: Tally,
}

struct Search<'s, 'a> {
    replayer: &'s mut Replayer<'a>,
    flags: &'s [Flag],
    probes: &'s Probes<'a>,
    outline: &'a Outline,
    rule: Rule<'s, 'a>,
    /// Every row that a suspect may be tried on.
    tried_on: Vec<Probe>,
    maybe_prefill: bool,
    /// Rows that share their config differ, so a key only stands in for what has the same effect.
    doubts_keys: bool,
    is_barely_on_top: bool,
    standing: Vec<Standing>,
    /// Known faults with their best cosine at any step.
    promising: Vec<(f32, Suspect<'s>)>,
    /// The kind that did best on the testing prompts without standing.
    nearest: Option<(Kind, Trial)>,
    /// Once coarser numerics have been tried: those that the error holds, if any.
    numerics: Option<Option<Diagnosis>>,
    tally: Tally,
}

pub fn search(replayer: &mut Replayer, flags: &[Flag]) -> Result<Outcome> {
    let Some(probes) = Probes::new(replayer, flags) else { return Ok(Outcome::default()) };
    let tried_on = [probes.choosing(usize::MAX, Depth::Fit), probes.testing(Depth::Fit)].concat();
    let ratio =
        median(tried_on.iter().flat_map(Probe::faulty).map(|it| (it.power / it.noise).sqrt()));
    let mut search = Search {
        outline: replayer.reference.outline()?,
        maybe_prefill: suspects::maybe_prefill(Timeline(replayer.rows), &tried_on),
        doubts_keys: has_control_by(replayer.rows, flags, |row| row.batch),
        is_barely_on_top: flags[0].scope == Scope::Local && ratio < Some(CLEARLY_ON_TOP),
        rule: Rule::new(&probes, flags[0].scope),
        replayer,
        flags,
        probes: &probes,
        tried_on,
        standing: Vec::new(),
        promising: Vec::new(),
        nearest: None,
        numerics: None,
        tally: Tally::default(),
    };
    let place = search.run()?;
    if place.is_none() && search.is_rounding()? {
        return Ok(Outcome { numerics: search.numerics.flatten(), ..Outcome::default() });
    }
    let is_of_module =
        |it: &Standing| it.explanation.edited().is_some() && !it.is_key() && !it.is_rough;
    if search.doubts_keys && search.standing.iter().any(is_of_module) {
        search.standing.retain(|it| !it.is_key());
    }
    let found = place.or_else(|| winner::choose(&search.standing, search.outline));
    let nearest = if found.is_none() { search.suspicion()? } else { None };
    Ok(Outcome { found, numerics: None, nearest, tally: search.tally })
}

impl<'s, 'a> Search<'s, 'a> {
    /// Fills `standing`. Gives a place, if the error enters at one and no explanation stands.
    fn run(&mut self) -> Result<Option<Found>> {
        self.faults(Round::Usual)?;
        self.keys()?;
        // A fault that is there from the first token of a short prompt is seldom in the cache.
        let is_in_model = !self.probes.is_long && self.tried_on.iter().all(|it| it.onset == 0);
        if (!is_in_model || !self.standing.is_empty()) && self.is_rounding()? {
            return Ok(None);
        }
        // An explanation that fits few rows may only be like the start of a fault that a scan finds.
        if !is_in_model || !self.is_open() {
            if self.probes.is_long {
                self.narrowed(None)?;
            }
            self.scans()?;
        }
        let is_wanted = self.replayer.wants(kinds::weight_mapping::KIND.name)
            && self.flags[0].sign != Sign::NonFinite
            && !self.is_barely_on_top;
        if is_wanted && !self.is_settled() && !self.outline.parts.is_empty() {
            self.replayer.progress.begin("Looking for the module at fault", 0);
            if let Some(survey) = Survey::new(self.replayer, self.probes)? {
                self.tally.tried.insert(GAINS);
                return self.modules(&survey, is_in_model);
            }
            self.tally.untried.insert(GAINS);
        }
        if is_in_model {
            self.scans()?;
        }
        Ok(None)
    }

    /// Starts at the blocks that the survey points to.
    fn modules(&mut self, survey: &Survey<'a>, is_in_model: bool) -> Result<Option<Found>> {
        let blocks = Vec::from_iter(survey.ranking.iter().map(|it| it.0));
        let each_alone = |blocks: &[&'a [Part]]| {
            Vec::from_iter(blocks.iter().copied().flatten().map(|part| vec![part]))
        };
        let (first, rest) = blocks.split_at(FIRST_BLOCKS);
        self.tensors(&each_alone(first), true)?;
        if !self.is_open() && self.is_rounding()? {
            return Ok(None);
        } else if survey.layer().is_some() {
            self.narrowed(survey.layer())?;
        }
        let (outline, mut seen) = (self.outline, HashSet::new());
        let mut kinds = (blocks.iter().filter(|parts| seen.insert(in_any_layer(&parts[0].block))))
            .map(|parts| Vec::from_iter(parts.iter().map(|part| outline.peers(part).collect())));
        // One gain in every layer is plainer than several, and what stands unsettled has it to beat.
        let is_of_gains = survey.explained > MOSTLY_GAINS * self.probes.share_above_noise;
        if is_of_gains || !self.is_open() {
            let mut everywhere = kinds.next().unwrap_or_default();
            let edits = self.standing.iter().filter_map(|it| it.explanation.edited());
            let named =
                Vec::from_iter(edits.filter_map(|it| it.place.tensor.as_deref().map(in_any_layer)));
            let is_named =
                |part: &Part| named.iter().any(|it| it.starts_with(&in_any_layer(&part.name)));
            everywhere.retain(|parts: &Vec<&Part>| named.is_empty() || is_named(parts[0]));
            self.tensors(&everywhere, true)?;
        }
        if is_of_gains && winner::choose(&self.standing, outline).is_none() {
            let several = gains::several(self.replayer, self.probes, survey)?;
            self.edits(GAINS, several.map(Candidate::fixed))?;
        }
        // Rounding is spread over all blocks, and costs more to try than all that came before.
        if self.is_open()
            && let Some(place) = survey.block(self.replayer, &mut self.rule)?
        {
            return Ok(Some(place));
        } else if self.is_rounding()? {
            return Ok(None);
        }
        for everywhere in kinds {
            if self.is_open() {
                self.tensors(&everywhere, true)?;
            }
        }
        if is_in_model {
            self.faults(Round::Scans)?;
            // Large damage points the survey anywhere, but an edit that repeats it is unmistakable.
            for (turn, blocks) in rest.chunks(LATER_BLOCKS).enumerate() {
                if self.is_open() && (turn == 0 || self.probes.is_large) {
                    self.tensors(&each_alone(blocks), turn == 0 || self.probes.is_gross)?;
                }
            }
            self.narrowed(None)?;
        }
        if self.is_open() { survey.kind_of_block(self.replayer, &mut self.rule) } else { Ok(None) }
    }

    /// Under quantised weights a loose match with a fault would be chance, so coarser numerics are
    /// tried unless something leaves next to nothing. They cost more than the first rounds together.
    fn is_rounding(&mut self) -> Result<bool> {
        let is_open = self.flags[0].scope == Scope::Uniform
            && !self.standing.iter().any(Standing::rules_out_rounding);
        if self.numerics.is_none() && is_open && self.replayer.wants(ROUNDING) {
            self.numerics = Some(rounding::recognise(self.replayer, &mut self.rule)?);
        }
        Ok(matches!(self.numerics, Some(Some(_))))
    }

    /// Nothing stands that could be reported.
    fn is_open(&self) -> bool {
        self.standing.iter().all(|it| it.explanation.is_ambiguous())
    }

    fn is_settled(&self) -> bool {
        self.standing.iter().any(|it| it.is_settled() && !(self.doubts_keys && it.is_key()))
    }

    fn scans(&mut self) -> Result<()> {
        self.faults(Round::Scans)?;
        self.narrowed(None)
    }

    fn faults(&mut self, round: Round) -> Result<()> {
        if self.standing.iter().any(|it| !it.explanation.is_ambiguous() && !it.is_partial) {
            return Ok(());
        }
        let (time, mut suspects) = (Timeline(self.replayer.rows), Vec::new());
        if let Some(candle) = self.replayer.reference.candle() {
            suspects =
                suspects::line_up(&candle.model.config, time, self.flags, &self.tried_on, round);
        }
        suspects.extend((round == Round::Usual && self.maybe_prefill).then(Suspect::no_head));
        suspects.retain(|it| self.replayer.wants(it.name));
        if self.flags[0].scope == Scope::Uniform
            && self.tried_on.iter().all(Probe::shows_in_prefill)
        {
            suspects = suspects.into_iter().map(Suspect::in_prefill).collect();
        }
        let rows = if self.probes.is_long { 1 } else { 2 };
        let choosing = self.probes.choosing(rows, Depth::Fit);
        let trials = self.round(&suspects, &choosing)?;
        let starts_right = |trial: &&Trial| {
            let mut own = choosing.iter().zip(&trial.best);
            own.any(|(probe, it)| it.as_ref().is_some_and(|it| probe.starts_like(&it.effect)))
        };
        for trial in sizes::leaders(trials.iter().filter(starts_right), |trial| -trial.closest()) {
            // Unreported padding may be hundreds of tokens, and seldom hits every row alike.
            let is_costly =
                |it| matches!(it, Hypothesis::Padded(..)) && self.flags[0].scope == Scope::Uniform;
            let is_layered =
                |it: Hypothesis| it.is_layered() && !it.is_rounding() && !is_costly(it);
            if trial.closest() >= PROMISING
                && trial.explanation().and_then(Explanation::fault).is_some_and(is_layered)
            {
                let mut suspect = suspects[trial.suspect].clone();
                suspect.sizes = Vec::from_iter(suspect.sizes.first().map(|_| trial.size));
                self.promising.push((trial.closest(), suspect));
            }
        }
        Ok(())
    }

    /// The faults that came closest on some step, each in one `layer`, or else in the prefill
    /// alone and in every part of the model.
    fn narrowed(&mut self, layer: Option<usize>) -> Result<()> {
        let mut promising = if layer.is_some() {
            self.promising.clone()
        } else {
            std::mem::take(&mut self.promising)
        };
        if !self.is_open() || !self.probes.is_plain {
            return Ok(());
        }
        promising.sort_by(|a, b| b.0.total_cmp(&a.0));
        let portions = || {
            [Portion::PrefillOnly]
                .into_iter()
                .chain(Portion::parts(self.outline.layers()))
                .filter(|&it| layer.is_none_or(|layer| it == Portion::Layers(layer, layer)))
        };
        let each = promising
            .iter()
            .take(NARROWED)
            .flat_map(|(_, suspect)| portions().map(|it| suspect.within(it)));
        let suspects = Vec::from_iter(each);
        self.round(&suspects, &self.probes.choosing(1, Depth::Fit)).map(drop)
    }

    /// Once a fault is settled, only the keys that could be its origin.
    fn keys(&mut self) -> Result<()> {
        let settled = self.standing.iter().find(|it| it.is_settled()).map(|it| it.kind);
        let (start, mut suspects) = (self.probes.start(), Vec::new());
        for candidate in config::candidates(self.outline) {
            let kind = (candidate.at)(1.0).kind;
            // A long prefill costs too much for keys that would spoil short rows as well.
            let follows_length =
                [kinds::rope_config::KIND, kinds::window::KIND].map(Some).contains(&kind);
            if settled.is_some_and(|it| it != kind)
                || self.probes.is_long
                    && !follows_length
                    && self.flags.len() < self.replayer.rows.len()
            {
                continue;
            }
            // An error that grows with the position only seems to start late.
            let from_first = self.maybe_prefill;
            // RoPE that changes in mid-row is a kind of its own.
            let is_rope = kind == Some(kinds::rope_config::KIND);
            let starts = move |stretch: Stretch| {
                let late =
                    Some(start(stretch)).filter(|&it| it > 0 && (!is_rope || stretch.onset == 1));
                [from_first.then_some(0), late]
            };
            suspects.push(Suspect::of_edit(kind.map_or(KEYS, |it| it.name), candidate, starts));
        }
        suspects.retain(|it| self.replayer.wants(it.name));
        self.round(&suspects, &self.probes.choosing(1, Depth::Fit)).map(drop)
    }

    /// Each of `modules` is in one layer or in all.
    fn tensors(&mut self, modules: &[Vec<&'a Part>], with_gains: bool) -> Result<()> {
        // A loader's mistake shows at once in the graph that it is in.
        let (outline, is_early) = (self.outline, self.tried_on.iter().any(|it| it.onset <= 1));
        let mistakes = modules
            .iter()
            .filter(|_| is_early || !self.probes.is_plain)
            .flat_map(|parts| tensors::mistakes(outline, parts));
        let gains = modules
            .iter()
            .filter(|_| with_gains)
            .flat_map(|parts| tensors::gains(outline, parts.clone()));
        let candidates = Vec::from_iter(mistakes.chain(gains));
        self.edits(TENSORS, candidates)
    }

    fn edits(
        &mut self,
        name: &'static str,
        candidates: impl IntoIterator<Item = Candidate<'a>>,
    ) -> Result<()> {
        if self.is_settled() {
            return Ok(());
        }
        let start = self.probes.start();
        let suspect = |candidate| {
            Suspect::of_edit(name, candidate, move |stretch| [Some(start(stretch)), None])
        };
        let suspects = Vec::from_iter(candidates.into_iter().map(suspect));
        self.round(&suspects, &self.probes.choosing(1, Depth::Glance)).map(drop)
    }

    /// Chooses a few of `suspects` on `choosing`, and tests those on the other prompts.
    fn round(&mut self, suspects: &[Suspect], choosing: &[Probe]) -> Result<Vec<Trial>> {
        let (replayer, tally) = (&mut *self.replayer, &mut self.tally);
        let mut asked = suspects::first_sizes(suspects);
        if self.probes.is_long {
            asked = most_promising(replayer, suspects, asked, &choosing[0], tally)?;
        }
        let trials = sizes::fit(replayer, suspects, &asked, choosing, tally)?;
        let mut finalists = sizes::finalists(&trials);
        // Among equals, the order of the suspects is the order of preference.
        finalists.sort_by_key(|it| it.suspect);
        let (testing, asked) = (
            self.probes.testing(Depth::Fit),
            Vec::from_iter(finalists.iter().map(|it| it.asked())),
        );
        for (chosen, tested) in
            finalists.into_iter().zip(try_out(replayer, suspects, &asked, &testing, tally)?)
        {
            let Some(explanation) = tested.explanation().or(chosen.explanation()).cloned() else {
                continue;
            };
            let kind =
                suspects[chosen.suspect].kind.or(explanation.edited().and_then(|it| it.kind));
            // What is barely above an uneven fault may be that fault, which many replays are somewhat like.
            if self.is_barely_on_top && kind.is_none_or(|it| Some(it.name) != replayer.beneath) {
                continue;
            }
            let Confirmation { fits, is_rough } =
                self.rule.confirms(replayer, chosen, &tested, &testing)?;
            let is_telling =
                !explanation.is_ambiguous() && !explanation.is(Hypothesis::is_rounding);
            if !fits.is_empty() {
                let [own, other] = [choosing, &testing].map(|it| it.len() as f32);
                let loss = (own * chosen.loss() + other * tested.loss()) / (own + other);
                let explained = chosen.each().chain(tested.each()).filter(|it| it.explains());
                let is_partial = 2 * explained.count() <= choosing.len() + testing.len();
                self.standing.push(Standing {
                    kind,
                    explanation,
                    fits,
                    loss,
                    is_rough,
                    is_partial,
                });
            } else if is_telling
                && tested.loss() < self.nearest.as_ref().map_or(SUGGESTIVE_LOSS, |it| it.1.loss())
            {
                // Part of the error is no sign of one tensor's mistake, but speaks against other kinds.
                let is_of_tensors =
                    explanation.edited().is_some_and(|it| it.place.config.is_none());
                self.nearest = kind.filter(|_| !is_of_tensors).map(|kind| (kind, tested));
            }
        }
        winner::drop_idle_scales(&mut self.standing);
        Ok(trials)
    }

    /// The nearest kind, if it explains more than damage of any kind would.
    fn suspicion(&mut self) -> Result<Option<Match>> {
        let Some((kind, trial)) = self.nearest.take().filter(|_| !self.probes.is_gross) else {
            return Ok(None);
        };
        let testing = self.probes.testing(Depth::Fit);
        let own =
            testing.iter().zip(&trial.best).filter_map(|(probe, it)| Some((probe, it.as_ref()?)));
        if !self.rule.beats_decoys(self.replayer, &Vec::from_iter(own))? {
            return Ok(None);
        }
        let (what, share) = (trial.explanation().map(Explanation::words), 1.0 - trial.loss().exp());
        Ok(what.map(|what| {
            Match::guess(
                kind,
                format!("The reference {what} accounts for {:.0}% of the error.", 100.0 * share),
            )
        }))
    }
}
