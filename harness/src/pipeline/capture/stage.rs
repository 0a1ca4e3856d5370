//! Where in its sampler a log's server takes log-probabilities. No reply says, and servers differ
//! even by their settings, so the first steps of a few rows decide.

use super::Reading;
use super::reply_row::Candidate;
use crate::data::{Sampling, Scores, Stage};
use crate::reference::decoder::Sequence;
use crate::support::Result;

const ROWS: usize = 8;
const STEPS: usize = 24;
/// No one step counts for more, in nats.
const LARGEST_MISFIT: f32 = 1.0;
/// A temperature that was not stated must leave at most this share of the misfit.
const EXPLAINED: f32 = 1.0 / 3.0;

/// The reference's logits beside the scores, in the rows with the plainest settings and shortest prompts.
struct Sample<'c>(Vec<(&'c Candidate, Vec<Vec<f32>>)>);

impl<'c> Sample<'c> {
    fn take(
        all: &'c [Candidate],
        wanted: impl Fn(&Candidate) -> bool,
        reading: &Reading,
    ) -> Result<Self> {
        let mut chosen = Vec::from_iter(all.iter().filter(|it| it.has_scores() && wanted(it)));
        chosen.sort_by_key(|it| (!it.sampler.spares(Stage::Filtered), it.row.prompt_tokens.len()));
        chosen.truncate(ROWS);
        let context = |it: &&Candidate| {
            let fed = it.row.tokens.iter().take(it.scores.len().min(STEPS) - 1);
            let known = fed.take_while(|&&id| (id as usize) < reading.vocabulary.size);
            Vec::from_iter(it.row.prompt_tokens.iter().chain(known).copied())
        };
        let contexts = Vec::from_iter(chosen.iter().map(context));
        let rows = chosen.iter().zip(&contexts);
        let rows = Vec::from_iter(
            rows.map(|(it, tokens)| Sequence { tokens, prompt_len: it.row.prompt_tokens.len() }),
        );
        let expected = if rows.is_empty() { Vec::new() } else { (reading.reference)(&rows)? };
        Ok(Self(chosen.into_iter().zip(expected).collect()))
    }

    fn misfit(&self, under: impl Fn(&Candidate) -> Sampling) -> f32 {
        let of_row = |(it, expected): &(&Candidate, Vec<Vec<f32>>)| {
            let steps = it.scores.iter().zip(expected);
            steps
                .map(|(scores, logits)| misfit(scores, logits, under(it)).min(LARGEST_MISFIT))
                .sum::<f32>()
        };
        self.0.iter().map(of_row).sum()
    }
}

/// The mean error of scores that are read as taken under `settings`.
fn misfit(scores: &Scores, logits: &[f32], settings: Sampling) -> f32 {
    let top = match *scores {
        Scores::Top(ref top) => top,
        Scores::Logprob { id, value, .. } if (id as usize) < logits.len() => {
            return (value - settings.logprob(logits, id as usize)).abs();
        }
        _ => return 0.0,
    };
    let error =
        |&(id, value): &(u32, f32)| Some(value - logits.get(id as usize)? / settings.temperature);
    let errors = Vec::from_iter(top.iter().filter_map(error));
    let mean = errors.iter().sum::<f32>() / errors.len() as f32;
    errors.iter().map(|error| (error - mean).abs()).sum::<f32>() / errors.len() as f32
}

/// Raw, unless the rows that would show another stage do.
pub fn find(all: &[Candidate], reading: &mut Reading) -> Result<Stage> {
    let shows = |it: &Candidate| {
        let (sampler, differs) =
            (&it.sampler, |stage: Stage| stage.of(it.sampler.settings) != Sampling::PLAIN);
        it.may_be_processed
            && sampler.knows_temperature
            && sampler.spares(Stage::Raw)
            && Stage::ALL.into_iter().any(differs)
    };
    let sample = Sample::take(all, shows, reading)?;
    let misfits =
        Stage::ALL.map(|stage| (stage, sample.misfit(|it| stage.of(it.sampler.settings))));
    let stage =
        misfits.into_iter().min_by(|a, b| a.1.total_cmp(&b.1)).map_or(Stage::Raw, |it| it.0);
    if stage != Stage::Raw {
        let filters = if stage == Stage::Filtered { ", top-k and top-p" } else { "" };
        reading.note(format!("the log-probabilities come after the temperature{filters}"));
    }
    Ok(stage)
}

/// The temperature that the scores of rows without one have plainly been divided by.
pub fn unstated_temperature(all: &[Candidate], reading: &Reading) -> Result<Option<f32>> {
    let is_unstated = |it: &Candidate| it.may_be_processed && !it.sampler.knows_temperature;
    let sample = Sample::take(all, is_unstated, reading)?;
    let misfit = |temperature| sample.misfit(|_| Sampling { temperature, ..Sampling::PLAIN });
    let round = (2..=40u8).map(|twentieths| f32::from(twentieths) / 20.0);
    let best = round.map(|it| (it, misfit(it))).min_by(|a, b| a.1.total_cmp(&b.1));
    Ok(best.filter(|&(_, left)| left < EXPLAINED * misfit(1.0)).map(|(temperature, _)| temperature))
}
