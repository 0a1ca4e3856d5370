//! Decodes a few fixed prompts in any slots, and tells which prompt an output belongs to.

use std::collections::BTreeMap;

use crate::data::{
    Admission, Capabilities, Failure, Feed, Output, Sampling, Scores, Serving, Session, argmax,
};
use crate::support::Result;

#[derive(Clone, Copy)]
pub struct Sizes {
    pub vocabulary: usize,
    /// The values in one step's hidden states.
    pub hidden_states: usize,
}

pub enum Problem {
    Unclaimed(&'static str),
    Broken(String),
    Failed(Failure),
}

impl From<Failure> for Problem {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

pub type Finding = Result<(), Problem>;

pub fn ensure(holds: bool, otherwise: impl FnOnce() -> String) -> Finding {
    if holds { Ok(()) } else { Err(Problem::Broken(otherwise())) }
}

pub const PROMPT_LENGTHS: [usize; 4] = [9, 4, 12, 6];
pub const STEPS: usize = 6;
const FIRST_FORCED: usize = 60;

/// A prompt's outputs at batch 1, each with the tokens fed before it.
pub type Baseline = Vec<(Vec<u32>, Output)>;

pub struct Probe<'a> {
    pub claims: Capabilities,
    pub baselines: &'a mut Vec<Baseline>,
    pub live: BTreeMap<usize, Live>,
    session: Box<dyn Session + 'a>,
    pub sizes: Sizes,
    /// Of the check in progress.
    pub serving: Serving,
}

pub struct Live {
    pub prompt: usize,
    forced: Vec<u32>,
    pub fed: Vec<u32>,
    pub output: Output,
}

impl<'a> Probe<'a> {
    pub fn new(
        session: Box<dyn Session + 'a>,
        sizes: Sizes,
        baselines: &'a mut Vec<Baseline>,
    ) -> Self {
        let claims = session.capabilities();
        Self { claims, baselines, live: BTreeMap::new(), session, sizes, serving: Serving::PLAIN }
    }

    /// Runs a check, and leaves the batch empty for the next.
    pub fn attempt(&mut self, check: fn(&mut Probe) -> Finding) -> Finding {
        self.serving = Serving::PLAIN;
        let finding = check(self);
        if !matches!(finding, Err(Problem::Failed(_))) {
            self.release_all()?;
        }
        finding
    }

    /// An arbitrary ordinary token: special ones gather at the ends of a vocabulary.
    pub fn token(&self, index: usize) -> u32 {
        (self.sizes.vocabulary / 8 + index * 7919 % (self.sizes.vocabulary / 2).max(1)) as u32
    }

    /// Takes pairs of a slot and a prompt's number. Rows are forced if they can be, unless sampled.
    pub fn admit(&mut self, rows: &[(usize, usize)], sampling: Sampling) -> Finding {
        self.admit_forcing(rows, sampling, FIRST_FORCED)
    }

    /// Every prompt is first fed the same tokens, from the `first`, so that only its cache sets it
    /// apart, and then tokens of its own.
    pub fn admit_forcing(
        &mut self,
        rows: &[(usize, usize)],
        sampling: Sampling,
        first: usize,
    ) -> Finding {
        let forced = self.claims.forcing && sampling.is_greedy();
        let token = |prompt: usize, step: usize| {
            self.token(first + step + if step < 3 { 0 } else { STEPS * prompt })
        };
        let admission = |&(slot, prompt): &(usize, usize)| Admission {
            slot,
            prompt: (0..PROMPT_LENGTHS[prompt]).map(|i| self.token(13 * prompt + i)).collect(),
            steps: STEPS,
            sampling: Sampling { seed: slot as u64, ..sampling },
            forced,
            forced_tokens: (0..STEPS).filter(|_| forced).map(|step| token(prompt, step)).collect(),
            serving: self.serving,
            tensor_steps: 0,
        };
        let admissions: Vec<_> = rows.iter().map(admission).collect();
        let outputs = self.session.admit(&admissions)?;
        for ((&(slot, prompt), admission), output) in rows.iter().zip(admissions).zip(outputs) {
            self.validate(&output)?;
            let forced = admission.forced_tokens;
            self.live.insert(slot, Live { prompt, forced, fed: Vec::new(), output });
        }
        Ok(())
    }

