//! Says which lengths, positions and live counts a run covered, and which edges it never crossed.

use std::collections::{BTreeMap, BTreeSet};

use crate::data::{CellId, Covered, CoveredBatch, CoveredEdge, Edge, Edges, Measured, timeline};
use crate::support::words;

/// More runs of live counts than this are given as their span.
const RUNS_LISTED: usize = 5;

#[derive(Default)]
struct Reach {
    prompt_lengths: BTreeSet<usize>,
    positions: BTreeSet<usize>,
    /// The positions that a decode step reached.
    decoded: BTreeSet<usize>,
    /// By cell and decode call: the live rows, and their tokens.
    calls: BTreeMap<(CellId, usize), [usize; 2]>,
}

pub fn covered(rows: &[Measured], edges: &Edges) -> Option<Covered> {
    let mut reach: BTreeMap<usize, Reach> = BTreeMap::new();
    for measured in rows.iter().filter(|row| !row.steps.is_empty()) {
        let (row, own) = (&measured.row, reach.entry(measured.row.batch).or_default());
        own.prompt_lengths.insert(measured.position(0));
        own.positions.insert(measured.position(0));
        for step in 1..row.steps().min(measured.steps.len()) {
            own.positions.insert(measured.position(step));
            own.decoded.insert(measured.position(step));
            if !row.is_logged() {
                let call =
                    own.calls.entry((CellId::of(row), timeline::call(row, step))).or_default();
                *call = [call[0] + 1, call[1] + measured.position(step)];
            }
        }
    }
    let furthest = *reach.values().filter_map(|own| own.positions.last()).max()?;
    let batches: Vec<CoveredBatch> = (reach.iter())
        .map(|(&batch, own)| CoveredBatch {
            batch,
            prompt_lengths: ranges(&own.prompt_lengths),
            positions: ranges(&own.positions),
            live_rows: ranges(&own.calls.values().map(|call| call[0].min(batch)).collect()),
        })
        .collect();
    let sizes = |test: &dyn Fn(&Reach) -> bool| {
        reach.iter().filter(|(_, own)| test(own)).map(|(&batch, _)| batch).collect()
    };
    let edge = |edge: Edge| CoveredEdge {
        name: edge.name.into(),
        length: edge.length,
        in_prefill: sizes(&|own| own.prompt_lengths.last() > Some(&edge.length)),
        in_decode: sizes(&|own| own.decoded.contains(&(edge.length + 1))),
    };
    let fullest = reach.values().flat_map(|own| own.calls.values()).map(|call| call[1]).max();
    let summary = format!("{}{}", reached(&batches), missed(edges, furthest, fullest));
    Some(Covered { summary, batches, edges: edges.all().into_iter().map(edge).collect() })
}

fn ranges(numbers: &BTreeSet<usize>) -> Vec<[usize; 2]> {
    let numbers = Vec::from_iter(numbers.iter().copied());
    numbers.chunk_by(|a, b| a + 1 == *b).map(|run| [run[0], run[run.len() - 1]]).collect()
}

fn span(ranges: &[[usize; 2]]) -> String {
    match ranges.first().zip(ranges.last()) {
        Some(([first, _], [_, last])) if first < last => format!("{first}-{last}"),
        ends => ends.map_or(0, |(only, _)| only[0]).to_string(),
    }
}

fn reached(batches: &[CoveredBatch]) -> String {
    let shape = |own: &CoveredBatch| {
        let furthest = own.positions.last().map_or(0, |range| range[1]);
        format!("prompts of {} tokens, positions to {furthest}", span(&own.prompt_lengths))
    };
    let alike = batches.chunk_by(|a, b| shape(a) == shape(b)).map(|alike| {
        format!("{} at batch {}", shape(&alike[0]), words::list(alike.iter().map(|it| it.batch)))
    });
    let mut parts: Vec<String> = alike.collect();
    let live = batches.iter().flat_map(|own| &own.live_rows).flat_map(|range| range[0]..=range[1]);
    let live: BTreeSet<usize> = live.collect();
    parts.extend(match words::runs(&live) {
        runs if runs.is_empty() => None,
        runs if runs == ["1"] => Some("one row at a time".into()),
        runs if runs.len() <= RUNS_LISTED => Some(format!("{} rows at once", words::list(runs))),
        _ => Some(format!("{} rows at once, with gaps", span(&ranges(&live)))),
    });
    words::capitalised(&parts.join("; ")) + "."
}

fn missed(edges: &Edges, furthest: usize, fullest: Option<usize>) -> String {
    let mut beyond = edges.all();
    beyond.retain(|edge| edge.length >= furthest);
    let mut names = BTreeSet::new();
    let name = |edge: &Edge| match beyond.iter().filter(|it| it.name == edge.name).count() {
        _ if !names.insert(edge.name) => None,
        1 if edge.name == Edge::POWER_OF_TWO => Some(edge.length.to_string()),
        _ if edge.name == Edge::POWER_OF_TWO => Some(format!("powers of two from {}", edge.length)),
        1 => Some(format!("the {} ({})", edge.name, edge.length)),
        _ => Some(format!("each {} from {}", edge.name, edge.length)),
    };
    let mut missed: Vec<String> = beyond.iter().filter_map(name).collect();
    // A row's last token is picked and never fed.
    missed.extend(
        (furthest + 1 < edges.context).then(|| format!("the context's end ({})", edges.context)),
    );
    let roomy = edges.cache_tokens.filter(|&tokens| fullest.unwrap_or(0) <= tokens);
    missed.extend(roomy.map(|tokens| format!("a full cache ({tokens})")));
    if missed.is_empty() {
        String::new()
    } else {
        format!(" Never reached: {}.", words::list(missed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::{Row, Step};

    #[test]
    fn an_edge_counts_once_a_row_holds_more_tokens() {
        // Prompts of 3 and 4 tokens, which grow to 8 and 5.
        let row = |slot, steps| {
            Measured::example(Row::example(slot, steps), vec![Step::default(); steps])
        };
        let covered =
            covered(&[row(0, 6), row(1, 2)], &Edges::of_model(40, Some(8), None)).unwrap();
        assert_eq!(
            covered.summary,
            "Prompts of 3-4 tokens, positions to 8 at batch 4; 1-2 rows at once. Never reached: powers of \
             two from 8, the sliding window (8), the second lap of the window (16) and the \
             context's end (40)."
        );
        let crossed = covered.edges.iter().filter(|edge| edge.in_decode == [4]);
        assert_eq!(Vec::from_iter(crossed.map(|edge| edge.length)), [4]);
    }
}
