//! A toy backend with one adapter mistake at a time.

use std::collections::BTreeMap;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::data::{
    Admission, Capabilities, Description, Feed, Outcome, Output, Sampling, Scores, Session, Shape,
    argmax,
};
use crate::support::Silent;

const SIZES: Sizes = Sizes { vocabulary: 200, hidden_states: 1 };

#[derive(Clone, Default)]
struct Toy {
    mistake: &'static str,
    batch: usize,
    rows: BTreeMap<usize, (Vec<u32>, Sampling)>,
}

impl Toy {
    fn output(&self, slot: usize) -> Output {
        let (context, sampling) = &self.rows[&slot];
        let seed = context.iter().fold(1u64, |hash, &id| hash.wrapping_mul(257) ^ u64::from(id));
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let logits: Vec<f32> =
            (0..SIZES.vocabulary).map(|_| random.random_range(-9.0..9.0)).collect();
        let mut choices = logits.clone();
        if !sampling.is_greedy() && self.mistake != "always-greedy" {
            choices[argmax(&logits) as usize] = f32::MIN;
        }
        Output {
            token: Some(argmax(&choices)),
            hidden_states: (self.mistake != "no-states").then(|| vec![logits[0]]),
            scores: Scores::Full(logits),
            ..Output::default()
        }
    }
}

impl Backend for Toy {
    fn describe(&self) -> Description {
        Description::default()
    }

    fn open(&mut self, shape: &Shape, _: &dyn Progress) -> Outcome<Box<dyn Session + '_>> {
        if self.mistake == "batch-crash" && shape.batch > 1 {
            return Err(Failure::new(FailureKind::Crash, "no room"));
        }
        Ok(Box::new(Self { batch: shape.batch, ..self.clone() }))
    }
}

impl Session for Toy {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            forcing: true,
            continuous: true,
            partial_batch: true,
            known_slots: true,
            sampler: true,
            hidden_states: true,
            ..Capabilities::default()
        }
    }

    fn admit(&mut self, rows: &[Admission]) -> Outcome<Vec<Output>> {
        if self.mistake == "admit-clears-others" {
            self.rows.values_mut().for_each(|(context, _)| context.clear());
        }
        for row in rows {
            let (context, sampling) = self.rows.entry(row.slot).or_default();
            if self.mistake != "stale-slot" || row.slot == 0 {
                context.clear();
            }
            context.extend(&row.prompt);
            *sampling = row.sampling;
        }
        Ok(rows.iter().map(|row| self.output(row.slot)).collect())
    }

    fn step(&mut self, feeds: &[Feed]) -> Outcome<Vec<Output>> {
        for feed in feeds {
            let token = match self.mistake {
                "ignores-feed" => self.output(feed.slot).token.unwrap(),
                "first-feed-for-all" => feeds[0].token,
                _ => feed.token,
            };
            self.rows.get_mut(&feed.slot).unwrap().0.push(token);
        }
        let mut outputs: Vec<_> = feeds.iter().map(|feed| self.output(feed.slot)).collect();
        if self.mistake == "partial-reversed" && feeds.len() < self.batch {
            outputs.reverse();
        }
        Ok(outputs)
    }

    fn release(&mut self, slots: &[usize]) -> Outcome<Vec<Option<String>>> {
        Ok(vec![None; slots.len()])
    }
}

#[test]
fn each_mistake_first_fails_its_own_check() {
    for (mistake, expected) in [
        ("none", None),
        ("ignores-feed", Some(("forcing", Status::Fail))),
        ("first-feed-for-all", Some(("batch", Status::Fail))),
        ("batch-crash", Some(("batch", Status::Error))),
        ("stale-slot", Some(("slot-reuse", Status::Fail))),
        ("partial-reversed", Some(("partial-batch", Status::Fail))),
        ("admit-clears-others", Some(("continuous", Status::Fail))),
        ("always-greedy", Some(("sampler", Status::Fail))),
        ("no-states", Some(("hidden-states", Status::Fail))),
    ] {
        let checks = run(&mut Toy { mistake, ..Toy::default() }, SIZES, &Silent).unwrap();
        let first = checks.iter().find(|check| check.status != Status::Pass);
        assert_eq!(first.map(|check| (check.name, check.status)), expected, "{mistake}");
    }
}