    pub fn step(&mut self) -> Finding {
        let feed = |(&slot, live): (&usize, &Live)| {
            let forced = live.forced.get(live.fed.len()).copied();
            Feed { slot, token: forced.unwrap_or_else(|| pick(&live.output)) }
        };
        let feeds: Vec<_> = self.live.iter().map(feed).collect();
        let outputs = self.session.step(&feeds)?;
        outputs.iter().try_for_each(|output| self.validate(output))?;
        for ((live, feed), output) in self.live.values_mut().zip(feeds).zip(outputs) {
            live.fed.push(feed.token);
            live.output = output;
        }
        Ok(())
    }

    pub fn release(&mut self, slots: &[usize]) -> Finding {
        self.live.retain(|slot, _| !slots.contains(slot));
        Ok(self.session.release(slots).map(drop)?)
    }

    pub fn release_all(&mut self) -> Finding {
        let slots: Vec<_> = self.live.keys().copied().collect();
        if slots.is_empty() { Ok(()) } else { self.release(&slots) }
    }

    fn validate(&self, output: &Output) -> Finding {
        ensure(!output.ended, || "a row ended before its steps were done".into())?;
        let has_pick = output.token.is_some();
        ensure(has_pick || !self.claims.sampler, || {
            "`sampler` is claimed, but a row has no token".into()
        })?;
        let scores = scores(output);
        let broken = |&(_, value): &(u32, f32)| value.is_nan() || value == f32::INFINITY;
        ensure(!scores.iter().any(broken), || "logits are not finite".into())?;
        let is_probability = |&(_, value): &(u32, f32)| (0.0..=1.0).contains(&value);
        let total: f32 = scores.iter().map(|(_, value)| value).sum();
        ensure(scores.len() < 2 || total > 1.05 || !scores.iter().all(is_probability), || {
            "these are probabilities: send logits or their logarithms".into()
        })?;
        let token = pick(output);
        ensure((token as usize) < self.sizes.vocabulary, || {
            format!("token {token} is past the vocabulary")
        })
    }

    /// Each live row must be more like its own prompt at batch 1 than like any other.
    pub fn compare(&self) -> Finding {
        for (slot, live) in &self.live {
            let step = live.fed.len();
            let (fed, own) = &self.baselines[live.prompt][step];
            // A free row can rightly part from its baseline at a near-tie.
            if *fed != live.fed {
                continue;
            }
            let own = distance(&live.output, own);
            let others = self.baselines.iter().enumerate().filter(|(i, _)| *i != live.prompt);
            let nearest = others.map(|(_, other)| distance(&live.output, &other[step].1));
            let nearest = nearest.fold(f32::INFINITY, f32::min);
            ensure(own <= 0.7 * nearest, || {
                format!(
                    "slot {slot}, step {step}: {own:.3} from the same prompt at batch 1, \
                     and {nearest:.3} from another prompt"
                )
            })?;
        }
        Ok(())
    }
}

pub fn scores(output: &Output) -> Vec<(u32, f32)> {
    match &output.scores {
        Scores::Full(logits) => (0..).zip(logits.iter().copied()).collect(),
        Scores::Top(top) => top.clone(),
        Scores::Logprob { .. } | Scores::Absent => Vec::new(),
    }
}

pub fn pick(output: &Output) -> u32 {
    output.token.unwrap_or_else(|| {
        let (ids, values): (Vec<_>, Vec<_>) = scores(output).into_iter().unzip();
        ids.get(argmax(&values) as usize).copied().unwrap_or(0)
    })
}

/// The RMS difference over the best tokens of both outputs.
pub fn distance(a: &Output, b: &Output) -> f32 {
    const BEST: usize = 32;
    let [a, b] = [a, b].map(|output| {
        let mut best = scores(output);
        best.retain(|(_, value)| value.is_finite());
        best.sort_by(|a, b| b.1.total_cmp(&a.1));
        best.truncate(BEST);
        // Measured from the last, a token's drop out of the list is no jump.
        let last = best.last().map_or(0.0, |&(_, value)| value);
        best.into_iter().map(|(id, value)| (id, value - last)).collect::<BTreeMap<_, _>>()
    });
    let in_a = a.iter().map(|(id, value)| value - b.get(id).unwrap_or(&0.0));
    let only_in_b = b.iter().filter(|(id, _)| !a.contains_key(id)).map(|(_, &value)| value);
    (in_a.chain(only_in_b).map(|gap| gap * gap).sum::<f32>() / BEST as f32).sqrt()
}
