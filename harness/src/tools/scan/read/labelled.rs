//! Outputs under labels. Models write labels too, so only one family of them counts in a file.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::label::{self, Label, Role};
use super::log::{self, Kind, Line};
use super::{Form, Outputs, Text, is_prose, plain, printed};

/// More blank lines than this after an output are part of it.
const WIDEST_MARGIN: usize = 16;

/// A label, and the index of its line.
type Placed<'a> = (usize, Label<'a>);

pub fn read(lines: &[Line]) -> Option<Outputs> {
    let labels: Vec<Placed> =
        lines.iter().enumerate().filter_map(|(at, line)| Some((at, label::of(line)?))).collect();
    let outputs = family(&labels);
    let &(first, first_label) = outputs.first()?;
    let headings: Vec<Heading> = (0..outputs.len())
        .map(|n| {
            let after = n.checked_sub(1).map_or(0, |previous| outputs[previous].0 + 1);
            let [from, to] = [after, outputs[n].0].map(|at| labels.partition_point(|l| l.0 < at));
            heading(&labels[from..to], outputs[n].0, lines)
        })
        .collect();
    let is_passed_over = |line: &&Line| line.kind == Kind::Plain && is_prose(line.text);
    let passed_over = lines[..headings[0].start].iter().filter(is_passed_over).count();
    let is_sure = log::is_log(lines)
        || (first_label.role == Role::Output && first_label.slot.is_some())
        || first_label.word == "generated"
        || first_label.prompt.is_some()
        || (headings[0].start < first && outputs.len() > 1);
    if !is_sure && passed_over >= outputs.len() {
        return None;
    }
    let style = Style::of(&outputs, lines);
    let last = outputs[outputs.len() - 1].0;
    let unanswered = labels.iter().find(|(at, label)| *at > last && label.word == "prompt");
    let last_end = unanswered.filter(|_| headings[0].prompt.is_some()).map_or(lines.len(), |l| l.0);
    let mut texts = Vec::new();
    // For each line, what is left of it once outputs and prompts are taken.
    let mut left: Vec<&str> = lines.iter().map(|line| line.text).collect();
    for (n, (at, label)) in labels.iter().enumerate().filter(|(_, it)| it.1.role == Role::Prompt) {
        let end = labels.get(n + 1).map_or(lines.len(), |next| next.0);
        let (body, taken) = style.body(label.rest, &lines[*at..end]);
        let is_answered = headings
            .binary_search_by_key(at, |heading| heading.prompt.map_or(heading.start, |p| p.0));
        let after = match printed::after_label(&body) {
            Some((_, after)) => after,
            None if is_answered.is_ok() => "",
            // Nothing shows where this prompt ends, and an output may follow it.
            None => &body,
        };
        let last = at + taken - 1 - after.matches('\n').count();
        let (text, trailing) = (lines[last].text, after.lines().next().unwrap_or_default());
        left[*at..=last].fill("");
        left[last] = &text[text.strip_suffix(trailing).map_or(text.len(), str::len)..];
    }
    for (n, (&(at, label), heading)) in outputs.iter().zip(&headings).enumerate() {
        let end = headings.get(n + 1).map_or(last_end, |next| next.start);
        let (body, taken) = style.body(label.rest, &lines[at..end]);
        let prompt = match (label.prompt, heading.prompt) {
            (Some(prompt), _) => Some(unquoted(prompt)),
            (None, Some((from, rest))) => Some(unquoted(&style.body(rest, &lines[from..at]).0)),
            (None, None) => None,
        };
        let slot = label.slot.or(heading.slot).filter(|_| label.role != Role::Index);
        let line = lines[at].number;
        let is_list = slot.is_none() || label.is_plural || label.word == "batch";
        let value = printed::after_label(&body).filter(|(found, _)| found.len() == 1 || is_list);
        let lines_after = value.as_ref().map_or(0, |(_, after)| after.matches('\n').count());
        left[at..at + taken - lines_after].fill("");
        match value.map(|(found, _)| found) {
            Some(mut found) if found.len() == 1 => {
                let own = found.remove(0);
                // "Request 1 Results" numbers a record, and says nothing of its slot.
                let slot = slot.filter(|_| !label.is_plural || own.prompt.is_none()).or(own.slot);
                texts.push(Text { text: own.text, prompt: prompt.or(own.prompt), slot, line });
            }
            Some(found) => {
                texts.extend(found.into_iter().map(|text| Text { line: line + text.line, ..text }));
            }
            _ if label.is_plural => {
                let found = plain::read(&log::lines(&body)).texts;
                texts.extend(found.into_iter().map(|text| Text { line: line + text.line, ..text }));
            }
            _ => texts.push(Text { text: body, prompt, slot, line }),
        }
    }
    let texts = if first_label.role == Role::Slot { without_drafts(texts) } else { texts };
    let unplaced = lines.iter().zip(left).filter_map(|(line, left)| line.unplaced(left)).collect();
    Some(Outputs { form: Form::Labelled, texts, unplaced })
}

