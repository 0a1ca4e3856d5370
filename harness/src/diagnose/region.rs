//! A region in plain words: who is wrong, from when, and what is clean.

use std::collections::BTreeSet;

use crate::data::{Edge, Feature, FeatureValue, Pass, Term};
use crate::judge::Fault;
use crate::support::words;

const FROM_DECODE: &str = "from the first decode step";

pub struct Phrases {
    /// The rows, as the subject of a sentence. None where they are all rows.
    pub who: Option<String>,
    pub is_plural: bool,
    /// None where the region has no bound along a row.
    pub when: Option<String>,
    /// What lies just outside, in a clause each.
    pub clean: Vec<String>,
}

/// `last_slot` is the highest one that is wrong.
pub fn phrases(fault: &Fault, edges: &[Edge], last_slot: usize) -> Phrases {
    let (mut subjects, mut times, mut clean) = (Vec::new(), Vec::new(), Vec::new());
    let mut terms = Vec::from_iter(&fault.region);
    terms.sort_by_key(|(feature, _)| **feature != Feature::PromptLength);
    for (&feature, term) in terms.into_iter().filter(|(feature, _)| **feature != Feature::Batch) {
        let closed = Term::range(term.from.or(Some(0)), term.to.or(Some(last_slot)));
        let is_range = term.from.or(term.to).is_some();
        let term = if feature == Feature::Slot && is_range { &closed } else { term };
        match feature.changes_along_a_row() {
            true => times.push(time(feature, term)),
            false => subjects.push(subject(feature, term)),
        }
        let [below, above] = fault.brackets.get(&feature).copied().unwrap_or_default();
        clean.extend(outside(feature, below, above));
        let crossed = below
            .zip(term.from)
            .filter(|_| matches!(feature, Feature::Position | Feature::PromptLength));
        clean.extend(crossed.and_then(|(below, from)| edge_between(edges, below, from)));
    }
    if times.len() > 1 && fault.region.get(&Feature::Step) == Some(&Term::range(Some(1), None)) {
        times.retain(|it| it != FROM_DECODE);
        times[0].insert_str(0, "in decode ");
    }
    let rest = subjects.iter().skip(1).map(|[_, modifier]| format!(", {modifier}"));
    let who = subjects.first().map(|[noun, _]| noun.clone() + &rest.collect::<String>());
    Phrases {
        is_plural: who.as_ref().is_none_or(|who| !who.starts_with("slot ")),
        who: who.map(|who| if subjects.len() > 1 { who + "," } else { who }),
        when: (!times.is_empty()).then(|| times.join(" and ")),
        clean,
    }
}

fn numbers(term: &Term) -> BTreeSet<usize> {
    let number =
        |value: &FeatureValue| if let FeatureValue::Number(it) = value { Some(*it) } else { None };
    term.among.iter().flatten().filter_map(number).collect()
}

/// "3, 5 and 8-10 tokens", or "129 tokens or more". `unit` starts with a space, if it is not empty.
fn amount(term: &Term, unit: &str) -> String {
    match (term.from, term.to, term.every.zip(term.offset)) {
        (_, _, Some((every, 0))) => format!("a multiple of {every}{unit}"),
        (_, _, Some((every, offset))) => format!("{offset} more than a multiple of {every}{unit}"),
        (Some(from), Some(to), _) if from < to => format!("{from}-{to}{unit}"),
        (Some(only), Some(_), _) | (None, Some(only @ 0), _) => format!("{only}{unit}"),
        (Some(from), None, _) => format!("{from}{unit} or more"),
        (None, Some(1), _) => format!("at most 1{}", unit.trim_end_matches('s')),
        (None, Some(to), _) => format!("{to}{unit} or fewer"),
        (None, None, _) => words::list(words::runs(&numbers(term))) + unit,
    }
}

