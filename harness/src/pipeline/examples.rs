//! Text for a reader: what a flagged row said, beside what the reference says from its onset.

use crate::data::{Example, Finding, FlaggedRow, Measured, Pass};
use crate::model::Model;
use crate::reference::fault::kinds::{chat_template, tokenizer};
use crate::reference::source::Source;
use crate::support::Result;

const ROWS_A_FINDING: usize = 2;
const TOKENS_SHOWN: usize = 20;
/// Each reference token is a pass over all the weights, so a large model gets fewer.
const WEIGHT_BYTES_TO_READ: u64 = 200 << 30;

pub fn choose(
    model: &Model,
    source: Option<&dyn Source>,
    rows: &[Measured],
    findings: &[Finding],
) -> Result<Vec<Example>> {
    examples(model, rows, findings, |_, prefixes| {
        let longest = prefixes.iter().map(Vec::len).max().unwrap_or(0);
        let affordable = (WEIGHT_BYTES_TO_READ / model.weight_bytes().max(1)) as usize;
        let room = model.config.context.saturating_sub(longest);
        let length = TOKENS_SHOWN.min(affordable).min(room).max(1);
        source.map_or(Ok(None), |it| it.generate(prefixes, length))
    })
}

/// As [`choose`], with the old recording's tokens, by row, in place of the reference's.
pub fn of_recordings(
    model: &Model,
    rows: &[Measured],
    old_tokens: &[Vec<u32>],
    findings: &[Finding],
) -> Result<Vec<Example>> {
    let rest = |&(_, row, step): &Onset| old_tokens[row].get(step..).unwrap_or_default().to_vec();
    examples(model, rows, findings, |onsets, _| Ok(Some(onsets.iter().map(rest).collect())))
}

/// The indices of a finding, of one of its rows, and of that row's first wrong step.
type Onset = (usize, usize, usize);

/// `continue_from` gives the other side's tokens from each onset, given the tokens before it.
fn examples(
    model: &Model,
    rows: &[Measured],
    findings: &[Finding],
    continue_from: impl FnOnce(&[Onset], &[Vec<u32>]) -> Result<Option<Vec<Vec<u32>>>>,
) -> Result<Vec<Example>> {
    let decode = |ids: &[u32]| match &model.tokenizer {
        Some(tokenizer) => tokenizer.decode_for_display(ids),
        None => ids.iter().map(|id| format!("[{id}]")).collect(),
    };
    let chosen: Vec<Onset> = (findings.iter().enumerate())
        // Both sides would continue the same prompt here, and the evidence quotes where it differs.
        .filter(|(_, it)| {
            ![chat_template::KIND, tokenizer::KIND]
                .iter()
                .any(|kind| it.cause.as_deref() == Some(kind.name))
        })
        .flat_map(|(index, finding)| {
            clearest(finding, rows).map(move |(row, step)| (index, row, step))
        })
        .collect();
    let known = |id: &u32| (*id as usize) < model.config.vocabulary;
    let prefix = |&(_, row, step): &Onset| {
        let row = &rows[row].row;
        let chosen = row.forced.as_ref().unwrap_or(&row.tokens).iter().take(step);
        row.prompt_tokens.iter().chain(chosen).copied().filter(known).collect::<Vec<u32>>()
    };
    let prefixes: Vec<Vec<u32>> = chosen.iter().map(prefix).collect();
    if chosen.is_empty() {
        return Ok(Vec::new());
    }
    let mut continuations = continue_from(&chosen, &prefixes)?.into_iter().flatten();

    let example = |&(finding, index, step): &Onset, prefix: &[u32], own: Option<Vec<u32>>| {
        let Measured { row, steps, text_damage, overrun, .. } = &rows[index];
        // A forced row has no text of its own, so the two sides' picks on the forced text stand in.
        let picks =
            steps.iter().skip(step).filter_map(|s| s.reference_top.first().map(|top| top.0));
        let own = own.filter(|_| row.pass == Pass::Free);
        let own = own.unwrap_or_else(|| picks.take(TOKENS_SHOWN).collect());
        let before = decode(prefix);
        let device: Vec<u32> = row.tokens.iter().skip(step).take(TOKENS_SHOWN).copied().collect();
        let text = text_damage.filter(|it| it.step == step).and_then(|it| {
            if it.is_streamed { &row.call.streamed_text } else { &row.text }.as_deref()
        });
        let sampled = !row.sampling.is_greedy() && text.is_none() && *overrun != Some(step);
        let (device, own) = match text {
            None if *overrun == Some(step) => (decode(&device), String::new()),
            Some(text) => {
                let intact = decode(&row.tokens[..step]);
                (text.strip_prefix(&intact).unwrap_or(text).to_owned(), decode(&row.tokens[step..]))
            }
            None => {
                // Texts of unequal length would differ even where every token agrees.
                let length = device.len().min(own.len()).max(1);
                let [device, own] = [&device, &own].map(|it| decode(&it[..length.min(it.len())]));
                (device, own)
            }
        };
        Example { finding, row: index, before, device, reference: own, sampled }
    };
    let parts = chosen.iter().zip(&prefixes);
    Ok(parts.map(|(chosen, prefix)| example(chosen, prefix, continuations.next())).collect())
}

/// Free rows with a symptom show a fault best, and short ones cost least.
fn clearest(finding: &Finding, rows: &[Measured]) -> impl Iterator<Item = (usize, usize)> {
    let mut flagged: Vec<(&FlaggedRow, usize)> =
        finding.rows.iter().filter_map(|flagged| Some((flagged, flagged.row?))).collect();
    flagged.sort_by_key(|&(flagged, row)| {
        let differs = rows[row].steps.iter().skip(flagged.step).take(8).any(|step| step.flipped());
        (
            flagged.pass != Some(Pass::Free),
            flagged.symptom.is_none(),
            !differs,
            flagged.position / 128,
        )
    });
    let mut prompts = std::collections::HashSet::new();
    flagged.retain(|(flagged, _)| prompts.insert(&flagged.prompt));
    flagged.into_iter().take(ROWS_A_FINDING).map(|(flagged, row)| (row, flagged.step))
}
