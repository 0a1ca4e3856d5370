//! A reply's tokens and their log-probabilities, with tokens still named as the server named them.

use serde_json::Value;

use super::json::{self, first, items, number, under};

/// vLLM's stand-in for minus infinity; llama.cpp's is lower.
const FLOOR: f32 = -9999.0;

#[derive(Clone, Debug, PartialEq)]
pub enum Name {
    Id(u32),
    Text(String),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Step {
    pub token: Option<Name>,
    pub logprob: Option<f32>,
    pub top: Vec<(Name, f32)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Logprobs {
    Real,
    /// Values that no token could have, such as 0 throughout.
    Placeholders,
    #[default]
    Absent,
}

impl Step {
    /// One NaN logit makes every logprob NaN; a few nulls are only minus infinity.
    pub fn is_nan(&self) -> bool {
        self.logprob.is_some_and(f32::is_nan)
            || self.top.len() > 1 && self.top.iter().all(|(_, value)| value.is_nan())
    }

    /// The chosen token first.
    pub fn usable_top(&self) -> impl Iterator<Item = (&Name, f32)> {
        let is_nan = self.is_nan();
        let chosen = self.token.as_ref().zip(self.logprob);
        let all = chosen.into_iter().chain(self.top.iter().map(|(name, value)| (name, *value)));
        all.filter(move |&(_, value)| is_nan || value > FLOOR)
    }
}

/// From a list with an entry for each step, or from lists side by side.
pub fn read(tokens: &Value, logprobs: &Value, rivals: &Value) -> Vec<Step> {
    let step = |(index, entry): (usize, &Value)| {
        let (token, own) = candidate(entry);
        let beside = &logprobs[index];
        let top = top(first([under(entry, &["top_logprobs"]), &rivals[index], beside]));
        let listed = top.iter().find(|(name, _)| Some(name) == token.as_ref()).map(|it| it.1);
        Step { logprob: own.or(number(beside)).or(listed), token, top }
    };
    items(tokens).iter().enumerate().map(step).collect()
}

/// A token as an id, a text, an object, or SGLang's `[logprob, id, text]`.
fn candidate(entry: &Value) -> (Option<Name>, Option<f32>) {
    let id = json::id(first([under(entry, &["id", "token_id"]), &entry[1], entry]));
    let id = id.filter(|_| !entry.is_string());
    let text = first([under(entry, &["token", "text"]), entry]).as_str();
    (id.map(Name::Id).or(text.map(name)), number(first([&entry["logprob"], &entry[0]])))
}

fn name(text: &str) -> Name {
    let id = text.strip_prefix("token_id:").and_then(|id| id.parse().ok());
    id.map_or_else(|| Name::Text(text.to_owned()), Name::Id)
}

/// JSON has no NaN, so servers write null for it.
fn top(rivals: &Value) -> Vec<(Name, f32)> {
    let listed = items(rivals).iter().map(candidate);
    let named = rivals.as_object().into_iter().flatten().map(|(key, value)| {
        // vLLM maps each id to an object that holds its logprob.
        let id = key.parse().ok().filter(|_| value.is_object()).map(Name::Id);
        (Some(id.unwrap_or_else(|| name(key))), number(first([&value["logprob"], value])))
    });
    let known =
        |(name, value): (Option<Name>, Option<f32>)| Some((name?, value.unwrap_or(f32::NAN)));
    listed.chain(named).filter_map(known).collect()
}

/// Where the tokens are listed by id, a bare number among their rivals is an id too.
pub fn read_by_id(tokens: &Value, logprobs: &Value, rivals: &Value) -> Vec<Step> {
    let mut steps = read(tokens, logprobs, rivals);
    for step in steps.iter_mut().filter(|step| matches!(step.token, Some(Name::Id(_)))) {
        for (name, value) in &mut step.top {
            if let Name::Text(text) = name {
                *name = text.parse().map_or_else(|_| name.clone(), Name::Id);
            }
            step.logprob = step.logprob.or((Some(&*name) == step.token.as_ref()).then_some(*value));
        }
    }
    steps
}

pub fn classify(steps: &[Step]) -> Logprobs {
    let values = |step: &Step| Vec::from_iter(step.top.iter().map(|(_, value)| value.to_bits()));
    let is_possible = |value: f32| FLOOR < value && value < 0.0;
    let never_changes = steps.len() > 1 && steps.iter().all(|it| values(it) == values(&steps[0]));
    let ranks = |step: &Step| {
        let mut possible = step.top.iter().map(|&(_, value)| value).filter(|&value| value > FLOOR);
        possible.next().is_some_and(|first| possible.any(|value| value != first))
    };
    let is_real = |step: &Step| {
        // vLLM does not say which of a prompt step's entries is the prompt's own token.
        let unnamed = step.top.first().filter(|_| step.token.is_none()).map(|it| it.1);
        step.is_nan()
            || step.logprob.or(unnamed).is_some_and(is_possible)
            || ranks(step) && !never_changes
    };
    if steps.iter().all(|step| step.logprob.is_none() && step.top.is_empty()) {
        Logprobs::Absent
    } else if steps.iter().any(is_real) {
        Logprobs::Real
    } else {
        Logprobs::Placeholders
    }
}

/// With on-device sampling, AWS's vLLM fork reports each token's id as its logprob.
pub fn read_ids_from_logprobs(steps: &mut [Step]) {
    let as_id = |step: &Step| step.logprob.filter(|value| *value >= 0.0 && value.fract() == 0.0);
    let Some(ids) = steps.iter().map(as_id).collect::<Option<Vec<_>>>() else { return };
    // Other servers put one constant there, such as 0 for "certain".
    if ids.iter().any(|&id| id != ids[0]) {
        for (step, id) in steps.iter_mut().zip(ids) {
            if !matches!(step.token, Some(Name::Id(_))) {
                step.token = Some(Name::Id(id as u32));
            }
        }
    }
}

/// A step for each of `ids`. A step gets an entry's scores only if the entry can match no other
/// step.
pub fn align(ids: &[u32], entries: Vec<Step>) -> Vec<Step> {
    let places: Vec<_> = if entries.len() == ids.len() {
        (0..ids.len()).map(Some).collect()
    } else {
        let fits = |entry: &Step, i: usize| entry.token == Some(Name::Id(ids[i]));
        let (mut forwards, mut backwards) = (0..ids.len(), (0..ids.len()).rev());
        let earliest = entries.iter().map(|entry| forwards.find(|&i| fits(entry, i)));
        let latest: Vec<_> =
            entries.iter().rev().map(|entry| backwards.find(|&i| fits(entry, i))).collect();
        earliest.zip(latest.into_iter().rev()).map(|(a, b)| a.filter(|_| a == b)).collect()
    };
    let mut steps = vec![Step::default(); ids.len()];
    for (entry, place) in entries.into_iter().zip(places) {
        if let Some(place) = place {
            steps[place] = entry;
        }
    }
    for (step, &id) in steps.iter_mut().zip(ids) {
        step.token = Some(Name::Id(id));
    }
    steps
}
