//! Names what is wrong with a sampler, from its draws and from which rows it hits.

use super::pattern::Match;
use crate::data::{Flag, Measured, Mistake, Row, Sampling, Sign, Timeline};
use crate::judge::draws::{self, Flaw};
use crate::reference::fault::{Kind, kinds};
use crate::support::words;

/// The log-likelihood ratio by which a flaw must beat a sound sampler, and any other kind.
const CONVINCING: f32 = 8.0;
const LEAD: f32 = 3.0;

pub fn cause(rows: &[Measured], flags: &[Flag]) -> Option<Match> {
    let time = Timeline(rows);
    let has_unlike_mates = |flag: &Flag| {
        let settings = |row: usize| Sampling { seed: 0, ..time.row(row).sampling };
        let beside = (1..=flag.onset.max(1)).flat_map(|step| time.beside(flag.row, step));
        beside.map(settings).any(|other| other != settings(flag.row))
    };
    let follows_an_end = |flag: &Flag| !time.ended_before(flag.row, flag.onset + 1).is_empty();
    let forbidden = flags.iter().filter(|flag| rows[flag.row].steps[flag.onset].forbidden).count();
    let is_greedy = |flag: &Flag| time.row(flag.row).sampling.is_greedy();
    // The same slots, in a batch whose rows all have one setting.
    let has_clean_batch = || {
        let is_alike = |row: usize| !has_unlike_mates(&Flag::new(row, Sign::Picks, 1));
        let is_in_place =
            |own: &Row, other: &Row| (own.batch, own.slot) == (other.batch, other.slot);
        let first = time.row(flags[0].row);
        (0..rows.len()).any(|row| is_in_place(first, time.row(row)) && is_alike(row))
    };
    if let found @ Some(_) = of_draws(rows, flags) {
        found
    } else if flags.iter().all(|flag| has_unlike_mates(flag) && follows_an_end(flag)) {
        let evidence = "Picks go wrong only after a row has ended, and only beside rows with \
            other sampling settings.";
        Some(Match::over(flags.len(), kinds::sampler_row_state::KIND, evidence))
    } else if flags.iter().all(has_unlike_mates) && flags.iter().any(is_greedy) && has_clean_batch()
    {
        let evidence = "Picks go wrong only beside rows with other sampling settings, and batches \
            of one setting are clean.";
        Some(Match::over(flags.len(), kinds::sampler_row_state::KIND, evidence))
    } else if 10 * forbidden < 9 * flags.len() {
        None
    } else if flags.iter().any(is_greedy) {
        let evidence = "The token is one that the device's own logits rule out.";
        Some(Match::sure(kinds::sampler_pick::KIND, evidence))
    } else {
        let evidence = "The token is one that the row's top-k or top-p rules out.";
        Some(Match::guess(kinds::sampler_pick::KIND, evidence))
    }
}

/// The flaw that explains the draws best, where only sampled rows are wrong.
pub fn of_draws(rows: &[Measured], flags: &[Flag]) -> Option<Match> {
    if flags.iter().any(|flag| rows[flag.row].row.sampling.is_greedy()) {
        return None;
    }
    let rivals = draws::explanations(rows);
    // A mistake of no listed kind can be nearly the same as one that is listed.
    let near_best = rivals.iter().take_while(|it| it.evidence > rivals[0].evidence - LEAD);
    let mut named = near_best.filter_map(|rival| Some((rival, named(rival.flaw)?)));
    let (best, (kind, what)) = named.next().filter(|(rival, _)| rival.evidence > CONVINCING)?;
    let count = best.rows().count();
    let evidence = format!("The draws of {} are those of {what}.", words::count(count, "row"));
    // Without its own logits, only clean greedy rows show that the device's model is right.
    let has_control = flags.iter().all(|flag| flag.sign == Sign::Picks)
        || matches!(best.flaw, Flaw::Stuck | Flaw::Shared)
        || rows.iter().any(|row| row.row.sampling.is_greedy());
    Some(match has_control && named.all(|(_, (other, _))| other == kind) {
        true => Match::over(count, kind, evidence),
        false => Match::guess(kind, evidence),
    })
}

fn named(flaw: Flaw) -> Option<(Kind, &'static str)> {
    Some(match flaw {
        Flaw::Stuck => (kinds::rng_stuck::KIND, "one random number that never changes"),
        Flaw::Reseeded => (kinds::rng_reseeded::KIND, "the same randomness at every step"),
        Flaw::Shared => (kinds::rng_shared::KIND, "the same randomness in every row"),
        Flaw::Settings(Mistake::TemperatureOne) => {
            (kinds::temperature_ignored::KIND, "temperature 1")
        }
        Flaw::Settings(Mistake::Greedy) => (kinds::temperature_ignored::KIND, "greedy decoding"),
        Flaw::Settings(Mistake::NoTopK) => (kinds::top_k_ignored::KIND, "sampling without top-k"),
        Flaw::Settings(Mistake::NoTopP) => (kinds::top_p_ignored::KIND, "sampling without top-p"),
        Flaw::Uneven | Flaw::Settings(Mistake::Hotter | Mistake::Colder) => return None,
    })
}
