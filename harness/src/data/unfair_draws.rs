//! Which tokens of a sampled row speak against its sampler. This only illustrates a finding: the
//! test is in `judge/draws.rs`.

use crate::data::{Draw, Measured};

/// The share of a row's draws that one random number must explain.
const STUCK_SHARE: f32 = 0.9;
/// Those draws must also be this unlikely together, in nats. A sharp distribution fits any number.
const STUCK_SURPRISE: f32 = 10.0;
/// The share of the probability that counts as a distribution's tail.
const TAIL: f32 = 0.05;
const BY_RANK: usize = 1;

pub struct UnfairDraws {
    pub steps: Vec<usize>,
    /// Indexes [`Draw::starts`]: the order of the tokens in which the flaw shows.
    pub order: usize,
    /// What is wrong with those steps, as a clause.
    pub reason: String,
}

impl UnfairDraws {
    /// None if the row's own draws look fair. They may still be unfair beside other rows'.
    pub fn of(row: &Measured) -> Option<Self> {
        let steps = row.steps.iter().take(row.row.steps()).enumerate();
        let draws = Vec::from_iter(steps.filter_map(|(at, it)| Some((at, it.draw.as_deref()?))));
        let found = |order, test: &dyn Fn(&Draw) -> bool, what: &str| {
            let steps = Vec::from_iter(draws.iter().filter(|it| test(it.1)).map(|it| it.0));
            let reason = format!("{} of {} draws {what}", steps.len(), draws.len());
            Self { steps, order, reason }
        };
        let stuck = |order: usize| {
            let number = shared_number(&draws, order)?;
            let what = match draws.iter().all(|it| it.1.starts[BY_RANK] == 0.0) {
                true => "gave the likeliest token".into(),
                false => format!("fit one and the same random number, about {number:.2}"),
            };
            Some(found(order, &|draw| fits(draw, order, number), &what))
        };
        let ruled_out =
            found(BY_RANK, &|it| it.chance == 0.0, "gave a token that the row's settings rule out");
        let expected = TAIL * draws.len() as f32;
        let what =
            format!("fell in the least likely 5%, where about {expected:.1} would by chance");
        let in_tail = found(BY_RANK, &|it| it.starts[BY_RANK] >= 1.0 - TAIL, &what);
        (Some(ruled_out).filter(|it| !it.steps.is_empty()))
            .or_else(|| stuck(BY_RANK).or_else(|| stuck(0)))
            .or(Some(in_tail).filter(|it| it.steps.len() as f32 > 2.0 * expected))
    }
}

/// Whether inverting the distribution at `number` gives the draw's token.
fn fits(draw: &Draw, order: usize, number: f32) -> bool {
    (0.0..=draw.chance).contains(&(number - draw.starts[order]))
}

fn shared_number(draws: &[(usize, &Draw)], order: usize) -> Option<f32> {
    // The narrowest draw places the number best.
    let narrowest = draws.iter().map(|it| it.1).min_by(|a, b| a.chance.total_cmp(&b.chance))?;
    let number = narrowest.starts[order] + narrowest.chance / 2.0;
    let fitting = || draws.iter().map(|it| it.1).filter(|draw| fits(draw, order, number));
    let surprise: f32 = fitting().map(|draw| -draw.chance.ln()).sum();
    let is_shared = fitting().count() as f32 >= STUCK_SHARE * draws.len() as f32;
    (is_shared && surprise + narrowest.chance.ln() > STUCK_SURPRISE).then_some(number)
}
