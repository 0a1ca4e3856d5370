//! Tensor files with one log-probability for each token, as trainers save them.

use serde_json::Value;

use super::fields::{Fields, check_size};
use super::replies::{self, Saved};
use super::reply_row::Candidate;
use super::sampler::Sampler;
use super::{Capture, Reading, media, stage};
use crate::data::api::log::Exchange;
use crate::data::api::{self, Request};
use crate::data::{Pass, Picks, Row, Sampling, Scores};
use crate::support::{Error, Result, container::Node};

const LOGPROBS: [&str; 3] = ["logprobs", "log_probs", "token_logprobs"];
const OF_A_SAMPLE: [&str; 3] = ["tokens", "loss_mask", "rollout_log_probs"];

/// slime's list of samples, if the file is that.
pub fn samples<'a>(fields: &Fields<'a>) -> Result<Option<&'a [Node]>> {
    let is_sample = |node: &Node| matches!(node, Node::Dict(all) if all.iter().any(|(key, _)| key == OF_A_SAMPLE[2]));
    Ok(fields.find(&["samples"])?.and_then(|field| match field.node {
        Node::List(samples) if samples.first().is_some_and(is_sample) => Some(&samples[..]),
        _ => None,
    }))
}

pub fn read_samples(samples: &[Node], reading: Reading) -> Result<Capture> {
    check_size(samples.len(), 0)?;
    let replies_of = |sample: &Node| {
        let fields = Fields::new(sample);
        if let Some(name) = fields.filled().find(|name| media::is_named(name)) {
            return Err(media::refusal(format_args!("`{name:.40}`")));
        }
        let mut json = Value::Null;
        for key in OF_A_SAMPLE {
            json[key] = fields.find(&[key])?.map_or(Ok(Value::Null), |it| as_json(it.node))?;
        }
        let lacking =
            || Error::input("it has no `rollout_log_probs`", "save samples that were generated");
        json["rollout_log_probs"].as_array().ok_or_else(lacking)?;
        Ok(api::replies(&json))
    };
    let exchange = |(line, sample)| Exchange {
        line,
        id: None,
        request: Request::default(),
        replies: replies_of(sample),
    };
    replies::judgeable((1..).zip(samples).map(exchange).collect(), reading)
}

fn as_json(node: &Node) -> Result<Value> {
    let float = |value: f64| if value.is_nan() { "NaN".into() } else { value.max(-1e9).into() };
    Ok(match node {
        Node::Int(value) => (*value).into(),
        Node::Float(value) => float(*value),
        Node::List(items) => items.iter().map(as_json).collect::<Result<_>>()?,
        Node::Tensor(vector) if vector.shape().len() != 1 => Value::Null,
        Node::Tensor(vector) if vector.element.is_float() => {
            vector.floats()?.into_iter().map(|it| float(it.into())).collect()
        }
        Node::Tensor(vector) => vector.integers()?.into(),
        Node::Dict(_) | Node::Other => Value::Null,
    })
}

/// The scores of `rows`, if the file has a [batch, steps] tensor of their log-probabilities.
pub fn beside_tokens(
    fields: &Fields,
    rows: &mut [Row],
    reading: &mut Reading,
) -> Result<Option<Saved>> {
    let named = reading.options.logits.as_deref();
    let Some(field) = fields.find(named.as_ref().map_or(&LOGPROBS[..], std::slice::from_ref))?
    else {
        return Ok(None);
    };
    let Node::Tensor(tensor) = field.node else { return Ok(None) };
    let (&[batch, steps], planned) = (tensor.shape(), &reading.planned_steps) else {
        return Ok(None);
    };
    let longest = planned.iter().copied().chain(rows.iter().map(Row::steps)).max();
    let mut candidates = Vec::new();
    for (index, row) in
        rows.iter().enumerate().filter(|_| batch == rows.len() && Some(steps) == longest)
    {
        let values = tensor.select(0, index).floats()?;
        let logprob = |(&id, value)| Scores::Logprob { id, value, under: Sampling::PLAIN };
        if values[..row.steps()].iter().all(|value| value.is_nan() || *value <= 0.0) {
            let (scores, sampler) = (
                row.tokens.iter().zip(values).map(logprob).collect(),
                Sampler::of_settings(row.sampling),
            );
            candidates.push(Candidate {
                row: row.clone(),
                scores,
                sampler,
                may_be_processed: true,
                planned: 0,
            });
        }
    }
    if candidates.len() < rows.len() {
        reading.note(format!(
            "`{}` is not a log-probability for each token, so only the tokens are judged",
            field.name
        ));
        return Ok(None);
    }
    let under = stage::find(&candidates, reading)?.of(reading.options.sampling);
    for row in rows.iter_mut().filter(|_| reading.options.forced) {
        (row.pass, row.forced, row.sampling) =
            (Pass::Forced, Some(row.tokens.clone()), Sampling::GREEDY);
        (row.call.picks, row.ended_early) = (Picks::Unknown, false);
    }
    let taken =
        |it: Candidate| it.scores.into_iter().map(|scores| scores.taken_under(under)).collect();
    Ok(Some(Saved(candidates.into_iter().map(taken).collect())))
}
