//! One check for each promise that a backend can make.

use super::probe::{
    Finding, PROMPT_LENGTHS, Probe, Problem, STEPS, distance, ensure, pick, scores,
};
use crate::data::{Output, Sampling, Scores, Serving, Shape};

fn need(claimed: bool, what: &'static str) -> Finding {
    if claimed { Ok(()) } else { Err(Problem::Unclaimed(what)) }
}

pub struct Definition {
    pub name: &'static str,
    pub promise: &'static str,
    pub shape: &'static Shape,
    pub run: fn(&mut Probe) -> Finding,
}

const ONE: &Shape = &Shape {
    batch: 1,
    longest_prompt: 12,
    longest_row: 12 + STEPS,
    hidden_states: false,
    forced: true,
    serving: Serving::PLAIN,
};
const FOUR: &Shape = &Shape { batch: 4, serving: CONTINUOUS, ..*ONE };
const CONTINUOUS: Serving = Serving { continuous: true, ..Serving::PLAIN };
const WITH_STATES: &Shape = &Shape { hidden_states: true, ..*ONE };
const IN_ORDER: [(usize, usize); 4] = [(0, 0), (1, 1), (2, 2), (3, 3)];

const fn check(
    name: &'static str,
    shape: &'static Shape,
    run: fn(&mut Probe) -> Finding,
    promise: &'static str,
) -> Definition {
    Definition { name, promise, shape, run }
}

pub const CHECKS: &[Definition] = &[
    check("decode", ONE, decode, "rows decode at batch 1, and depend on their prompts"),
    check("forcing", ONE, forcing, "a step decodes the token that it is fed"),
    check("batch", FOUR, batch, "rows of mixed lengths keep their order and their caches"),
    check("slot-reuse", FOUR, slot_reuse, "a released slot starts afresh"),
    check("partial-batch", FOUR, partial_batch, "rows decode beside idle slots"),
    check("continuous", FOUR, continuous, "rows come and go without disturbing others"),
    check("sampler", FOUR, sampler, "picks follow temperature and top-k"),
    check("hidden-states", WITH_STATES, hidden_states, "every step has two states for each layer"),
];

fn rank(output: &Output) -> usize {
    let (scores, token) = (scores(output), pick(output));
    let own = scores.iter().find(|(id, _)| *id == token).map_or(f32::MIN, |&(_, value)| value);
    scores.iter().filter(|&&(_, value)| value > own).count()
}

fn has_logits(probe: &Probe) -> Finding {
    need(matches!(probe.baselines[0][0].1.scores, Scores::Full(_) | Scores::Top(_)), "logits")
}

fn decode(probe: &mut Probe) -> Finding {
    for prompt in 0..PROMPT_LENGTHS.len() {
        probe.admit(&[(0, prompt)], Sampling::GREEDY)?;
        let mut baseline = Vec::new();
        for step in 0..STEPS {
            if step > 0 {
                probe.step()?;
            }
            let live = &probe.live[&0];
            ensure(rank(&live.output) == 0, || "a greedy pick is not the largest logit".into())?;
            baseline.push((live.fed.clone(), live.output.clone()));
        }
        probe.baselines.push(baseline);
        probe.release_all()?;
    }
    let differs = |step: usize| {
        let [first, rest @ ..] = &probe.baselines[..] else { return false };
        let first = &first[step].1;
        !matches!(first.scores, Scores::Full(_) | Scores::Top(_))
            || rest.iter().any(|row| distance(&row[step].1, first) > 0.0)
    };
    match (0..STEPS).find(|&step| !differs(step)) {
        Some(step) => Err(Problem::Broken(format!("every prompt has the same step {step}"))),
        None => Ok(()),
    }
}

fn forcing(probe: &mut Probe) -> Finding {
    need(probe.claims.forcing, "forcing")?;
    has_logits(probe)?;
    let mut after = |token| {
        probe.admit_forcing(&[(0, 0)], Sampling::GREEDY, token)?;
        probe.step()?;
        let output = probe.live[&0].output.clone();
        probe.release_all().map(|()| output)
    };
    let (first, again, other) = (after(50)?, after(50)?, after(51)?);
    ensure(distance(&first, &other) > 2.0 * distance(&first, &again), || {
        "feeding another token changes nothing".into()
    })
}

fn compare_steps(probe: &mut Probe, steps: usize) -> Finding {
    probe.compare()?;
    (0..steps).try_for_each(|_| probe.step().and_then(|()| probe.compare()))
}

fn whole_rows(probe: &mut Probe, rows: &[(usize, usize)]) -> Finding {
    probe.admit(rows, Sampling::GREEDY)?;
    compare_steps(probe, STEPS - 1)?;
    // Without logits the rows still run, which checks the messages.
    has_logits(probe)
}

fn batch(probe: &mut Probe) -> Finding {
    whole_rows(probe, &IN_ORDER)
}

fn slot_reuse(probe: &mut Probe) -> Finding {
    whole_rows(probe, &[(0, 1), (1, 2), (2, 3), (3, 0)])
}

fn partial_batch(probe: &mut Probe) -> Finding {
    need(probe.claims.partial_batch, "partial_batch")?;
    whole_rows(probe, &[(0, 3), (1, 2)])
}

fn continuous(probe: &mut Probe) -> Finding {
    need(probe.claims.continuous, "continuous")?;
    probe.serving = CONTINUOUS;
    probe.admit(&IN_ORDER, Sampling::GREEDY)?;
    compare_steps(probe, 1)?;
    probe.release(&[0, 2])?;
    if probe.claims.partial_batch {
        compare_steps(probe, 1)?;
    }
    probe.admit(&[(0, 2), (2, 0)], Sampling::GREEDY)?;
    compare_steps(probe, STEPS - 3)?;
    has_logits(probe)
}

fn sampler(probe: &mut Probe) -> Finding {
    const TOP_K: usize = 4;
    need(probe.claims.sampler, "sampler")?;
    has_logits(probe)?;
    probe.admit(&IN_ORDER, Sampling { temperature: 2.0, top_k: TOP_K, ..Sampling::GREEDY })?;
    let mut ranks = Vec::new();
    for step in 0..STEPS {
        if step > 0 {
            probe.step()?;
        }
        ranks.extend(probe.live.values().map(|live| rank(&live.output)));
    }
    ensure(ranks.iter().all(|&rank| rank < TOP_K), || {
        format!("a pick is outside the top {TOP_K}")
    })?;
    ensure(ranks.iter().any(|&rank| rank > 0), || "every sampled pick is the greedy one".into())
}

fn hidden_states(probe: &mut Probe) -> Finding {
    need(probe.claims.hidden_states, "hidden_states")?;
    probe.admit(&[(0, 0)], Sampling::GREEDY)?;
    let first = probe.live[&0].output.hidden_states.clone().unwrap_or_default();
    probe.step()?;
    let second = probe.live[&0].output.hidden_states.clone().unwrap_or_default();
    let expected = probe.sizes.hidden_states;
    ensure(first.len() == expected && second.len() == expected, || {
        format!("steps have {} and {} values, not {expected}", first.len(), second.len())
    })?;
    ensure(first != second, || "two steps have the same states".into())
}