/// As a noun, and as what follows another noun.
fn subject(feature: Feature, term: &Term) -> [String; 2] {
    let is_without = term.holds(&FeatureValue::Number(0)) && !term.holds(&FeatureValue::Number(1));
    let is_with = *term == Term::range(Some(1), None);
    let rows = |modifier: String| [format!("rows {modifier}"), modifier];
    let prompts = |modifier: String| [format!("prompts {modifier}"), modifier];
    let name = |value: &FeatureValue| {
        if let FeatureValue::Name(it) = value { Some(it.clone()) } else { None }
    };
    let names = Vec::from_iter(term.among.iter().flatten().filter_map(name));
    match feature {
        Feature::Slot => {
            let slots = match (term.every.zip(term.offset), amount(term, "")) {
                (Some((every, first)), _) => format!("slots {first}, {} and so on", first + every),
                (_, one) if one.parse::<usize>().is_ok() => format!("slot {one}"),
                (_, several) => format!("slots {several}"),
            };
            [slots.clone(), format!("in {slots}")]
        }
        Feature::Padding if is_with => ["padded rows".into(), "when padded".into()],
        Feature::Padding if is_without => ["unpadded rows".into(), "when not padded".into()],
        Feature::Padding => rows(format!("with {}", amount(term, " pads"))),
        Feature::SpecialTokens if is_without => {
            prompts("without an end-of-text or pad token".into())
        }
        Feature::SpecialTokens => prompts("with an end-of-text or pad token inside".into()),
        Feature::PromptLength => prompts(format!("of {}", amount(term, " tokens"))),
        Feature::ReusedSlot if is_without => rows("that are the first in their slot".into()),
        Feature::ReusedSlot => rows("in reused slots".into()),
        Feature::Sampled if is_without => ["greedy rows".into(), "when greedy".into()],
        Feature::Sampled => ["sampled rows".into(), "when sampled".into()],
        Feature::Turn => rows(format!("in turn {} of a conversation", amount(term, ""))),
        Feature::SharedPrefix => {
            rows(format!("that share a prefix of {} with an earlier row", amount(term, " tokens")))
        }
        Feature::Pass if names == [Pass::Forced.to_string()] => {
            rows(Pass::Forced.in_words().into())
        }
        Feature::Pass => rows(Pass::Free.in_words().into()),
        _ => rows(format!(
            "of the workload{} {}",
            if names.len() > 1 { "s" } else { "" },
            words::list(names.iter().map(|name| format!("{name:?}")))
        )),
    }
}

fn time(feature: Feature, term: &Term) -> String {
    let noun = if feature == Feature::Step { "step" } else { "position" };
    let only =
        numbers(term).first().copied().or(term.to.filter(|&to| to == term.from.unwrap_or(0)));
    match (only, term.from, term.to, term.every.zip(term.offset)) {
        _ if feature == Feature::Live => format!("with {} running", amount(term, " rows")),
        (Some(0), ..) => "at step 0 alone, the prefill".into(),
        (Some(only), ..) => format!("at {noun} {only} alone"),
        (.., Some((every, first))) => format!("at {noun}s {first}, {} and so on", first + every),
        (_, Some(from), Some(to), _) => format!("at {noun}s {from}-{to}"),
        (_, Some(1), ..) => FROM_DECODE.into(),
        (_, Some(from), ..) => format!("from {noun} {from}"),
        (_, None, to, _) => format!("up to {noun} {}", to.unwrap_or(0)),
    }
}

/// Lengths are sampled, so the true edge lies between a wrong one and the nearest clean one.
fn outside(feature: Feature, below: Option<usize>, above: Option<usize>) -> Option<String> {
    let sides = [below.map(|it| format!("{it} or fewer")), above.map(|it| format!("{it} or more"))];
    let sides = Vec::from_iter(sides.into_iter().flatten()).join(" or of ");
    match feature {
        Feature::PromptLength if !sides.is_empty() => Some(format!("those of {sides} are clean")),
        Feature::Position => below.map(|last| format!("positions up to {last} are clean")),
        _ => None,
    }
}

fn edge_between(edges: &[Edge], last_clean: usize, first_wrong: usize) -> Option<String> {
    // Engines differ by one in where they count an edge as crossed.
    let is_there = |edge: &&Edge| {
        edge.name != Edge::POWER_OF_TWO && (last_clean..=first_wrong).contains(&edge.length)
    };
    edges
        .iter()
        .find(is_there)
        .map(|edge| format!("the {} ({}) lies at that edge", edge.name, edge.length))
}