/// The labels that mark outputs.
fn family<'a>(labels: &[Placed<'a>]) -> Vec<Placed<'a>> {
    let mut families = BTreeMap::<_, Vec<Placed>>::new();
    for &(at, label) in labels.iter().filter(|(_, label)| label.role != Role::Prompt) {
        let members = families
            .entry((label.role, label.word, label.is_plural, label.slot.is_some()))
            .or_default();
        let next_index =
            members.last().map_or(1, |(_, last)| last.slot.unwrap_or(0).saturating_add(1));
        if label.role != Role::Index || label.slot == Some(0) || label.slot == Some(next_index) {
            members.push((at, label));
        }
    }
    let has_prompts = labels.iter().any(|(_, label)| label.role == Role::Prompt);
    let rank = |members: &Vec<Placed>| {
        let &(_, label) = members.first()?;
        let slots: BTreeSet<_> = members.iter().map(|(_, label)| label.slot).collect();
        let is_plain_word = matches!(label.word, "answer" | "result" | "text" | "out" | "reply");
        let count = if label.slot.is_some() { slots.len() } else { members.len() };
        let is_enough = match label.role {
            Role::Output => !is_plain_word || count > 1 || has_prompts,
            Role::Slot => count > 1 || matches!(label.word, "slot" | "user" | "sample"),
            _ => count > 1,
        };
        let is_numbered_output =
            label.role == Role::Output && label.slot.is_some() && !is_plain_word;
        let is_named = label.role != Role::Index || label.slot == Some(0);
        is_enough.then_some((
            is_numbered_output,
            is_named,
            count,
            !label.is_plural,
            label.role,
            !is_plain_word,
        ))
    };
    families
        .into_values()
        .filter(|members| rank(members).is_some())
        .max_by_key(rank)
        .unwrap_or_default()
}

/// The lines above an output that belong to it.
struct Heading<'a> {
    start: usize,
    slot: Option<usize>,
    /// The prompt's first line, and what follows its label there.
    prompt: Option<(usize, &'a str)>,
}

fn heading<'a>(labels: &[Placed<'a>], output: usize, lines: &[Line]) -> Heading<'a> {
    let is_prompt = |(_, label): &&Placed| label.role == Role::Prompt;
    let named_prompt = labels.iter().rfind(|(_, label)| label.word == "prompt");
    let prompt = named_prompt.or_else(|| labels.iter().rfind(is_prompt));
    let mut heading = Heading {
        start: prompt.map_or(output, |(at, _)| *at),
        slot: prompt.and_then(|(_, label)| label.slot),
        prompt: prompt.map(|(at, label)| (*at, label.rest)),
    };
    for (at, label) in
        labels.iter().rev().skip_while(|(at, _)| *at >= prompt.map_or(output, |p| p.0))
    {
        let is_adjacent = lines[at + 1..heading.start].iter().all(|l| l.is_blank() || l.is_rule());
        if label.role != Role::Slot || !label.rest.trim().is_empty() || !is_adjacent {
            break;
        }
        (heading.start, heading.slot) = (*at, heading.slot.or(label.slot));
    }
    heading
}

/// How a file lays out what follows its labels.
struct Style {
    /// Outputs start on the line below their labels.
    is_below: bool,
    /// Each output but the last, whose end is not marked, takes one line.
    is_one_line: bool,
    /// Rules set the outputs off, and so are not outputs.
    has_rules: bool,
}

impl Style {
    fn of(outputs: &[Placed], lines: &[Line]) -> Self {
        let is_below = outputs.iter().all(|(_, label)| label.rest.trim().is_empty());
        let has_bare_lines = lines.iter().any(|line| line.kind == Kind::Plain && !line.is_blank());
        let are_adjacent =
            outputs.len() > 1 && outputs.windows(2).all(|pair| pair[0].0 + 1 == pair[1].0);
        let has_rules = lines.iter().filter(|line| line.is_rule()).count() >= outputs.len();
        Self { is_below, has_rules, is_one_line: !is_below && (are_adjacent || has_bare_lines) }
    }

    /// The text, and how many of `lines` it reaches over. They start with the label's own.
    fn body(&self, rest: &str, lines: &[Line]) -> (String, usize) {
        let is_logged_by_line =
            self.is_below && lines.iter().take(2).all(|line| line.kind == Kind::Record);
        let mut body: Vec<&str> =
            Some(rest).filter(|rest| !rest.trim().is_empty()).into_iter().collect();
        let mut taken = 1;
        for line in &lines[1..] {
            let is_over = match line.kind {
                Kind::Noise => true,
                Kind::Record => !is_logged_by_line,
                Kind::Stamped => self.is_one_line,
                Kind::Plain => false,
            };
            if is_over {
                break;
            }
            taken += 1;
            if !body.is_empty() || !(line.is_blank() || (self.has_rules && line.is_rule())) {
                body.push(line.text);
            }
        }
        let is_margin = |text: &&str| {
            let line = Line { text, ..lines[0] };
            line.is_blank() || line.is_rule()
        };
        // What is on the label's own line is the output, even if it looks like a rule.
        let kept = body.iter().rposition(|text| !is_margin(text)).map_or(1, |last| last + 1);
        if body.len() < kept + WIDEST_MARGIN {
            taken -= body.len().saturating_sub(kept);
            body.truncate(kept);
        }
        (body.join("\n"), taken)
    }
}

fn unquoted(text: &str) -> Arc<str> {
    let string = printed::after_label(text).and_then(|(mut strings, _)| strings.pop());
    string.map_or_else(|| text.trim_end_matches(' ').into(), |string| string.text.into())
}

/// tt-metal prints each user's text so far at every step, with its start cut once it is long.
fn without_drafts(texts: Vec<Text>) -> Vec<Text> {
    let mut kept: Vec<Text> = Vec::new();
    let mut latest = HashMap::<Option<usize>, usize>::new();
    for text in texts {
        let grows = |&&at: &&usize| {
            text.text.starts_with("...") || text.text.starts_with(kept[at].text.trim_end())
        };
        match latest.get(&text.slot).filter(grows) {
            Some(&at) => kept[at] = text,
            None => {
                latest.insert(text.slot, kept.len());
                kept.push(text);
            }
        }
    }
    kept
}
