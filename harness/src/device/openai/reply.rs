//! Each server's completion in one shape, with tokens still named as the server named them.

use serde_json::Value;

/// vLLM's stand-in for minus infinity; llama.cpp's is lower.
const FLOOR: f32 = -9999.0;

#[derive(Clone, Debug, PartialEq)]
pub enum Name {
    Id(u32),
    Text(String),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Step {
    /// `None` where the server merged several tokens into one entry.
    pub token: Option<Name>,
    pub logprob: Option<f32>,
    pub top: Vec<(Name, f32)>,
}

#[derive(Debug)]
pub struct Reply {
    /// Empty if the server gave only text.
    pub steps: Vec<Step>,
    pub text: String,
    /// How many tokens the server says that it made.
    count: Option<usize>,
    /// It stopped by choice, rather than at a limit.
    pub stopped: bool,
    /// It says that the last token ends a text.
    pub end_of_text: bool,
    pub logprobs: Logprobs,
    pub from_llama_cpp: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Logprobs {
    Real,
    /// Placeholders, or a single value, which says nothing without its rivals.
    Fake,
    Absent,
}

impl Reply {
    /// `None` if `json` is no completion.
    pub fn parse(json: &Value) -> Option<Self> {
        let choice = &json["choices"][0];
        let logprobs = &choice["logprobs"];
        let text = choice["text"].as_str().or(json["content"].as_str())?;
        let ids = ids(&choice["token_ids"]).or_else(|| ids(&json["tokens"]));
        let count = json["usage"]["completion_tokens"].as_u64().map(|count| count as usize);
        let entries =
            logprobs["content"].as_array().or(json["completion_probabilities"].as_array());
        let mut steps = match entries {
            Some(entries) => {
                let merged = ids.is_none() && count.is_some_and(|count| count > entries.len());
                entries.iter().map(|entry| listed_step(entry, merged)).collect()
            }
            None => columns(logprobs),
        };
        let kind = classify(&steps);
        if let Some(ids) = ids {
            steps = align(&ids, steps);
        } else if kind == Logprobs::Fake {
            read_ids_from_logprobs(&mut steps);
        }
        if kind != Logprobs::Real {
            steps.iter_mut().for_each(|step| (step.logprob, step.top) = (None, Vec::new()));
        }
        let end_of_text = json["stop_type"] == "eos" || json["stopped_eos"] == true;
        Some(Self {
            steps,
            text: text.to_owned(),
            count,
            stopped: end_of_text || choice["finish_reason"] == "stop",
            end_of_text,
            logprobs: kind,
            from_llama_cpp: json["timings"].is_object() || logprobs["content"][0]["id"].is_number(),
        })
    }

    /// Whether the server made more tokens than the `named` ones whose ids could be told.
    pub fn has_more_than(&self, named: usize, wanted: usize) -> bool {
        if self.steps.is_empty() {
            return !(self.stopped && self.text.is_empty());
        }
        // Some servers count the end-of-text token that they stopped at, and do not list it.
        named < self.steps.len().max(self.made(wanted) - usize::from(self.stopped))
    }

    /// How many tokens the server made when it was asked for `wanted`.
    pub fn made(&self, wanted: usize) -> usize {
        let listed = self.steps.len();
        self.count.unwrap_or(if listed == 0 { wanted } else { listed }).max(listed)
    }
}

fn id(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok()
}

fn ids(value: &Value) -> Option<Vec<u32>> {
    value.as_array().filter(|ids| !ids.is_empty())?.iter().map(id).collect()
}

fn name(text: &str) -> Name {
    let id = text.strip_prefix("token_id:").and_then(|id| id.parse().ok());
    id.map_or_else(|| Name::Text(text.to_owned()), Name::Id)
}

/// JSON has no NaN, so servers write null for it.
fn number(value: &Value) -> f32 {
    value.as_f64().map_or(f32::NAN, |value| value as f32)
}

/// The layout of llama.cpp: an object for each step.
fn listed_step(entry: &Value, some_are_merged: bool) -> Step {
    let named =
        |entry: &Value| id(&entry["id"]).map(Name::Id).or(entry["token"].as_str().map(name));
    let top = entry["top_logprobs"].as_array().into_iter().flatten();
    // Tokens are held back only while they end inside a character.
    let maybe_merged = some_are_merged && !entry["token"].as_str().is_some_and(str::is_ascii);
    Step {
        token: named(entry).filter(|_| !maybe_merged),
        logprob: entry["logprob"].as_f64().map(|value| value as f32),
        top: top.filter_map(|entry| Some((named(entry)?, number(&entry["logprob"])))).collect(),
    }
}

/// The layout of OpenAI, vLLM and SGLang: a list for each field.
fn columns(logprobs: &Value) -> Vec<Step> {
    let step = |(i, token): (usize, &Value)| Step {
        token: token.as_str().map(name),
        logprob: logprobs["token_logprobs"][i].as_f64().map(|value| value as f32),
        top: (logprobs["top_logprobs"][i].as_object().into_iter().flatten())
            .map(|(token, value)| (name(token), number(value)))
            .collect(),
    };
    logprobs["tokens"].as_array().into_iter().flatten().enumerate().map(step).collect()
}

fn classify(steps: &[Step]) -> Logprobs {
    let values = |step: &Step| step.top.iter().map(|(_, v)| v.to_bits()).collect::<Vec<_>>();
    let ranks = |step: &Step| {
        let mut possible = step.top.iter().map(|&(_, value)| value).filter(|&value| value > FLOOR);
        possible.next().is_some_and(|first| possible.any(|value| value != first))
    };
    let never_changes = steps.len() > 1 && steps.iter().all(|s| values(s) == values(&steps[0]));
    if steps.iter().all(|step| step.logprob.is_none() && step.top.is_empty()) {
        Logprobs::Absent
    } else if steps.iter().any(Step::is_nan) || (steps.iter().any(ranks) && !never_changes) {
        Logprobs::Real
    } else {
        Logprobs::Fake
    }
}

impl Step {
    /// One NaN logit makes every logprob NaN; a few nulls are only minus infinity.
    pub fn is_nan(&self) -> bool {
        self.top.len() > 1 && self.top.iter().all(|(_, value)| value.is_nan())
    }

    pub fn usable_top(&self) -> impl Iterator<Item = (&Name, f32)> {
        let is_nan = self.is_nan();
        let chosen = self.token.as_ref().zip(self.logprob);
        let all = chosen.into_iter().chain(self.top.iter().map(|(name, value)| (name, *value)));
        all.filter(move |&(_, value)| is_nan || value > FLOOR)
    }
}

/// With on-device sampling, AWS's vLLM fork reports each token's id as its logprob.
fn read_ids_from_logprobs(steps: &mut [Step]) {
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

/// A step for each of `ids`, with scores wherever an entry can belong to no other.
fn align(ids: &[u32], entries: Vec<Step>) -> Vec<Step> {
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
